"""Summarize what a recipe's curation removed, for `validate`, `inspect` and the report.

A funnel lists how many of a source's records each step removed. A pair is an example of a near-duplicate or a benchmark
leak, together with the text that it is like.
"""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from rich.cells import set_cell_size
from rich.console import Console
from rich.text import Text

from raysft.accounting.funnel import benchmark_lines, funnel
from raysft.accounting.secrets import without_secrets
from raysft.accounting.tally import Tally
from raysft.console import printable
from raysft.inspecting.labels import BLANK_LINE, LabelledLine, indented
from raysft.store.manifest import Manifest

_COLUMN_WIDTH = 53
_COLUMN_LINES = 6
_CHARACTERS_WRAPPED = 4 * _COLUMN_LINES * _COLUMN_WIDTH
"""This is enough to fill a column even where much of a text is white space, and it spares wrapping a long one."""


def curation_summary(tallies: Mapping[str, Tally], curation: Mapping[str, Any]) -> dict[str, Any]:
    """Return JSON with each source's funnel under `funnels`, and with the `benchmarks` and the `pairs`."""
    funnels = [
        {"name": source, "records": tally.counts["records"], "steps": funnel(tally)}
        for source, tally in tallies.items()
    ]
    return {"funnels": funnels, "benchmarks": curation.get("benchmarks", []), "pairs": curation.get("pairs", [])}


def stored_curation_summary(manifest: Manifest) -> dict[str, Any]:
    tallies = {source: Tally.from_json(tally) for source, tally in manifest.statistics["sources"].items()}
    return curation_summary(tallies, manifest.statistics.get("curation", {}))


def curation_lines(summary: Mapping[str, Any]) -> Iterator[LabelledLine]:
    """Yield the lines that a terminal shows of a `curation_summary`."""
    for source_funnel in summary["funnels"]:
        yield BLANK_LINE
        yield from _funnel_lines(source_funnel["name"], source_funnel["records"], source_funnel["steps"])
    if summary["benchmarks"]:
        yield BLANK_LINE
    for line in benchmark_lines(summary["benchmarks"]):
        yield LabelledLine("leaks", line)
    for pair in summary["pairs"]:
        yield BLANK_LINE
        yield LabelledLine("pair", pair_title(pair))
        yield from map(indented, side_by_side(pair["text"], pair["matches"]["text"]))


def _funnel_lines(source: str, records: int, steps: list[dict[str, Any]]) -> Iterator[LabelledLine]:
    width = len(f"− {records:,}")
    yield LabelledLine("funnel", source)
    yield indented(f"{records:>{width},} read")
    records_left = records
    for step in steps:
        removed = f"− {step['count']:,}"
        yield indented(f"{removed:>{width}} {step['reason']}")
        records_left = step["left"]
    yield indented(f"{records_left:>{width},} kept")


def pair_title(pair: Mapping[str, Any]) -> str:
    record = f"{pair['source']}:{pair['line']}"
    other = f"{pair['matches']['source']}:{pair['matches']['line']}"
    if pair["reason"] == "contaminated":
        return f"{record} has {pair['share']:.0%} of the question at {other}"
    return f"{record} is about {pair['share']:.0%} like {other}"


def side_by_side(left_text: str, right_text: str) -> Iterator[str]:
    """Yield lines that show the starts of two texts in two columns."""
    for left, right in zip_longest(_column(left_text), _column(right_text), fillvalue=""):
        yield f"│ {set_cell_size(left, _COLUMN_WIDTH)} │ {right}"


def _column(text: str) -> list[str]:
    words = without_secrets(text)[:_CHARACTERS_WRAPPED].split()
    safe_text = printable(" ".join(words)).replace("│", "\\u2502")  # the user's text must not pass for the rule
    lines = [line.plain.rstrip() for line in Text(safe_text).wrap(Console(), _COLUMN_WIDTH - 1)]
    if len(lines) > _COLUMN_LINES:
        del lines[_COLUMN_LINES:]
        lines[-1] += "…"
    return lines
