"""This turns a source's counts of unread keys into a report on each, and finds the doubt that stops the source.

A report says whether a key is mere metadata, whether it leaves something behind, and how to have it read. The summary
and `validate --json` show the reports. `key_counts.py` made the counts.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from raysft.accounting.notes import TEMPLATE_READS
from raysft.accounting.table import DOUBTS, doubt_message
from raysft.accounting.tally import Tally, earliest_place, problem_count
from raysft.accounting.verdicts import open_doubt
from raysft.formats.advice.unread_keys import UnreadKey, advise_by_name, advise_on_leftover
from raysft.formats.key_counts import (
    CHARACTERS,
    FIRST_LEFT_BEHIND,
    LEFT_BEHIND,
    OTHER_KEYS,
    PROSE,
    RECORDS,
    SIZE_MEASURES,
    STRINGS,
    TEXT,
)
from raysft.formats.meanings import looks_like_mask, meaning_of
from raysft.formats.schemas import is_left_out_by, schemas_of
from raysft.reading.spellings import yaml_key

_MOST_PROSE_IN_METADATA = 40
"""Metadata has at most this many characters of prose in a record, on average. With a name like `title`, twice that."""
_MOST_SHARE_OF_METADATA = 0.1
_LEAST_SHARE_LEFT_BEHIND = 0.1
"""A key must leave something behind in this share of its records. A title that is seldom long is still a title."""
_MOST_KEYS_IN_A_DOUBT = 12


@dataclass(frozen=True)
class KeyReport:
    key: str
    level: str
    records: int
    characters: int
    share: float
    """Its share of all the source's characters."""
    is_metadata: bool
    leftover: str | None
    """What it holds that its records lack, such as `an image`."""
    how_to_read: str | None

    @property
    def title(self) -> str:
        """The key as a message names it."""
        if self.level == "record":
            return f"`{self.key:.60}`"
        return f"`{self.key:.60}` of a {self.level}"

    @property
    def remedy(self) -> str:
        if self.key == OTHER_KEYS:
            return "There are too many different keys to name each. Remove them."
        advice = self.how_to_read or "If it belongs in the samples, move it into a prompt or an answer"
        return f"{advice}. `ignore_keys: [{yaml_key(self.key)}]` silences this."

    def to_json(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "on": self.level,
            "count": self.records,
            "characters": self.characters,
            "share": self.share,
            "metadata": self.is_metadata,
            "left_behind": self.leftover,
            "to_read": self.how_to_read,
            "remedy": self.remedy,
        }


@dataclass
class _KeySums:
    """One key's counts, added up over all formats."""

    key: UnreadKey
    sizes: Counter[str]
    """The sum for each of `SIZE_MEASURES`."""
    leftovers: Counter[str]
    """The number of records for each kind of leftover."""


def key_reports_as_json(tally: Tally) -> list[dict[str, Any]]:
    """Return the reports as JSON values."""
    return [report.to_json() for report in key_reports(tally)]


def key_reports(tally: Tally) -> list[KeyReport]:
    """Return a report on each unread key, the largest first, and metadata last."""
    all_sums = _add_up(tally)
    keys = [sums.key for sums in all_sums]
    schemas = schemas_of(tuple(key.name for key in keys if key.level == "record"))
    all_characters = max(1, tally.keys[TEXT])
    reports = []
    for sums in all_sums:
        key = sums.key
        leftover = None
        how_to_read = None
        if not is_left_out_by(schemas, key.name):
            leftover = _usual_leftover(sums)
            if leftover:
                siblings = [other.name for other in keys if other.level == key.level]
                how_to_read = advise_on_leftover(key, leftover, siblings)
            else:
                how_to_read = advise_by_name(key)
        report = KeyReport(
            key=key.name,
            level=key.level,
            records=sums.sizes[RECORDS],
            characters=sums.sizes[CHARACTERS],
            share=sums.sizes[CHARACTERS] / all_characters,
            is_metadata=not leftover and _is_metadata(sums, all_characters, has_advice=how_to_read is not None),
            leftover=leftover,
            how_to_read=how_to_read,
        )
        reports.append(report)
    return sorted(reports, key=lambda report: (report.is_metadata, -report.characters, report.key))


def _add_up(tally: Tally) -> list[_KeySums]:
    """Add up the counts of each key that neither parsing nor the chat template reads."""
    formats: dict[tuple[str, str], str] = {}
    sizes: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    leftovers: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for (measure, subject, level, name), amount in sorted(tally.keys.items()):
        if f"{TEMPLATE_READS}:{level}:{name}" in tally.notes:
            continue
        if measure in SIZE_MEASURES:
            formats.setdefault((level, name), subject)
            sizes[level, name][measure] += amount
        elif measure == LEFT_BEHIND:
            leftovers[level, name][subject] += amount
    all_sums = []
    for (level, name), format_name in formats.items():
        key = UnreadKey(name, level, format_name, is_text=sizes[level, name][STRINGS] > 0)
        all_sums.append(_KeySums(key, sizes[level, name], leftovers[level, name]))
    return all_sums


def _usual_leftover(sums: _KeySums) -> str | None:
    if not sums.leftovers or sums.leftovers.total() < _LEAST_SHARE_LEFT_BEHIND * sums.sizes[RECORDS]:
        return None
    [(leftover, _)] = sums.leftovers.most_common(1)
    return leftover


def _is_metadata(sums: _KeySums, all_characters: int, *, has_advice: bool) -> bool:
    meaning = meaning_of(sums.key.name)
    prose = sums.sizes[PROSE]
    most_prose = _MOST_PROSE_IN_METADATA * sums.sizes[RECORDS]
    if meaning == "metadata" and prose <= 2 * most_prose:
        return True
    is_named_as_content = sums.key.is_text and meaning not in (None, "metadata")
    if has_advice or is_named_as_content or looks_like_mask(sums.key.name):
        return False
    return prose <= most_prose and prose < _MOST_SHARE_OF_METADATA * all_characters


def hints_at_a_doubt(tally: Tally) -> bool:
    """Return whether `first_doubt` may find one. Unlike that, this can be asked of a split that is partly parsed."""
    if any(problem_count(tally, name) for name in DOUBTS):
        return True
    return any(counted.measure == LEFT_BEHIND for counted in tally.keys)


def first_doubt(tally: Tally, allowed: Collection[str]) -> str | None:
    """Return the message that says why a source has two readings, if it has."""
    doubt = open_doubt(tally, allowed)
    if doubt or "left_behind" in allowed:
        return doubt
    return _left_behind_doubt(tally)


def _left_behind_doubt(tally: Tally) -> str | None:
    reports = [report for report in key_reports(tally) if report.leftover][:_MOST_KEYS_IN_A_DOUBT]
    if not reports:
        return None
    largest = reports[0]
    place = earliest_place(
        subject
        for measure, subject, level, key in tally.keys
        if measure == FIRST_LEFT_BEHIND and level == largest.level and key == largest.key
    )
    findings = " and ".join(f"{report.title} holds {report.leftover}" for report in reports)
    if len(reports) == 1:
        remedies = largest.how_to_read
    else:
        remedies = ". ".join(f"For {report.title}: {report.how_to_read}" for report in reports)
    keys = ", ".join(dict.fromkeys(yaml_key(report.key) for report in reports))
    other_reading = f"it does, have it read. {remedies}. `ignore_keys: [{keys}]` leaves out no other key"
    question = doubt_message("left_behind", f"{findings}, which no sample would have", other_reading)
    return f"{place}: {question}"
