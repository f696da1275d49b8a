"""Excerpts: runs of whole records of one file, as bytes that can travel to another task."""

import codecs
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import orjson
from xxhash import xxh3_128_digest

from raysft.errors import RaysftError, Reject, Skip, unexpected
from raysft.reading.decode import decode_leniently, from_json, too_large
from raysft.recipe.reading import Limits

HEAD_ROWS = 32
"""How many of a file's first records decide its format."""

_OPENING_BRACE = ord("{")

NumberedRow = tuple[int, Any]
"""A record's line, and its JSON value or a Reject."""


class GatheredRows(list[Any]):
    """The `rows` of a gathered record, which know where they came from."""

    def __init__(self, placed: Iterable[Sequence[Any]] = ()) -> None:
        """Takes the file, the line and the value of each."""
        placed = list(placed)
        super().__init__(row for _, _, row in placed)
        self.places: list[tuple[str, int]] = [(file, line) for file, line, _ in placed]


def rows_within(row: Any) -> GatheredRows | None:
    """The rows of a record that raysft has gathered. None for any other row."""
    rows = row.get("rows") if type(row) is dict else None
    return rows if isinstance(rows, GatheredRows) else None


@dataclass(frozen=True)
class Excerpt:
    name: str
    kind: Literal["lines", "arrow", "refusal", "trees", "numbered"]
    """`data` is a JSON value a line, an Arrow stream, one reason and detail, or a gathered tree or group a line."""
    data: bytes
    first_line: int
    head: bytes | None = None
    """An outline of the file's first records, where they lie in another excerpt."""
    pickled: bytes | None = None
    """A Dataset's rows, in place of `data`."""
    numbered: bytes | None = None
    """Pickled rows with their lines, in place of `data`, which is then their checksum."""


def refused(name: str, line: int, refusal: Reject) -> Excerpt:
    return Excerpt(name, "refusal", orjson.dumps([isinstance(refusal, Skip), refusal.reason, refusal.detail]), line)


def with_rows(excerpt: Excerpt, rows: Iterable[NumberedRow]) -> Excerpt:
    """An excerpt of the same file that holds these rows. Its `data` changes whenever they do, unlike their pickle."""
    held = [(line, _portable(row)) for line, row in rows]
    told = [(line, (type(row).__name__, str(row)) if isinstance(row, Reject) else row) for line, row in held]
    kind = "trees" if excerpt.kind == "trees" else "numbered"
    return Excerpt(excerpt.name, kind, xxh3_128_digest(ascii(told).encode()), 0, numbered=pickle.dumps(held))  # type: ignore[arg-type]


def _portable(row: Any) -> Any:
    try:
        orjson.dumps(row)  # the quick way to see that it is shallow
    except orjson.JSONEncodeError:
        try:
            pickle.dumps([[row]])
        except RecursionError as error:
            return unexpected(error)
    return row


def too_large_unpacked(name: str, limits: Limits, remedy: str) -> RaysftError:
    return RaysftError(
        f"{name} unpacks to more than {limits.unpacked_bytes:,} bytes. {remedy}, or raise `limits.unpacked_bytes`."
    )


def rows_of(excerpt: Excerpt, limits: Limits) -> Iterator[NumberedRow]:
    return ((line, decoded(row, limits)) for line, row in raw_rows_of(excerpt, limits))


def decoded(row: Any, limits: Limits) -> Any:
    """The value of a row that `raw_rows_of` gave, or its Reject."""
    if type(row) is not memoryview:
        return row
    try:
        return from_json(row)
    except orjson.JSONDecodeError as error:
        return decode_leniently(bytes(row), error, limits.depth)


def raw_rows_of(excerpt: Excerpt, limits: Limits) -> Iterator[NumberedRow]:
    """The rows, of which a line of JSON is still a view of its bytes."""
    if excerpt.numbered is not None:
        return iter(pickle.loads(excerpt.numbered))
    if excerpt.pickled is not None:
        return enumerate(pickle.loads(excerpt.pickled), excerpt.first_line)
    if excerpt.kind == "lines":
        return _lines(excerpt, limits)
    if excerpt.kind == "refusal":
        skipped, reason, detail = orjson.loads(excerpt.data)
        return iter([(excerpt.first_line, (Skip if skipped else Reject)(reason, detail))])
    if excerpt.kind in ("trees", "numbered"):
        return (_gathered(line, excerpt.kind) for line in excerpt.data.split(b"\n"))
    from raysft.reading.arrow_rows import arrow_rows

    return enumerate(arrow_rows(excerpt.data, limits), excerpt.first_line)


def _lines(excerpt: Excerpt, limits: Limits) -> Iterator[NumberedRow]:
    data, most = excerpt.data, limits.record_bytes
    find, view, start, line, stop = data.find, memoryview(data), 0, excerpt.first_line, len(data)
    while start < stop:
        end = find(b"\n", start)
        if end < 0:
            end = stop
        if end - start > most:
            yield line, too_large(limits)
        elif data[start] == _OPENING_BRACE or data[start:end].removeprefix(codecs.BOM_UTF8).strip(b" \t\r\x1a"):
            yield line, view[start:end]
        start, line = end + 1, line + 1


def _gathered(data: bytes, kind: str) -> NumberedRow:
    """Takes `[line, rows]`, or a refusal in place of the rows."""
    line, rows = from_json(data)
    if isinstance(rows, dict):
        return line, (Skip if "skipped" in rows else Reject)(rows["reason"], rows["detail"])
    return line, _tree(rows) if kind == "trees" else {"rows": GatheredRows(rows)}


def _tree(rows: list[list[Any]]) -> dict[str, Any]:
    """Nest the rows of one tree, which come as `[where, id, parent id, row]`, in file order."""
    by_id = {key: row | {"where": where, "replies": []} for where, key, _, row in rows}
    for _, key, parent, _ in rows:
        if parent is not None:
            by_id[parent]["replies"].append(by_id[key])
    root = next(by_id[key] for _, key, parent, _ in rows if parent is None)
    return {"message_tree_id": root.get("message_tree_id") or root["message_id"], "prompt": root}


def outline(excerpt: Excerpt, limits: Limits) -> bytes:
    """Enough of an excerpt's first records to tell their format."""
    rows = [row for _, row in islice(rows_of(excerpt, limits), HEAD_ROWS) if not isinstance(row, Reject)]
    return orjson.dumps([_outline(row, 3) for row in rows])


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, dict):
        return {str(key): _outline(inner, depth - 1) for key, inner in islice(value.items(), 200 if depth else 0)}
    if isinstance(value, list):
        return [_outline(inner, depth - 1) for inner in value[: 1 if depth else 0]]
    if isinstance(value, str):
        return value[:40]
    return value if isinstance(value, bool | None) else 0
