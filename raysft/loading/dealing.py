"""Spreading the packs of a step over the ranks, so that they finish together."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysft.errors import UsageError
from raysft.ragged import Indices

# In a model of 1B to 8B parameters, attending to this many tokens costs about as much as the rest of a token's work,
_ATTENDED_PER_TOKEN = 8192
# and so do the logits of this many trained tokens.
_LOGITS_PER_TOKEN = 8
# and this many patches of an image in the vision tower.
_PATCHES_PER_TOKEN = 4


@dataclass(frozen=True)
class Measures:
    """What dealing and the loss need to know of some packs, by ascending id."""

    ids: Indices
    work: Indices
    weight: NDArray[np.float64]
    """The sum of its loss weights, or the number of its groups."""
    longest: Indices
    best_tokens: Indices
    """The targets of its groups' best answers."""


def check_divides(global_batch: int, world_size: int, micro_batch: int | None = None, uneven: bool = False) -> None:
    if world_size < 1 or (micro_batch is not None and micro_batch < 1):
        raise UsageError("the number of workers and the micro-batch must each be at least 1.")
    unit = world_size * (micro_batch or 1)
    if global_batch % unit and not uneven:
        each = f" in micro-batches of {micro_batch}" if (micro_batch or 1) > 1 else ""
        raise UsageError(
            f"a global batch of {global_batch} packs cannot be divided among {world_size} workers{each}. "
            f"Make it a multiple of {unit}, such as {-(-global_batch // unit) * unit}, or pass --uneven (uneven=True) "
            "to fill the gaps with weightless padding."
        )


def most_packs(global_batch: int, world_size: int) -> int:
    """The most packs that one rank takes in a step."""
    return -(-global_batch // world_size)


def measure(table: pa.Table, ids: Indices) -> Measures:
    """Measure the rows of a table from their runs alone."""
    if not len(ids):
        return Measures(ids, ids, np.empty(0), ids, ids)
    columns = [table[name].combine_chunks() for name in ("run_length", "run_parent", "run_weight")]
    length, parent, weight = (column.flatten().to_numpy() for column in columns)
    length, runs = length.astype(np.int64), columns[0].value_lengths().to_numpy()
    firsts = np.cumsum(runs) - runs
    # The depth at which each run ends, by pointer doubling. The extra last item is the parent of every root.
    above = np.append(np.where(parent < 0, -1, parent + np.repeat(firsts, runs)), -1)
    depth = np.append(length, 0)
    while (above >= 0).any():
        depth, above = depth + depth[above], above[above]
    depth = depth[:-1]
    attended = length * (2 * depth - length + 1) // 2
    work = attended + length * (_ATTENDED_PER_TOKEN + (weight > 0) * (_ATTENDED_PER_TOKEN // _LOGITS_PER_TOKEN))
    weights, best = np.add.reduceat(weight * length, firsts), np.zeros_like(ids)
    if "groups" in table.column_names:
        weights, best = table["groups"].to_numpy().astype(np.float64), table["best_tokens"].to_numpy()
    work = np.add.reduceat(work, firsts)
    if "patches" in table.column_names:
        work += table["patches"].fill_null(0).to_numpy() * (_ATTENDED_PER_TOKEN // _PATCHES_PER_TOKEN)
    return Measures(ids, work, weights, np.maximum.reduceat(depth, firsts), best)


def deal(work: Sequence[int], world_size: int, per_rank: int) -> list[int]:
    """The rank of each pack: the heaviest first, each to the rank with the least work that still has room."""
    ranks, open_ranks = [0] * len(work), [(0, 0, rank) for rank in range(world_size)]
    for pack in sorted(range(len(work)), key=work.__getitem__, reverse=True):
        load, held, ranks[pack] = heapq.heappop(open_ranks)
        if held + 1 < per_rank:
            heapq.heappush(open_ranks, (load + work[pack], held + 1, ranks[pack]))
    return ranks


def deal_steps(
    first: int, steps: Sequence[Indices], measures: Measures, world_size: int, global_batch: int
) -> pa.Table:
    """A row for each pack of each step, in order: `pack_id`, `step`, `rank`, and what the step's loss is divided by."""
    per_rank = most_packs(global_batch, world_size)
    rows, sizes = [np.searchsorted(measures.ids, ids) for ids in steps], [len(ids) for ids in steps]
    return pa.table(
        {
            "pack_id": np.concatenate(steps),
            "step": np.repeat(np.arange(first, first + len(steps)), sizes),
            "rank": np.concatenate([deal(measures.work[at].tolist(), world_size, per_rank) for at in rows]),
            "step_weight": np.repeat([measures.weight[at].sum() for at in rows], sizes),
            "step_best_tokens": np.repeat([measures.best_tokens[at].sum() for at in rows], sizes),
        }
    )
