"""An excerpt is a run of whole rows of one file, as bytes that can travel to another task.

The containers make excerpts, and `rows_of` gives their rows back. A row that cannot be read is a Reject in its place.
An excerpt's head is an outline of its file's first rows, from which a task can tell the format without reading them.
"""

import codecs
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import orjson
from xxhash import xxh3_128_digest

from raysft.errors import Reject, Skip, unexpected
from raysft.reading.decode import decode_leniently, from_json
from raysft.reading.refusals import too_large
from raysft.recipe.reading import Limits

HEAD_ROWS = 32
"""This many of a file's first rows decide its format."""

_OPENING_BRACE = ord("{")
_OUTLINE_DEPTH = 3
_OUTLINE_KEYS = 200
_OUTLINE_CHARACTERS = 40

NumberedRow = tuple[int, Any]
"""This is a row's line, and its JSON value or a Reject. It is a plain tuple because one is made for every row."""

ExcerptKind = Literal["lines", "arrow", "refusal", "trees", "numbered"]


@dataclass(frozen=True)
class Excerpt:
    name: str
    """This is the name of the file."""
    kind: ExcerptKind
    """The kind says what `data` holds. Its spelling is part of a split's digest.

    lines: a JSON value on each line.
    arrow: an Arrow stream.
    refusal: the reason and the detail of one row that cannot be read.
    trees: a gathered OpenAssistant tree on each line, with its own line number.
    numbered: any other gathered record on each line, with its own line number.
    """
    data: bytes
    first_line: int
    head: bytes | None = None
    """This is the outline of the file's first rows. It is None where the excerpt's own rows tell the format."""
    pickled: bytes | None = None
    """Rows that came from Python travel here, as a pickled iterable of NumberedRow. `data` is then not parsed."""


class Cut(NamedTuple):
    """A cut is an excerpt, with the fraction of the input that had been read when it was cut off."""

    excerpt: Excerpt
    progress: float


class GatheredRows(list[Any]):
    """These are the `rows` of a gathered record. `places` has the file and the line of each."""

    def __init__(self, placed: Iterable[Sequence[Any]] = ()) -> None:
        """Take a file, a line and a value for each row."""
        placed = list(placed)
        super().__init__(row for _, _, row in placed)
        self.places: list[tuple[str, int]] = [(file, line) for file, line, _ in placed]


def rows_within(row: Any) -> GatheredRows | None:
    """Return the rows of a record that raysft has gathered, or None for any other row."""
    if type(row) is not dict:
        return None
    rows = row.get("rows")
    return rows if isinstance(rows, GatheredRows) else None


def refusal_excerpt(name: str, line: int, refusal: Reject) -> Excerpt:
    return Excerpt(name, "refusal", orjson.dumps([isinstance(refusal, Skip), refusal.reason, refusal.detail]), line)


def with_rows(excerpt: Excerpt, rows: Iterable[NumberedRow]) -> Excerpt:
    """Return an excerpt of the same file that holds these rows.

    Its `data` is a checksum of their values, for the split's digest. Equal rows can have different pickles.
    """
    numbered_rows = [(line, _picklable(row)) for line, row in rows]
    hashed_rows = [
        (line, (type(row).__name__, str(row)) if isinstance(row, Reject) else row) for line, row in numbered_rows
    ]
    checksum = xxh3_128_digest(ascii(hashed_rows).encode())
    kind: ExcerptKind = "trees" if excerpt.kind == "trees" else "numbered"
    return Excerpt(excerpt.name, kind, checksum, first_line=0, pickled=pickle.dumps(numbered_rows))


def _picklable(row: Any) -> Any:
    """Return the row, or a Reject if it nests too deep to be pickled."""
    try:
        orjson.dumps(row)  # the quick way to see that it is shallow
    except orjson.JSONEncodeError:
        try:
            pickle.dumps([[row]])
        except RecursionError as error:
            return unexpected(error)
    return row


def rows_of(excerpt: Excerpt, limits: Limits) -> Iterator[NumberedRow]:
    return ((line, decode_row(row, limits)) for line, row in raw_rows_of(excerpt, limits))


def edited_rows_of(
    excerpt: Excerpt, limits: Limits, edit: Callable[[str, Iterator[NumberedRow]], Iterator[NumberedRow]] | None
) -> Iterator[NumberedRow]:
    """Return the rows after `edit`, which applies a source's `transform` or `where`. With no edit, they are as read."""
    rows = rows_of(excerpt, limits)
    return edit(excerpt.name, rows) if edit else rows


def first_rows(excerpts: Iterable[Excerpt], limits: Limits, max_bytes: int | None = None) -> Iterator[Any]:
    """Yield the rows of some excerpts for a look at them. Nothing is read or decoded until it is asked for.

    It stops after the excerpt that goes past `max_bytes`.
    """
    bytes_read = 0
    for excerpt in excerpts:
        for _, row in rows_of(excerpt, limits):
            yield row
        bytes_read += len(excerpt.data)
        if max_bytes is not None and bytes_read > max_bytes:
            return


def decode_row(row: Any, limits: Limits) -> Any:
    """Return the value of a row that `raw_rows_of` gave, or its Reject."""
    if type(row) is not memoryview:
        return row
    try:
        return from_json(row)
    except orjson.JSONDecodeError as error:
        return decode_leniently(bytes(row), error, limits.depth)


def raw_rows_of(excerpt: Excerpt, limits: Limits) -> Iterator[NumberedRow]:
    """Return the rows as `rows_of` does, but leave each line of JSON as a memoryview of its bytes."""
    if excerpt.pickled is not None:
        return iter(pickle.loads(excerpt.pickled))
    if excerpt.kind == "lines":
        return _json_lines(excerpt, limits)
    if excerpt.kind == "refusal":
        is_skip, reason, detail = orjson.loads(excerpt.data)
        refusal = Skip(reason, detail) if is_skip else Reject(reason, detail)
        return iter([(excerpt.first_line, refusal)])
    if excerpt.kind in ("trees", "numbered"):
        return (_gathered_record(line, excerpt.kind) for line in excerpt.data.split(b"\n"))
    from raysft.reading.arrow_rows import arrow_rows

    return enumerate(arrow_rows(excerpt.data, limits), excerpt.first_line)


def _json_lines(excerpt: Excerpt, limits: Limits) -> Iterator[NumberedRow]:
    """Yield each line that is not blank. The loop runs for every row, so it reads only local names."""
    data = excerpt.data
    find = data.find
    view = memoryview(data)
    size = len(data)
    max_bytes = limits.record_bytes
    line = excerpt.first_line
    start = 0
    while start < size:
        end = find(b"\n", start)
        if end < 0:
            end = size
        if end - start > max_bytes:
            yield line, too_large(limits)
        elif data[start] == _OPENING_BRACE or data[start:end].removeprefix(codecs.BOM_UTF8).strip(b" \t\r\x1a"):
            yield line, view[start:end]
        start = end + 1
        line += 1


def _gathered_record(data: bytes, kind: ExcerptKind) -> NumberedRow:
    """Decode `[line, rows]`. A record that was refused has an object with its reason in place of the rows."""
    line, rows = from_json(data)
    if isinstance(rows, dict):
        refusal_class = Skip if "skipped" in rows else Reject
        return line, refusal_class(rows["reason"], rows["detail"])
    if kind == "trees":
        return line, _nest_tree(rows)
    return line, {"rows": GatheredRows(rows)}


def _nest_tree(rows: list[list[Any]]) -> dict[str, Any]:
    """Nest the rows of one tree, which come as `[where, id, parent id, row]`, in file order."""
    messages = {message_id: row | {"where": where, "replies": []} for where, message_id, _, row in rows}
    for _, message_id, parent_id, _ in rows:
        if parent_id is not None:
            messages[parent_id]["replies"].append(messages[message_id])
    root = next(messages[message_id] for _, message_id, parent_id, _ in rows if parent_id is None)
    return {"message_tree_id": root.get("message_tree_id") or root["message_id"], "prompt": root}


def outline_head(rows: Iterable[Any]) -> bytes:
    """Return the head of a file that starts with these rows. It keeps just enough of each to tell the format."""
    readable = [row for row in islice(rows, HEAD_ROWS) if not isinstance(row, Reject)]
    return orjson.dumps([_outline(row, _OUTLINE_DEPTH) for row in readable])


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, dict):
        if not depth:
            return {}
        return {str(key): _outline(inner, depth - 1) for key, inner in islice(value.items(), _OUTLINE_KEYS)}
    if isinstance(value, list):
        if not depth:
            return []
        return [_outline(inner, depth - 1) for inner in value[:1]]
    if isinstance(value, str):
        return value[:_OUTLINE_CHARACTERS]
    if isinstance(value, bool | None):
        return value
    return 0
