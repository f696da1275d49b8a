"""The fast way to the windows of a long chat: each run of its layout is tokenized once, and windows are slices."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from raysft.ragged import objects
from raysft.rendering.branch import Branch, Window
from raysft.rendering.jinja.layout import Layout, Sketch
from raysft.rendering.outcome import Outcome
from raysft.samples.assembly import Filler, Texts, fill, target_runs
from raysft.samples.length.oversized import LengthEstimate, encode_others, estimate_past
from raysft.samples.length.windows import Built
from raysft.samples.sharing import SharedSample
from raysft.tokenizing.tokenizer import Tokenizer
from raysft.types import Ids, Sample, Target

_DRAFT_CHARACTERS = 50_000


class LaidOutWindows:
    """Makes the windows of one branch. The runs that a window adds are tokenized when it is first measured."""

    def __init__(
        self, layout: Layout, texts: list[str], branch: Branch, notes: Sequence[str], tokenizer: Tokenizer, limit: int
    ) -> None:
        self._layout = layout
        self._texts = objects(texts)
        self._branch = branch
        self._notes = notes
        self._tokenizer = tokenizer
        self._limit = limit
        self._ends = [0]
        """The tokens of all the runs before each."""
        self._starts: list[int] = []
        """The tokens of each run before its target."""
        self._held: list[tuple[Ids, int]] = []
        """The array that holds each run, and its place there. A run that is longer than any sample is not held."""
        self._built: dict[tuple[int, int, int], Built] = {}
        """By the start of the window, and the first and the last turn. A window is built again with fewer turns."""
        layout.place_turns()

    def _tokenize(self) -> None:
        layout = self._layout
        if len(self._held) == len(layout.runs):
            return
        ranges = self._ranges(range(len(self._held), len(layout.runs)))
        arrays = []
        for runs, filled in zip(ranges, self._encoded(ranges), strict=True):
            start = 0
            for at, (target, end, _) in zip(runs, filled.targets, strict=True):
                start += at > 0 and (at == runs.start or layout.follows_trailer(at))
                self._ends.append(self._ends[-1] + end - start)
                self._starts.append(target - start)
                arrays.append(filled.ids[start:end] if isinstance(filled, Sample) else np.zeros(0, np.int32))
                start = end
        ids = np.concatenate(arrays)
        self._held += [(ids, place) for place in accumulate(map(len, arrays[:-1]), initial=0)]
        layout.sealed.append(len(layout.runs))

    def _ranges(self, runs: range) -> list[range]:
        """The runs of each draft. A long run has a draft of its own."""
        firsts = [runs.start]
        size = 0
        for at in runs:
            own = sum([len(self._texts[number]) for number in self._layout.runs[at].texts])
            size += own
            if size > _DRAFT_CHARACTERS and at > firsts[-1]:
                firsts.append(at)
                size = own
        return [range(first, end) for first, end in pairwise([*firsts, runs.stop])]

    def _encoded(self, ranges: list[range]) -> list[Sample | LengthEstimate]:
        """Only a lone run can be estimated. It is then longer than the limit by itself, and so is in no sample."""
        fillers = [Filler(self._layout, runs, runs) for runs in ranges]
        texts = Texts(self._texts, np.zeros(len(ranges), np.int64), np.full(len(ranges), self._branch.escaped))
        drafts = fill(fillers, np.arange(len(ranges)), texts).drafts()
        estimates = [
            estimate_past(self._tokenizer, draft, self._limit) if len(runs) == 1 else None
            for draft, runs in zip(drafts, ranges, strict=True)
        ]
        return encode_others(self._tokenizer, drafts, estimates)

    def _sizes(self, sketch: Sketch) -> tuple[list[int], list[Target]]:
        """The tokens of each of its ranges, and its targets."""
        ends = self._ends
        sizes = [ends[runs.stop] - ends[runs.start] for runs in sketch.ranges]
        shifts = [depth - ends[runs.start] for depth, runs in zip(accumulate([0, *sizes]), sketch.ranges, strict=False)]
        targets = []
        for first_range, first_run, last_range, last_run, turn in target_runs(sketch):
            start = shifts[first_range] + ends[first_run] + self._starts[first_run]
            targets.append((start, shifts[last_range] + ends[last_run + 1], self._branch.weights[turn]))
        return sizes, targets

    def measure(self, window: Window, first: int, turn: int) -> tuple[int, int]:
        sketch = self._layout.sketch(window, turn)
        self._tokenize()
        sizes, [(start, end, _)] = self._sizes(sketch)
        return sum(sizes), end - start

    def build(self, window: Window, first: int, last: int, outcome: Outcome) -> list[Built]:
        sketches = self._layout.sketches(window, first, last, outcome.notes)
        outcome.notes += self._notes
        self._tokenize()
        built = []
        for sketch in sketches:
            key = window.start, sketch.targets[0][2], sketch.targets[-1][2]
            if key not in self._built:
                self._built[key] = Built(self._sample(sketch), *key[1:])
            built.append(self._built[key])
        return built

    def _sample(self, sketch: Sketch) -> Sample | LengthEstimate:
        sizes, targets = self._sizes(sketch)
        if sum(sizes) > self._limit:
            return LengthEstimate(sum(sizes), targets)
        held = [self._held[runs.start] for runs in sketch.ranges]
        slices = [(ids, start, start + size) for (ids, start), size in zip(held, sizes, strict=True)]
        return SharedSample.of(slices, targets)
