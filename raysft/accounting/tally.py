"""A tally counts what happened to the records of a split, a source or a store.

Each task of a run fills one for its split. The driver adds those up, and writes the sums into the manifest.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

EXAMPLES = 5
"""A tally keeps this many examples of each reason."""
LENGTH_BUCKETS = 64
FATES = ("records", "kept", "skipped", "rejected", "dropped_turns")
UNLISTED = ("filtered", "not_taken")
"""The recipe asked for these reasons. They are counted, and have no line in rejects.jsonl."""

# These two measures are written to manifests and receipts, so their spelling is fixed.
_PROBLEM = "remark"
_FIRST_CASE = "first"


class Counted(NamedTuple):
    """The name of a number that parsing counts. Its `measure` says what the other fields hold.

    The measures of problems are in this file, and those of unread keys are in `formats/key_counts.py`.
    """

    measure: str
    subject: str = ""
    """The format of an unread key's record, the value of a grade, or the name of a problem."""
    place: str = ""
    """The level of an unread key, such as `message`, or the file and line of a problem's first case."""
    key: str = ""
    """The unread key, or the question that a doubt's first case raises."""


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    """`records`, `kept`, `skipped`, `rejected`, `dropped_turns`, `weighted` samples, `flat_tokens`, `tree_tokens`,
    and the `answers` and `reasoning_answers` of the records that were kept."""
    reasons: Counter[str] = field(default_factory=Counter)
    """The records and turns that were left out, by `kind:reason`. The kind is `skipped`, `rejected` or `turn`."""
    notes: Counter[str] = field(default_factory=Counter)
    """The problems that were found after parsing, by their names in `table.py`."""
    formats: Counter[str] = field(default_factory=Counter)
    """Records by the format of their file."""
    lengths: Counter[str] = field(default_factory=Counter)
    """Samples by length, rounded up to a multiple of `bucket_width`."""
    lost: Counter[str] = field(default_factory=Counter)
    """Trainable tokens lost to the length limit, by the length that would have kept them."""
    untrained: Counter[str] = field(default_factory=Counter)
    """Trainable tokens lost otherwise, by reason. Those of a turn that was never rendered are estimated."""
    sample_fields: Counter[str] = field(default_factory=Counter)
    notices: Counter[str] = field(default_factory=Counter)
    keys: Counter[Counted] = field(default_factory=Counter)
    """What parsing counted: unread keys, and the problems that it found."""
    unbuilt: Counter[str] = field(default_factory=Counter)
    """The part of `reasons` that came after the steps, in rendering or tokenizing. Only recipes that curate have it."""
    groups: Counter[str] = field(default_factory=Counter)
    """See `count_groups`."""
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """The first lines of rejects.jsonl for each key of `reasons`."""

    @property
    def lists_any(self) -> bool:
        """Whether any of its reasons has a line in rejects.jsonl."""
        return any(reason_in(key) not in UNLISTED for key in self.reasons)

    def add_reject(self, line: dict[str, Any]) -> None:
        """Count a line of rejects.jsonl."""
        kind = line["kind"]
        fate = "dropped_turns" if kind == "turn" else kind
        self.counts[fate] += 1
        key = f"{kind}:{line['reason']}"
        self.reasons[key] += 1
        if self.reasons[key] <= EXAMPLES:
            self.examples.setdefault(key, []).append(line)

    def add(self, other: "Tally") -> None:
        for name in _COUNTERS:
            getattr(self, name).update(getattr(other, name))
        for key, lines in other.examples.items():
            examples = self.examples.setdefault(key, [])
            examples += lines[: EXAMPLES - len(examples)]

    def to_json(self) -> dict[str, Any]:
        data = {attribute.name: dict(sorted(getattr(self, attribute.name).items())) for attribute in fields(self)}
        # JSON's keys are strings, so the fields of each `Counted` are joined by tabs.
        data["keys"] = {"\t".join(counted): count for counted, count in data["keys"].items()}
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Tally":
        tally = cls(**{name: Counter(data.get(name)) for name in _COUNTERS}, examples=data["examples"])
        tally.keys = Counter({Counted(*name.split("\t", 3)): count for name, count in data.get("keys", {}).items()})
        return tally


_COUNTERS = [attribute.name for attribute in fields(Tally) if attribute.name != "examples"]


def add_tallies(tallies: Iterable[Tally]) -> Tally:
    whole = Tally()
    for tally in tallies:
        whole.add(tally)
    return whole


def reason_in(key: str) -> str:
    """Return the reason in a key of `Tally.reasons`, such as `too_long` in `skipped:too_long`."""
    return key.partition(":")[2]


def count_problem(counts: Counter[Counted], name: str, file: str, line: int, question: str) -> None:
    """Count a record in which parsing found a problem. Of the first such record, keep the place and the question."""
    counted = Counted(_PROBLEM, name)
    counts[counted] += 1
    if counts[counted] == 1:
        counts[Counted(_FIRST_CASE, name, place_text(file, line), encodable(question))] = 1


def problem_count(tally: Tally, name: str) -> int:
    """Return the number of records in which parsing found this problem."""
    return tally.keys[Counted(_PROBLEM, name)]


def first_case(tally: Tally, name: str) -> Counted:
    """Return the first record with this problem. Its `place` is the file and line, and its `key` is the question."""
    cases = [counted for counted in tally.keys if counted.measure == _FIRST_CASE and counted.subject == name]
    place = earliest_place(case.place for case in cases)
    return min(case for case in cases if case.place == place)


def place_text(file: str, line: int) -> str:
    """Return `file:line` as a field of a `Counted`, which must hold no tab."""
    return f"{encodable(file).expandtabs()}:{line}"


def earliest_place(places: Iterable[str]) -> str:
    return min(places, key=_file_and_line)


def _file_and_line(place: str) -> tuple[str, int]:
    file, _, line = place.rpartition(":")
    return file, int(line)


def encodable(text: str) -> str:
    """Return the text with an escape for each lone surrogate, which JSON could not be written with."""
    return text.encode(errors="backslashreplace").decode()


def bucket_width(max_length: int) -> int:
    return (max_length + LENGTH_BUCKETS - 1) // LENGTH_BUCKETS


def lost_share(tally: Tally, trained_tokens: int) -> float:
    """Return the share of the trainable tokens that the length limit loses."""
    lost = tally.lost.total()
    if not lost:
        return 0.0
    return lost / (lost + trained_tokens)


def length_to_keep(tally: Tally, trained_tokens: int, share: float = 0.99) -> int | None:
    """Return the least `max_length` that keeps this share of the trainable tokens, or None if the present one does."""
    missing_tokens = share * (trained_tokens + tally.lost.total()) - trained_tokens
    length = None
    for needed_length in sorted(tally.lost, key=int):
        if missing_tokens <= 0:
            break
        length = int(needed_length)
        missing_tokens -= tally.lost[needed_length]
    return length
