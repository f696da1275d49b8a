"""Rows that come from Python as splits: a list, a pandas frame or a `datasets.Dataset`, and the rows of `read`."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import orjson

from raysft.curation.where import parsed_where
from raysft.errors import Reject
from raysft.images.places import as_json
from raysft.reading.containers.class_names import class_namer
from raysft.reading.containers.lines import cut_rows
from raysft.reading.decode import from_json
from raysft.reading.encode import as_written
from raysft.reading.excerpts import Excerpt, outline, refused, rows_of
from raysft.reading.gathering.kinds import Grouping, grouping_of
from raysft.reading.gathering.scored_rows import Gather
from raysft.reading.splits import Split, gathered_splits, splits_of
from raysft.reading.units import Unit
from raysft.recipe.reading import ReadOptions
from raysft.recipe.source import Source

PLACED_COLUMNS = frozenset(["source", "line", "record"])
"""A row with these is a record of a file, as `raysft.read` gives it."""
UNREADABLE = "raysft_unreadable"
"""The one key of the record that `read` gives for a line that it cannot read. It holds `reason` and `detail`."""
_LONGEST_GAP = 10_000


def memory_units(given: Any, source: Source, recipe: ReadOptions, gather: Gather | None = None) -> list[Unit]:
    """A unit for each split of a list, a pandas frame or a `datasets.Dataset`. It needs no Ray."""
    rows = iter(given.to_dict("records") if hasattr(given, "iloc") else given)
    if hasattr(given, "features") and given.features and (name := class_namer(given.features.arrow_schema)):
        rows = map(name, rows)
    if (first := next(rows, ...)) is ...:
        return []
    rows, size = chain([first], rows), recipe.split_bytes
    if is_placed(first):
        excerpts = list(placed_excerpts(rows, source, size))
    else:
        texts = (row if isinstance(row, Reject) else data for data, row in map(with_json, rows))
        excerpts = list(cut_rows(source.name, texts, size))
        head = outline(next((one for one in excerpts if one.kind != "refusal"), excerpts[0]), recipe.limits)
        excerpts = [replace(one, head=head) for one in excerpts]
    splits = splits_of(((one, 0.0) for one in excerpts), 0, size)
    sized = [replace(split, size=sum(len(one.data) for one in split.excerpts)) for split in splits]
    grouping = grouping_in(excerpts, source, recipe)
    if grouping or (gather and len(sized) > 1):
        read = [(excerpt, number / len(excerpts)) for number, excerpt in enumerate(excerpts, 1)]
        sized = list(gathered_splits(read, sum(split.size for split in sized), source, recipe, grouping, gather))
    return [Unit(source, (), split.size, kind="dataset", fetch=partial(_itself, split)) for split in sized]


def _itself(split: Split) -> Split:
    return split


def grouping_in(excerpts: Iterable[Excerpt], source: Source, recipe: ReadOptions) -> Grouping | None:
    """How to gather rows that open with those of these excerpts."""
    rows = (row for excerpt in excerpts for _, row in rows_of(excerpt, recipe.limits))
    grouping = grouping_of(rows, source, recipe)
    return None if grouping is None or grouping.needs_repeat else grouping


def with_json(row: Any) -> tuple[bytes, Any]:
    """A row's JSON and the row as plain values, or a Reject's detail and the Reject."""
    if isinstance(row, Reject):
        return row.detail.encode(), row
    try:
        return orjson.dumps(row), row
    except orjson.JSONEncodeError:  # it holds arrays, other Python objects, or numbers that orjson does not take
        row = _plain(row)
    try:
        return as_written(row), row
    except (TypeError, ValueError) as error:
        return with_json(Reject("invalid_row", f"a value is not JSON: {error}."))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    return value if isinstance(value, str | int | float | None) else as_json(value)


def is_placed(row: Any) -> bool:
    return isinstance(row, dict) and row.keys() >= PLACED_COLUMNS


def placed_excerpts(rows: Iterable[Any], source: Source, size: int) -> Iterator[Excerpt]:
    """Excerpts in which each record has its own file's name and line. Blank lines stand for the rows between."""
    columns = {path[0] for path in parsed_where(source.where).paths} - PLACED_COLUMNS if source.where else set()
    held: list[bytes] = []
    name, first, last, held_bytes = source.name, 0, 0, 0
    for row in rows:
        own, line, data = _placed(row, source.name, columns)
        follows = own == name and 0 < line - last <= _LONGEST_GAP and held_bytes < size
        if held and (isinstance(data, Reject) or not follows):
            yield Excerpt(name, "lines", b"".join(held), first)
            held, held_bytes = [], 0
        if isinstance(data, Reject):
            yield refused(own, line, data)
            continue
        if not held:
            name, first, last = own, line, line
        held += (b"\n" * (line - last), data)
        last, held_bytes = line, held_bytes + len(data)
    if held:
        yield Excerpt(name, "lines", b"".join(held), first)


def _placed(row: Any, fallback: str, columns: Collection[str]) -> tuple[str, int, bytes | Reject]:
    """A row's file, line and JSON. Those of `columns` that the row has become keys of its record."""
    if not (is_placed(row) and isinstance(row["source"], str) and isinstance(row["line"], int) and row["record"]):
        lost = Reject("invalid_row", "its `source`, `line` or `record` is lost. Pass those columns on as they are.")
        return fallback, 0, row if isinstance(row, Reject) else lost
    name, line, record = row["source"], row["line"], row["record"]
    added = {column: row[column] for column in columns if column in row}
    if isinstance(record, str):
        if not added and UNREADABLE not in record[:32]:
            return name, line, record.replace("\n", " ").encode(errors="surrogatepass")
        try:
            record = from_json(record)
        except orjson.JSONDecodeError as error:
            return name, line, Reject("invalid_json", f"its `record` is not JSON: {error}. Write it with json.dumps.")
    if isinstance(record, dict) and UNREADABLE in record:
        return name, line, Reject(**record[UNREADABLE])
    data, plain = with_json(record | added if isinstance(record, dict) else record)
    return name, line, plain if isinstance(plain, Reject) else data
