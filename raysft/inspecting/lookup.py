"""Search a store by reading only the small columns of its shards, and none of its tokens."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysft import files
from raysft.errors import RaysftError
from raysft.inspecting.lines import LineRange
from raysft.store.manifest import Shard
from raysft.store.reader import Store
from raysft.types import Side

_READER_THREADS = 8
_SHARDS_IN_MEMORY = 4 * _READER_THREADS


class NumberedShard(NamedTuple):
    shard: Shard
    first_pack_id: int


class RecordInPack(NamedTuple):
    """This says that a pack holds a sample of the record on this line."""

    source: str
    line: int
    side: Side
    pack_id: int


def read_columns(store: Store, shards: Sequence[Shard], columns: list[str]) -> Iterator[pa.Table]:
    """Yield a table of these columns for each shard, in order."""

    def read(shard: Shard) -> pa.Table:
        location = files.join(store.path, shard.file)
        try:
            with files.open_read(location) as file:
                return pq.ParquetFile(file, pre_buffer=True, page_checksum_verification=True).read(columns)
        except (OSError, pa.ArrowException) as error:
            message = f"cannot read {location}: {error}. `raysft verify {store.path}` checks the whole store."
            raise RaysftError(files.redact(message)) from None

    with ThreadPoolExecutor(_READER_THREADS) as pool:
        for start in range(0, len(shards), _SHARDS_IN_MEMORY):
            yield from pool.map(read, shards[start : start + _SHARDS_IN_MEMORY])


def numbered_shards(store: Store, side: Side) -> list[NumberedShard]:
    shards = []
    first_pack_id = 0
    for shard in store.shards(side):
        shards.append(NumberedShard(shard, first_pack_id))
        first_pack_id += shard.packs
    return shards


def find_lines(
    store: Store, line_ranges: Sequence[LineRange], among: Sequence[Shard] | None = None
) -> set[RecordInPack]:
    """Return which packs hold the samples of the records on these lines. `among` limits the shards that are read."""
    shards = numbered_shards(store, "train") + numbered_shards(store, "eval")
    if among is not None:
        shards = [numbered for numbered in shards if numbered.shard in among]
    columns = ["samples.list.element.source", "samples.list.element.line"]
    tables = read_columns(store, [shard for shard, _ in shards], columns)
    hits = set()
    for (shard, first_pack_id), table in zip(shards, tables, strict=True):
        samples_by_pack = table["samples"].combine_chunks()
        row_of_sample = pc.list_parent_indices(samples_by_pack).to_numpy()
        samples = samples_by_pack.flatten()
        lines = samples.field("line").to_numpy()
        sources = samples.field("source")
        for line_range in line_ranges:
            is_in_range = (lines >= line_range.first) & (lines <= line_range.last)
            for index in is_in_range.nonzero()[0]:
                source = sources[index].as_py()
                if line_range.matches_file(source):
                    pack_id = first_pack_id + int(row_of_sample[index])
                    hits.add(RecordInPack(source, int(lines[index]), shard.side, pack_id))
    return hits
