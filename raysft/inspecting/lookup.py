"""Searching a store by its small columns, without reading any token."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysft import files
from raysft.errors import RaysftError
from raysft.inspecting.places import Place
from raysft.store.manifest import Shard
from raysft.store.reader import Store
from raysft.types import Side

_READERS = 8


class Hit(NamedTuple):
    source: str
    line: int
    side: Side
    pack: int


def read_columns(store: Store, shards: Sequence[Shard], columns: list[str]) -> Iterator[pa.Table]:
    def read(shard: Shard) -> pa.Table:
        location = files.join(store.path, shard.file)
        try:
            with files.open_read(location) as file:
                return pq.ParquetFile(file, pre_buffer=True, page_checksum_verification=True).read(columns)
        except (OSError, pa.ArrowException) as error:
            message = f"cannot read {location}: {error}. `raysft verify {store.path}` checks the whole store."
            raise RaysftError(files.redact(message)) from None

    with ThreadPoolExecutor(_READERS) as pool:
        for start in range(0, len(shards), 4 * _READERS):
            yield from pool.map(read, shards[start : start + 4 * _READERS])


def with_first_ids(store: Store, side: Side) -> list[tuple[Shard, int]]:
    """A side's shards, each with the id of its first pack."""
    shards = store.shards(side)
    return list(zip(shards, accumulate((shard.packs for shard in shards), initial=0), strict=False))


def find_lines(store: Store, places: Sequence[Place]) -> set[Hit]:
    """The packs that hold a sample from any of the places."""
    hits: set[Hit] = set()
    shards = with_first_ids(store, "train") + with_first_ids(store, "eval")
    columns = ["samples.list.element.source", "samples.list.element.line"]
    tables = read_columns(store, [shard for shard, _ in shards], columns)
    for (shard, first), table in zip(shards, tables, strict=True):
        lists = table["samples"].combine_chunks()
        samples, rows = lists.flatten(), pc.list_parent_indices(lists).to_numpy()
        lines, sources = samples.field("line").to_numpy(), samples.field("source")
        for place in places:
            for at in ((lines >= place.first) & (lines <= place.last)).nonzero()[0]:
                if place.names(source := sources[at].as_py()):
                    hits.add(Hit(source, int(lines[at]), shard.side, first + int(rows[at])))
    return hits
