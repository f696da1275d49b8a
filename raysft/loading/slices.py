"""Under context parallelism several ranks share each pack, and each holds a slice of its tokens.

Of N ranks, rank r holds tokens r, r + N, r + 2N and so on. So each gets an even part of the targets, wherever those
cluster. A target goes with the token that predicts it. `modeling/sliced.py` runs a model on such a slice.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raysft.errors import UsageError

_TOKEN_KEYS = ("input_ids", "position_ids", "image_rows")
_TARGET_KEYS = ("target_index", "target_ids", "target_weights")


@dataclass(frozen=True)
class Slicing:
    """This rank is number `rank` of the `size` ranks that share its packs."""

    rank: int
    size: int
    group: Any = None
    """Their process group. Without one, slices can be made but a model cannot run on them."""


def slicing_of(rank: int, world_size: int, size: int, group: Any) -> Slicing | None:
    """Return a rank's slicing where `size` ranks share each pack, or None where each has its own packs.

    Consecutive ranks share packs, so that they are on one node. If there is a `group`, all its ranks must call this.
    """
    if size < 1 or world_size % size:
        raise UsageError(f"context_parallel is {size}, which does not divide the {world_size} workers. Change either.")
    if size == 1:
        return None
    slice_rank = rank % size
    if group is None:
        return Slicing(slice_rank, size)
    return Slicing(slice_rank, size, _sharing_group(group, rank - slice_rank, size))


@lru_cache(maxsize=4)
def _sharing_group(group: Any, first_rank: int, size: int) -> Any:
    ranks = dist.get_process_group_ranks(group)[first_rank : first_rank + size]
    return dist.new_group(ranks, use_local_synchronization=True)


def slice_batch(batch: dict[str, Any], slicing: Slicing) -> dict[str, Any]:
    """Return this rank's slice of a batch. The masks, and all else that tells samples apart, stay whole.

    The tensors that were cut are kept uncut under `whole`. `target_slots` has each target's column in those.
    """
    rank = slicing.rank
    size = slicing.size
    is_in_slice = (batch["target_index"] % size == rank) & (batch["target_weights"] != 0)  # (rows, all targets)
    most_targets = max(1, int(is_in_slice.sum(1).max()))
    # (rows, most_targets): the columns of this slice's targets, in order. A row that has fewer ends with others.
    columns = is_in_slice.int().argsort(dim=1, descending=True, stable=True)[:, :most_targets]
    rows = torch.arange(len(columns))[:, None]

    cut = {key: batch[key][:, rank::size].contiguous() for key in _TOKEN_KEYS if key in batch}
    for key in _TARGET_KEYS:
        cut[key] = batch[key][rows, columns] * is_in_slice[rows, columns]  # those others become 0
    cut["target_index"] //= size

    sliced = batch | cut
    sliced["slicing"] = slicing
    sliced["target_slots"] = columns
    sliced["whole"] = {key: batch[key] for key in cut}
    if "scored" in batch:
        sliced["scored"] = {name: scores[rows, columns] for name, scores in batch["scored"].items()}
    return sliced


def unsliced(batch: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tokens and targets of the whole batch, whether or not it is a slice."""
    return batch.get("whole", batch)
