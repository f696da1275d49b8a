"""The fast path to the windows of a long chat.

Windows repeat each other's history. So each run of the chat's layout is tokenized once, and a window's samples are
slices of those tokens. `assembly.py` explains runs and spans, and `RenderedWindows` is the slow twin.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from raysft.ragged import objects
from raysft.rendering.branch import Branch, Window
from raysft.rendering.jinja.layout import Layout, Sketch
from raysft.rendering.outcome import Outcome
from raysft.samples.assembly import DraftForm, fill_forms, locate_targets
from raysft.samples.length.oversized import LengthEstimate, encode_unestimated, estimate_if_far_over
from raysft.samples.length.windows import WindowSample
from raysft.samples.sharing import SharedSample
from raysft.tokenizing.tokenizer import Tokenizer
from raysft.types import Ids, Sample, Target

_DRAFT_CHARACTERS = 50_000
"""Runs are tokenized in drafts of about this size."""
_NO_IDS: Ids = np.zeros(0, np.int32)


class LaidOutWindows:
    """It makes the windows of one branch. The runs that a window adds are tokenized when it is first measured."""

    def __init__(
        self,
        layout: Layout,
        texts: list[str],
        branch: Branch,
        notes: Sequence[str],
        tokenizer: Tokenizer,
        max_length: int,
    ) -> None:
        self._layout = layout
        self._texts = objects(texts)
        self._branch = branch
        self._notes = notes
        self._tokenizer = tokenizer
        self._max_length = max_length
        # The next three lists are indexed by the numbers of the runs that are tokenized so far.
        self._tokens_before = [0]
        """How many tokens all the earlier runs have."""
        self._target_starts: list[int] = []
        """How many of a run's tokens precede the target that starts in it."""
        self._locations: list[tuple[Ids, int]] = []
        """The array that holds a run, and where it starts there. A run that is too long for any sample has no ids."""
        self._samples: dict[tuple[int, int, int], WindowSample] = {}
        """A cache by window start, first turn and last turn, since a window may be built again with fewer turns."""
        layout.place_turns()

    def measure(self, window: Window, first: int, turn: int) -> tuple[int, int]:
        sketch = self._layout.sketch(window, turn)
        self._tokenize_new_runs()
        sizes, [(start, end, _)] = self._sizes_and_targets(sketch)
        return sum(sizes), end - start

    def build(self, window: Window, first: int, last: int, outcome: Outcome) -> list[WindowSample]:
        sketches = self._layout.sketches(window, first, last, outcome.notes)
        outcome.notes += self._notes
        self._tokenize_new_runs()
        samples = []
        for sketch in sketches:
            _, _, first_turn = sketch.targets[0]
            _, _, last_turn = sketch.targets[-1]
            key = (window.start, first_turn, last_turn)
            if key not in self._samples:
                self._samples[key] = WindowSample(self._make_sample(sketch), first_turn, last_turn)
            samples.append(self._samples[key])
        return samples

    def _make_sample(self, sketch: Sketch) -> Sample | LengthEstimate:
        sizes, targets = self._sizes_and_targets(sketch)
        if sum(sizes) > self._max_length:
            return LengthEstimate(sum(sizes), targets)
        slices = []
        for runs, size in zip(sketch.ranges, sizes, strict=True):
            ids, start = self._locations[runs.start]
            slices.append((ids, start, start + size))
        return SharedSample.of(slices, targets)

    def _sizes_and_targets(self, sketch: Sketch) -> tuple[list[int], list[Target]]:
        """Return how many tokens each of the sketch's ranges has, and its targets counted along its sample."""
        tokens_before = self._tokens_before
        sizes = []
        shifts = []  # for each range, what turns a count along the layout into one along the sample
        length = 0
        for runs in sketch.ranges:
            size = tokens_before[runs.stop] - tokens_before[runs.start]
            sizes.append(size)
            shifts.append(length - tokens_before[runs.start])
            length += size
        targets = []
        for first_range, first_run, last_range, last_run, turn in locate_targets(sketch):
            start = shifts[first_range] + tokens_before[first_run] + self._target_starts[first_run]
            end = shifts[last_range] + tokens_before[last_run + 1]
            targets.append((start, end, self._branch.weights[turn]))
        return sizes, targets

    def _tokenize_new_runs(self) -> None:
        layout = self._layout
        if len(self._locations) == len(layout.runs):
            return
        runs_by_draft = self._split_into_drafts(range(len(self._locations), len(layout.runs)))
        ids_by_run = []
        for runs, encoded in zip(runs_by_draft, self._encode(runs_by_draft), strict=True):
            start = 0
            for run, (target_start, end, _) in zip(runs, encoded.targets, strict=True):
                follows_added_seam = run > 0 and (run == runs.start or layout.follows_trailer(run))
                if follows_added_seam:
                    start += 1
                self._tokens_before.append(self._tokens_before[-1] + end - start)
                self._target_starts.append(target_start - start)
                ids_by_run.append(encoded.ids[start:end] if isinstance(encoded, Sample) else _NO_IDS)
                start = end

        ids = np.concatenate(ids_by_run)
        start = 0
        for run_ids in ids_by_run:
            self._locations.append((ids, start))
            start += len(run_ids)
        layout.batch_starts.append(len(layout.runs))

    def _split_into_drafts(self, runs: range) -> list[range]:
        """Return the runs of each draft. A long run gets a draft of its own."""
        first_runs = [runs.start]
        draft_characters = 0
        for run in runs:
            run_characters = sum([len(self._texts[number]) for number in self._layout.runs[run].texts])
            draft_characters += run_characters
            if draft_characters > _DRAFT_CHARACTERS and run > first_runs[-1]:
                first_runs.append(run)
                draft_characters = run_characters
        return [range(first, end) for first, end in pairwise([*first_runs, runs.stop])]

    def _encode(self, runs_by_draft: list[range]) -> list[Sample | LengthEstimate]:
        """Tokenize each draft, with a target for the span of each of its runs."""
        forms = [DraftForm(self._layout, runs, runs_with_spans=runs) for runs in runs_by_draft]
        drafts = fill_forms(
            forms,
            form_numbers=np.arange(len(forms)),
            texts=self._texts,
            first_texts=np.zeros(len(forms), np.int64),
            escaped=np.full(len(forms), self._branch.escaped),
        ).drafts()
        # Only a lone run may be estimated. It is then over the limit by itself, so no sample needs its tokens.
        estimates: list[LengthEstimate | None] = []
        for draft, runs in zip(drafts, runs_by_draft, strict=True):
            if len(runs) == 1:
                estimates.append(estimate_if_far_over(self._tokenizer, draft, self._max_length))
            else:
                estimates.append(None)
        return encode_unestimated(self._tokenizer, drafts, estimates)
