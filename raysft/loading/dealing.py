"""Dealing gives each pack of a step to a rank, so that all ranks finish the step at about the same time.

A pack's work is an estimate of what it costs a model. Its unit is one token attending to one other.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysft.errors import UsageError
from raysft.loading.runs import runs_of
from raysft.ragged import Indices

# In a model of 1B to 8B parameters, a token's work outside attention is about that of attending to 8,192 tokens.
_TOKEN_WORK = 8192
# The logits of 8 trained tokens cost as much as one token, and so do 4 patches of an image in the vision tower.
_LOGITS_WORK = _TOKEN_WORK // 8
_PATCH_WORK = _TOKEN_WORK // 4


@dataclass(frozen=True)
class Measures:
    """What dealing and the loss need to know of some packs. Each array has an entry for each pack."""

    ids: Indices
    """The packs' ids, in ascending order."""
    work: Indices
    weight: NDArray[np.float64]
    """The sum of the pack's loss weights. In a store of groups, it is the number of the pack's groups."""
    longest: Indices
    """The length of its longest sample."""
    best_tokens: Indices
    """The number of targets in the best answers of its groups."""

    @classmethod
    def join(cls, parts: Sequence["Measures"]) -> "Measures":
        return cls(
            ids=np.concatenate([part.ids for part in parts]),
            work=np.concatenate([part.work for part in parts]),
            weight=np.concatenate([part.weight for part in parts]),
            longest=np.concatenate([part.longest for part in parts]),
            best_tokens=np.concatenate([part.best_tokens for part in parts]),
        )


def check_divides(global_batch: int, world_size: int, micro_batch: int | None = None, uneven: bool = False) -> None:
    """Refuse a global batch that does not give every rank the same number of full micro-batches."""
    if world_size < 1 or (micro_batch is not None and micro_batch < 1):
        raise UsageError("the number of workers and the micro-batch must each be at least 1.")
    micro_batch = micro_batch or 1
    multiple = world_size * micro_batch
    if uneven or global_batch % multiple == 0:
        return
    in_micro_batches = f" in micro-batches of {micro_batch}" if micro_batch > 1 else ""
    next_multiple = math.ceil(global_batch / multiple) * multiple
    raise UsageError(
        f"a global batch of {global_batch} packs cannot be divided among {world_size} workers{in_micro_batches}. "
        f"Make it a multiple of {multiple}, such as {next_multiple}, or pass --uneven (uneven=True) "
        "to fill the gaps with weightless padding."
    )


def most_packs(global_batch: int, world_size: int) -> int:
    """Return the most packs that one rank takes in a step."""
    return math.ceil(global_batch / world_size)


def measure(table: pa.Table, ids: Indices) -> Measures:
    """Measure the packs of a table, which have these ids. Only their runs are read, and not their tokens."""
    if not len(ids):
        return Measures(ids, work=ids, weight=np.empty(0), longest=ids, best_tokens=ids)
    runs = runs_of(table)

    # The token at depth d attends to d tokens, counting from 1. This is the sum of that over a run.
    attention_work = runs.lengths * (2 * runs.end_depths - runs.lengths + 1) // 2
    work_per_token = np.where(runs.weights > 0, _TOKEN_WORK + _LOGITS_WORK, _TOKEN_WORK)
    work = np.add.reduceat(attention_work + runs.lengths * work_per_token, runs.firsts)
    if "patches" in table.column_names:
        work += table["patches"].fill_null(0).to_numpy() * _PATCH_WORK

    if "groups" in table.column_names:
        weight = table["groups"].to_numpy().astype(np.float64)
        best_tokens = table["best_tokens"].to_numpy()
    else:
        weight = np.add.reduceat(runs.weights * runs.lengths, runs.firsts)
        best_tokens = np.zeros_like(ids)
    longest = np.maximum.reduceat(runs.end_depths, runs.firsts)
    return Measures(ids, work, weight, longest=longest, best_tokens=best_tokens)


class _Load(NamedTuple):
    """What a rank has been dealt so far. The rank with the least sorts first."""

    work: int
    packs: int
    rank: int


def deal(work: Sequence[int], world_size: int, per_rank: int) -> list[int]:
    """Return the rank of each pack. The heaviest goes first, each to the rank with the least work that has room."""
    rank_of_pack = [0] * len(work)
    with_room = [_Load(0, 0, rank) for rank in range(world_size)]
    for pack in sorted(range(len(work)), key=work.__getitem__, reverse=True):
        load = heapq.heappop(with_room)
        rank_of_pack[pack] = load.rank
        if load.packs + 1 < per_rank:
            heapq.heappush(with_room, _Load(load.work + work[pack], load.packs + 1, load.rank))
    return rank_of_pack


def deal_steps(
    first_step: int, ids_by_step: Sequence[Indices], measures: Measures, world_size: int, global_batch: int
) -> pa.Table:
    """Deal the packs of consecutive steps, and return a table with a row for each pack of each step, in order.

    `step_weight` and `step_best_tokens` are sums over the whole step. Its losses are divided by them.
    """
    per_rank = most_packs(global_batch, world_size)
    ranks = []
    step_weights = []
    step_best_tokens = []
    for ids in ids_by_step:
        measured = np.searchsorted(measures.ids, ids)
        ranks.append(deal(measures.work[measured].tolist(), world_size, per_rank))
        step_weights.append(measures.weight[measured].sum())
        step_best_tokens.append(measures.best_tokens[measured].sum())
    packs_per_step = [len(ids) for ids in ids_by_step]
    return pa.table(
        {
            "pack_id": np.concatenate(ids_by_step),
            "step": np.repeat(np.arange(first_step, first_step + len(ids_by_step)), packs_per_step),
            "rank": np.concatenate(ranks),
            "step_weight": np.repeat(step_weights, packs_per_step),
            "step_best_tokens": np.repeat(step_best_tokens, packs_per_step),
        }
    )
