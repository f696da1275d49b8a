"""The attention mask of a pack: the token at index q sees the one at k exactly when k <= q < end[k].

Masks are made on the model's device from small tensors, since a dense one is 16 MB for a pack of 4,096 tokens.
Both kinds of mask take the same arguments, in which each tensor has the shape (rows, tokens):

- `end` is the batch's `subtree_end`, and `position` is each token's depth in its tree.
- `window` and `chunk` are the sizes of sliding and of chunked attention. They count depth, and not indices.
- `reach` is for models in which an image's tokens see each other both ways. It is the last token of each token's image,
  and takes the place of q in k <= q.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from raysft.loading.collate import FLEX_BLOCK


def _mask_rule(
    end: Tensor, position: Tensor, window: int | None, chunk: int | None, reach: Tensor | None
) -> Callable[..., Any]:
    """Return the mask as a function of indices, with the signature of FlexAttention's `mask_mod`."""

    def sees(row: Any, head: Any, query: Any, key: Any) -> Any:
        last_visible = query if reach is None else reach[row, query]
        visible = (key <= last_visible) & (query < end[row, key])
        if window:
            visible = visible & (position[row, query] - position[row, key] < window)
        if chunk:
            visible = visible & (position[row, query] // chunk == position[row, key] // chunk)
        return visible

    return sees


def dense_mask(
    end: Tensor, position: Tensor, window: int | None = None, chunk: int | None = None, reach: Tensor | None = None
) -> Tensor:
    """Return a mask of shape (rows, 1, queries, keys), which is true where a query sees a key."""
    rows, length = end.shape
    row = torch.arange(rows, device=end.device)
    index = torch.arange(length, device=end.device)
    sees = _mask_rule(end, position.int(), window, chunk, reach)
    return sees(row[:, None, None, None], None, index[None, None, :, None], index[None, None, None, :])


def block_mask(
    end: Tensor, position: Tensor, window: int | None = None, chunk: int | None = None, reach: Tensor | None = None
) -> BlockMask:
    """Return the same mask for FlexAttention, worked out from each block's extremes and not from pairs of tokens.

    FlexAttention skips the pairs of blocks in which no query sees a key, and applies no mask where all see all.
    """
    rows, length = end.shape
    block_numbers = torch.arange(length // FLEX_BLOCK, device=end.device)
    query_block = block_numbers[:, None]
    key_block = block_numbers[None, :]
    last_visible_block = query_block
    if reach is not None:
        last_visible_block = reach.view(rows, 1, -1, FLEX_BLOCK).amax(-1, keepdim=True) // FLEX_BLOCK

    # The extremes have the shape (rows, 1, 1, key blocks). With `.mT` they are those of the query blocks.
    earliest_end, latest_end = end.view(rows, 1, 1, -1, FLEX_BLOCK).aminmax(dim=-1)
    shallowest, deepest = position.view(rows, 1, 1, -1, FLEX_BLOCK).aminmax(dim=-1)

    # These have the shape (rows, 1, query blocks, key blocks).
    any_visible = (key_block <= last_visible_block) & (latest_end > query_block * FLEX_BLOCK)
    all_visible = (key_block < query_block) & (earliest_end >= (query_block + 1) * FLEX_BLOCK)
    if window:
        any_visible &= shallowest.mT - deepest < window
        all_visible &= deepest.mT - shallowest < window
    if chunk:
        any_visible &= shallowest.mT // chunk <= deepest // chunk
        all_visible &= deepest.mT // chunk == shallowest // chunk

    partial_counts, partial_indices = _counts_and_indices(any_visible & ~all_visible)
    full_counts, full_indices = _counts_and_indices(all_visible)
    sees = _mask_rule(end, position, window, chunk, reach)
    return BlockMask.from_kv_blocks(
        partial_counts, partial_indices, full_counts, full_indices, FLEX_BLOCK, sees, (length, length)
    )


def _counts_and_indices(is_chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each query block, how many key blocks are chosen, and all their indices with the chosen first."""
    chosen = is_chosen.int()
    counts = chosen.sum(-1)
    indices = chosen.argsort(dim=-1, descending=True, stable=True)
    return counts.int().contiguous(), indices.int().contiguous()
