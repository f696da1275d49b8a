"""This module cuts Parquet and Arrow files into excerpts, each of which is an Arrow stream."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raysft.errors import RaysftError
from raysft.reading.excerpts import Cut, Excerpt

_BATCH_ROWS = 256
_STREAM_END_MARK = b"\xff\xff\xff\xff\0\0\0\0"


class _CountedExcerpt(NamedTuple):
    excerpt: Excerpt
    rows_read: int


@contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = str(error).strip().splitlines()[0]
        raise RaysftError(f"{name}: the file is cut off or damaged ({cause}). Copy or download it again.") from None


def read_row_groups(name: str, raw: pa.NativeFile) -> list[pq.RowGroupMetaData]:
    with _explaining_damage(name):
        metadata = pq.ParquetFile(raw).metadata
    return [metadata.row_group(index) for index in range(metadata.num_row_groups)]


def cut_parquet(
    name: str, raw: pa.NativeFile, size: int, row_groups: range | None = None, first_line: int = 1
) -> Iterator[Cut]:
    """Cut some row groups of a Parquet file into excerpts. By default, cut all of them."""
    with _explaining_damage(name):
        file = pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        if row_groups is None:
            row_groups = range(file.num_row_groups)
        total_rows = sum(file.metadata.row_group(index).num_rows for index in row_groups)
        if not total_rows:
            return
        batches = file.iter_batches(_BATCH_ROWS, list(row_groups), use_threads=False)
        for excerpt, rows_read in _cut_batches(name, batches, size, first_line):
            yield Cut(excerpt, rows_read / total_rows)


def cut_arrow(name: str, raw: pa.NativeFile, size: int) -> Iterator[Cut]:
    """Cut an Arrow file or an Arrow stream into excerpts."""
    with _explaining_damage(name):
        raw.seek(0)
        if raw.read(6) == b"ARROW1":
            file = pa.ipc.open_file(raw)
            batches = map(file.get_batch, range(file.num_record_batches))
            total_rows = file.count_rows()
            for excerpt, rows_read in _cut_batches(name, batches, size):
                yield Cut(excerpt, rows_read / total_rows)
            return
        # A stream that is cut off between two batches reads without an error.
        if raw.read_at(8, max(0, raw.size() - 8)) != _STREAM_END_MARK:
            raise OSError("the Arrow stream has no end mark")
        raw.seek(0)
        for excerpt, _ in _cut_batches(name, pa.ipc.open_stream(raw), size):
            yield Cut(excerpt, raw.tell() / raw.size())


def _cut_batches(
    name: str, batches: Iterable[pa.RecordBatch], size: int, first_line: int = 1
) -> Iterator[_CountedExcerpt]:
    """Yield excerpts, each of which ends with the slice of rows that takes it to `size` bytes."""
    slices: list[pa.RecordBatch] = []
    total_bytes = 0
    rows_read = 0
    line = first_line
    for batch_slice in _slice_batches(batches, size // 4):
        slices.append(batch_slice)
        total_bytes += batch_slice.nbytes
        rows_read += len(batch_slice)
        if total_bytes >= size:
            yield _CountedExcerpt(Excerpt(name, "arrow", _serialize(slices), line), rows_read)
            slices = []
            total_bytes = 0
            line = first_line + rows_read
    if slices:
        yield _CountedExcerpt(Excerpt(name, "arrow", _serialize(slices), line), rows_read)


def _slice_batches(batches: Iterable[pa.RecordBatch], slice_bytes: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        slice_rows = max(1, slice_bytes * len(batch) // max(1, batch.nbytes))
        for start in range(0, len(batch), slice_rows):
            yield batch.slice(start, slice_rows)


def _serialize(batches: list[pa.RecordBatch]) -> bytes:
    sink = io.BytesIO()  # it gives its bytes with no copy
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue()
