"""This module turns the rows of a CSV or TSV file into JSON objects, and cuts them into excerpts."""

import csv
import io
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

import orjson

from raysft.errors import Reject, Skip
from raysft.reading.containers.headers import Header, is_another_header
from raysft.reading.containers.lines import cut_lines
from raysft.reading.containers.rows import cut_rows
from raysft.reading.excerpts import Excerpt
from raysft.reading.refusals import comment_line, not_utf8, too_large
from raysft.reading.spellings import squeezed
from raysft.reading.streams import BLOCK_BYTES
from raysft.recipe.reading import Limits

DOUBT_KEY = "(raysft remark)"
"""Under this key a row says that its quotes could be read in two ways, and which way was taken."""
_OVERSIZED_LINE = "\udc00\n"
"""This stands for a line over the size limit. No bytes decode to it."""

TableRow = tuple[list[str], str]
"""This is a row's cells, and the reason code of a doubt about its quotes, or "". One is made for every row."""


def cut_table(name: str, blocks: Iterator[bytes], header: Header, size: int, limits: Limits) -> Iterator[Excerpt]:
    lines = chain.from_iterable(map(_decode_lines, cut_lines(name, blocks, BLOCK_BYTES, limits)))
    rows = _parse_rows(islice(lines, header.line, None), header, limits)
    return cut_rows(name, table_rows_as_json(rows, header), size)


def _decode_lines(excerpt: Excerpt) -> Iterable[str]:
    if excerpt.kind != "lines":
        return [_OVERSIZED_LINE]
    return io.StringIO(excerpt.data.decode(errors="surrogateescape").replace("\r\n", "\n"), newline="\n")


def _parse_rows(lines: Iterator[str], header: Header, limits: Limits) -> Iterator[TableRow | Reject]:
    """Parse the lines below the header.

    After a row with a stray quote, reading starts again at its second line, so that it swallows no other row.
    """
    csv.field_size_limit(max(csv.field_size_limit(), min(limits.record_bytes, 2**31 - 1)))
    lines_to_reread: deque[str] = deque()
    row_lines: list[str] = []  # the lines that the CSV reader has taken for the current row
    uses_quoting = False  # a file that has quoted one cell rightly leaves no doubt about the next

    def feed_lines() -> Iterator[str]:
        for line in chain(_pop_all(lines_to_reread), lines):
            row_lines.append(line)
            yield line

    while True:
        reader = csv.reader(feed_lines(), delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True)
        try:
            for cells in reader:
                separate_rows = None
                if len(row_lines) > 1 and not uses_quoting:
                    separate_rows = _as_separate_rows(row_lines, header)
                if _OVERSIZED_LINE in row_lines:
                    yield too_large(limits)
                elif not separate_rows:
                    if not uses_quoting:
                        uses_quoting = len(row_lines) > 1 or any(header.delimiter in cell for cell in cells)
                    yield cells, ""
                elif header.delimiter == "\t":  # many TSV files know no quoting, and few cells hold a tab
                    yield from ((row, "quote_as_text") for row in separate_rows)
                else:
                    yield cells, "quote_spans_rows"
                row_lines.clear()
            return
        except csv.Error as error:
            unquoted_cells = row_lines[0].rstrip("\n").split(header.delimiter)
            lines_to_reread.extendleft(reversed(row_lines[1:]))
            row_lines.clear()
            if header.delimiter == "\t" and len(unquoted_cells) == len(header.names):
                yield unquoted_cells, ""
            else:
                yield Reject(
                    "invalid_row", f"a quote is stray or never closed ({error}). Inside a quoted cell, double it."
                )


def _pop_all(lines: deque[str]) -> Iterator[str]:
    while lines:
        yield lines.popleft()


def _as_separate_rows(lines: list[str], header: Header) -> list[list[str]] | None:
    """Return the lines of one quoted row as a row each, if each has the header's width and two filled cells."""
    rows = [line.rstrip("\n").split(header.delimiter) for line in lines if line.strip()]
    for row in rows:
        filled_cells = [cell for cell in row if cell.strip(' "')]
        if len(row) != len(header.names) or len(filled_cells) < 2:
            return None
    return rows


def table_rows_as_json(rows: Iterable[TableRow | Reject], header: Header) -> Iterator[bytes | Reject]:
    """Yield each row that is not empty as JSON. A second header is skipped, and names the columns after it."""
    for row in rows:
        if isinstance(row, Reject):
            yield row
            continue
        cells, doubt = row
        if is_another_header(cells, header):
            names = [cell.strip().removeprefix("\ufeff") for cell in cells]
            yield _skip_header(names, header)
            header = replace(header, names=names)
        elif any(cell.strip() for cell in cells):
            yield _row_as_json(cells, doubt, header)


def _skip_header(names: list[str], earlier: Header) -> Skip:
    if list(map(squeezed, names)) == list(map(squeezed, earlier.names)):
        return Skip("repeated_header", "the row repeats the header.")
    return Skip(
        "repeated_header", f"the row is a second header, so the rows after it are read as {', '.join(names):.200}."
    )


def _row_as_json(cells: list[str], doubt: str, header: Header) -> bytes | Reject:
    names = header.names
    if cells == ["```"]:
        return comment_line()
    if len(cells) != len(names) and (any(cells[len(names) :]) or any(names[len(cells) :])):
        return Reject(
            "invalid_row",
            f"the row has {len(cells)} cells, and the header {len(names)}; it starts {cells[0][:40]!a}. "
            f"Put quotes around a cell that holds {header.delimiter!r} or a line break.",
        )
    row = dict(zip(names, cells, strict=False))
    if not all(names):
        row.pop("", None)
        for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
            if cell and not name:
                row[f"column {number}"] = cell
    if doubt:
        row[DOUBT_KEY] = doubt
    try:
        return orjson.dumps(row)
    except orjson.JSONEncodeError:
        # Bytes that are not UTF-8 were decoded as surrogates. Decoding them again finds the first.
        try:
            " ".join(cells).encode(errors="surrogateescape").decode()
        except UnicodeDecodeError as error:
            return not_utf8(error)
        raise
