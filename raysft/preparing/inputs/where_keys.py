"""This module checks that every key in a `where` is in some row, since a misspelt key would filter silently."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from raysft.cluster.choosing import Executors
from raysft.curation.scores import score_columns
from raysft.curation.steps import row_edit
from raysft.curation.where import WherePath, parsed_where, value_at
from raysft.errors import Reject, UsageError
from raysft.preparing.plan import Job
from raysft.reading.excerpts import edited_rows_of, rows_within
from raysft.reading.first_splits import read_first_split
from raysft.reading.splits import Split
from raysft.reading.units import Unit

_FIRST_ROWS = 64
_ABSENT = object()


class _KeySearch(NamedTuple):
    """This is what a task needs to search a split for keys."""

    job: Job
    paths: list[WherePath]


def check_where_keys(job: Job, units: Sequence[Unit], executors: Executors) -> None:
    """Raise UsageError if a `where` reads a key that no row of its source has.

    The first rows nearly always have every key. Only if they do not is the whole source searched.
    """
    for source in job.recipe.all_sources:
        source_units = [unit for unit in units if unit.source.name == source.name]
        if not source.where or not source_units:
            continue
        split = read_first_split(source_units[0], job.recipe)
        first_rows = []
        if split:
            first_rows = list(islice(_rows_before_where(job, source_units[0], split), _FIRST_ROWS))
        from_scores = score_columns(source.scores) if source.scores else set()
        paths = [path for path in parsed_where(source.where).paths if path[0] not in from_scores]
        missing = _missing_paths(paths, first_rows)
        if missing:
            executor = executors.for_work(source_units)
            for done in executor.map_splits(_missing_in_split, _KeySearch(job, missing), source_units, job.recipe):
                missing = [path for path in missing if path in done.result]
        if missing and first_rows:  # with no row at all, the run's own account says why
            key = ".".join(missing[0])
            raise UsageError(
                f"{source.name}: `where` reads `{key}`, which no row has.{_advice(missing[0], first_rows)}"
            )


def _rows_before_where(job: Job, unit: Unit, split: Split) -> Iterator[Any]:
    """Yield the rows as `where` gets them. Of a gathered record, it gets the rows within it too."""
    steps = job.steps[unit.source.name]
    where_index = [step.name for step in steps].index("where")
    edit = row_edit(steps[:where_index], split)
    for excerpt in split.excerpts:
        for _, row in edited_rows_of(excerpt, job.recipe.limits, edit):
            if not isinstance(row, Reject):
                yield from rows_within(row) or ()
                yield row


def _missing_paths(paths: list[WherePath], rows: Iterable[Any]) -> list[WherePath]:
    """Return the paths that none of the rows has."""
    for row in rows:
        paths = [path for path in paths if value_at(row, path, _ABSENT) is _ABSENT]
        if not paths:
            break
    return paths


def _missing_in_split(search: _KeySearch, unit: Unit, split: Split) -> list[WherePath]:
    return _missing_paths(search.paths, _rows_before_where(search.job, unit, split))


def _advice(path: WherePath, rows: list[Any]) -> str:
    """Return sentences, each after a space, that name the keys which the rows have where the path first goes wrong."""
    while len(path) > 1 and _missing_paths([path[:-1]], rows):
        path = path[:-1]
    parent_path = path[:-1]
    siblings: dict[str, None] = {}
    for row in rows:
        parent = value_at(row, parent_path)
        if isinstance(parent, dict):
            siblings |= dict.fromkeys(".".join([*parent_path, key]) for key in parent)
    advice = ""
    close_keys = difflib.get_close_matches(".".join(path), siblings, 1)
    if close_keys:
        advice += f" Did you mean `{close_keys[0]}`?"
    if siblings:
        advice += f" The first rows have: {', '.join(siblings):.300}."
    return f"{advice} Text needs quotes, as in `lang == 'en'`."
