"""Parquet and Arrow, cut into excerpts."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from raysft.errors import RaysftError
from raysft.reading.excerpts import Excerpt

_BATCH_ROWS = 256


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = str(error).strip().splitlines()[0]
        raise RaysftError(f"{name}: the file is cut off or damaged ({cause}). Copy or download it again.") from None


def row_groups(name: str, raw: pa.NativeFile) -> list[tuple[int, int]]:
    """The rows and the uncompressed bytes of each."""
    with _named(name):
        metadata = pq.ParquetFile(raw).metadata
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


def cut_parquet(
    name: str, raw: pa.NativeFile, size: int, groups: range | None = None, line: int = 1
) -> Iterator[tuple[Excerpt, float]]:
    """Each excerpt, with the share of the rows that are read by then."""
    with _named(name):
        file = pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        chosen = range(file.num_row_groups) if groups is None else groups
        total = sum(file.metadata.row_group(group).num_rows for group in chosen)
        batches = file.iter_batches(_BATCH_ROWS, list(chosen), use_threads=False) if total else ()
        for excerpt, rows in _cut(name, batches, size, line):
            yield excerpt, rows / total


def cut_arrow(name: str, raw: pa.NativeFile, size: int) -> Iterator[tuple[Excerpt, float]]:
    with _named(name):
        raw.seek(0)
        if raw.read(6) == b"ARROW1":
            file = pa.ipc.open_file(raw)
            batches = map(file.get_batch, range(file.num_record_batches))
            total = file.count_rows()
            yield from ((excerpt, rows / total) for excerpt, rows in _cut(name, batches, size, 1))
            return
        # A stream that is cut between two batches reads without an error.
        if raw.read_at(8, max(0, raw.size() - 8)) != b"\xff\xff\xff\xff\0\0\0\0":
            raise OSError("the Arrow stream has no end mark")
        raw.seek(0)
        yield from ((excerpt, raw.tell() / raw.size()) for excerpt, _ in _cut(name, pa.ipc.open_stream(raw), size, 1))


def _cut(name: str, batches: Iterable[pa.RecordBatch], size: int, line: int) -> Iterator[tuple[Excerpt, int]]:
    held: list[pa.RecordBatch] = []
    held_bytes = done = rows = 0
    for batch in batches:
        step = max(1, size // 4 * len(batch) // max(1, batch.nbytes))
        for start in range(0, len(batch), step):
            held.append(batch.slice(start, step))
            held_bytes += held[-1].nbytes
            rows += len(held[-1])
            if held_bytes >= size:
                yield Excerpt(name, "arrow", _serialized(held), line + done), rows
                held, held_bytes, done = [], 0, rows
    if held:
        yield Excerpt(name, "arrow", _serialized(held), line + done), rows


def _serialized(batches: list[pa.RecordBatch]) -> bytes:
    sink = io.BytesIO()  # it gives its bytes with no copy
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue()
