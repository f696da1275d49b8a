"""The fast path through a mixer runs its own convolution and scan, and hands the state on at each branch point.

All else that a mixer does works token by token, and needs no change. Each replacement here takes the place of one
function in a family's module of transformers. It gets that `original` and the batch's forest, and then the original's
arguments, in which the whole batch is one row. `forest.py` defines stretches and leaves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raysft.modeling.hybrids.forest import SHORTEST_CHUNK, Forest

Scan = Callable[[list[Tensor], Tensor | None, bool], tuple[Tensor, Tensor | None]]
"""A scan takes inputs of shape (rows, tokens, ...), each row's initial state, and whether to give the final states.

It returns its output and those states.
"""
_DELTA_RULE_CHUNK = 64


def _convolution(original: Any, forest: Forest, layer: Any, hidden: Tensor, *args: Any, **options: Any) -> Tensor:
    """Convolve a row in which each stretch follows copies of its ancestors. `hidden` is (1, features, tokens)."""
    history = (layer.kernel_size[0] - 1) * layer.dilation[0]
    row, places = forest.with_history(history)
    # A token of zeros is put first. It stands for the ancestors that a root lacks, whose index -1 becomes 0.
    tokens = functional.pad(hidden[0].T, (0, 0, 1, 0))
    with_ancestors = tokens.index_select(0, torch.from_numpy(row + 1).to(hidden.device))
    convolved = original(layer, with_ancestors.T[None], *args, **options)
    return convolved[0].T.index_select(0, torch.from_numpy(places).to(hidden.device)).T[None]


def _delta_rule(
    original: Any, forest: Forest, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    def scan(inputs: list[Tensor], initial_state: Tensor | None, wants_final_state: bool) -> Any:
        query, key, value, g, beta = inputs
        settings = {
            "initial_state": initial_state,
            "output_final_state": wants_final_state,
            "chunk_size": _chunk_size(inputs, _DELTA_RULE_CHUNK),
        }
        return original(query, key, value, g=g, beta=beta, **(options | settings))

    return _scan_forest(forest, [query, key, value, g, beta], scan), None


def _mamba(
    original: Any,
    forest: Forest,
    hidden: Tensor,
    time_step: Tensor,
    decay: Tensor,
    into_state: Tensor,
    out_of_state: Tensor,
    **options: Any,
) -> Tensor:
    """Mamba's paper calls the last four tensors Δ, A, B and C. Only `decay` is the same for every token."""

    def scan(inputs: list[Tensor], initial_state: Tensor | None, wants_final_state: bool) -> Any:
        hidden, time_step, into_state, out_of_state = inputs
        settings = {
            "initial_states": initial_state,
            "return_final_states": wants_final_state,
            "chunk_size": _chunk_size(inputs, options["chunk_size"]),
        }
        returned = original(hidden, time_step, decay, into_state, out_of_state, **(options | settings))
        return returned if wants_final_state else (returned, None)

    return _scan_forest(forest, [hidden, time_step, into_state, out_of_state], scan)


def _skip_fused_kernel(*args: Any, **options: Any) -> None:
    """Mamba's fused kernel runs along the whole row. Without its result, the mixer takes its steps one by one."""


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba,
    "mamba2_split_conv1d_scan_combined": _skip_fused_kernel,
}
"""The keys are the names of the original functions."""


def _chunk_size(inputs: list[Tensor], usual: int) -> int:
    """Return a smaller chunk for short inputs. A scan pads to whole chunks, and most stretches of a tree are short."""
    tokens = inputs[0].shape[1]
    power_of_two = 1 << (tokens - 1).bit_length()
    return min(usual, max(SHORTEST_CHUNK, power_of_two))


def _scan_forest(forest: Forest, inputs: Sequence[Tensor], scan: Scan) -> Tensor:
    """Scan each stretch from the final state of its parent. The inputs and the output are of shape (1, tokens, ...)."""
    # `split` and `unbind` have one backward step for all their parts. Indexing would have a whole tensor's for each.
    split_inputs = [tensor[0].split(forest.lengths) for tensor in inputs]
    outputs: dict[int, Tensor] = {}
    final_states: dict[int, Any] = {}
    for stretch in forest.continued:
        stretch_inputs = [parts[stretch][None] for parts in split_inputs]
        output, final_states[stretch] = scan(stretch_inputs, final_states.get(forest.parents[stretch]), True)
        outputs[stretch] = output[0]

    # Leaves need no final state, so they can be padded and run together.
    for leaves in forest.leaf_buckets:
        width = max(forest.lengths[leaf] for leaf in leaves)
        bucket_inputs = [_stack_padded(parts, leaves, width) for parts in split_inputs]
        initial_states = None
        if forest.parents[leaves[0]] >= 0:
            initial_states = torch.cat([final_states[forest.parents[leaf]] for leaf in leaves])
        bucket_output, _ = scan(bucket_inputs, initial_states, False)
        for leaf, output in zip(leaves, bucket_output.unbind(), strict=True):
            outputs[leaf] = output[: forest.lengths[leaf]]
    return torch.cat([outputs[stretch] for stretch in range(len(outputs))])[None]


def _stack_padded(parts: Sequence[Tensor], leaves: list[int], width: int) -> Tensor:
    """Stack the parts of some leaves, each of shape (tokens, ...), into a tensor of shape (leaves, width, ...)."""
    rows = []
    for leaf in leaves:
        part = parts[leaf]
        other_dimensions = (0, 0) * (part.ndim - 1)  # `pad` lists the dimensions from the last to the first
        rows.append(functional.pad(part, (*other_dimensions, 0, width - len(part))))
    return torch.stack(rows)
