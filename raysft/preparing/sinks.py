"""A sink is the function that a run gives its packs to. It runs in the task that made them.

It takes the job, the source's name, the side, and one shard's worth of packs. What it returns goes back to the caller
of `process_split`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import pyarrow as pa

from raysft.preparing.plan import Job
from raysft.store.arrays import content_checksum
from raysft.store.manifest import Shard
from raysft.store.shards import group_packs
from raysft.store.writer import count_shard, write_shard
from raysft.types import Side

SinkOutput = TypeVar("SinkOutput")
Sink = Callable[[Job, str, Side, pa.Table], SinkOutput]


class ShardInMemory(NamedTuple):
    side: Side
    packs: pa.Table


def to_store(job: Job, source: str, side: Side, packs: pa.Table) -> Shard:
    """Write the packs as a shard, for `prepare`."""
    return write_shard(job.folder.location, packs, source, side, group_packs(job.recipe.pack_tokens))


def to_tally(job: Job, source: str, side: Side, packs: pa.Table) -> Shard:
    """Only count the packs, for `validate`."""
    return count_shard(packs, source, side)


def to_checksum(job: Job, source: str, side: Side, packs: pa.Table) -> Shard:
    """Count the packs and take their checksum, to compare them with those of an older store."""
    return replace(count_shard(packs, source, side), content=content_checksum(packs))


def to_dataset(job: Job, source: str, side: Side, packs: pa.Table) -> ShardInMemory:
    """Keep the packs, for `raysft.pipeline`."""
    return ShardInMemory(side, packs)
