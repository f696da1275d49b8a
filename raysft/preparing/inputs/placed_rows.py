"""A placed row is one that `raysft.read` gives: a `record`, with the `source` and the `line` that it came from.

This module cuts such rows into excerpts when they come back as a source, so that each keeps its file and its line.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import orjson

from raysft.curation.where import parsed_where
from raysft.errors import Reject
from raysft.preparing.inputs.row_json import encode_row
from raysft.reading.containers.rows import PlacedJson, cut_placed_rows
from raysft.reading.decode import from_json
from raysft.reading.excerpts import Excerpt
from raysft.recipe.source import Source

UNREADABLE = "raysft_unreadable"
"""For a line that it cannot read, `read` gives a record with only this key, which holds `reason` and `detail`."""
_PLACED_COLUMNS = frozenset(["source", "line", "record"])


def is_placed(row: Any) -> bool:
    return isinstance(row, dict) and row.keys() >= _PLACED_COLUMNS


def placed_excerpts(rows: Iterable[Any], source: Source, size: int) -> Iterator[Excerpt]:
    """Cut placed rows into excerpts. A column that the user added and `where` reads becomes a key of the record."""
    where_columns: set[str] = set()
    if source.where:
        where_columns = {path[0] for path in parsed_where(source.where).paths} - _PLACED_COLUMNS
    source_name = source.name
    return cut_placed_rows((_unpack(row, source_name, where_columns) for row in rows), size)


def _unpack(row: Any, source_name: str, where_columns: Collection[str]) -> PlacedJson:
    """Return a row's file, its line and its record as JSON. A row that has lost its place goes by `source_name`."""
    if isinstance(row, Reject):
        return source_name, 0, row
    if not (is_placed(row) and isinstance(row["source"], str) and isinstance(row["line"], int) and row["record"]):
        detail = "its `source`, `line` or `record` is lost. Pass those columns on as they are."
        return source_name, 0, Reject("invalid_row", detail)
    file = row["source"]
    line = row["line"]
    record = row["record"]
    added_keys = {column: row[column] for column in where_columns if column in row}
    if isinstance(record, str):
        if not added_keys and UNREADABLE not in record[:32]:  # the usual case, which needs no parsing
            return file, line, record.replace("\n", " ").encode(errors="surrogatepass")
        try:
            record = from_json(record)
        except orjson.JSONDecodeError as error:
            return file, line, Reject("invalid_json", f"its `record` is not JSON: {error}. Write it with json.dumps.")
    if isinstance(record, dict):
        if UNREADABLE in record:
            return file, line, Reject(**record[UNREADABLE])
        record = record | added_keys
    data, plain = encode_row(record)
    if isinstance(plain, Reject):
        return file, line, plain
    return file, line, data
