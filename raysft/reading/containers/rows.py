"""This module cuts rows that are already JSON into excerpts.

Whatever gives its rows one at a time comes through here: tables, workbooks, tar files and rows from Python.
"""

from collections.abc import Iterable, Iterator
from itertools import count, repeat

from raysft.errors import Reject
from raysft.reading.excerpts import Excerpt, refusal_excerpt

_MAX_LINE_GAP = 10_000

PlacedJson = tuple[str, int, bytes | Reject]
"""This is a row's file, its line, and its JSON on one line or a Reject. One is made for every row."""


def cut_rows(name: str, rows: Iterable[bytes | Reject], size: int, first_line: int = 1) -> Iterator[Excerpt]:
    """Cut the consecutive rows of one file into excerpts."""
    return cut_placed_rows(zip(repeat(name), count(first_line), rows), size)


def cut_placed_rows(rows: Iterable[PlacedJson], size: int) -> Iterator[Excerpt]:
    """Cut rows into excerpts in which each keeps its file and its line. Blank lines stand for missing rows.

    An excerpt ends with the row that takes it to `size` bytes. It also ends before a refusal, and before a row that
    does not follow closely in the same file.
    """
    lines: list[bytes] = []
    total_bytes = 0
    name = ""
    first_line = 0
    last_line = 0
    for row_file, line, row in rows:
        gap = line - last_line
        if lines and (isinstance(row, Reject) or row_file != name or not 0 < gap <= _MAX_LINE_GAP):
            yield Excerpt(name, "lines", b"\n".join(lines), first_line)
            lines = []
        if isinstance(row, Reject):
            yield refusal_excerpt(row_file, line, row)
            continue
        if not lines:
            name = row_file
            first_line = line
            total_bytes = 0
        elif gap > 1:
            lines.append(b"\n" * (gap - 2))  # `join` adds a newline on each side
        lines.append(row)
        total_bytes += len(row)
        last_line = line
        if total_bytes >= size:
            yield Excerpt(name, "lines", b"\n".join(lines), first_line)
            lines = []
    if lines:
        yield Excerpt(name, "lines", b"\n".join(lines), first_line)
