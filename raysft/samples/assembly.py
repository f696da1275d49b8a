"""The fast way from branches to their samples: fill in each layout's runs, tokenize them as one text, and slice that.

A plan holds tables for one shape of chat. Each step gathers them for all the branches of a batch at once.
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

_LITERAL = -1
_NO_SPAN = -1

_SPAN = np.dtype([("first_part", np.int64), ("start", np.int64), ("last_part", np.int64), ("end", np.int64)])
"""From a run's own start to its end. Each is a place within a part."""
_SAMPLE = np.dtype([("slices", np.int64), ("targets", np.int64)])
_SLICE = np.dtype([("span_before", np.int64), ("gap", np.int64), ("last_span", np.int64)])
"""It starts `gap` tokens after the end of one span, and ends with another."""
_TARGET = np.dtype([(name, np.int64) for name in ("first_slice", "first_span", "last_slice", "last_span", "turn")])
"""The slice and the span in which it starts, those in which it ends, and the position of its message."""


class Filler:
    """Some runs of a layout as the parts of one draft, with a span for each `wanted` run."""

    def __init__(self, layout: Layout, runs: range, wanted: Iterable[int]) -> None:
        literals = [""]
        numbers: list[int] = []
        spans = []
        wanted = set(wanted)
        is_open = runs.start > 0
        for at in runs:
            run = layout.runs[at]
            if is_open:
                literals[-1] += layout.seam  # as it stands in a sample
            first = len(literals) - 1
            start = len(literals[-1]) + layout.starts.get(run, 0)
            literals[-1] += run.literals[0]
            literals += run.literals[1:]
            numbers += run.texts
            while start > len(literals[first]):  # each text counts as one character
                start -= len(literals[first]) + 1
                first += 1
            if at in wanted:
                spans.append((2 * first, start, 2 * len(numbers), len(literals[-1])))
            is_open = run in layout.trailers
        self.literals = np.full(2 * len(numbers) + 1, "", np.object_)
        self.literals[::2] = literals
        self.text_numbers = np.full(len(self.literals), _LITERAL)
        """For each part, which of its branch's texts it is."""
        self.text_numbers[1::2] = numbers
        self.spans = np.array(spans, _SPAN)


class Texts(NamedTuple):
    """Those of some branches."""

    all: Objects
    firsts: Indices
    """Where each branch's begin."""
    escaped: Flags
    """Whether special-token text stands in disguise in each branch."""


def fill(fillers: Sequence[Filler], chosen: Indices, texts: Texts) -> DraftColumns:
    """A draft for each branch, by the filler that is chosen for it. Its targets are its spans."""
    parts, part_counts = repeated([filler.literals for filler in fillers], chosen)
    numbers, _ = repeated([filler.text_numbers for filler in fillers], chosen)
    is_text = numbers != _LITERAL
    parts[is_text] = texts.all[(numbers + np.repeat(texts.firsts, part_counts))[is_text]]
    listed = parts.tolist()
    part_bounds = bounds_of(part_counts)
    drafts = ["".join(listed[start:end]) for start, end in pairwise(part_bounds.tolist())]

    spans, span_counts = repeated([filler.spans for filler in fillers], chosen)
    first_parts = np.repeat(part_bounds[:-1], span_counts)
    places = bounds_of(lengths_of(listed))
    starts = places[first_parts + spans["first_part"]] - places[first_parts] + spans["start"]
    ends = places[first_parts + spans["last_part"]] - places[first_parts] + spans["end"]
    return DraftColumns(drafts, span_counts, starts, ends, texts.escaped)


class TargetRuns(NamedTuple):
    """Where a sketch's target lies: the range and the layout's run in which it starts, and those in which it ends."""

    first_range: int
    first_run: int
    last_range: int
    last_run: int
    turn: int


def target_runs(sketch: Sketch) -> list[TargetRuns]:
    before = [0, *accumulate(map(len, sketch.ranges))]

    def locate(run: int) -> tuple[int, int]:
        at = bisect_right(before, run) - 1
        return at, sketch.ranges[at][run - before[at]]

    return [TargetRuns(*locate(first), *locate(last), turn) for first, last, turn in sketch.targets]


class Plan:
    """How the samples of a whole chat of one shape are made."""

    def __init__(self, layout: Layout, messages: int, notes: Sequence[str]) -> None:
        self.notes = list(notes)
        sketches = layout.sketches(layout.whole, 0, messages, self.notes)
        self.guards = frozenset(layout.guards)
        targets = list(map(target_runs, sketches))
        wanted = {run for sketch in sketches for runs in sketch.ranges for run in (runs.start - 1, runs[-1])}
        wanted |= {run for own in targets for target in own for run in (target.first_run, target.last_run)}
        spans = {run: at for at, run in enumerate(sorted(wanted - {-1}))} | {-1: _NO_SPAN}
        self.filler = Filler(layout, range(len(layout.runs)), wanted)
        self.samples = np.array([(len(sketch.ranges), len(sketch.targets)) for sketch in sketches], _SAMPLE)
        slice_rows: list[tuple[int, int, int]] = []
        target_rows = []
        for sketch, own in zip(sketches, targets, strict=True):
            before = len(slice_rows)
            for runs in sketch.ranges:
                slice_rows.append((spans[runs.start - 1], layout.follows_trailer(runs.start), spans[runs[-1]]))
            for first_range, first_run, last_range, last_run, turn in own:
                target_rows.append((before + first_range, spans[first_run], before + last_range, spans[last_run], turn))
        self.slices = np.array(slice_rows, _SLICE)
        self.targets = np.array(target_rows, _TARGET)


@dataclass
class Branches:
    """Some branches in columns, each with its plan."""

    plans: Sequence[Plan]
    plan_numbers: Indices
    texts: Objects
    first_texts: Indices
    weights: NDArray[np.float64]
    """Those of the messages."""
    first_weights: Indices
    escaped: Flags


def assemble(branches: Branches, tokenizer: HuggingFaceTokenizer) -> tuple[SampleColumns, Indices]:
    """The samples of the branches, and how many each has."""
    plans, chosen = branches.plans, branches.plan_numbers
    texts = Texts(branches.texts, branches.first_texts, branches.escaped)
    encoded = tokenizer.encode_columns(fill([plan.filler for plan in plans], chosen, texts))
    first_spans = starts_of(encoded.target_counts)
    slices, slice_counts = repeated([plan.slices for plan in plans], chosen)
    owners = owners_of(slice_counts)
    after_span = encoded.ends[first_spans[owners] + slices["span_before"]] + slices["gap"]
    slice_starts = np.where(slices["span_before"] == _NO_SPAN, 0, after_span)
    slice_lengths = encoded.ends[first_spans[owners] + slices["last_span"]] - slice_starts

    samples, sample_counts = repeated([plan.samples for plan in plans], chosen)
    slice_bounds = bounds_of(slice_lengths)
    depths = slice_bounds[:-1] - np.repeat(slice_bounds[starts_of(samples["slices"])], samples["slices"])
    shifts = depths - slice_starts
    in_ids = Slices(samples["slices"].copy(), slice_starts + encoded.firsts[owners], slice_lengths)

    targets, target_counts = repeated([plan.targets for plan in plans], chosen)
    owners = owners_of(target_counts)
    first_slices = starts_of(slice_counts)[owners]
    starts = encoded.starts[first_spans[owners] + targets["first_span"]] + shifts[first_slices + targets["first_slice"]]
    ends = encoded.ends[first_spans[owners] + targets["last_span"]] + shifts[first_slices + targets["last_slice"]]
    weights = branches.weights[branches.first_weights[owners] + targets["turn"]]
    trained = Targets(samples["targets"].copy(), starts, ends, weights)
    return SampleColumns(encoded.ids, in_ids, trained, About.blank(len(samples))), sample_counts
