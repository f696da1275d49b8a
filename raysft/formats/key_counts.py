"""This measures the keys that parsing left unread, for the row parser's ledger and for the column parser alike.

A key is known by its name and its level, which is the kind of object that has it. Its numbers go into a counter whose
keys are `Counted`, and `unread.py` reads them back. The measures' names are written to manifests, so they are fixed.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from raysft.accounting.tally import Counted, encodable, place_text
from raysft.formats.left_behind import leftover_under, may_leave_something
from raysft.formats.meanings import looks_like_link
from raysft.reading.decode import to_json
from raysft.reading.spellings import SCORE_KEYS, squeezed
from raysft.types import Record

Level = Literal["record", "message", "part", "call", "tool", "response", "log entry", "status event"]
UnreadValues = dict[tuple[Level, str], list[Any]]
"""The values that one record has under each unread key. A key of its messages may have several."""

TEXT = Counted("text")
"""It counts all characters, read or not."""
REJECTED_ANSWERS = Counted("rejected_answers")
"""It counts the worse answers that `sft` left out."""

RECORDS = "count"
"""The measure of the records that have a key."""
CHARACTERS = "size"
"""The measure of the characters of its values."""
PROSE = "prose"
"""The measure of those of its characters that read as words."""
STRINGS = "strings"
"""The measure of its values that are strings."""
SIZE_MEASURES = (RECORDS, CHARACTERS, PROSE, STRINGS)
GRADE = "grade"
"""The measure of the records that have one value of an unread score."""
LEFT_BEHIND = "left behind"
"""The measure of the records in which a key holds one kind of `Leftover`."""
FIRST_LEFT_BEHIND = "first left behind"
"""The measure whose subject is the file and line of the first of those records."""

SCORED = "scored"
"""It stands for the format of any record under an objective that scores its answers."""
OTHER_KEYS = "(other keys)"
"""The keys past `_MOST_KEYS` are counted under this one name, since some files use ids as keys."""

_MOST_KEYS = 200
_LONGEST_NAME = 200
_LONGEST_ID = 64
"""A string without spaces that is longer than this counts as prose all the same."""
_COMPARED_LEVELS = ("record", "message", "part", "call")
"""Only these can leave something behind. Responses and tools have known schemas, and a log has lists of its own."""
_SCORE_KEYS = frozenset(map(squeezed, SCORE_KEYS))
_NUMBER = re.compile(r"-?\d{1,9}(\.\d*)?")


class _Counters(NamedTuple):
    """One key's counter for each of `SIZE_MEASURES`."""

    records: Counted
    characters: Counted
    prose: Counted
    strings: Counted


class KeyCounter:
    """It counts the unread keys of one split."""

    def __init__(self, replaced_keys: Iterable[str]) -> None:
        self._replaced_keys = frozenset(replaced_keys)
        self._counters: dict[tuple[str, Level, str], _Counters] = {}
        self._counted_names: dict[tuple[Level, str], str] = {}
        self._first_leftovers: dict[tuple[Level, str], tuple[str, int]] = {}
        """The file and line at which each key first left something behind."""

    def count_keys(
        self,
        counts: Counter[Counted],
        format_name: str,
        unread: UnreadValues,
        record: Record | None,
        file: str,
        line: int,
    ) -> None:
        """Count one record's unread keys. If the `record` is given, also count what they hold that it lacks."""
        used_counters = set()
        for (level, key), values in unread.items():
            counter = self._counters_of(format_name, level, key).records
            records = 0 if counter in used_counters else 1  # several keys may share that of `OTHER_KEYS`
            used_counters.add(counter)
            suspects = self.count_values(counts, format_name, level, key, values, records=records)
            if record and level in _COMPARED_LEVELS and (suspects or looks_like_link(key)):
                self.count_leftover(counts, record, level, key, values, file, line)

    def count_values(
        self, counts: Counter[Counted], format_name: str, level: Level, key: str, values: Iterable[Any], *, records: int
    ) -> list[int]:
        """Count the values that so many records have under a key. Return the indices of those that may leave something.

        Only those few need the slow comparison of `count_leftover`.
        """
        is_score = level == "record" and squeezed(key) in _SCORE_KEYS
        suspects = []
        characters = prose = strings = 0
        for index, value in enumerate(values):
            is_string = type(value) is str
            if is_string:
                text = value
                strings += 1
            else:
                text = to_json(value).decode()
            characters += len(text)
            may_hold_strings = is_string or "[" in text or ':"' in text
            if may_hold_strings and may_leave_something(text):
                suspects.append(index)
            if " " in text or not text.isascii() or (is_string and len(text) > _LONGEST_ID):
                prose += len(text)
            if is_score and _NUMBER.fullmatch(text):
                counts[Counted(GRADE, f"{float(text):.2g}", level, key)] += 1
        if level in ("log entry", "status event"):  # however long, it is no text that is missed
            prose = strings = 0
        counts[TEXT] += characters
        counters = self._counters_of(format_name, level, key)
        for counter, amount in zip(counters, (records, characters, prose, strings), strict=True):
            if amount:
                counts[counter] += amount
        return suspects

    def count_leftover(
        self, counts: Counter[Counted], record: Record, level: Level, key: str, values: list[Any], file: str, line: int
    ) -> None:
        """Count the record if the values of one of its unread keys hold something that it lacks."""
        leftover = leftover_under(key, level, values, record)
        if leftover is None or (level == "record" and key in self._replaced_keys):
            return
        name = self._counted_names.get((level, key), OTHER_KEYS)
        counts[Counted(LEFT_BEHIND, leftover, level, name)] += 1
        first_place = self._first_leftovers.get((level, name))
        if first_place is None or (file, line) < first_place:
            self._first_leftovers[level, name] = (file, line)

    def finish_split(self, counts: Counter[Counted]) -> None:
        """Add the place where each key first left something behind. The two parsers find those out of order."""
        for (level, name), (file, line) in self._first_leftovers.items():
            counts[Counted(FIRST_LEFT_BEHIND, place_text(file, line), level, name)] = 1

    def _counters_of(self, format_name: str, level: Level, key: str) -> _Counters:
        counters = self._counters.get((format_name, level, key))
        if counters:
            return counters
        if len(self._counters) >= _MOST_KEYS and key != OTHER_KEYS:
            return self._counters_of(format_name, level, OTHER_KEYS)
        name = encodable(key[:_LONGEST_NAME])
        counters = _Counters(*(Counted(measure, format_name, level, name) for measure in SIZE_MEASURES))
        self._counted_names[level, key] = name
        self._counters[format_name, level, key] = counters
        return counters
