"""A source's `scores`: the table that `raysft score --to` wrote, whose columns `where` reads beside a row's keys."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from raysft import files
from raysft.curation.where import Where
from raysft.errors import RaysftError
from raysft.reading.listing import InputFile
from raysft.types import Entry

CHECKSUMS = b"raysft.files"
"""Under this key, the table's metadata holds the checksum of each file that was scored."""


def score_columns(table: str) -> set[str]:
    return set(_read_schema(table).names) - {"source", "line"}


def check_scored(table: str, inputs: Sequence[InputFile]) -> None:
    """Raise unless these very bytes were scored, since scores are looked up by file and line."""
    checksums = orjson.loads(_read_schema(table).metadata[CHECKSUMS])
    for file in inputs:
        if file.name not in checksums:
            cause = "is not among the files that were scored, by this name,"
        elif checksums[file.name] != files.file_checksum(file.location):
            cause = "has changed since it was scored"
        else:
            continue
        raise RaysftError(
            f"{file.name} {cause} for {files.redact(table)}. Prepare it without `scores` and `where`, and score that "
            "store again with --to."
        )


def _read_schema(table: str) -> pa.Schema:
    try:
        with files.open_read(table) as file:
            schema = pq.read_schema(file)
    except (OSError, pa.ArrowException):
        schema = pa.schema([])
    if CHECKSUMS not in (schema.metadata or {}):
        raise RaysftError(
            f"{files.redact(table)} is not a Parquet table of scores, and only those record which data was scored. "
            "Write one with `raysft score STORE --to FILE.parquet`, which reuses the store's scores."
        )
    return schema


def filter_with_scores(table: str, checksum: str, where: Where, entries: list[Entry]) -> list[Any]:
    """Apply `where` to rows that have their scores as further keys. A row that it keeps goes on without them."""
    scored_entries = []
    for entry in entries:
        row: Any = entry.record if isinstance(entry.record, dict) else {}
        scores = _scores_on_line(_scores_of_file(table, checksum, entry.source), entry.line)
        scored_entries.append(entry._replace(record=row | scores))
    results = []
    for entry, scored, result in zip(entries, scored_entries, where(scored_entries), strict=True):
        is_kept = result is scored.record
        results.append(entry.record if is_kept else result)
    return results


@lru_cache(maxsize=8)
def _scores_of_file(table: str, checksum: str, file_name: str) -> pa.Table:
    """Return one file's scores in the order of its lines. `checksum` only keeps the cache from going stale."""
    with files.open_read(table) as file:
        scores = pq.read_table(file, filters=[("source", "=", file_name)])
    return scores.drop_columns("source").sort_by("line").combine_chunks()


def _scores_on_line(scores: pa.Table, line: int) -> dict[str, Any]:
    index = int(scores["line"].to_numpy().searchsorted(line))
    if index == len(scores):
        return {}
    row: dict[str, Any] = scores.slice(index, 1).to_pylist()[0]
    if row.pop("line") != line:
        return {}
    return row
