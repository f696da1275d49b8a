"""The `varlen` attention back end calls torch's FlashAttention kernel for sequences that lie end to end in one row.

A sequence of queries is a stretch of the row in which each token follows the one before it. In a tree, its keys are its
whole path from the root, which `key_index` gathers. The causal mask lines up the last query with the last key.

Inside this file, tensors have the shape (tokens, heads, features). `query_bounds` and `key_bounds` hold the start of
each sequence, and then the end of the last.
"""

from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

_GQA_OPTIONS: dict[str, Any] = {}
if "enable_gqa" in signature(varlen_attn).parameters:  # torch 2.11 takes fewer key heads than query heads unasked
    _GQA_OPTIONS["enable_gqa"] = True


def varlen_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """This is an attention function for transformers. `options` brings the batch's bounds.

    It takes tensors of shape (1, heads, tokens, features), and gives one of shape (1, tokens, heads, features).
    """
    if "cu_seq_lens_q" not in options:
        raise ValueError("varlen attention got no sequence bounds. Call model.set_attn_implementation('sdpa') first.")
    if dropout or any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("the varlen kernel has no dropout, soft-capping, attention sinks or position bias")
    dtype = value.dtype
    query = query[0].transpose(0, 1).to(dtype)
    key = key[0].transpose(0, 1).to(dtype)
    value = value[0].transpose(0, 1)
    key_index = options.get("key_index")
    if key_index is not None:
        # This goes through float32, so that the gradients of a shared token's many copies are summed in that.
        key = key.float().index_select(0, key_index).to(dtype)
        value = value.float().index_select(0, key_index).to(dtype)
    query_bounds = options["cu_seq_lens_q"]
    key_bounds = options["cu_seq_lens_k"]

    if not query.is_cuda:
        attend = plain_varlen if torch.compiler.is_compiling() else each_sequence
        return attend(query, key, value, query_bounds, key_bounds, scaling, sliding_window)[None], None

    value_features = value.shape[-1]
    if value_features < key.shape[-1]:  # latent attention has narrower values
        value = functional.pad(value, (0, key.shape[-1] - value_features))
    tokens_back = sliding_window - 1 if sliding_window else -1  # -1 sets no limit
    output: Any = varlen_attn(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        query_bounds,
        key_bounds,
        options["max_length_q"],
        options["max_length_k"],
        scale=scaling,
        window_size=(tokens_back, 0),
        **_GQA_OPTIONS,
    )
    return output[None, :, :, :value_features], None


def each_sequence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Do the kernel's work on a CPU, with one call of SDPA for each sequence."""
    query_lengths = query_bounds.diff().tolist()
    key_lengths = key_bounds.diff().tolist()
    queries = _in_sdpa_shape(query).split(query_lengths, 2)
    keys = _in_sdpa_shape(key).split(key_lengths, 2)
    values = _in_sdpa_shape(value).split(key_lengths, 2)
    outputs = []
    for sequence_query, sequence_key, sequence_value in zip(queries, keys, values, strict=True):
        mask = _sequence_mask(sequence_query.shape[2], sequence_key.shape[2], window)
        output = functional.scaled_dot_product_attention(
            sequence_query, sequence_key, sequence_value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _sequence_mask(queries: int, keys: int, window: int | None) -> Tensor | None:
    """Return the mask of one sequence, of shape (queries, keys). Return None where SDPA's own causal mask is right."""
    ancestors = keys - queries
    exceeds_window = window and window < keys
    if ancestors <= 0 and not exceeds_window:
        return None
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(ancestors)
    if window:
        mask = mask.triu(ancestors - window + 1)
    return mask


def plain_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """This is the slow twin of the kernel and of `each_sequence`. It has one mask over all the sequences."""
    query_sequence, query_to_end = _sequence_and_distance_to_end(query_bounds, len(query))
    key_sequence, key_to_end = _sequence_and_distance_to_end(key_bounds, len(key))
    tokens_back = key_to_end - query_to_end[:, None]  # (queries, keys): how far the key lies before the query
    mask = (query_sequence[:, None] == key_sequence) & (tokens_back >= 0)
    if window:
        mask = mask & (tokens_back < window)
    output = functional.scaled_dot_product_attention(
        _in_sdpa_shape(query), _in_sdpa_shape(key), _in_sdpa_shape(value), mask, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


def _sequence_and_distance_to_end(bounds: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Return each token's sequence, counted from 1, and how far the token is from the end of that sequence."""
    index = torch.arange(tokens, device=bounds.device)
    sequence = (index[:, None] >= bounds).sum(1)
    return sequence, bounds[sequence] - index


def _in_sdpa_shape(states: Tensor) -> Tensor:
    """Turn (tokens, heads, features) into (1, heads, tokens, features)."""
    return states.transpose(0, 1)[None]
