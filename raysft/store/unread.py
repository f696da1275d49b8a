"""The lines of a summary that tell what parsing left unread, and which problems it found in the records it kept."""

from bisect import bisect_left
from collections import Counter, defaultdict
from itertools import accumulate

from raysft.accounting.notes import note_of
from raysft.accounting.table import ALLOWABLE, NOTES
from raysft.accounting.tally import Tally, first_case, problem_count
from raysft.console import counted
from raysft.formats.key_counts import GRADE, REJECTED_ANSWERS
from raysft.formats.unread import KeyReport, key_reports
from raysft.reading.spellings import RANK_KEYS, squeezed

_MOST_LINES = 12
_MOST_NAMES = 30
_MANY_UNDESIRABLE = 0.1
"""If labels skip this share of the records, the summary says so."""


def unread_lines(tally: Tally) -> list[str]:
    return [
        *_key_lines(tally),
        *_rejected_answer_lines(tally),
        *_label_lines(tally),
        *_grade_lines(tally),
        *_problem_lines(tally),
    ]


def _key_lines(tally: Tally) -> list[str]:
    """Return a line for each unread key that holds text, and one for all the metadata."""
    reports = key_reports(tally)
    texts = [report for report in reports if not report.is_metadata]
    metadata = [report for report in reports if report.is_metadata]
    lines = [
        f"{report.title} is not read: {counted(report.records, 'record')}, {report.share:.1%} of the text. "
        f"{report.remedy}"
        for report in texts[:_MOST_LINES]
    ]
    if len(texts) > _MOST_LINES:
        lines.append(f"Also not read: {_titles(texts[_MOST_LINES:])}.")
    if metadata:
        lines.append(
            f"These keys are taken for metadata, and are not read: {_titles(metadata)}. "
            "List a key in `ignore_keys` to stop this note."
        )
    return lines


def _titles(reports: list[KeyReport]) -> str:
    titles = ", ".join(report.title for report in reports[:_MOST_NAMES])
    if len(reports) > _MOST_NAMES:
        titles += f" and {len(reports) - _MOST_NAMES:,} more, which `validate --json` lists"
    return titles


def _rejected_answer_lines(tally: Tally) -> list[str]:
    answers = tally.keys[REJECTED_ANSWERS]
    if not answers:
        return []
    return [f"Left out {counted(answers, 'rejected answer')}. --objective preference trains on them too."]


def _label_lines(tally: Tally) -> list[str]:
    skipped = tally.reasons["skipped:undesirable"]
    records = tally.counts["records"]
    if not skipped or skipped < _MANY_UNDESIRABLE * records:
        return []
    detail = tally.examples["skipped:undesirable"][0]["detail"]
    return [f"A label skips {skipped:,} of {counted(records, 'record')} ({skipped / records:.0%}). In each, {detail}"]


def _grade_lines(tally: Tally) -> list[str]:
    """Return a line for each unread score that differs between answers which are all trained."""
    grades_by_key: dict[str, Counter[float]] = defaultdict(Counter)
    for counted_as, count in tally.keys.items():
        if counted_as.measure == GRADE:
            grades_by_key[counted_as.key][float(counted_as.subject)] += count
    return [_grade_line(key, grades) for key, grades in sorted(grades_by_key.items()) if len(grades) > 1]


def _grade_line(key: str, answers_by_grade: Counter[float]) -> str:
    """Return the line that gives a key's range of grades, and a `where` that keeps the better half."""
    grades = sorted(answers_by_grade)
    lowest = grades[0]
    highest = grades[-1]
    answers = answers_by_grade.total()
    running_totals = list(accumulate(answers_by_grade[grade] for grade in grades))
    median = grades[bisect_left(running_totals, answers / 2)]
    # Where the median is the worst grade, only a strict comparison leaves anything out.
    lower_is_better = squeezed(key) in RANK_KEYS
    comparison = "<" if lower_is_better else ">"
    worst = highest if lower_is_better else lowest
    if median != worst:
        comparison += "="
    column = key if key.isidentifier() else f"row[{key!r}]"
    return (
        f"`{key}` grades {counted(answers, 'answer')} from {lowest:g} to {highest:g}, with a median of {median:g}, "
        f'and all are trained. For the better ones alone, give --where "{column} {comparison} {median:g}".'
    )


def _problem_lines(tally: Tally) -> list[str]:
    lines = []
    for name in (*NOTES, *ALLOWABLE):
        records = problem_count(tally, name)
        if records:
            place = first_case(tally, name).place
            lines.append(f"In {counted(records, 'record')}, such as {place}, {note_of(name).text}.")
    return lines
