"""This module reads an Excel workbook, in which each sheet is a table."""

import csv
import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import openpyxl
import pyarrow as pa

from raysft.errors import RaysftError, Reject, Skip
from raysft.reading.containers.headers import TITLE_LINES, Header, NoHeader, find_header
from raysft.reading.containers.rows import cut_rows
from raysft.reading.containers.tables import table_rows_as_json
from raysft.reading.excerpts import Excerpt
from raysft.reading.refusals import too_large_unpacked
from raysft.reading.spellings import Spellings
from raysft.recipe.reading import Limits

_Cells = dict[int, str]
"""These are the filled cells of a row, by their column from 0."""


def cut_workbook(name: str, file: pa.NativeFile, spellings: Spellings, size: int, limits: Limits) -> Iterator[Excerpt]:
    """Cut the rows of all sheets, numbered as one file. A sheet with no known column counts as one skipped row."""
    return cut_rows(name, _json_rows(name, _read_sheets(name, file, limits), spellings), size)


def _read_sheets(name: str, file: pa.NativeFile, limits: Limits) -> dict[str, list[_Cells]]:
    """Return the rows of each sheet that is not empty, by its title. A formula gives its last result."""
    try:
        # The zip reader gives no more of a member than its stated size.
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > limits.unpacked_bytes:
            raise too_large_unpacked(name, limits, "Save it as CSV")
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some writers understate them
                sheet._get_row = _filled_cells  # openpyxl's own pads a row up to its last cell, even an empty one
            sheets = {sheet.title: [dict(row) for row in sheet.values] for sheet in book.worksheets}
    except RaysftError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise RaysftError(
            f"{name} is a zip archive, or a damaged Excel workbook ({error}). Unpack it, or save the sheet again."
        ) from None
    return {title: rows for title, rows in sheets.items() if any(rows)}


def _filled_cells(cells: list[dict[str, Any]], *bounds: Any) -> _Cells:
    filled = {}
    for cell in cells:
        text = _cell_text(cell["value"])
        if text:
            filled[cell["column"] - 1] = text
    return filled


def _cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _as_list(row: _Cells, min_width: int) -> list[str]:
    width = max(min_width, max(row, default=-1) + 1)
    return [row.get(column, "") for column in range(width)]


def _json_rows(name: str, sheets: dict[str, list[_Cells]], spellings: Spellings) -> Iterator[bytes | Reject]:
    tables: list[Iterator[bytes | Reject]] = []
    failures = []
    for title, rows in sheets.items():
        try:
            header = find_header(name, _as_csv(rows[:TITLE_LINES]), spellings, ",", any_names=len(sheets) == 1)
        except NoHeader as error:
            failures.append(error)
            detail = f"the sheet {title!r} has no header that names a known column. To read it, add one."
            tables.append(iter([Skip("unread_sheet", detail)]))
        else:
            tables.append(_rows_below(header, rows))
    if failures and len(failures) == len(sheets):
        raise failures[0]
    return chain.from_iterable(tables)


def _as_csv(rows: list[_Cells]) -> bytes:
    """Write rows as CSV with one line each, so that the header is found as it is in a CSV file."""
    width = max(max(row, default=-1) for row in rows) + 1
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        writer.writerow([" ".join(cell.split()) for cell in _as_list(row, width)])
    return text.getvalue().encode()


def _rows_below(header: Header, rows: list[_Cells]) -> Iterator[bytes | Reject]:
    table_rows = ((_as_list(row, len(header.names)), "") for row in islice(rows, header.line, None) if row)
    return table_rows_as_json(table_rows, header)
