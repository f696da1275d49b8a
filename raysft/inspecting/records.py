"""Find the few records of a source that `inspect` shows, and parse as little else as possible."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import pyarrow as pa

from raysft.accounting.secrets import unless_secret
from raysft.errors import RaysftError, Reject, UsageError
from raysft.formats.seen import Seen
from raysft.inspecting.lines import LineRange
from raysft.preparing.curating import curated_batches
from raysft.preparing.plan import Job
from raysft.reading.excerpts import Excerpt
from raysft.reading.splits import Split, read_splits
from raysft.reading.units import Unit, count_lines
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.types import Entry

_UNORDERED_KINDS = ("trees", "numbered")
"""The kinds of excerpt whose records need not come in the order of their lines."""


@dataclass(frozen=True)
class PickedRecord:
    """This is a record to show, or its refusal."""

    entry: Entry
    source: Source
    format: str
    seen: Seen
    """What the parser met in this record and in those that it parsed along with it."""
    raw_line: str | None
    """The text of the line, if the record was refused and its file has lines."""
    similar_texts: tuple[str, str] | None = None
    """For a near-duplicate or a benchmark leak, these are its own text and the text that it is like."""


def first_records(units: Sequence[Unit], job: Job) -> Iterator[PickedRecord]:
    """Yield the records from the start. Nothing is read until it is asked for."""
    next_line = 1
    for unit in units:
        if unit.is_byte_range:  # a range of bytes does not know its first line
            if unit.start == 0:
                next_line = 1
            unit = replace(unit, first_line=next_line)
            next_line += count_lines(unit)
        for split, excerpt in _excerpts(unit, job.recipe):
            yield from _parse_excerpt(unit, split, excerpt, job, line_range=None)


def records_at(units: Sequence[Unit], job: Job, line_range: LineRange) -> list[PickedRecord]:
    """Return the records on these lines. Raise if there is none."""
    file_name = _find_file(units, line_range)
    picks: list[PickedRecord] = []
    for unit in _units_around(units, file_name, line_range):
        for split, excerpt in _excerpts(unit, job.recipe):
            if excerpt.name != file_name:
                continue
            if excerpt.kind not in _UNORDERED_KINDS and excerpt.first_line > line_range.last:
                break
            last_line = _last_line(excerpt)
            if last_line is None or last_line >= line_range.first:
                picks += _parse_excerpt(unit, split, excerpt, job, line_range)
            if last_line is not None and last_line > line_range.last:
                break
    if not picks:
        raise RaysftError(
            f"{file_name} has no record at {replace(line_range, file=None)}. That is a blank line, is past the end, or "
            "is inside a tree or a group. For a tree or a group, give its first line. In a JSON array or a table, give "
            "the record's number."
        )
    return picks


def _excerpts(unit: Unit, recipe: Recipe) -> Iterator[tuple[Split, Excerpt]]:
    for split in read_splits(unit, recipe):
        for excerpt in split.excerpts:
            yield split, excerpt


def _find_file(units: Sequence[Unit], line_range: LineRange) -> str:
    """Return the name of the one file that the user means."""
    names = list(dict.fromkeys(file.name for unit in units for file in unit.files))
    if line_range.file in names:
        return line_range.file
    matches = [name for name in names if line_range.matches_file(name)]
    if not matches:
        raise UsageError(f"no input file is called {line_range.file}. Name a file as in {names[0]}.")
    if len(matches) > 1:
        raise UsageError(
            f"{len(matches):,} files could be meant. Name one, as in --line {matches[0]}:{line_range.first}."
        )
    return matches[0]


def _units_around(units: Sequence[Unit], file_name: str, line_range: LineRange) -> Iterator[Unit]:
    """Yield the units that may hold these lines. Earlier byte ranges are only counted, and row groups are not read."""
    units_of_file = [unit for unit in units if any(file.name == file_name for file in unit.files)]
    next_line = 1
    for index, unit in enumerate(units_of_file):
        first_line = next_line if unit.is_byte_range else unit.first_line
        if first_line > line_range.last:
            return
        if index + 1 < len(units_of_file):
            next_unit = units_of_file[index + 1]
            next_line = first_line + count_lines(unit) if unit.is_byte_range else next_unit.first_line
            if next_line < line_range.first:
                continue
        yield replace(unit, first_line=first_line)


def _last_line(excerpt: Excerpt) -> int | None:
    """Return a line that no record of the excerpt comes after, or None if only parsing can tell."""
    if excerpt.kind == "lines":
        return excerpt.first_line + excerpt.data.count(b"\n")
    if excerpt.kind == "arrow":
        return excerpt.first_line + sum(batch.num_rows for batch in pa.ipc.open_stream(excerpt.data))
    if excerpt.kind == "refusal":
        return excerpt.first_line
    return None


def _parse_excerpt(
    unit: Unit, split: Split, excerpt: Excerpt, job: Job, line_range: LineRange | None
) -> Iterator[PickedRecord]:
    # Where rows are gathered into groups, a prompt's answers may lie in any excerpt of the split.
    if unit.prompt_keys is None:
        split = replace(split, excerpts=(excerpt,))
    seen = Seen()
    batches = curated_batches(job, unit.source, split, seen=seen)
    raw_lines: list[bytes] = []
    for entry in chain.from_iterable(batch.all_entries() for batch in batches):
        if entry.source != excerpt.name:
            continue
        if line_range and not line_range.first <= entry.line <= line_range.last:
            if entry.line > line_range.last and excerpt.kind not in _UNORDERED_KINDS:
                return
            continue
        raw_line = None
        if isinstance(entry.record, Reject) and excerpt.kind == "lines":
            if not raw_lines:
                raw_lines = excerpt.data.split(b"\n")
            text = raw_lines[entry.line - excerpt.first_line].rstrip(b"\r").decode(errors="backslashreplace")
            raw_line = unless_secret(text, text)
        yield PickedRecord(entry, unit.source, seen.formats.get(excerpt.name, "unknown"), seen, raw_line)
