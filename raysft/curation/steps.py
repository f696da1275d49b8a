"""Steps: named functions that see a batch of rows or of records, and say what becomes of each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, Literal

from raysft import files
from raysft.curation.scores import with_scores
from raysft.curation.transform import load_transform
from raysft.curation.where import Where, parsed_where
from raysft.errors import Reject
from raysft.formats.columns.chats import ChatColumns
from raysft.formats.entries import Edit
from raysft.reading.excerpts import GatheredRows, NumberedRow, rows_of, rows_within, with_rows
from raysft.reading.splits import Split, make_split
from raysft.recipe.reading import Limits
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.types import Chat, Entry, Message

BATCH = 64
_after_parent = attrgetter(*(field.name for field in fields(Message)[3:]))
"""The other fields of a message. `replace` takes five times as long."""


@dataclass(frozen=True)
class Step:
    name: str
    apply: Callable[[list[Entry]], Sequence[Any]]
    """Gives one result for each entry: its row or record, changed or not; a tuple of several; or a Skip or a Reject.

    So nothing leaves without a reason. It never sees an entry that was refused before it.
    """
    takes: Literal["rows", "records"] = "records"
    """A row is the file's own JSON value. A record is parsed."""
    fingerprint: Any = None
    """A JSON value that changes whenever `apply` might give other results. The splits that it saw are then redone.

    A transform can depend on anything, and has none: its splits are named by the rows that it gives.
    """
    on_columns: Callable[[ChatColumns], ChatColumns] | None = None
    """The fast twin of `apply`, for a step that gives one record for each. Without it, chats become objects."""


def _transform(source: Source, recipe: Recipe) -> Step | None:
    if source.transform is None:
        return None
    return Step("transform", load_transform(source.transform), "rows")


def _where(source: Source, recipe: Recipe) -> Step | None:
    if not source.where:
        return None
    where = parsed_where(source.where)
    reads_groups = any(path[0] == "rows" for path in where.paths)
    if source.scores:  # they are of whole records
        table = files.locate(source.scores)
        checksum = files.file_checksum(table)
        return Step("where", partial(with_scores, table, checksum, where), "rows", [source.where, checksum])
    return Step("where", where if reads_groups else partial(_within_groups, where), "rows", source.where)


def _within_groups(where: Where, entries: list[Entry]) -> list[Any]:
    """`where` for each entry. Of a gathered record it keeps the rows for which it is true."""
    results = where(entries)
    for at, entry in enumerate(entries):
        rows = rows_within(entry.record)
        if rows:
            own = where([entry._replace(record=row) for row in rows])
            kept = [(*place, row) for place, row in zip(rows.places, own, strict=True) if not isinstance(row, Reject)]
            errors = [one for one in own if type(one) is Reject]
            results[at] = errors[0] if errors else {"rows": GatheredRows(kept)} if kept else own[0]
    return results


def _system(source: Source, recipe: Recipe) -> Step | None:
    if not source.system:
        return None
    on_columns = partial(ChatColumns.with_system, prompt=source.system)
    return Step("system", partial(_with_system, source.system), fingerprint=source.system, on_columns=on_columns)


def _with_system(prompt: str, entries: list[Entry]) -> list[Any]:
    records = [entry.record for entry in entries]
    for at, record in enumerate(records):
        if isinstance(record, Chat) and record.messages[0].role != "system":
            below = [Message(one.role, one.content, one.parent + 1, *_after_parent(one)) for one in record.messages]
            records[at] = replace(record, messages=[Message("system", prompt, -1), *below], rendered=None)
    return records


STEPS: list[Callable[[Source, Recipe], Step | None]] = [_transform, _where, _system]
"""Each gives its step for a source, or None where the recipe asks for none. They run in this order, rows first."""


def steps_of(source: Source, recipe: Recipe) -> list[Step]:
    return [step for make in STEPS if (step := make(source, recipe))]


def batches_through(steps: Sequence[Step], entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    """The entries after these steps, in order, a batch at a time."""
    while batch := list(islice(entries, BATCH)):
        for step in steps:
            batch = _applied(step, batch)
        yield batch


def through(steps: Sequence[Step], entries: list[Entry]) -> list[Entry]:
    return [entry for batch in batches_through(steps, iter(entries)) for entry in batch]


def transformed(steps: Sequence[Step], split: Split, limits: Limits) -> Split:
    """The split with the rows that the transform among these steps gives, and named by those."""
    edit = row_edit([step for step in steps if step.name == "transform"], split)
    if edit is None:
        return split
    excerpts = [with_rows(one, edit(one.name, rows_of(one, limits))) for one in split.excerpts]
    return replace(make_split(split.index, excerpts, split.size), is_transformed=True)


def row_edit(steps: Sequence[Step], split: Split | None = None) -> Edit | None:
    """The steps that the split's rows are yet to take, in the form that `parse_split` wants. None if there are none."""
    done = "transform" if split and split.is_transformed else None
    on_rows = [step for step in steps if step.takes == "rows" and step.name != done]

    def edit(name: str, rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
        batches = batches_through(on_rows, (Entry(name, line, row) for line, row in rows))
        return ((entry.line, entry.record) for batch in batches for entry in batch)

    return edit if on_rows else None


def _applied(step: Step, batch: list[Entry]) -> list[Entry]:
    live = [entry for entry in batch if not isinstance(entry.record, Reject)]
    results = step.apply(live)
    if len(results) != len(live) or any(type(result) is tuple and not result for result in results):
        raise ValueError(f"the step {step.name} must give a result for each entry, and a Skip for one that it drops")
    waiting, after = iter(results), []
    for entry in batch:
        result = entry.record if isinstance(entry.record, Reject) else next(waiting)
        if result is entry.record:
            after.append(entry)
        else:
            after += [Entry(entry.source, entry.line, one) for one in (result if type(result) is tuple else [result])]
    return after
