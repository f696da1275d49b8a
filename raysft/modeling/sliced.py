"""This file runs a model on a slice of each pack, as `loading/slices.py` cuts them, by the method of DeepSpeed-Ulysses.

Every layer but attention works on the rank's own tokens. For attention the ranks swap tokens for heads, so that each
has all the tokens of some heads, and afterwards they swap back. Every rank ends with the whole batch's loss. The
gradient is then as many times too large as there are ranks, which the mean over the ranks undoes.
"""

import copy
import math
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from raysft.errors import UsageError
from raysft.loading.collate import Batch
from raysft.loading.slices import Slicing

SLICED_NAMES = {
    "eager": "sliced_eager",
    "sdpa": "sliced_sdpa",
    "flex_attention": "sliced_flex_attention",
    "varlen": "sliced_varlen",
    "flash_attention_2": "sliced_fa2",  # transformers would look for a kernel by any name with `flash` in it
}
"""The name under which transformers knows the sliced form of each back end."""


class _AllToAll(torch.autograd.Function):
    """Entry r of the input's first dimension goes to rank r, and entry r of the output comes from rank r."""

    @staticmethod
    def forward(ctx: Any, by_rank: Tensor, slicing: Slicing) -> Tensor:
        if slicing.group is None:
            raise UsageError("a slice of a pack runs only in a process group. Leave out `rank` and `world_size`.")
        ctx.slicing = slicing
        sent = by_rank.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=slicing.group)
        return received

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(output_gradients[0], ctx.slicing), None


def _all_gather(local: Tensor, slicing: Slicing) -> Tensor:
    """Return the tensor of every rank, stacked along a new first dimension."""
    return _AllToAll.apply(local.expand(slicing.size, *local.shape), slicing)


def sum_over_slices(local: Tensor, slicing: Slicing | None) -> Tensor:
    """Return the sum of a tensor over the ranks that share the batch."""
    if slicing is None:
        return local
    return _all_gather(local, slicing).sum(0)


def all_tokens(local: Tensor, slicing: Slicing | None) -> Tensor:
    """Turn a tensor of shape (rows, this slice's tokens, ...) into one of shape (rows, all tokens, ...)."""
    if slicing is None:
        return local
    return _all_gather(local, slicing).movedim(0, 2).flatten(1, 2)  # the ranks' tokens alternate


def all_targets(local: Tensor, batch: Batch) -> Tensor:
    """Turn a tensor of shape (rows, this slice's targets, ...) into one of shape (rows, all targets, ...)."""
    if "slicing" not in batch:
        return local
    # Each rank puts its own targets among zeros, and the sum over the ranks has them all.
    is_target = batch["target_weights"] != 0
    further_dimensions = [1] * (local.ndim - 2)
    local = torch.where(is_target.view(*is_target.shape, *further_dimensions), local, 0)
    rows = torch.arange(len(local), device=local.device)[:, None]
    zeros = local.new_zeros(*batch["whole"]["target_ids"].shape, *local.shape[2:])
    return sum_over_slices(zeros.index_put((rows, batch["target_slots"]), local), batch["slicing"])


@torch.compiler.disable
def sliced_attention(
    backend: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """This is an attention function for transformers, once `backend` is bound.

    It takes tensors of shape (rows, heads, this slice's tokens, features), and gives (rows, tokens, heads, features).
    """
    if "slicing" not in options:
        raise ValueError("the model is set to share its packs. Call model.set_attn_implementation('sdpa') first.")
    slicing: Slicing = options.pop("slicing")

    # Each rank needs whole heads of keys. Where the ranks do not divide the heads, some get spare heads of zeros.
    heads = query.shape[1]
    spare_heads = -heads % slicing.size
    key_heads = heads if spare_heads else math.lcm(key.shape[1], slicing.size)
    key = key.repeat_interleave(key_heads // key.shape[1], 1)
    value = value.repeat_interleave(key_heads // value.shape[1], 1)
    query = _swap_tokens_for_heads(query, spare_heads, slicing)
    key = _swap_tokens_for_heads(key, spare_heads, slicing)
    value = _swap_tokens_for_heads(value, spare_heads, slicing)

    # The back end reads its settings from the module, so it gets a copy that describes this rank's heads.
    local_module = copy.copy(module)
    local_module.num_key_value_groups = query.shape[1] // key.shape[1]
    if options.get("s_aux") is not None:  # an attention sink for each head
        options["s_aux"] = functional.pad(options["s_aux"], (0, spare_heads)).chunk(slicing.size)[slicing.rank]
        vars(local_module)["sinks"] = options["s_aux"]
    if "flash" in backend:  # it finds its kernel by the name in the config
        local_module.config = copy.copy(module.config)
        local_module.config._attn_implementation_internal = backend
    attend = _attention_function(backend, module)
    output = attend(local_module, query, key, value, attention_mask, **options)[0]
    return _swap_heads_for_tokens(output, slicing)[:, :, :heads].contiguous(), None


def _attention_function(backend: str, module: Any) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if backend == "eager":  # each family of models defines its own
        return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    return ALL_ATTENTION_FUNCTIONS[backend]


def _swap_tokens_for_heads(states: Tensor, spare_heads: int, slicing: Slicing) -> Tensor:
    """Turn (rows, all heads, this rank's tokens, features) into (rows, this rank's heads, all tokens, features)."""
    states = functional.pad(states, (0, 0, 0, 0, 0, spare_heads))
    by_rank = states.unflatten(1, (slicing.size, -1)).movedim(1, 0)
    return _AllToAll.apply(by_rank, slicing).movedim(0, 3).flatten(2, 3)


def _swap_heads_for_tokens(output: Tensor, slicing: Slicing) -> Tensor:
    """Turn (rows, all tokens, this rank's heads, features) into (rows, this rank's tokens, all heads, features)."""
    by_rank = output.unflatten(1, (-1, slicing.size)).movedim(2, 0)
    return _AllToAll.apply(by_rank, slicing).movedim(0, 2).flatten(2, 3)
