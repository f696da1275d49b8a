"""The account of what parsing did not read, and of what it noticed in the records that it kept.

A parser takes each key that it reads out of its own copy of a row, a message or a part, and hands the rest to the
ledger. So a key that no code knows is named, and needs no list.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, Literal

from raysft.accounting.tally import Counted
from raysft.errors import Reject
from raysft.reading.decode import to_json
from raysft.reading.spellings import SCORE_KEYS, squeezed, words
from raysft.types import Chat, Document, Record

Level = Literal["record", "message", "part", "call", "tool", "response", "log entry", "status event"]

TEXT = Counted("text")
"""All characters, read or not."""
MEASURES = ("count", "size", "prose", "strings")
"""The records that have a key, its characters, those of them that read as words, and its values that are strings."""
GRADE = "grade"
"""The measure of the records that have one value of an unread score."""
_SCORES = frozenset(map(squeezed, SCORE_KEYS))
OTHER_KEYS = "(other keys)"
_GRADE = re.compile(r"-?\d{1,9}(\.\d*)?")
_MOST_KEYS = 200
_MASK_WORD = re.compile("(un|no)?(loss|mask|train|weight)")


@lru_cache(maxsize=4096)
def looks_like_mask(key: str) -> bool:
    return any(_MASK_WORD.match(word) for word in words(key))


def yaml_key(key: str) -> str:
    """The key as it is typed in a recipe."""
    is_word = re.fullmatch(r"[^\W\d][\w-]*", key) and not re.fullmatch("(?i)yes|no|on|off|true|false|null", key)
    return key if is_word else to_json(_encodable(key)).decode()


class Ledger:
    def __init__(self, ignore_keys: Iterable[str]) -> None:
        self.ignored = frozenset(map(squeezed, ignore_keys))
        self.remarks: set[str] = set()
        """The notes, harms and doubts that have befallen the record in hand."""
        self._unread: list[tuple[Level, str, Any]] = []
        self._counters: dict[tuple[str, Level, str], list[Counted]] = {}

    def clear(self) -> None:
        """Start a record."""
        self._unread.clear()
        self.remarks.clear()

    def held(self) -> list[tuple[str, Any]]:
        """The unread keys of the record in hand, with their values."""
        return [(key, value) for _, key, value in self._unread]

    def ignores(self, key: str) -> bool:
        return bool(self.ignored) and squeezed(key) in self.ignored

    def unread(self, level: Level, rest: dict[str, Any]) -> dict[str, Any] | None:
        """Note the keys that are left of an object, and give those that hold something and are not ignored.

        Raises Reject for a key of a message, a part or a call that may say what to train.
        """
        if not rest:
            return None
        held = {str(key): value for key, value in rest.items() if holds(value) and not self.ignores(str(key))}
        for key, value in held.items():
            if level in ("message", "part", "call") and looks_like_mask(key):
                raise _unknown_mask(level, key)
            self._unread.append((level, key, value))
        return held or None

    def add_to(self, counts: Counter[Counted], record: Record | None, format_name: str, file: str, line: int) -> None:
        """Count the record in hand. A key counts once for a record, however many of its messages have it."""
        total = _characters(record) if record else 0
        if not self._unread and not self.remarks:
            counts[TEXT] += total
            return
        values: dict[tuple[Level, str], list[Any]] = {}
        for level, key, value in self._unread:
            values.setdefault((level, key), []).append(value)
        counted = set()
        for (level, key), own in values.items():
            count = self._counters_of(format_name, level, key)[0]
            self.add_values(counts, format_name, level, key, own, records=int(count not in counted))
            counted.add(count)
        counts[TEXT] += total
        self.add_remarks(counts, self.remarks, file, line)

    def add_values(
        self, counts: Counter[Counted], format_name: str, level: Level, key: str, values: Iterable[Any], records: int
    ) -> None:
        """Count the values that so many records hold under a key that is not read."""
        is_score = level == "record" and squeezed(key) in _SCORES
        size = prose = strings = 0
        for value in values:
            if type(value) is str:
                text = value
                strings += 1
            else:
                text = to_json(value).decode()
            size += len(text)
            if " " in text or not text.isascii() or (text is value and len(text) > 64):
                prose += len(text)
            if is_score and _GRADE.fullmatch(text):
                counts[Counted(GRADE, f"{float(text):.2g}", level, key)] += 1
        if level in ("log entry", "status event"):  # however long, it is no text that is missed
            prose = strings = 0
        counts[TEXT] += size
        for counter, more in zip(
            self._counters_of(format_name, level, key), (records, size, prose, strings), strict=True
        ):
            if more:
                counts[counter] += more

    def add_remarks(self, counts: Counter[Counted], kinds: Collection[str], file: str, line: int) -> None:
        """Count those of these remarks that the record in hand has."""
        for kind in self.remarks.intersection(kinds):
            counts[Counted("remark", kind)] += 1
            if counts[Counted("remark", kind)] == 1:
                counts[Counted("first", kind, f"{_encodable(file).expandtabs()}:{line}")] = 1

    def _counters_of(self, format_name: str, level: Level, key: str) -> list[Counted]:
        """Past a limit, keys share their counters, since some files use ids as keys."""
        if (format_name, level, key) not in self._counters and len(self._counters) >= _MOST_KEYS:
            key = OTHER_KEYS
        if (format_name, level, key) not in self._counters:
            name = _encodable(key[:200])
            self._counters[format_name, level, key] = [Counted(one, format_name, level, name) for one in MEASURES]
        return self._counters[format_name, level, key]


def holds(value: Any) -> bool:
    return bool(value) or isinstance(value, int | float)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _characters(record: Record) -> int:
    if isinstance(record, Chat):
        total = 0
        for one in record.messages:
            total += len(one.content) + len(one.reasoning) if one.reasoning else len(one.content)
        return total
    if isinstance(record, Document):
        return sum([len(span.text) for passage in record.passages for span in passage.spans])
    return 4 * (len(record.prompt) + len(record.completion))  # a token is about four characters


def _unknown_mask(level: Level, key: str) -> Reject:
    name = yaml_key(key[:200])
    return Reject(
        "unknown_mask",
        f"the {level}'s key `{key:.60}` looks like a loss mask, and its meaning is not known. In a --recipe, give "
        f"`field_names: {{{name}: weight}}` if 1 or true means trained, `field_names: {{{name}: masked}}` if it "
        f"means not trained, or `ignore_keys: [{name}]` if it is no mask.",
    )
