"""Steps change or filter a source's rows or records, one batch at a time. This file defines, lists and runs them.

A row step runs before parsing, and sees the file's own JSON values: `transform` and `where` are row steps. A record
step runs after parsing, and sees a `Chat`, a `Document` or `Tokens`: `system` is one. Anything that compares records
with each other, as `dedup` does, is a search instead (see `preparing/searches/`).

CONTRIBUTING.md says how to add a step.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Literal

from raysft import files
from raysft.curation.scores import filter_with_scores
from raysft.curation.system_prompt import add_system_prompt
from raysft.curation.transform import load_transform
from raysft.curation.where import filter_within_groups, parsed_where
from raysft.errors import Reject
from raysft.formats.columns.chats import ChatColumns
from raysft.formats.entries import Edit
from raysft.reading.excerpts import NumberedRow, rows_of, with_rows
from raysft.reading.splits import Split, make_split
from raysft.recipe.reading import Limits
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.types import Entry

_BATCH_SIZE = 64
_TRANSFORM = "transform"


@dataclass(frozen=True)
class Step:
    """One change or filter for one source. It is pickled, and sent to every worker."""

    name: str
    """This is hashed into the names of work files, and is by custom the step's recipe key."""

    apply: Callable[[list[Entry]], Sequence[Any]]
    """The function that does the work. It gets a batch of entries, and returns one result for each, in their order.

    An entry has the name of its file in `source`, its `line`, and the row or record itself in `record`. Entries that
    were dropped earlier are not in the batch, which may so be empty. A result is one of these:

    - `entry.record`, to keep it as it is;
    - another row or record, to replace it;
    - a tuple of rows or records that is not empty, to replace it with several;
    - `Skip(reason, detail)`, to drop it on purpose;
    - `Reject(reason, detail)`, to drop it as malformed, which counts towards `max_rejects`.

    A Skip or a Reject is returned, not raised. A split may go through a step several times and in different processes,
    so a result must depend on its entry alone.
    """

    takes: Literal["rows", "records"] = "records"
    """Whether this is a row step or a record step."""

    fingerprint: Any = None
    """A JSON value that changes whenever `apply` might give other results, usually the value of the recipe key.

    When it changes, `prepare` redoes the source's splits. A transform can depend on anything, so it has none, and its
    splits are named by the rows that it returns.
    """

    on_columns: Callable[[ChatColumns], ChatColumns] | None = None
    """An optional fast path, for a record step that returns one record for each.

    Chats in columns go to it instead of to `apply`, and must come out the same. Without it, every chat of the source
    is made into an object, which is slower.
    """


def _transform_step(source: Source, recipe: Recipe) -> Step | None:
    if source.transform is None:
        return None
    return Step(_TRANSFORM, load_transform(source.transform), takes="rows")


def _where_step(source: Source, recipe: Recipe) -> Step | None:
    if not source.where:
        return None
    where = parsed_where(source.where)
    if source.scores:  # scores are of whole records, so a group is judged as a whole
        table = files.locate(source.scores)
        checksum = files.file_checksum(table)
        apply = partial(filter_with_scores, table, checksum, where)
        return Step("where", apply, takes="rows", fingerprint=[source.where, checksum])
    reads_whole_groups = any(path[0] == "rows" for path in where.paths)
    if reads_whole_groups:
        return Step("where", where, takes="rows", fingerprint=source.where)
    return Step("where", partial(filter_within_groups, where), takes="rows", fingerprint=source.where)


def _system_step(source: Source, recipe: Recipe) -> Step | None:
    if not source.system:
        return None
    return Step(
        "system",
        apply=partial(add_system_prompt, source.system),
        takes="records",
        fingerprint=source.system,
        on_columns=partial(ChatColumns.with_system, prompt=source.system),
    )


STEPS: list[Callable[[Source, Recipe], Step | None]] = [_transform_step, _where_step, _system_step]
"""Each function returns its step for a source, or None. The row steps run in this order, and then the record steps."""


def steps_of(source: Source, recipe: Recipe) -> list[Step]:
    """Return the steps that the recipe asks for on this source."""
    steps = [make_step(source, recipe) for make_step in STEPS]
    return [step for step in steps if step is not None]


def run_steps(steps: Sequence[Step], entries: list[Entry]) -> list[Entry]:
    """Run the entries through the steps. A dropped entry stays in the list, with its Skip or Reject as its record."""
    return [entry for batch in _run_in_batches(steps, iter(entries)) for entry in batch]


def row_edit(steps: Sequence[Step], split: Split | None = None) -> Edit | None:
    """Return one function that runs a file's rows through the row steps, for the parser to call, or None for no step.

    If the split has been through `transform_split`, the transform is not run again.
    """
    row_steps = [step for step in steps if step.takes == "rows"]
    if split and split.is_transformed:
        row_steps = [step for step in row_steps if step.name != _TRANSFORM]
    if not row_steps:
        return None

    def edit(file: str, rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
        batches = _run_in_batches(row_steps, (Entry(file, line, row) for line, row in rows))
        return ((entry.line, entry.record) for batch in batches for entry in batch)

    return edit


def transform_split(steps: Sequence[Step], split: Split, limits: Limits) -> Split:
    """Run only the transform among these steps. Return a split of the rows that it gives, which is named by them."""
    edit = row_edit([step for step in steps if step.name == _TRANSFORM], split)
    if edit is None:
        return split
    excerpts = [with_rows(excerpt, edit(excerpt.name, rows_of(excerpt, limits))) for excerpt in split.excerpts]
    return replace(make_split(split.index, excerpts, split.size), is_transformed=True)


def _run_in_batches(steps: Sequence[Step], entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    while batch := list(islice(entries, _BATCH_SIZE)):
        for step in steps:
            batch = _run_step(step, batch)
        yield batch


def _run_step(step: Step, batch: list[Entry]) -> list[Entry]:
    remaining = [entry for entry in batch if not isinstance(entry.record, Reject)]
    results = step.apply(remaining)
    if len(results) != len(remaining) or any(type(result) is tuple and not result for result in results):
        raise ValueError(f"the step {step.name} must give a result for each entry, and a Skip for one that it drops")

    unused_results = iter(results)
    new_batch = []
    for entry in batch:
        if isinstance(entry.record, Reject):
            new_batch.append(entry)
            continue
        result = next(unused_results)
        if result is entry.record:
            new_batch.append(entry)
        elif type(result) is tuple:
            new_batch += [Entry(entry.source, entry.line, record) for record in result]
        else:
            new_batch.append(Entry(entry.source, entry.line, result))
    return new_batch
