"""This module gathers the rows of a source into whole records, and cuts those into excerpts.

Each group of rows becomes one row, `{"rows": [...]}`, or for OpenAssistant's flat table a tree. A gap is a row that
cannot be read, in a record whose rows each continue the one before. What follows a gap may lack its context.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import orjson

from raysft.errors import Reject, Skip
from raysft.reading.encode import as_written
from raysft.reading.excerpts import Cut, Excerpt, ExcerptKind, rows_of
from raysft.reading.gathering.forest import linked_rows, refusal_at, trees_of
from raysft.reading.gathering.keys import KeyFinder
from raysft.reading.gathering.kinds import FLAT_TABLE, Grouping
from raysft.reading.gathering.table import GatheredGroup, Keyed, StoredRow, gather_groups, join_groups
from raysft.reading.refusals import too_large, unreadable_value
from raysft.reading.spellings import Spellings
from raysft.recipe.reading import Limits

# The table keeps only bytes, so a row's JSON is stored after one of these tags. A refusal has no tag.
_ROW_TAG = b"r"
_AFTER_GAP_TAG = b"g"


def cut_groups(
    excerpts: Iterable[Excerpt], grouping: Grouping, spellings: Spellings, size: int, limits: Limits
) -> Iterator[Cut]:
    """Yield excerpts of about `size` bytes of whole records, in the order of the records' first rows."""
    kind: ExcerptKind
    keyed_rows: Iterable[Keyed]
    if grouping == FLAT_TABLE:
        kind = "trees"
        keyed_rows = chain.from_iterable(
            linked_rows(excerpt.name, rows_of(excerpt, limits), spellings) for excerpt in excerpts
        )
    else:
        kind = "numbered"
        keyed_rows = _keyed_rows(excerpts, KeyFinder(grouping, spellings), limits)

    def each_record() -> Iterator[GatheredGroup]:
        for rows, progress in gather_groups(keyed_rows):
            for record in _records_of_group(rows, kind, limits):
                yield GatheredGroup([record], progress)

    for records, progress in join_groups(each_record(), size, within_files=True):
        data = b"\n".join(record.data for record in records)
        yield Cut(Excerpt(records[0].file, kind, data, first_line=0), progress)


def _keyed_rows(excerpts: Iterable[Excerpt], finder: KeyFinder, limits: Limits) -> Iterator[Keyed]:
    """Yield each row, tagged, with its keys. A row that cannot be read is a refusal with no keys."""
    file_with_gap = None
    for excerpt in excerpts:
        file = excerpt.name
        for line, row in rows_of(excerpt, limits):
            try:
                if isinstance(row, Reject):
                    raise row
                keys = finder.keys_of(file, row)
                data = _encode_row(row)
            except Reject as refusal:
                if finder.is_in_sequence(file) and not isinstance(refusal, Skip):
                    file_with_gap = file
                yield refusal_at(file, line, refusal), []
            else:
                tag = _AFTER_GAP_TAG if file_with_gap == file else _ROW_TAG
                yield StoredRow(file, line, tag + data), keys
                file_with_gap = None
    finder.check_key_was_found()


def _encode_row(row: object) -> bytes:
    try:
        return as_written([[[row]]])[3:-3]  # three levels for the list that will hold it, so that it parses again
    except (ValueError, TypeError, RecursionError) as error:
        raise unreadable_value(error) from None


def _records_of_group(group: Iterable[StoredRow], kind: ExcerptKind, limits: Limits) -> Iterable[StoredRow]:
    """Return the records that a group makes. A group over the size limit is refused before it is all in memory."""
    rows = []
    total_bytes = 0
    for row in group:
        rows.append(row)
        total_bytes += len(row.data)
        if total_bytes > limits.record_bytes and len(rows) > 1:  # a lone refusal keeps its own reason
            return [refusal_at(rows[0].file, rows[0].line, too_large(limits))]
    return trees_of(rows) if kind == "trees" else _record_up_to_gap(rows)


def _record_up_to_gap(rows: list[StoredRow]) -> Iterator[StoredRow]:
    """Yield the record of the rows before any gap, and one refusal for all the rows after it."""
    first = rows[0]
    if not first.data.startswith((_ROW_TAG, _AFTER_GAP_TAG)):  # it is refused already
        yield first
        return
    gap = next((index for index, row in enumerate(rows) if row.data.startswith(_AFTER_GAP_TAG)), len(rows))
    if gap > 0:
        placed_rows = [[row.file, row.line, orjson.Fragment(row.data[1:])] for row in rows[:gap]]
        yield first._replace(data=orjson.dumps([first.line, placed_rows]))
    if gap < len(rows):
        detail = f"the row before it is rejected, so the {len(rows) - gap:,} from here on may lack their context."
        yield refusal_at(rows[gap].file, rows[gap].line, Reject("orphan", f"{detail} Mend or remove that row."))
