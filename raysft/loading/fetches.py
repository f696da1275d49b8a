"""A fetch is a range of consecutive steps whose packs are read at once, so that each row group is read only once.

This file finds the Parquet row groups of a fetch, and reads them. The loader, `score`, `export` and `inspect` call it.
"""

import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raysft.errors import RaysftError
from raysft.loading.dealing import check_divides, deal_steps, measure
from raysft.loading.plan import Plan
from raysft.ragged import Indices
from raysft.store.manifest import Shard
from raysft.store.reader import read_shard, wrong_manifest
from raysft.store.scores import Scores, Wanted, with_score_columns
from raysft.store.shards import SCHEMA, concat_pack_tables

_READER_THREADS = 8


class RowGroup(NamedTuple):
    shard: Shard
    shard_first_id: int
    """The id of the shard's first pack."""
    number: int
    """The row group's number within the shard."""


@dataclass(frozen=True)
class Fetch:
    """A fetch says where the packs of its steps lie. It is small, so it can be sent to whoever reads them."""

    store: str
    """The store's path."""
    group_packs: int
    """The number of packs in a full row group."""
    global_batch: int
    first_step: int
    steps: list[Indices]
    """The pack ids of each step."""
    groups: list[RowGroup]
    """The row groups that hold those packs, by ascending pack id."""
    score_files: list[str] | None = None
    """For each row group, the file of a model's scores that is read with it."""
    wanted_scores: Wanted | None = None


def fetch_of(plan: Plan, steps: range, scores: Scores | None = None) -> Fetch:
    """Return the fetch of some consecutive steps. This reads no shard."""
    ids_by_step = plan.steps(steps)
    groups = _row_groups_of(plan, np.unique(np.concatenate(ids_by_step)))
    fetch = Fetch(
        store=plan.store.path,
        group_packs=plan.store.manifest.group_packs,
        global_batch=plan.global_batch,
        first_step=steps.start,
        steps=ids_by_step,
        groups=groups,
    )
    if scores is None:
        return fetch
    # A file that is missing gets words in place of its location. Reading it fails with a message that has them.
    score_files = [scores.location(group.shard, group.number) or "a part of the scores" for group in groups]
    return replace(fetch, score_files=score_files, wanted_scores=scores.wanted)


def _row_groups_of(plan: Plan, sorted_ids: Indices) -> list[RowGroup]:
    first_ids = np.array(plan.first_ids)
    shard_numbers = np.searchsorted(first_ids, sorted_ids, "right") - 1
    group_numbers = (sorted_ids - first_ids[shard_numbers]) // plan.store.manifest.group_packs
    distinct = dict.fromkeys(zip(shard_numbers.tolist(), group_numbers.tolist(), strict=True))
    return [RowGroup(plan.shards[shard], plan.first_ids[shard], number) for shard, number in distinct]


def part_of(fetch: Fetch, reader: int, readers: int) -> Fetch:
    """Return the fetch with only the row groups that one of several readers is to read."""
    count = len(fetch.groups)
    part = slice(count * reader // readers, count * (reader + 1) // readers)
    if fetch.score_files is None:
        return replace(fetch, groups=fetch.groups[part])
    return replace(fetch, groups=fetch.groups[part], score_files=fetch.score_files[part])


def read_groups(fetch: Fetch) -> pa.Table:
    """Read all the packs in a fetch's row groups, with their scores if it names any."""

    def read_one_shard(groups: list[RowGroup]) -> pa.Table:
        return read_shard(fetch.store, groups[0].shard, [group.number for group in groups])

    groups_by_shard = [list(groups) for _, groups in groupby(fetch.groups, key=lambda group: group.shard_first_id)]
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        tables = list(pool.map(read_one_shard, groups_by_shard))
    if sum(map(len, tables)) != len(pack_ids(fetch)):
        raise wrong_manifest(
            fetch.store, f"{fetch.group_packs} packs in a row group, and its shards have another number"
        )
    packs = concat_pack_tables(tables) if tables else SCHEMA.empty_table()
    if fetch.score_files and fetch.wanted_scores:
        return with_score_columns(packs, fetch.score_files, fetch.wanted_scores)
    return packs


def read_pickled(row: pa.Table) -> pa.Table:
    """Run `read_groups` on the pickled fetch in a table's one row. This is a Ray Data task, which needs no torch.

    A failure comes back as a row with the column `error`, since Ray would wrap an exception in tracebacks.
    """
    try:
        return read_groups(pickle.loads(row["fetch"][0].as_py()))
    except RaysftError as error:
        return pa.table({"error": [str(error)]})


def pack_ids(fetch: Fetch) -> Indices:
    """Return the id of each pack that `read_groups` gives."""
    ids = [np.empty(0, np.int64)]
    for group in fetch.groups:
        start = group.number * fetch.group_packs
        stop = min(start + fetch.group_packs, group.shard.packs)
        ids.append(group.shard_first_id + np.arange(start, stop))
    return np.concatenate(ids)


def take_rows(table: pa.Table, rows: Indices) -> pa.Table:
    """Return some rows of a table. This copies whole rows, where Arrow's `Table.take` visits every token."""
    if not len(rows):
        return table.schema.empty_table()
    chunks = table.to_batches()
    chunk_starts = np.cumsum([0, *(chunk.num_rows for chunk in chunks)])
    chunk_numbers = np.searchsorted(chunk_starts, rows, "right") - 1
    offsets = rows - chunk_starts[chunk_numbers]
    places = zip(chunk_numbers.tolist(), offsets.tolist(), strict=True)
    return pa.table(pa.concat_batches([chunks[number].slice(offset, 1) for number, offset in places]))


def rank_packs(plan: Plan, steps: range, world_size: int, uneven: bool = False) -> Iterator[list[list[int]]]:
    """Yield, for each step, the pack ids of each rank. With several ranks, the packs are read to measure their work."""
    check_divides(plan.global_batch, world_size, uneven=uneven)
    for fetch_steps in plan.fetches(steps):
        if world_size == 1:
            for ids in plan.steps(fetch_steps):
                yield [ids.tolist()]
            continue
        fetch = fetch_of(plan, fetch_steps)
        measures = measure(read_groups(fetch), pack_ids(fetch))
        for step, ids in zip(fetch_steps, fetch.steps, strict=True):
            ranks = deal_steps(step, [ids], measures, world_size, plan.global_batch)["rank"].to_numpy()
            yield [ids[ranks == rank].tolist() for rank in range(world_size)]
