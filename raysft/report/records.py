"""Finding a few records of a source, and parsing little else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from raysft.errors import RaysftError, Reject, UsageError
from raysft.formats.entries import parse_split, split_formats
from raysft.pipeline.job import Work, splits_of
from raysft.reading.pieces import Piece
from raysft.reading.splits import Split
from raysft.reading.units import count_lines
from raysft.recipe.schema import Recipe
from raysft.report.places import Place
from raysft.types import Entry


@dataclass(frozen=True)
class Picked:
    entry: Entry
    format: str
    raw: str | None = None
    """The JSON of a refused record."""


def first_records(works: Sequence[Work], recipe: Recipe) -> Iterator[Picked]:
    line = 1
    for work in works:
        if (unit := work.unit) and unit.ranged:
            line = line if unit.start else 1
            work, line = replace(work, unit=replace(unit, first_line=line)), line + count_lines(unit)
        for split, piece in _pieces(work, recipe):
            yield from _parsed(work, split, piece, recipe, None)


def records_at(works: Sequence[Work], recipe: Recipe, place: Place) -> list[Picked]:
    name = _file_of(works, place)
    found: list[Picked] = []
    for work in _near(works, name, place):
        for split, piece in _pieces(work, recipe):
            if piece.name != name:
                continue
            if piece.kind != "trees" and piece.first_line > place.last:
                break
            last = _last_line(piece)
            if last is None or last >= place.first:
                found += _parsed(work, split, piece, recipe, place)
            if last is not None and last > place.last:
                break
    if not found:
        raise RaysftError(
            f"{name} has no record at {replace(place, file=None)}: that is blank, past the end, or inside a tree. "
            "In a JSON array or a table, give the record's number."
        )
    return found


def _pieces(work: Work, recipe: Recipe) -> Iterator[tuple[Split, Piece]]:
    return ((split, piece) for split in splits_of(work, recipe) for piece in split.pieces)


def _file_of(works: Sequence[Work], place: Place) -> str:
    names = list(dict.fromkeys(file.name for work in works if work.unit for file in work.unit.files))
    named = [name for name in names if name == place.file] or [name for name in names if place.names(name)]
    if len(named) == 1:
        return named[0]
    if named:
        raise UsageError(f"{len(named):,} files could be meant. Name one, as in --line {named[0]}:{place.first}.")
    raise UsageError(f"no file here is called {place.file}. Their names are like {names[0]}.")


def _near(works: Sequence[Work], name: str, place: Place) -> Iterator[Work]:
    """The works that may hold the place. Byte ranges before it are only counted, and row groups not read at all."""
    units = [(work, work.unit) for work in works if work.unit and any(file.name == name for file in work.unit.files)]
    line = 1
    for at, (work, unit) in enumerate(units):
        first = line if unit.ranged else unit.first_line
        if first > place.last:
            return
        if at + 1 < len(units):
            line = first + count_lines(unit) if unit.ranged else units[at + 1][1].first_line
        if at + 1 == len(units) or line >= place.first:
            yield replace(work, unit=replace(unit, first_line=first))


def _last_line(piece: Piece) -> int | None:
    """No record of the piece has a later line. The trees of a flat table come in any order."""
    if piece.kind == "lines":
        return piece.first_line + piece.data.count(b"\n")
    if piece.kind == "arrow":
        return piece.first_line + sum(batch.num_rows for batch in pa.ipc.open_stream(piece.data))
    return piece.first_line if piece.kind == "refusal" else None


def _parsed(work: Work, split: Split, piece: Piece, recipe: Recipe, place: Place | None) -> Iterator[Picked]:
    alone = replace(split, pieces=(piece,))
    found = split_formats(alone, work.source, recipe).get(piece.name, "unknown")
    lines: list[bytes] = []
    for entry in parse_split(alone, work.source, recipe):
        if place and not place.first <= entry.line <= place.last:
            if entry.line > place.last and piece.kind != "trees":
                return
            continue
        raw = None
        if isinstance(entry.record, Reject) and piece.kind == "lines":
            lines = lines or piece.data.split(b"\n")
            raw = lines[entry.line - piece.first_line].rstrip(b"\r").decode(errors="backslashreplace")
        yield Picked(entry, found, raw)
