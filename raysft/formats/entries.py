"""This parses a split, a batch of rows at a time. It is the way into `formats/` for every command.

The column reader takes the usual chats of each batch all at once. Each row that it leaves goes to the row parser, and
becomes an entry: its record, or the Reject that refused it, with its file and line.
"""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import orjson

from raysft.accounting.table import DOUBTS
from raysft.errors import Reject, Skip
from raysft.formats.advice.unknown_rows import advise_on_row
from raysft.formats.chat.harmful import without_harmful_answers_of_group
from raysft.formats.choosing import fixed_format, under_preset
from raysft.formats.columns.chats import RecordBatch
from raysft.formats.columns.reader import ColumnReader, PlacedRow
from raysft.formats.context import Context, context_of
from raysft.formats.key_counts import TEXT
from raysft.formats.log_entries import LogParser
from raysft.formats.records.packed import unpack_row
from raysft.formats.registry import FORMATS, Format, commonest_format
from raysft.formats.row_parser import as_row, parse_record, refusal_for
from raysft.formats.scored.groups import TemplateKeys, join_answers, prompt_of_single_answer
from raysft.formats.secrets import clean_lines, secrets_by_row, without_quotes_of
from raysft.formats.seen import Seen
from raysft.formats.sessions.logs import LOG_KEYS
from raysft.formats.values import Row, holds_objects
from raysft.objectives import OBJECTIVES
from raysft.reading.excerpts import HEAD_ROWS, Excerpt, NumberedRow, decode_row, raw_rows_of, rows_of
from raysft.reading.splits import Split
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.types import Entry

Edit = Callable[[str, Iterator[NumberedRow]], Iterator[NumberedRow]]
"""It takes a file's name and some of its rows, and returns the rows to parse in their place."""

_REASONS_WITH_ADVICE = ("unknown_format", "missing_field", "ambiguous_key")
"""A mapping or a transform may put an end to these."""
_MOST_ADVISED_KEY_SETS = 20
_BATCH_CHARACTERS = 2_000_000
"""A batch of about this size stays in the CPU's cache."""
_FEWEST_BATCH_ROWS = 64
_MOST_BATCH_ROWS = 2048
_GROWTH_AS_OBJECTS = 6
"""A record takes about this many times as much of the cache when it is objects, and not columns."""
_GROUPS_PER_BATCH = 256


def parse_split(
    split: Split,
    source: Source,
    recipe: Recipe,
    edit: Edit | None = None,
    seen: Seen | None = None,
    template_keys: TemplateKeys | None = None,
) -> Iterator[Entry]:
    """Yield what `parse_batches` does, as one entry for each record."""
    for batch in parse_batches(split, source, recipe, edit, seen, template_keys):
        yield from batch.all_entries()


def parse_batches(
    split: Split,
    source: Source,
    recipe: Recipe,
    edit: Edit | None = None,
    seen: Seen | None = None,
    template_keys: TemplateKeys | None = None,
) -> Iterator[RecordBatch]:
    """Return a split's records in order, in batches. The files' formats and the ledger's counts go into `seen`."""
    seen = seen or Seen()
    context = context_of(source, recipe, seen.keys)
    batches = _SplitParser(source, context, edit, seen, template_keys).batches(split)
    if OBJECTIVES[recipe.objective].compares:
        return _with_answers_grouped(list(batches), context, template_keys)
    return batches


def _with_answers_grouped(
    batches: list[RecordBatch], context: Context, template_keys: TemplateKeys | None
) -> Iterator[RecordBatch]:
    """Make one record of all the rows that each give one scored answer to the same prompt."""
    if not any(prompt_of_single_answer(entry.record) for batch in batches for entry in batch.entries):
        return iter(batches)
    entries = [entry for batch in batches for entry in batch.all_entries()]
    groups = [
        without_harmful_answers_of_group(entry, context) for entry in join_answers(entries, context, template_keys)
    ]
    starts = range(0, len(groups), _GROUPS_PER_BATCH)
    return (RecordBatch.of(groups[start : start + _GROUPS_PER_BATCH]) for start in starts)


class _SplitParser:
    def __init__(
        self, source: Source, context: Context, edit: Edit | None, seen: Seen, template_keys: TemplateKeys | None
    ) -> None:
        self._source = source
        self._context = context
        self._limits = context.recipe.limits
        self._edit = edit
        self._seen = seen
        self._log_parser = LogParser(source, context, seen, template_keys, _parse_entry)
        self._column_readers: dict[Format | None, ColumnReader] = {}
        self._advice_by_keys: dict[frozenset[str], str] = {}

    def batches(self, split: Split) -> Iterator[RecordBatch]:
        ledger = self._context.ledger
        rows = chain.from_iterable(map(self._placed_rows, split.excerpts))
        batch_size = _FEWEST_BATCH_ROWS
        while batch_rows := list(islice(rows, batch_size)):
            characters_before = ledger.counts[TEXT]
            batch = self._parse_batch(batch_rows)
            batch_size = _next_batch_size(
                batch, rows=len(batch_rows), characters=ledger.counts[TEXT] - characters_before
            )
            yield batch
        ledger.key_counter.finish_split(ledger.counts)

    def _placed_rows(self, excerpt: Excerpt) -> Iterator[PlacedRow]:
        if self._edit:
            rows = self._edit(excerpt.name, rows_of(excerpt, self._limits))
        else:
            rows = raw_rows_of(excerpt, self._limits)
        file_format = fixed_format(excerpt, self._context)
        if file_format is None:
            file_format, rows = self._detect_format(excerpt, rows)
        if file_format:
            self._seen.formats[excerpt.name] = file_format.name
        # A transform's rows are not in the excerpt's bytes, so a search of those says nothing about them.
        lines_without_secrets = set() if self._source.transform else clean_lines(excerpt)
        return (PlacedRow(excerpt, file_format, line, row, line in lines_without_secrets) for line, row in rows)

    def _detect_format(
        self, excerpt: Excerpt, rows: Iterator[NumberedRow]
    ) -> tuple[Format | None, Iterator[NumberedRow]]:
        """Return the format that most of the file's first rows have, and all of `rows` again."""
        if excerpt.head is not None and not self._edit:  # the reader has kept an outline of those rows
            first_rows = orjson.loads(excerpt.head)
        else:
            numbered_rows = [(line, decode_row(row, self._limits)) for line, row in _take_first_rows(rows)]
            first_rows = [row for _, row in numbered_rows]
            rows = chain(numbered_rows, rows)
        respelled_rows = (
            as_row(row, self._context) for row in first_rows if isinstance(row, dict) or holds_objects(row)
        )
        return under_preset(commonest_format(respelled_rows), self._context), rows

    def _parse_batch(self, rows: list[PlacedRow]) -> RecordBatch:
        secrets = secrets_by_row([None if row.is_clean else row.raw for row in rows], self._limits)
        for index in secrets:
            rows[index].has_secret = True
        chats, in_columns = self._column_reader(rows[-1].format).read(rows)

        entries: list[Entry] = []
        record_counts = np.ones(len(rows), np.int64)  # a log or a packed row gives any number of records
        for index in np.flatnonzero(~in_columns).tolist():
            self._context.finds_secrets = index in secrets
            row_entries = self._parse_row(rows[index])
            if index in secrets:
                row_entries = [without_quotes_of(secrets[index], entry) for entry in row_entries]
            record_counts[index] = len(row_entries)
            entries += row_entries
        return RecordBatch(chats, entries, np.repeat(in_columns, record_counts))

    def _column_reader(self, file_format: Format | None) -> ColumnReader:
        if file_format not in self._column_readers:
            self._column_readers[file_format] = ColumnReader(file_format, self._context)
        return self._column_readers[file_format]

    def _parse_row(self, placed: PlacedRow) -> list[Entry]:
        context = self._context
        file = context.file = placed.excerpt.name
        row = decode_row(placed.raw, self._limits)
        record_rows = [row]
        if type(row) is dict:
            if not LOG_KEYS.isdisjoint(row):
                log_entries = self._log_parser.entries(row, file, placed.line)
                if log_entries is not None:
                    return log_entries
            if "input_ids" in row or placed.format is FORMATS["input-ids"]:
                record_rows = unpack_row(row, context)
        entries = []
        for record_row in record_rows:
            entry = _parse_entry(record_row, file, placed.line, placed.format, context)
            refusal = entry.record
            if isinstance(refusal, Reject) and refusal.reason in _REASONS_WITH_ADVICE and isinstance(record_row, dict):
                detail = f"{refusal.detail} {self._advice_on(record_row, placed.excerpt)}".rstrip()
                entry = entry._replace(record=Reject(refusal.reason, detail))
            entries.append(entry)
        return entries

    def _advice_on(self, row: Row, excerpt: Excerpt) -> str:
        """Return the advice for rows with these keys. It is slow to work out, so that is done once and for few sets."""
        keys = frozenset(row)
        if keys not in self._advice_by_keys and len(self._advice_by_keys) < _MOST_ADVISED_KEY_SETS:
            numbered_rows: Iterator[NumberedRow] = islice(rows_of(excerpt, self._limits), HEAD_ROWS)
            if self._edit:
                numbered_rows = self._edit(excerpt.name, numbered_rows)
            first_rows = [first_row for _, first_row in numbered_rows if type(first_row) is dict]
            self._advice_by_keys[keys] = advise_on_row(row, first_rows, self._source, self._context.recipe)
        return self._advice_by_keys.get(keys, "")


def _parse_entry(row: Any, file: str, line: int, file_format: Format | None, context: Context) -> Entry:
    """Parse a row and count it. If the row cannot be read, its entry holds the reason."""
    ledger = context.ledger
    try:
        record = parse_record(row, file_format, context)
        ledger.count_record(record, file, line, is_log=context.in_session_log)
        return Entry(file, line, record)
    except Exception as error:
        refusal = refusal_for(error)
    if isinstance(refusal, Skip):  # its doubts count too, since by the other reading it might be trained
        ledger.count_problems(DOUBTS, file, line)
    return Entry(file, line, refusal)


def _next_batch_size(batch: RecordBatch, *, rows: int, characters: int) -> int:
    """Return how many rows to read next, if they are like the `rows` that gave this batch of so many `characters`."""
    size = min(rows * _BATCH_CHARACTERS // (characters + 1), _MOST_BATCH_ROWS)
    if not len(batch.chats):
        size //= _GROWTH_AS_OBJECTS
    return max(size, _FEWEST_BATCH_ROWS)


def _take_first_rows(rows: Iterator[NumberedRow]) -> list[NumberedRow]:
    """Take the rows that decide a file's format. Those that a filter removed are taken too, and do not count."""
    first_rows = []
    unfiltered = 0
    for line, row in rows:
        first_rows.append((line, row))
        if not (isinstance(row, Skip) and row.reason == "filtered"):
            unfiltered += 1
        if unfiltered == HEAD_ROWS:
            break
    return first_rows
