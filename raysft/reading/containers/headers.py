"""This module finds the header and the delimiter of a table, for CSV and TSV files and for the sheets of a workbook.

A known column is one whose name raysft reads, such as `prompt`. A title may stand above the header.
"""

import csv
import re
from dataclasses import dataclass
from typing import NamedTuple

from raysft.errors import RaysftError
from raysft.reading.spellings import Spellings

TITLE_LINES = 30
"""The header is among this many first lines."""
_DELIMITERS = ",\t;|"
_LONGEST_NAME = 60
_NAME = re.compile(r"[\w .:-]*\w")


class NoHeader(RaysftError):
    """None of a table's first lines names a known column."""


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: list[str]
    line: int
    """This is the header's line, counted from 1."""
    is_padded: bool
    """A space follows each delimiter."""
    spellings: Spellings


class _Rank(NamedTuple):
    """A rank says how likely a line is to be the header. Ranks are compared field by field, and the highest wins."""

    known_columns: int
    """This counts up to two."""
    width: int
    """This counts only where the known columns do not settle it."""
    earliness: int
    cells: int


def find_header(
    name: str, first_bytes: bytes, spellings: Spellings, delimiters: str = _DELIMITERS, any_names: bool = False
) -> Header:
    """Return the first line that names two known columns, or else the widest line that names one.

    With `any_names`, a first line whose names are all unknown will do, so that a transform can get the rows.
    """
    lines = first_bytes.decode(errors="replace").split("\n")[:TITLE_LINES]
    has_rows = bool("".join(lines[1:]).strip())
    candidates: list[tuple[_Rank, Header]] = []
    # A first line of unknown names counts as a title only if a clearer header stands below it.
    unknown_width = 0
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            header = _read_as_header(line, number, delimiter, spellings)
            if header is None:
                continue
            names = header.names
            known_columns = len(known_names(header))
            is_clearer = _look_like_names(names) and (known_columns > 1 or len(names) > unknown_width)
            if known_columns and (number == 1 or not unknown_width or is_clearer):
                width = len(list(filter(None, names))) if known_columns == 1 else 0
                candidates.append((_Rank(min(known_columns, 2), width, earliness=-number, cells=len(names)), header))
            elif any_names and number == 1 and has_rows and _look_like_names(names):
                unknown_width = max(unknown_width, len(names))
                candidates.append((_Rank(known_columns=0, width=len(names), earliness=-number, cells=0), header))
    if not candidates:
        first_line = next((line.strip() for line in lines if line.strip()), "")
        raise NoHeader(
            f"{name}: it is not JSON, and no header row names a known column; it starts {first_line[:100]!r}. "
            "Add a header such as `prompt,completion`, or for pairs `prompt,chosen,rejected`."
        )
    _, best = max(candidates, key=lambda candidate: candidate[0])
    _check_no_column_twice(name, best)
    return best


def _read_as_header(line: str, number: int, delimiter: str, spellings: Spellings) -> Header | None:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return None
    is_padded = delimiter != "\t" and 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    return Header(delimiter, [cell.strip() for cell in cells], number, is_padded, spellings)


def known_names(header: Header) -> list[str]:
    return [name for name in header.names if header.spellings.known(name)]


def _check_no_column_twice(file_name: str, header: Header) -> None:
    names = known_names(header)
    for name in names:
        if name and names.count(name) > 1:
            raise RaysftError(f"{file_name}:{header.line}: the column `{name}` occurs twice. Rename or remove one.")


def _look_like_names(cells: list[str]) -> bool:
    """Return whether the filled cells are two or more short names, all different."""
    names = [cell for cell in cells if cell]
    are_short = all(len(name.split()) <= 4 and _NAME.fullmatch(name) for name in names)
    return are_short and len(names) > 1 and len(set(names)) == len(names)


def is_another_header(cells: list[str], header: Header) -> bool:
    """Return whether a row repeats the header, or is two or more names of its columns or of known columns.

    A row that has all of the header's names and some more is a header too.
    """
    if cells == header.names:
        return True
    if len(cells) < 2 or len(cells[0]) > _LONGEST_NAME or len(cells[-1]) > _LONGEST_NAME:
        return False
    names = [cell.strip().removeprefix("\ufeff") for cell in cells if cell.strip()]
    if len(names) < 2 or len(set(names)) < len(names) or not all(map(_NAME.fullmatch, names)):
        return False
    if all(header.spellings.known(name) or name in header.names for name in names):
        return True
    return len(header.names) > 1 and set(filter(None, header.names)) < set(names)
