"""Fetches: the consecutive steps whose packs are read at once, each row group that they need once."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa

from raysft.errors import RaysftError
from raysft.loading.dealing import check_divides, deal_steps, measure
from raysft.loading.plan import Plan
from raysft.ragged import Indices
from raysft.store.manifest import Shard
from raysft.store.reader import read_shard, wrong_manifest
from raysft.store.scores import Scores, Wanted, add_scores, with_score_columns
from raysft.store.shards import SCHEMA, concat_pack_tables, from_table
from raysft.types import Pack

_READERS = 8
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Fetch:
    """Some consecutive steps, and where their packs lie. It is small, so it can be sent to whoever reads them."""

    store: str
    group_packs: int
    global_batch: int
    first_step: int
    steps: list[Indices]
    groups: list[tuple[Shard, int, int]]
    """The shard, the id of its first pack and the row group, by ascending pack id."""
    scored: list[str] | None = None
    """For each of those, the part of a model's scores that is read with it."""
    wanted: Wanted | None = None


@dataclass(frozen=True)
class Share:
    """A rank's part of a step."""

    step: int
    pack_ids: list[int]
    packs: list[Pack]
    step_weight: float
    """The loss weight of the whole global batch; 0 where this rank has no pack."""
    step_best_tokens: int = 0


def ahead(function: Callable[[Item], Result], items: Iterable[Item], depth: int) -> Iterator[Result]:
    """`map`, with a thread that starts at once and works `depth` items ahead. The caller's thread draws the items."""
    pool, waiting = ThreadPoolExecutor(1, "raysft"), iter(items)
    pending = deque(pool.submit(function, item) for item in islice(waiting, depth))

    def results() -> Iterator[Result]:
        try:
            while pending:
                pending.extend(pool.submit(function, item) for item in islice(waiting, 1))
                yield pending.popleft().result()
        finally:
            # Not by `cancel_futures`, which needs a module that is gone if this runs as Python exits.
            for future in pending:
                future.cancel()
            pool.shutdown(wait=False)

    return results()


def fetch_of(plan: Plan, steps: range, scores: Scores | None = None) -> Fetch:
    fetch = _fetch(plan, steps.start, plan.steps(steps))
    if scores is None:
        return fetch
    scored = [scores.location(shard, at) or "a part of the scores" for shard, _, at in fetch.groups]
    return replace(fetch, scored=scored, wanted=scores.wanted)


def _fetch(plan: Plan, first_step: int, ids: list[Indices]) -> Fetch:
    group = plan.store.manifest.group_packs
    wanted, firsts = np.unique(np.concatenate(ids)), np.array(plan.first_ids)
    shards = np.searchsorted(firsts, wanted, "right") - 1
    places = dict.fromkeys(zip(shards.tolist(), ((wanted - firsts[shards]) // group).tolist(), strict=True))
    groups = [(plan.shards[shard], plan.first_ids[shard], at) for shard, at in places]
    return Fetch(plan.store.path, group, plan.global_batch, first_step, ids, groups)


def part_of(fetch: Fetch, reader: int, readers: int) -> Fetch:
    """The fetch with one reader's even share of its row groups."""
    start, stop = (len(fetch.groups) * at // readers for at in (reader, reader + 1))
    return replace(fetch, groups=fetch.groups[start:stop], scored=fetch.scored and fetch.scored[start:stop])


def read_groups(fetch: Fetch) -> pa.Table:
    """The packs of a fetch's row groups."""
    by_shard: dict[int, tuple[Shard, list[int]]] = {}
    for shard, first, at in fetch.groups:
        by_shard.setdefault(first, (shard, []))[1].append(at)
    with ThreadPoolExecutor(_READERS) as pool:
        tables = list(pool.map(lambda part: read_shard(fetch.store, *part), by_shard.values()))
    if sum(map(len, tables)) != len(pack_ids(fetch)):
        raise wrong_manifest(
            fetch.store, f"{fetch.group_packs} packs in a row group, and its shards have another number"
        )
    packs = concat_pack_tables(tables) if tables else SCHEMA.empty_table()
    return with_score_columns(packs, fetch.scored, fetch.wanted) if fetch.scored and fetch.wanted else packs


def read_pickled(row: pa.Table) -> pa.Table:
    """`read_groups` for a task, which then needs no torch. A failure is a row: Ray would wrap it in tracebacks."""
    try:
        return read_groups(pickle.loads(row["fetch"][0].as_py()))
    except RaysftError as error:
        return pa.table({"error": [str(error)]})


def pack_ids(fetch: Fetch) -> Indices:
    """The id of each row that `read_groups` gives."""
    size = fetch.group_packs
    ids = [first + np.arange(at * size, min((at + 1) * size, shard.packs)) for shard, first, at in fetch.groups]
    return np.concatenate([np.empty(0, np.int64), *ids])


def take(table: pa.Table, rows: Indices) -> pa.Table:
    """`Table.take`, but copying whole rows: Arrow's own visits every token."""
    if not len(rows):
        return table.schema.empty_table()
    batches = table.to_batches()
    ends = np.cumsum([batch.num_rows for batch in batches])
    which = np.searchsorted(ends, rows, "right")
    places = zip(which.tolist(), (ends[which] - rows).tolist(), strict=True)
    return pa.table(pa.concat_batches([batches[at].slice(batches[at].num_rows - back, 1) for at, back in places]))


def with_packs(dealt: pa.Table, table: pa.Table, ids: Indices) -> pa.Table:
    """The dealt rows, each joined with its pack."""
    packs = take(table, np.searchsorted(ids, dealt["pack_id"].to_numpy()))
    return pa.table([*dealt.columns, *packs.columns], [*dealt.column_names, *packs.column_names])


def of_rank(table: pa.Table, rank: int) -> pa.Table:
    return take(table, np.flatnonzero(table["rank"].to_numpy() == rank))


def dealt_to(rank: int, world_size: int, fetch: Fetch, table: pa.Table) -> pa.Table:
    """A rank's rows of a fetch, given the packs of all its row groups."""
    ids = pack_ids(fetch)
    dealt = deal_steps(fetch.first_step, fetch.steps, measure(table, ids), world_size, fetch.global_batch)
    return with_packs(dealt if world_size == 1 else of_rank(dealt, rank), table, ids)


def shares(table: pa.Table, steps: range) -> Iterator[Share]:
    """A rank's rows of a fetch, step by step."""
    bounds = np.searchsorted(table["step"].to_numpy(), np.arange(steps.start, steps.stop + 1)).tolist()
    packs, ids = add_scores(from_table(table), table), table["pack_id"].to_pylist()
    weights, best = table["step_weight"].to_pylist(), table["step_best_tokens"].to_pylist()
    for step, (start, stop) in zip(steps, pairwise(bounds), strict=True):
        whole = (weights[start], best[start]) if stop > start else (0.0, 0)
        yield Share(step, ids[start:stop], packs[start:stop], *whole)


def rank_packs(plan: Plan, steps: range, world_size: int, uneven: bool = False) -> Iterator[list[list[int]]]:
    """For each step, the pack ids of each rank. To share out work it reads those packs, unless there is one rank."""
    check_divides(plan.global_batch, world_size, uneven=uneven)
    for stretch in plan.fetches(steps):
        if world_size == 1:
            yield from ([ids.tolist()] for ids in plan.steps(stretch))
            continue
        fetch = fetch_of(plan, stretch)
        measures = measure(read_groups(fetch), pack_ids(fetch))
        for step, ids in zip(stretch, fetch.steps, strict=True):
            dealt = deal_steps(step, [ids], measures, world_size, plan.global_batch)
            ranks = dealt["rank"].to_numpy()
            yield [ids[ranks == rank].tolist() for rank in range(world_size)]
