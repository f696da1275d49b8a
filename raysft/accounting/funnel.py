"""A funnel lists how many of a source's records each step left out, in the order in which the steps run.

The summaries of `prepare`, `validate` and `convert` show it, beside how much of each benchmark was found.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

from raysft.accounting.tally import Tally, reason_in
from raysft.console import counted

_STEP_REASONS = ("transform_error", "filtered", "where_error")
"""The curation steps leave records out for these reasons."""
_SEARCH_REASONS = ("duplicate", "eval_prompt", "contaminated", "near_duplicate", "not_taken")
_CURATION_REASONS = {*_STEP_REASONS, *_SEARCH_REASONS} - {"duplicate", "eval_prompt"}


class _Stage(IntEnum):
    STEPS = 0
    PARSING = 1
    SEARCHES = 2
    BUILDING_SAMPLES = 3


def funnel(tally: Tally) -> list[dict[str, Any]]:
    """Return the `reason`, `kind` and `count` of each loss, with the number of records that are `left` after it."""
    keys = [key for key in tally.reasons if not key.startswith("turn:")]
    keys.sort(key=lambda key: _position_in_run(key, tally))
    steps = []
    records_left = tally.counts["records"]
    for key in keys:
        kind, _, reason = key.partition(":")
        records_left -= tally.reasons[key]
        steps.append({"reason": reason, "kind": kind, "count": tally.reasons[key], "left": records_left})
    return steps


def _position_in_run(key: str, tally: Tally) -> tuple[_Stage, int, str]:
    """Return what a key of `Tally.reasons` sorts by: its stage, its step within that, and then its name."""
    reason = reason_in(key)
    if reason in _STEP_REASONS:
        return _Stage.STEPS, _STEP_REASONS.index(reason), key
    if reason in _SEARCH_REASONS:
        return _Stage.SEARCHES, _SEARCH_REASONS.index(reason), key
    if tally.unbuilt[key]:
        return _Stage.BUILDING_SAMPLES, 0, key
    return _Stage.PARSING, 0, key


def reaching_take(tally: Tally) -> int:
    """Return the number of records among which `take` picked."""
    return tally.counts["kept"] + tally.unbuilt.total() + tally.reasons["skipped:not_taken"]


def is_curated(tally: Tally) -> bool:
    """Return whether any record was left out by a step that selects, edits or decontaminates."""
    return any(reason_in(key) in _CURATION_REASONS for key in tally.reasons)


def funnel_text(tally: Tally) -> str:
    """Return the funnel as a sum, such as `100 read − 3 duplicate = 97 kept`."""
    losses = "".join(f" − {step['count']:,} {step['reason']}" for step in funnel(tally))
    return f"{tally.counts['records']:,} read{losses} = {tally.counts['kept']:,} kept"


def benchmark_lines(benchmarks: list[Mapping[str, Any]]) -> Iterator[str]:
    """Yield a line for each benchmark, which says how many of its questions were found, and in which sources."""
    for benchmark in benchmarks:
        questions = benchmark["questions"]
        leaked = benchmark["found"]
        line = f"{benchmark['name']}: found {leaked:,} of {counted(questions, 'question')} ({leaked / questions:.1%})"
        by_source = Counter(benchmark["sources"]).most_common()
        shares = [f"{count / questions:.1%} in {source}" for source, count in by_source if count]
        if shares:
            line += f": {', '.join(shares)}"
        yield line
