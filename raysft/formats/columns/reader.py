"""The column reader takes the usual chats out of a batch of rows. `formats/entries.py` gives it every batch.

It decodes the rows, has the column parser parse them, and counts their unread keys as the ledger would. It learns the
file's keys as it goes, from rows that do not fit the keys that it knows.
"""

from collections import Counter
from itertools import compress, repeat
from operator import is_not
from typing import Any

import msgspec
import numpy as np

from raysft.accounting.tally import Counted
from raysft.formats.columns.chats import NO_CHATS, ChatColumns
from raysft.formats.columns.keys import FileKeys, KeyExamples, map_file_keys
from raysft.formats.columns.parsing import ColumnParser
from raysft.formats.context import Context
from raysft.formats.key_counts import SCORED, TEXT, Level
from raysft.formats.registry import LABELLING_TEMPLATES, Format
from raysft.objectives import OBJECTIVES
from raysft.ragged import Flags, Indices, Objects, flags_of, objects, owners_of
from raysft.reading.excerpts import Excerpt, decode_row

_EXAMPLE_ROWS = 8
"""This many of a batch's rows that do not fit are searched for new keys."""


class PlacedRow(msgspec.Struct, gc=False):
    """A row, with the place that it comes from. One is made for each row, and a struct is the quickest to make."""

    excerpt: Excerpt
    format: Format | None
    """The format of its file."""
    line: int
    raw: Any
    """The row as `raw_rows_of` gave it, which may be undecoded JSON."""
    is_clean: bool = False
    """A search of its excerpt's bytes has shown that it holds no secret."""
    has_secret: bool = False
    """It holds a secret, and so is left to the row parser."""


class ColumnReader:
    """It reads the rows of a split whose files have one format."""

    def __init__(self, file_format: Format | None, context: Context) -> None:
        self._format = file_format
        self._context = context
        self._has_groups = OBJECTIVES[context.recipe.objective].has_groups
        self._examples = KeyExamples()
        self._keys: FileKeys | None = None

    def read(self, rows: list[PlacedRow]) -> tuple[ChatColumns, Flags]:
        """Return the chats of the rows that it takes, and whether it takes each row."""
        is_taken = np.zeros(len(rows), bool)
        if self._format is None or self._context.recipe.chat_template in LABELLING_TEMPLATES:
            return NO_CHATS, is_taken
        is_wanted = [row.format is self._format and not row.has_secret for row in rows]
        structs = self._decode([row.raw for row in compress(rows, is_wanted)], self._format)
        decoded_rows = np.flatnonzero(is_wanted)[flags_of(map(is_not, structs, repeat(None)))]
        if self._keys is None or not len(decoded_rows):
            return NO_CHATS, is_taken

        sources = objects([row.excerpt.name for row in rows])
        lines = np.array([row.line for row in rows], np.int64)
        parser = ColumnParser([struct for struct in structs if struct is not None], self._keys, self._context)
        try:
            taken, chats = parser.parse(sources[decoded_rows], lines[decoded_rows])
            if not len(chats):
                return NO_CHATS, is_taken
            counts = self._count(chats, format_name=SCORED if self._has_groups else self._format.name)
        except RecursionError:  # the row parser finds the row that nests so deep
            return NO_CHATS, is_taken
        self._context.ledger.counts.update(counts)
        if self._keys.row.rejected and not self._has_groups:
            self._context.ledger.count_rejected_answers(len(chats))
        is_taken[decoded_rows[taken]] = True
        return chats, is_taken

    def _decode(self, rows: list[Any], file_format: Format) -> list[Any]:
        """Return each row as a struct, or None. If some that do not fit have new keys, learn those and try again."""
        structs = self._decode_by_known_keys(rows)
        if file_format.map_keys is None:
            return structs
        unfit_rows = [row for row, struct in zip(rows, structs, strict=True) if struct is None]
        has_new_keys = False
        for row in unfit_rows[:_EXAMPLE_ROWS]:
            if self._examples.add(decode_row(row, self._context.recipe.limits)):
                has_new_keys = True
        if not has_new_keys:
            return structs
        self._keys = map_file_keys(self._examples, file_format.map_keys, self._context)
        if self._keys and self._has_groups and not self._keys.row.rejected:
            self._keys = None  # of all rows with scores, only pairs are read in columns
        return self._decode_by_known_keys(rows)

    def _decode_by_known_keys(self, rows: list[Any]) -> list[Any]:
        if self._keys is None:
            return [None] * len(rows)
        return self._keys.struct_type.decode(rows)

    def _count(self, chats: ChatColumns, *, format_name: str) -> Counter[Counted]:
        """Return what the ledger would count of these chats. It is kept apart, so that a failure counts nothing."""
        counts = Counter({TEXT: int(chats.cell_lengths.sum())})
        chat_of_each_message = owners_of(chats.message_counts)
        for key, values in chats.message_metadata.items():
            self._count_key(counts, chats, format_name, "message", key, values, owners=chat_of_each_message)
        for key, values in chats.metadata.items():
            self._count_key(counts, chats, format_name, "record", key, values, owners=np.arange(len(chats)))
        return counts

    def _count_key(
        self,
        counts: Counter[Counted],
        chats: ChatColumns,
        format_name: str,
        level: Level,
        key: str,
        values: Objects,
        *,
        owners: Indices,
    ) -> None:
        """Count one unread key. `owners` gives the index of the chat that each of its values is in."""
        has_value = flags_of(map(is_not, values, repeat(None)))
        if not has_value.any():
            return
        owners = owners[has_value]
        records = int(np.count_nonzero(np.diff(owners, prepend=-1)))
        key_counter = self._context.ledger.key_counter
        suspects = key_counter.count_values(counts, format_name, level, key, values[has_value], records=records)
        if not suspects:
            return
        # Only these few chats are made into objects, to be compared with their values.
        suspected = chats.select(np.unique(owners[suspects]))
        for chat, file, line in zip(suspected.chats(), suspected.sources, suspected.lines, strict=True):
            holders = chat.messages if level == "message" else [chat]
            chat_values = [holder.unread[key] for holder in holders if holder.unread and key in holder.unread]
            key_counter.count_leftover(counts, chat, level, key, chat_values, file, int(line))
