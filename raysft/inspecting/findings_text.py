"""Put the findings of `raysft validate` into words. They are the JSON that `findings.py` builds."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from raysft.console import counted
from raysft.inspecting.curation import curation_lines
from raysft.inspecting.labels import BLANK_LINE, LabelledLine, indented
from raysft.inspecting.lines import file_line_text, file_lines_text
from raysft.store.summary import groups_text, reasoning_lines

_HISTOGRAM_ROWS = 8
_LONGEST_BAR = 32


def findings_text(findings: dict[str, Any]) -> str:
    lines = list(_overview_lines(findings))
    if findings["curated"]:
        lines += curation_lines(findings)
    for problem in findings["problems"]:
        lines += _problem_lines(problem)
    lines += _duplicate_lines(findings["duplicates"])
    lines += _eval_prompt_lines(findings["eval_prompts"])
    if findings["lengths"]:
        lines += _length_lines(findings["lengths"])
    if findings["training"]:
        lines += _side_lines(findings["sides"], findings["pack_length"])
        lines += _training_lines(findings["training"])
    lines += _closing_lines(findings)
    return "\n".join(map(str, lines))


def _overview_lines(findings: dict[str, Any]) -> Iterator[LabelledLine]:
    for source in findings["sources"]:
        label = "source" if source["side"] == "train" else "eval"
        kept = f"{source['kept']:,} of {counted(source['records'], 'record')} kept"
        yield LabelledLine(label, f"{source['name']}: format {_formats_text(source['formats'])}, {kept}")
    fates = "{records:,} = {kept:,} kept + {skipped:,} skipped + {rejected:,} rejected"
    yield LabelledLine("records", fates.format(**findings["counts"]))
    if findings["groups"]:
        yield LabelledLine("groups", groups_text(findings["groups"]))
    for line in reasoning_lines({source["name"]: source for source in findings["sources"]}):
        yield LabelledLine("answers", line)


def _formats_text(counts_by_format: dict[str, int]) -> str:
    if len(counts_by_format) > 1:
        return ", ".join(f"{name} ({count:,})" for name, count in counts_by_format.items())
    return next(iter(counts_by_format), "unknown")


def _problem_lines(problem: dict[str, Any]) -> Iterator[LabelledLine]:
    if problem["kind"] == "turn":
        fate = f"{counted(problem['count'], 'turn')} dropped"
    else:
        fate = f"{problem['count']:,} {problem['kind']}"
    yield BLANK_LINE
    yield LabelledLine("problem", f"{fate} as {problem['reason']}")

    file_lines_by_detail = defaultdict(list)
    for example in problem["examples"]:
        detail = " ".join(example["detail"].split())
        file_lines_by_detail[detail].append((example["source"], example["line"]))
    for detail, file_lines in file_lines_by_detail.items():
        yield indented(f"{file_lines_text(file_lines)}: {detail}")
    not_shown = problem["count"] - len(problem["examples"])
    if not_shown:
        yield indented(f"and {not_shown:,} more")


def _duplicate_lines(duplicates: dict[str, Any]) -> Iterator[LabelledLine]:
    if not duplicates["count"]:
        return
    fate = "they are left out" if duplicates["removed_by_prepare"] else "--dedup removes them"
    yield BLANK_LINE
    yield LabelledLine("problem", f"{counted(duplicates['count'], 'exact duplicate')}; {fate}")
    for example in duplicates["examples"]:
        yield indented(f"{file_line_text(example)} repeats {file_line_text(example['matches'])}")


def _eval_prompt_lines(eval_prompts: dict[str, Any]) -> Iterator[LabelledLine]:
    if not eval_prompts["count"]:
        return
    records = counted(eval_prompts["count"], "training record")
    fate = "they are left out" if eval_prompts["removed_by_prepare"] else "`keep_eval_prompts` keeps them"
    yield BLANK_LINE
    yield LabelledLine("problem", f"{records} with a prompt of the evaluation data; {fate}")
    for example in eval_prompts["examples"]:
        yield indented(f"{file_line_text(example)} has the prompt of {file_line_text(example['matches'])}")


def _length_lines(lengths: dict[str, Any]) -> Iterator[LabelledLine]:
    if lengths["histogram"]:
        quantiles = (
            "half of the samples have up to {median:,} tokens, 90% up to {p90:,}, 99% up to {p99:,}, all {longest:,}"
        )
        yield BLANK_LINE
        yield LabelledLine("lengths", quantiles.format(**lengths))
        yield from _histogram_lines(lengths)
    if lengths["histogram"] or lengths["lost_tokens"]:
        yield from _limit_lines(lengths)


def _histogram_lines(lengths: dict[str, Any]) -> Iterator[LabelledLine]:
    buckets_per_row = math.ceil(lengths["longest"] / (lengths["bucket"] * _HISTOGRAM_ROWS))
    row_width = lengths["bucket"] * buckets_per_row
    samples_by_row = Counter[int]()
    for bucket in lengths["histogram"]:
        samples_by_row[(bucket["up_to"] - 1) // row_width] += bucket["samples"]
    most_samples = max(samples_by_row.values())
    for row in range(min(samples_by_row), max(samples_by_row) + 1):
        shortest = row * row_width + 1
        longest = min((row + 1) * row_width, lengths["max_length"])
        span = f"{shortest:,} to {longest:,}"
        bar = "█" * math.ceil(samples_by_row[row] * _LONGEST_BAR / most_samples)
        yield indented(f"{span:>18} {bar:<{_LONGEST_BAR}} {samples_by_row[row]:,}")


def _limit_lines(lengths: dict[str, Any]) -> Iterator[LabelledLine]:
    loss = "no trainable token"
    if lengths["lost_tokens"]:
        loss = f"{counted(lengths['lost_tokens'], 'trainable token')} ({lengths['lost_share']:.2%})"
    yield LabelledLine("limit", f"--max-length {lengths['max_length']} loses {loss}")
    for limit in lengths["longer_limits"]:
        loss = f"about {limit['lost_tokens']:,}" if limit["lost_tokens"] else "none"
        yield indented(f"--max-length {limit['max_length']} would lose {loss}")


def _side_lines(sides: dict[str, Any], pack_length: int) -> Iterator[LabelledLine]:
    yield BLANK_LINE
    for side, size in sides.items():
        if size["packs"]:
            fill = size["tokens"] / size["packs"] / pack_length
            packs = f"{counted(size['packs'], 'pack')} of {pack_length:,}, {fill:.1%} full"
            tokens = f"{size['tokens']:,} tokens, {size['trained_tokens']:,} trained"
            yield LabelledLine(side, f"{counted(size['samples'], 'sample')} in {packs}; {tokens}")


def _training_lines(training: dict[str, Any]) -> Iterator[LabelledLine]:
    epoch = f"an epoch is {counted(training['steps_per_epoch'], 'step')} of {counted(training['global_batch'], 'pack')}"
    yield LabelledLine("steps", f"{epoch}; a run of {counted(training['steps'], 'step')} draws:")
    share_titles = f"{'asked':>7} {'drawn':>7} {'trained tokens':>15}"
    yield indented(f"{'packs':>10} {share_titles} {'times seen':>11} {'steps a pass':>13}  source")
    for source in training["sources"]:
        shares = f"{source['asked_share']:>7.1%} {source['pack_share']:>7.1%} {source['trained_token_share']:>15.1%}"
        steps = "-" if source["steps_per_pass"] is None else f"{source['steps_per_pass']:,.1f}"
        yield indented(
            f"{source['drawn_packs']:>10,} {shares} {source['epochs']:>11,.2f} {steps:>13}  {source['name']}"
        )


def _closing_lines(findings: dict[str, Any]) -> Iterator[LabelledLine]:
    notes = list(findings["notes"])
    if findings["problems"]:
        notes.append("`raysft inspect FILE:LINE` shows a record. `raysft prepare` lists every case in rejects.jsonl.")
    if not findings["model"]:
        notes.append("Records were only parsed. --model also checks the template and the lengths, and counts steps.")
    if not findings["ok"]:
        verdict = findings["failure"].splitlines()[0]
    elif findings["model"]:
        verdict = "`raysft prepare` would succeed."
    else:
        verdict = "The records can be read."

    yield BLANK_LINE
    for warning in findings["warnings"]:
        yield LabelledLine("warning", warning)
    for note in notes:
        yield LabelledLine("note", note)
    yield LabelledLine("result", verdict)
