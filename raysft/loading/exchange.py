"""The ranks of a process group share the reading: each reads a part of a fetch, and they swap packs over gloo.

So the rate of reading grows with the number of ranks. The result is the rank tables that `shares.py` describes.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

from raysft.errors import RaysftError
from raysft.loading.dealing import Measures, deal_steps, measure
from raysft.loading.fetches import Fetch, fetch_of, pack_ids, part_of, take_rows
from raysft.loading.network import new_gloo_group
from raysft.loading.plan import Plan
from raysft.loading.prefetch import map_ahead
from raysft.loading.shares import ReadFetch, join_packs, rows_of_rank
from raysft.store.scores import Scores
from raysft.store.shards import concat_pack_tables


class _ReadPart(NamedTuple):
    """What this rank has read of a fetch."""

    fetch: Fetch
    packs: pa.Table
    """None if reading failed."""
    outcome: Measures | RaysftError
    """The packs' measures, or why reading failed. The other ranks are sent this."""


def exchanged_tables(
    plan: Plan, steps: range, read: ReadFetch, *, group: Any, context_parallel: int, scores: Scores | None
) -> Iterator[pa.Table]:
    """Yield this rank's table for each fetch. Every rank of `group` must iterate, at the same pace.

    Each `context_parallel` consecutive ranks get the same packs, which are read once.
    Only the reading is done ahead in a thread. The collectives run in the caller's, so a loop may stop at any step.
    """
    rank = dist.get_rank(group)
    world_size = dist.get_world_size(group)

    def read_part(fetch_steps: range) -> _ReadPart:
        fetch = part_of(fetch_of(plan, fetch_steps, scores), rank, world_size)
        try:
            packs = read(fetch)
        except RaysftError as error:  # every rank must hear of it, or the others would wait for this one
            return _ReadPart(fetch, None, error)
        return _ReadPart(fetch, packs, measure(packs, pack_ids(fetch)))

    parts = map_ahead(read_part, plan.fetches(steps), depth=1)
    return _exchange_parts(parts, group, context_parallel)


def _exchange_parts(parts: Iterator[_ReadPart], group: Any, context_parallel: int) -> Iterator[pa.Table]:
    gloo_group = _cached_gloo_group(group)
    rank = dist.get_rank(group)
    world_size = dist.get_world_size(group)
    for fetch, packs, outcome in parts:
        # Every rank learns the measures of all the packs, and so deals them in the same way.
        measures_by_rank = _gather_measures(outcome, world_size, gloo_group)
        measures = Measures.join(measures_by_rank)
        dealt = deal_steps(fetch.first_step, fetch.steps, measures, world_size // context_parallel, fetch.global_batch)
        dealt_by_rank = [rows_of_rank(dealt, other // context_parallel) for other in range(world_size)]
        ids_by_rank = [np.unique(rows["pack_id"].to_numpy()) for rows in dealt_by_rank]

        ids_read_here = measures_by_rank[rank].ids
        outgoing = [_serialize(take_rows(packs, np.flatnonzero(np.isin(ids_read_here, ids)))) for ids in ids_by_rank]
        received = _all_to_all(outgoing, gloo_group)
        # An empty table may lack columns that the others have, so one is used only if all are empty.
        filled = [table for table in received if len(table)]
        yield join_packs(dealt_by_rank[rank], concat_pack_tables(filled or received[:1]), ids_by_rank[rank])


@lru_cache(maxsize=4)
def _cached_gloo_group(group: Any) -> Any:
    return new_gloo_group(group)


def _gather_measures(outcome: Measures | RaysftError, world_size: int, group: Any) -> list[Measures]:
    """Return the measures of what each rank has read. If reading failed on any rank, raise its error on all."""
    outcomes: list[Any] = [None] * world_size
    dist.all_gather_object(outcomes, outcome, group)
    for rank_outcome in outcomes:
        if isinstance(rank_outcome, RaysftError):
            raise rank_outcome
    return outcomes


def _serialize(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _all_to_all(buffers: list[pa.Buffer], group: Any) -> list[pa.Table]:
    """Send buffer r to rank r, and return the table that each rank has sent to this one."""
    outgoing_sizes = [buffer.size for buffer in buffers]
    size_tensor = torch.empty(len(buffers), dtype=torch.int64)
    dist.all_to_all_single(size_tensor, torch.tensor(outgoing_sizes), group=group)
    incoming_sizes = size_tensor.tolist()

    outgoing = torch.from_numpy(np.concatenate([np.frombuffer(buffer, np.uint8) for buffer in buffers]))
    incoming = torch.empty(sum(incoming_sizes), dtype=torch.uint8)
    dist.all_to_all_single(incoming, outgoing, incoming_sizes, outgoing_sizes, group=group)
    return [pa.ipc.open_stream(pa.py_buffer(part.numpy())).read_all() for part in incoming.split(incoming_sizes)]
