"""Assembling the samples of planned branches, which is the second step of the fast path.

A layout lists the runs of one shape of chat: stretches of template output that tokenize alike wherever they stand. Each
branch's texts are filled into its runs, all the runs are tokenized as one draft, and the samples are slices of that.
Say that a template drops the reasoning of earlier turns, so that the first answer has two forms:

    run         0          1          2          3          4
    holds       prompt 1   answer 1   prompt 2   answer 2   answer 1 with its reasoning
    sample 0    runs 0 and 4, which are two slices
    sample 1    runs 0 to 3, which are one slice

A span marks a run in the draft, so that the tokenizer reports where it lies among the tokens. Only the runs at which a
slice or a target starts or ends get one. A `ShapePlan` holds all this as small tables, and `assemble` repeats their
rows for all the branches of a batch at once.

The first step is `planning.py`. `rendering/jinja/__init__.py` defines shape, seam, run, layout and guard.
`layout.py` beside it defines sketch and trailer, and `rendering/branch.py` defines branch.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.ragged import Flags, Indices, Objects, bounds_of, lengths_of, owners_of, repeated, starts_of
from raysft.rendering.jinja.layout import Layout, Sketch
from raysft.samples.columns import About, SampleColumns, Slices, Targets
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.tokenizing.tokenizer import DraftColumns

_NO_TEXT = -1
_NO_SPAN = -1

_SPAN = np.dtype([("first_part", np.int64), ("start", np.int64), ("last_part", np.int64), ("end", np.int64)])
"""A span starts `start` characters into one part of the draft, and ends `end` characters into another.

It ends with its run. It starts with its run too, or where a target starts within the run.
"""
_SAMPLE = np.dtype([("slice_count", np.int64), ("target_count", np.int64)])
_SLICE = np.dtype([("span_before", np.int64), ("gap", np.int64), ("last_span", np.int64)])
"""A slice starts `gap` tokens after the end of one span, and ends with another. A gap skips a seam token."""
_TARGET = np.dtype([(name, np.int64) for name in ("first_slice", "first_span", "last_slice", "last_span", "turn")])
"""A target starts with a span in one slice, and ends with a span in another. `turn` is its message's position."""


class DraftForm:
    """A draft with gaps for the texts, made of some runs of a layout.

    Its parts alternate: a literal that the template writes, a text of the branch, a literal, and so on. Literal `i` is
    therefore part `2 * i`.
    """

    def __init__(self, layout: Layout, runs: range, runs_with_spans: Iterable[int]) -> None:
        runs_with_spans = set(runs_with_spans)
        literals = [""]
        text_numbers: list[int] = []
        spans = []
        needs_seam = runs.start > 0
        for number in runs:
            run = layout.runs[number]
            if needs_seam:
                literals[-1] += layout.seam  # so that the run is tokenized as it is in a sample
            first_literal = len(literals) - 1
            start = len(literals[-1]) + layout.starts.get(run, 0)
            literals[-1] += run.literals[0]
            literals += run.literals[1:]
            text_numbers += run.texts
            while start > len(literals[first_literal]):  # in `layout.starts`, each text counts as one character
                start -= len(literals[first_literal]) + 1
                first_literal += 1
            if number in runs_with_spans:
                last_literal = len(literals) - 1
                spans.append((2 * first_literal, start, 2 * last_literal, len(literals[-1])))
            needs_seam = run in layout.trailers

        self.parts = np.full(2 * len(text_numbers) + 1, "", np.object_)
        self.parts[::2] = literals
        self.text_numbers = np.full(len(self.parts), _NO_TEXT)
        """For each part, which of the branch's texts goes there."""
        self.text_numbers[1::2] = text_numbers
        self.spans = np.array(spans, _SPAN)


def fill_forms(
    forms: Sequence[DraftForm], form_numbers: Indices, texts: Objects, first_texts: Indices, escaped: Flags
) -> DraftColumns:
    """Return a draft for each of `form_numbers`, with the form's spans as its targets.

    `first_texts` says where each draft's texts begin in `texts`, and `escaped` whether they are escaped.
    """
    parts, part_counts = repeated([form.parts for form in forms], form_numbers)
    text_numbers, _ = repeated([form.text_numbers for form in forms], form_numbers)
    is_text = text_numbers != _NO_TEXT
    text_indices = text_numbers + np.repeat(first_texts, part_counts)
    parts[is_text] = texts[text_indices[is_text]]
    part_list = parts.tolist()
    part_bounds = bounds_of(part_counts)
    drafts = ["".join(part_list[start:end]) for start, end in pairwise(part_bounds.tolist())]

    spans, span_counts = repeated([form.spans for form in forms], form_numbers)
    part_starts = bounds_of(lengths_of(part_list))  # in characters, through all the drafts
    first_parts = np.repeat(part_bounds[:-1], span_counts)  # for each span, the first part of its draft
    draft_starts = part_starts[first_parts]
    starts = part_starts[first_parts + spans["first_part"]] + spans["start"] - draft_starts
    ends = part_starts[first_parts + spans["last_part"]] + spans["end"] - draft_starts
    return DraftColumns(drafts, span_counts, starts, ends, escaped)


class TargetRuns(NamedTuple):
    """Where a target starts and ends: in which of its sketch's ranges, and in which of the layout's runs."""

    first_range: int
    first_run: int
    last_range: int
    last_run: int
    turn: int


def locate_targets(sketch: Sketch) -> list[TargetRuns]:
    """Find the targets of a sketch among the layout's runs. The sketch itself counts runs along its sample."""
    range_starts = [0, *accumulate(map(len, sketch.ranges))]

    def locate(sample_run: int) -> tuple[int, int]:
        index = bisect_right(range_starts, sample_run) - 1
        return index, sketch.ranges[index][sample_run - range_starts[index]]

    targets = []
    for first, last, turn in sketch.targets:
        first_range, first_run = locate(first)
        last_range, last_run = locate(last)
        targets.append(TargetRuns(first_range, first_run, last_range, last_run, turn))
    return targets


class ShapePlan:
    """The tables by which the samples of any whole branch of one shape are made. See the dtypes above."""

    def __init__(self, layout: Layout, message_count: int, notes: Sequence[str]) -> None:
        self.notes = list(notes)
        sketches = layout.sketches(layout.whole, 0, message_count, self.notes)
        self.guards = frozenset(layout.guards)
        targets_by_sample = [locate_targets(sketch) for sketch in sketches]
        runs_with_spans = _runs_with_spans(sketches, targets_by_sample)
        span_of_run = {run: span for span, run in enumerate(runs_with_spans)}

        slice_rows: list[tuple[int, int, int]] = []
        target_rows = []
        for sketch, targets in zip(sketches, targets_by_sample, strict=True):
            slices_before = len(slice_rows)
            for runs in sketch.ranges:
                span_before = span_of_run[runs.start - 1] if runs.start > 0 else _NO_SPAN
                gap = int(layout.follows_trailer(runs.start))
                slice_rows.append((span_before, gap, span_of_run[runs[-1]]))
            for target in targets:
                first_slice = slices_before + target.first_range
                last_slice = slices_before + target.last_range
                first_span = span_of_run[target.first_run]
                last_span = span_of_run[target.last_run]
                target_rows.append((first_slice, first_span, last_slice, last_span, target.turn))

        self.form = DraftForm(layout, range(len(layout.runs)), runs_with_spans)
        self.samples = np.array([(len(sketch.ranges), len(sketch.targets)) for sketch in sketches], _SAMPLE)
        self.slices = np.array(slice_rows, _SLICE)
        self.targets = np.array(target_rows, _TARGET)


def _runs_with_spans(sketches: list[Sketch], targets_by_sample: list[list[TargetRuns]]) -> list[int]:
    """Return, in order, the runs that precede or end a slice, and those that start or end a target."""
    numbers = set()
    for sketch, targets in zip(sketches, targets_by_sample, strict=True):
        for runs in sketch.ranges:
            if runs.start > 0:
                numbers.add(runs.start - 1)
            numbers.add(runs[-1])
        for target in targets:
            numbers.add(target.first_run)
            numbers.add(target.last_run)
    return sorted(numbers)


@dataclass
class BranchColumns:
    """The planned branches of a batch. `plan_numbers`, the two `first_` arrays and `escaped` have an item for each."""

    plans: Sequence[ShapePlan]
    plan_numbers: Indices
    texts: Objects
    first_texts: Indices
    """Where a branch's texts begin in `texts`."""
    weights: NDArray[np.float64]
    """The loss weights of the messages."""
    first_weights: Indices
    """Where a branch's weights begin in `weights`."""
    escaped: Flags


def assemble(branches: BranchColumns, tokenizer: HuggingFaceTokenizer) -> tuple[SampleColumns, Indices]:
    """Return the samples of the branches, and how many samples each branch has."""
    plans = branches.plans
    plan_numbers = branches.plan_numbers
    forms = [plan.form for plan in plans]
    drafts = fill_forms(forms, plan_numbers, branches.texts, branches.first_texts, branches.escaped)
    encoded = tokenizer.encode_columns(drafts)
    # Spans are now counted in the tokens of their draft. `first_spans` has each branch's first row among them.
    span_starts = encoded.starts
    span_ends = encoded.ends
    first_spans = starts_of(encoded.target_counts)
    sample_rows, sample_counts = repeated([plan.samples for plan in plans], plan_numbers)
    slices_by_sample = sample_rows["slice_count"].copy()
    targets_by_sample = sample_rows["target_count"].copy()

    # Find each slice in its draft. These arrays have an item for each slice.
    slice_rows, slices_by_branch = repeated([plan.slices for plan in plans], plan_numbers)
    slice_branches = owners_of(slices_by_branch)
    span_offsets = first_spans[slice_branches]
    after_span = span_ends[span_offsets + slice_rows["span_before"]] + slice_rows["gap"]
    slice_starts = np.where(slice_rows["span_before"] == _NO_SPAN, 0, after_span)
    slice_lengths = span_ends[span_offsets + slice_rows["last_span"]] - slice_starts
    slices = Slices(slices_by_sample, encoded.firsts[slice_branches] + slice_starts, slice_lengths)

    # Adding a slice's shift turns a position in the draft into a position in the sample.
    slice_bounds = bounds_of(slice_lengths)
    sample_starts = slice_bounds[starts_of(slices_by_sample)]
    shifts = slice_bounds[:-1] - np.repeat(sample_starts, slices_by_sample) - slice_starts

    # Find each target in its sample. These arrays have an item for each target.
    target_rows, targets_by_branch = repeated([plan.targets for plan in plans], plan_numbers)
    target_branches = owners_of(targets_by_branch)
    span_offsets = first_spans[target_branches]
    slice_offsets = starts_of(slices_by_branch)[target_branches]
    starts = span_starts[span_offsets + target_rows["first_span"]] + shifts[slice_offsets + target_rows["first_slice"]]
    ends = span_ends[span_offsets + target_rows["last_span"]] + shifts[slice_offsets + target_rows["last_slice"]]
    weights = branches.weights[branches.first_weights[target_branches] + target_rows["turn"]]
    targets = Targets(targets_by_sample, starts, ends, weights)

    return SampleColumns(encoded.ids, slices, targets, About.defaults(len(sample_rows))), sample_counts
