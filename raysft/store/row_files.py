"""Write rows as Parquet or JSON lines, for `raysft export`, `raysft convert` and `raysft score`."""

import gzip
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import IO, Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from raysft import files

_ROW_GROUP_ROWS = 2_000
_JSON_LINES_NAME = re.compile(r"\.(jsonl|ndjson)(\.(gz|gzip|zst|zstd))?$", re.IGNORECASE)


def write_rows(to: str, rows: Iterable[dict[str, Any]], schema: pa.Schema) -> int:
    """Write the rows in the format that the extension of `to` names, and return their number.

    Parquet gets this schema. Anything else is JSON lines: plain, `.gz` or `.zst`, or on stdout if `to` is `-`.
    """
    with ExitStack() as stack:
        file: Any = sys.stdout.buffer
        if to != "-":
            file = stack.enter_context(files.open_write(files.locate(to)))
        if is_parquet(to):
            return _write_parquet(file, iter(rows), schema)
        if extension_of(to) in (".gz", ".gzip"):
            file = stack.enter_context(gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0))
        elif extension_of(to) in (".zst", ".zstd"):
            file = stack.enter_context(zstandard.open(file, "wb", closefd=False))
        return _write_json_lines(file, rows)


def _write_parquet(file: IO[bytes], rows: Iterator[dict[str, Any]], schema: pa.Schema) -> int:
    count = 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        storage_schema = pa.schema({field.name: _storage_type(field.type) for field in schema})
        while row_group := list(islice(rows, _ROW_GROUP_ROWS)):
            writer.write_table(pa.Table.from_pylist(row_group, storage_schema).cast(schema))
            count += len(row_group)
    return count


def _storage_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type with text in place of Arrow's JSON type, which pyarrow does not build from Python's values."""
    if pa.types.is_struct(arrow_type):
        return pa.struct({field.name: _storage_type(field.type) for field in arrow_type})
    if pa.types.is_list(arrow_type):
        return pa.list_(_storage_type(arrow_type.value_type))
    return getattr(arrow_type, "storage_type", arrow_type)


def _write_json_lines(file: IO[bytes], rows: Iterable[dict[str, Any]]) -> int:
    count = 0
    for row in rows:
        file.write(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))
        count += 1
    return count


def is_parquet(to: str) -> bool:
    return extension_of(to) in (".parquet", ".pq")


def is_json_lines(to: str) -> bool:
    """Return whether the name says JSON lines, plain or compressed."""
    return _JSON_LINES_NAME.search(_without_query(to)) is not None


def extension_of(to: str) -> str:
    return os.path.splitext(_without_query(to))[1].lower()


def _without_query(to: str) -> str:
    return to.partition("?")[0] if files.is_url(to) else to
