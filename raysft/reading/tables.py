"""CSV and TSV: finding the header and the delimiter, and cutting the rows into excerpts of JSON."""

import csv
import io
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import orjson

from raysft.errors import RaysftError, Reject, Skip
from raysft.reading.decode import comment, not_utf8
from raysft.reading.excerpts import Excerpt, too_large
from raysft.reading.lines import cut_lines, cut_rows
from raysft.reading.spellings import Spellings
from raysft.reading.streams import BLOCK_BYTES
from raysft.recipe.reading import Limits

_DELIMITERS = ",\t;|"
_TITLE_LINES = 30


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: list[str]
    lines: int
    """The lines up to and including it."""
    padded: bool
    """A space follows each delimiter."""


def find_header(name: str, head: bytes, keys: Spellings) -> Header:
    """The first of the opening lines that names two known columns, or else the widest that names one."""
    lines = head.decode(errors="replace").split("\n")[:_TITLE_LINES]
    found = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            try:
                names = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            except csv.Error:
                continue
            known = [key for cell in names if (key := keys.known(cell))]
            padded = delimiter != "\t" and 0 < line.count(delimiter) == line.count(f"{delimiter} ")
            if known:
                rank = (-min(len(known), 2), -sum(map(bool, names)) if len(known) == 1 else 0, number, -len(names))
                found.append((rank, Header(delimiter, names, number, padded), known))
    if not found:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise RaysftError(
            f"{name}: it is not JSON, and no header row names a known column; it starts {first[:100]!r}. Add a header "
            "such as `prompt,completion`, or map yours in a --recipe, as in `field_names: {query: prompt}`."
        )
    _, header, known = min(found, key=lambda candidate: candidate[0])
    named = [cell for cell in header.names if keys.known(cell)]
    if twice := next((cell for cell in named if named.count(cell) > 1), None):
        raise RaysftError(f"{name}:{header.lines}: the column `{twice}` occurs twice. Rename or remove one.")
    return header


def cut_table(name: str, blocks: Iterator[bytes], header: Header, size: int, limits: Limits) -> Iterator[Excerpt]:
    return cut_rows(name, _rows(_text_lines(name, blocks, limits), header, limits), size)


_OVERSIZED = "\udc00\n"
"""Stands for a line over the limit. No bytes decode to it."""


def _text_lines(name: str, blocks: Iterator[bytes], limits: Limits) -> Iterator[str]:
    return chain.from_iterable(
        io.StringIO(excerpt.data.decode(errors="surrogateescape").replace("\r\n", "\n"), newline="\n")
        if excerpt.kind == "lines"
        else [_OVERSIZED]
        for excerpt in cut_lines(name, blocks, BLOCK_BYTES, limits)
    )


def _rows(lines: Iterator[str], header: Header, limits: Limits) -> Iterator[bytes | Reject]:
    """After a row with a stray quote, reading starts again at its second line, so that it swallows no other row."""
    csv.field_size_limit(max(csv.field_size_limit(), min(limits.record_bytes, 2**31 - 1)))
    deque(islice(lines, header.lines), maxlen=0)
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True):
                if any(cell.strip() for cell in cells):
                    yield too_large(limits) if _OVERSIZED in taken else _record(cells, header)
                taken.clear()
            return
        except csv.Error as error:
            literal = taken[0].rstrip("\n").split(header.delimiter)
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            if header.delimiter == "\t" and len(literal) == len(header.names):
                yield _record(literal, header)
            else:
                yield Reject(
                    "invalid_row", f"a quote is stray or never closed ({error}). Inside a quoted cell, double it."
                )


def _record(cells: list[str], header: Header) -> bytes | Reject:
    names = header.names
    if cells == ["```"]:
        return comment()
    if len(cells) != len(names) and (any(cells[len(names) :]) or any(names[len(cells) :])):
        return Reject(
            "invalid_row",
            f"the row has {len(cells)} cells, and the header {len(names)}; it starts {cells[0][:40]!a}. "
            f"Put quotes around a cell that holds {header.delimiter!r} or a line break.",
        )
    if cells == names:
        return Skip("repeated_header", "the row repeats the header.")
    row = dict(zip(names, cells, strict=False))
    row.pop("", None)
    try:
        return orjson.dumps(row)
    except orjson.JSONEncodeError:
        try:
            " ".join(cells).encode(errors="surrogateescape").decode()
        except UnicodeDecodeError as error:
            return not_utf8(error)
        raise
