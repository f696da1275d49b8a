"""The ledger is where a parser reports the keys that it did not read, and the problems that it found.

A parser takes each key that it reads out of its own copy of a row, a message or a part, and hands the rest to the
ledger. So a key that no code knows is still named to the user, and needs no list. The ledger holds the reports on the
current record. `count_record` adds them to the counts of the split, which become its tally's `keys`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from raysft.accounting.table import doubt_message
from raysft.accounting.tally import Counted, count_problem
from raysft.errors import Reject
from raysft.formats.key_counts import REJECTED_ANSWERS, TEXT, KeyCounter, Level, UnreadValues
from raysft.formats.meanings import looks_like_mask
from raysft.formats.values import holds_something
from raysft.reading.spellings import squeezed, yaml_key
from raysft.types import Chat, Document, Record

_CHARACTERS_PER_TOKEN = 4


class Ledger:
    def __init__(
        self, ignore_keys: Iterable[str], replaced_keys: Iterable[str] = (), counts: Counter[Counted] | None = None
    ) -> None:
        """`replaced_keys` are those in whose place the user's mapping has put another."""
        self.ignored = frozenset(map(squeezed, ignore_keys))
        self.counts: Counter[Counted] = Counter() if counts is None else counts
        self.key_counter = KeyCounter(replaced_keys)
        # The rest is about the current record.
        self.format_name = ""
        """The format under which its unread keys are counted."""
        self.problems: set[str] = set()
        """Its problems, by their names in `accounting/table.py`."""
        self._questions: dict[str, str] = {}
        """The message of each of its doubts that names the record's own keys."""
        self._unread: UnreadValues = {}

    def clear(self) -> None:
        """Forget the current record."""
        self._unread.clear()
        self.problems.clear()
        self._questions.clear()

    def ignores(self, key: str) -> bool:
        """Return whether the recipe lists a key in `ignore_keys`."""
        return bool(self.ignored) and squeezed(key) in self.ignored

    def doubt(self, name: str, text: str, other_reading: str) -> None:
        """Report a doubt. `text` names the record's own keys, and `other_reading` ends with its remedy."""
        self.problems.add(name)
        self._questions.setdefault(name, doubt_message(name, text, other_reading))

    @contextmanager
    def collect_problems(self) -> Iterator[set[str]]:
        """Collect the problems that are reported within the block in a set of their own. The record keeps none."""
        problems = self.problems
        questions = self._questions
        self.problems = set()
        self._questions = {}
        try:
            yield self.problems
        finally:
            self.problems = problems
            self._questions = questions

    def unread(self, level: Level, rest: dict[str, Any]) -> dict[str, Any] | None:
        """Report the keys that are left of an object. Return those that hold something and are not ignored.

        Raise Reject for a key of a message, a part or a call that may say what to train.
        """
        if not rest:
            return None
        unread = {str(key): value for key, value in rest.items() if holds_something(value)}
        if self.ignored:
            unread = {key: value for key, value in unread.items() if not self.ignores(key)}
        for key, value in unread.items():
            if level in ("message", "part", "call") and looks_like_mask(key):
                raise _unknown_mask(level, key)
            self._unread.setdefault((level, key), []).append(value)
        return unread or None

    def unread_items(self) -> list[tuple[str, Any]]:
        """Return the current record's unread keys, each with its value. A key comes once for each of its values."""
        return [(key, value) for (_, key), values in self._unread.items() for value in values]

    def count_record(self, record: Record | None, file: str, line: int, *, is_log: bool) -> None:
        """Add the current record to the counts. `record` is None for the events of a log, which make no record."""
        self.counts[TEXT] += _character_count(record)
        if self._unread:
            # A record of an agent's log leaves nothing behind, since its reader knows all that the model saw.
            compared_record = None if is_log else record
            self.key_counter.count_keys(self.counts, self.format_name, self._unread, compared_record, file, line)
        if self.problems:
            self.count_problems(self.problems, file, line)

    def count_problems(self, names: Collection[str], file: str, line: int) -> None:
        """Count those of these problems that the current record has."""
        for name in self.problems.intersection(names):
            count_problem(self.counts, name, file, line, self._questions.get(name, ""))

    def count_rejected_answers(self, answers: int) -> None:
        """Count the worse answers of a record, which `sft` leaves out."""
        if answers:
            self.counts[REJECTED_ANSWERS] += answers


def _character_count(record: Record | None) -> int:
    if isinstance(record, Chat):
        characters = 0
        for message in record.messages:
            characters += len(message.content)
            if message.reasoning:
                characters += len(message.reasoning)
        return characters
    if isinstance(record, Document):
        return sum([len(span.text) for passage in record.passages for span in passage.spans])
    if record is None:
        return 0
    return _CHARACTERS_PER_TOKEN * (len(record.prompt) + len(record.completion))


def _unknown_mask(level: Level, key: str) -> Reject:
    name = yaml_key(key[:200])
    return Reject(
        "unknown_mask",
        f"the {level}'s key `{key:.60}` looks like a loss mask, and its meaning is not known. In a --recipe, give "
        f"`field_names: {{{name}: weight}}` if 1 or true means trained, `field_names: {{{name}: masked}}` if it "
        f"means not trained, or `ignore_keys: [{name}]` if it is no mask.",
    )
