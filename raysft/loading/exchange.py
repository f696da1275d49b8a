"""Reading with no single reader: each rank reads a part of a fetch's row groups, and they swap packs over gloo."""

from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

from raysft.errors import RaysftError
from raysft.loading.dealing import Measures, deal_steps, measure
from raysft.loading.fetches import Fetch, ahead, fetch_of, of_rank, pack_ids, part_of, take, with_packs
from raysft.loading.network import new_gloo_group
from raysft.loading.plan import Plan
from raysft.ragged import Indices
from raysft.store.scores import Scores
from raysft.store.shards import concat_pack_tables

_Part = tuple[Fetch, pa.Table, Measures | RaysftError]


@lru_cache(maxsize=4)
def _host_group(group: Any) -> Any:
    return new_gloo_group(group)


def exchanged_tables(
    plan: Plan, steps: range, read: Callable[[Fetch], pa.Table], group: Any, sharing: int, scores: Scores | None
) -> Iterator[pa.Table]:
    """This rank's rows of each fetch. Every rank of the group must iterate, at the same pace.

    Each `sharing` consecutive ranks get the same rows, which are read once.
    Only reading is done ahead in a thread. The collectives run in the caller's, so a loop may stop at any step.
    """
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)

    def read_part(stretch: range) -> _Part:
        fetch = part_of(fetch_of(plan, stretch, scores), rank, world_size)
        try:
            table = read(fetch)
        except RaysftError as error:  # every rank must hear of it, or the others would wait for this one
            return fetch, None, error
        return fetch, table, measure(table, pack_ids(fetch))

    return _exchanged(plan, ahead(read_part, plan.fetches(steps), 1), group, sharing)


def _exchanged(plan: Plan, read: Iterator[_Part], ranks: Any, sharing: int) -> Iterator[pa.Table]:
    group, rank, world_size = _host_group(ranks), dist.get_rank(ranks), dist.get_world_size(ranks)
    for fetch, table, own in read:
        parts: list[Any] = [None] * world_size
        dist.all_gather_object(parts, own, group)
        for part in parts:
            if isinstance(part, RaysftError):
                raise part
        measures = Measures(*map(np.concatenate, zip(*map(astuple, parts), strict=True)))
        dealt = deal_steps(fetch.first_step, fetch.steps, measures, world_size // sharing, plan.global_batch)
        wanted = [np.unique(of_rank(dealt, other // sharing)["pack_id"].to_numpy()) for other in range(world_size)]
        received = _swap([_serialized(table, parts[rank].ids, ids) for ids in wanted], group)
        packs = concat_pack_tables([one for one in received if one] or received[:1])
        yield with_packs(of_rank(dealt, rank // sharing), packs, wanted[rank])


def _serialized(table: pa.Table, held: Indices, wanted: Indices) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(take(table, np.flatnonzero(np.isin(held, wanted))))
    return sink.getvalue()


def _swap(buffers: list[pa.Buffer], group: Any) -> list[pa.Table]:
    sent = [buffer.size for buffer in buffers]
    sizes = torch.empty(len(sent), dtype=torch.int64)
    dist.all_to_all_single(sizes, torch.tensor(sent), group=group)
    outgoing = torch.from_numpy(np.concatenate([np.frombuffer(buffer, np.uint8) for buffer in buffers]))
    incoming = torch.empty(int(sizes.sum()), dtype=torch.uint8)
    dist.all_to_all_single(incoming, outgoing, sizes.tolist(), sent, group=group)
    return [pa.ipc.open_stream(pa.py_buffer(part.numpy())).read_all() for part in incoming.split(sizes.tolist())]
