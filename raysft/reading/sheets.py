"""Excel workbooks: each sheet is a table."""

import csv
import datetime
import io
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import openpyxl

from raysft.errors import RaysftError, Reject, Skip
from raysft.reading.excerpts import Excerpt
from raysft.reading.lines import cut_rows
from raysft.reading.spellings import Spellings
from raysft.reading.tables import TITLE_LINES, NoHeader, find_header, records_of


def cut_workbook(name: str, data: bytes, keys: Spellings, size: int) -> Iterator[Excerpt]:
    """The rows of all sheets, numbered through. A sheet with no known column is one skipped record."""
    return cut_rows(name, _rows(name, _sheets(name, data), keys), size)


def _sheets(name: str, data: bytes) -> dict[str, list[list[str]]]:
    """The cells of each sheet that has any. A formula gives its last result."""
    try:
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some writers understate them
            sheets = {sheet.title: [list(map(_text, row)) for row in sheet.values] for sheet in book.worksheets}
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise RaysftError(
            f"{name} is a zip archive, or a damaged Excel workbook ({error}). Unpack it, or save the sheet again."
        ) from None
    return {title: rows for title, rows in sheets.items() if any(map(any, rows))}


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _rows(name: str, sheets: dict[str, list[list[str]]], keys: Spellings) -> Iterator[bytes | Reject]:
    tables: list[Iterator[bytes | Reject]] = []
    failures = []
    for title, rows in sheets.items():
        head = io.StringIO()
        csv.writer(head, lineterminator="\n").writerows(
            [" ".join(cell.split()) for cell in row] for row in rows[:TITLE_LINES]
        )
        try:
            header = find_header(name, head.getvalue().encode(), keys, ",")
        except NoHeader as error:
            failures.append(error)
            detail = f"the sheet {title!r} has no header that names a known column. To read it, add one."
            tables.append(iter([Skip("unread_sheet", detail)]))
            continue
        # A row ends at its last cell that holds something.
        padded = (row + [""] * (len(header.names) - len(row)) for row in islice(rows, header.lines, None))
        tables.append(records_of([(row, "") for row in padded], header))
    if failures and len(failures) == len(sheets):
        raise failures[0]
    return chain.from_iterable(tables)
