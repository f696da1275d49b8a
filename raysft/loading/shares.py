"""A share is the packs that one rank trains on in one step. This file makes shares from the packs of a fetch.

On the way they are a rank table: this rank's rows of what `deal_steps` gives, each joined with the columns of its pack.
A rank that reads every row group by itself gets those tables from `tables_read_alone`. The ranks of a process group
get the same tables from `exchange.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from raysft.loading.dealing import deal_steps, measure
from raysft.loading.fetches import Fetch, fetch_of, pack_ids, take_rows
from raysft.loading.plan import Plan
from raysft.loading.prefetch import map_ahead
from raysft.ragged import Indices
from raysft.store.scores import Scores, add_scores
from raysft.store.shards import from_table
from raysft.types import Pack

ReadFetch = Callable[[Fetch], pa.Table]
"""A function that gives what `read_groups` does. It may have another process do the reading."""


@dataclass(frozen=True)
class Share:
    step: int
    pack_ids: list[int]
    packs: list[Pack]
    step_weight: float
    """The loss weight of the whole global batch. It is 0 where this rank has no pack."""
    step_best_tokens: int
    """The targets of the best answers in the whole global batch. It is 0 where this rank has no pack."""


def tables_read_alone(
    plan: Plan, steps: range, read: ReadFetch, *, rank: int, world_size: int, scores: Scores | None
) -> Iterator[pa.Table]:
    """Yield a rank's table for each fetch of these steps. A thread reads one fetch ahead."""

    def rank_table(fetch_steps: range) -> pa.Table:
        fetch = fetch_of(plan, fetch_steps, scores)
        packs = read(fetch)
        ids = pack_ids(fetch)
        dealt = deal_steps(fetch.first_step, fetch.steps, measure(packs, ids), world_size, fetch.global_batch)
        if world_size > 1:
            dealt = rows_of_rank(dealt, rank)
        return join_packs(dealt, packs, ids)

    return map_ahead(rank_table, plan.fetches(steps), depth=1)


def rows_of_rank(dealt: pa.Table, rank: int) -> pa.Table:
    return take_rows(dealt, np.flatnonzero(dealt["rank"].to_numpy() == rank))


def join_packs(dealt: pa.Table, packs: pa.Table, sorted_ids: Indices) -> pa.Table:
    """Return the dealt rows, each joined with its pack. `sorted_ids` has the id of each row of `packs`."""
    chosen = take_rows(packs, np.searchsorted(sorted_ids, dealt["pack_id"].to_numpy()))
    return pa.table([*dealt.columns, *chosen.columns], [*dealt.column_names, *chosen.column_names])


def shares_of(rank_table: pa.Table, steps: range) -> Iterator[Share]:
    """Yield the share of each step of a fetch."""
    step_bounds = np.searchsorted(rank_table["step"].to_numpy(), np.arange(steps.start, steps.stop + 1)).tolist()
    packs = add_scores(from_table(rank_table), rank_table)
    ids = rank_table["pack_id"].to_pylist()
    weights = rank_table["step_weight"].to_pylist()
    best_tokens = rank_table["step_best_tokens"].to_pylist()
    for step, (start, stop) in zip(steps, pairwise(step_bounds), strict=True):
        if start == stop:
            yield Share(step, pack_ids=[], packs=[], step_weight=0.0, step_best_tokens=0)
        else:
            yield Share(step, ids[start:stop], packs[start:stop], weights[start], best_tokens[start])
