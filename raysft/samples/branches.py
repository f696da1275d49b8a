"""Turning the branches of chats into samples, for the sample builder.

On the fast path a branch gets a plan, which is made once for all branches of its shape (see `planning.py`). On the slow
path the renderer drafts it by the definition, which renders the template for every turn. A branch that proves too long
is cut into windows, or as the recipe's `overflow` says.
"""

from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from raysft.ragged import flags_of, lengths_of, objects, starts_of
from raysft.reading.decode import to_json
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.fast_path import FastPathRenderer
from raysft.rendering.jinja.layout import Layout
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import Renderer
from raysft.samples.assembly import BranchColumns, assemble
from raysft.samples.images import ImageExpander, set_image_spans
from raysft.samples.length.laid_out import LaidOutWindows
from raysft.samples.length.overflow import add_within_limit
from raysft.samples.length.oversized import EXACT_PAST_LIMIT, LengthEstimate, encode_or_estimate
from raysft.samples.length.windows import (
    MARKER_CHARACTERS,
    SURELY_TOO_LONG,
    RenderedWindows,
    WindowSample,
    cut_into_windows,
)
from raysft.samples.partial import apply_part_weights
from raysft.samples.planning import PlannedBranch, Planner
from raysft.samples.sharing import share_prefixes
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.tokenizer import Draft, trim_overlaps
from raysft.types import Sample

Tokenized = Sequence[Sample | LengthEstimate]
"""The samples of one branch before they are cut to length."""


class DraftedBranch(NamedTuple):
    """A branch on the slow path."""

    branch: Branch
    drafts: Sequence[Draft]
    render_outcome: Outcome | None
    """What drafting noted, which counts only if the branch fits. It is None if the branch was too long to draft."""


class BranchSampler:
    """The builder calls `draft` for each branch, `tokenize` for the whole batch, and then `finish` for each branch."""

    def __init__(self, renderer: Renderer, model: ModelFiles, recipe: Recipe, fast: bool) -> None:
        self._renderer = renderer
        self._images = ImageExpander(model, fast=fast)
        self._max_length = recipe.max_length
        self._pack_length = recipe.pack_tokens
        self._overflow = recipe.overflow
        self._makes_windows = recipe.overflow == "turns" and not renderer.whole_branches
        self._layout_renderer: FastPathRenderer | None = None
        """The renderer again, if it has a fast path that serves this recipe."""
        self.planner: Planner | None = None
        if isinstance(renderer, FastPathRenderer) and recipe.train_on != "all":
            self._layout_renderer = renderer
            if fast:
                self.planner = Planner(renderer)
        self.slow_path_count = 0
        """How many branches the fast path has failed to serve so far."""

    def draft(self, branch: Branch, chat_characters: int, has_part_weights: bool) -> DraftedBranch | PlannedBranch:
        """Make the branch ready for tokenizing. The two facts about its chat spare most branches a closer look."""
        if chat_characters > SURELY_TOO_LONG * self._max_length and self._goes_straight_to_windows(branch):
            return DraftedBranch(branch, drafts=(), render_outcome=None)
        if self.planner and not branch.images and not (has_part_weights and _is_trained_in_part(branch)):
            planned = self.planner.plan(branch)
            if planned:
                return planned
            self.slow_path_count += 1
        render_outcome = Outcome()
        return DraftedBranch(branch, self._render(branch, render_outcome), render_outcome)

    def tokenize(self, branches: Sequence[DraftedBranch | PlannedBranch]) -> list[Tokenized]:
        """Return the samples of each branch, whatever their lengths."""
        drafted = [branch for branch in branches if isinstance(branch, DraftedBranch)]
        planned = [branch for branch in branches if isinstance(branch, PlannedBranch)]
        drafted_samples = iter(self._encode([draft for branch in drafted for draft in branch.drafts]))
        assembled = iter(self._assemble(planned))
        samples_by_branch = []
        for branch in branches:
            if isinstance(branch, PlannedBranch):
                samples_by_branch.append(next(assembled))
            else:
                samples_by_branch.append(list(islice(drafted_samples, len(branch.drafts))))
        return samples_by_branch

    def finish(self, part: DraftedBranch | PlannedBranch, samples: Tokenized, outcome: Outcome) -> None:
        """Add the branch's samples to the outcome, or its windows if it needs them."""
        if isinstance(part, PlannedBranch):
            outcome.add(part.render_outcome)
        else:
            self._set_image_spans(part.drafts, samples)

        fits = part.render_outcome is not None
        for sample in samples:
            if sample.length > self._max_length:
                fits = False
        if self._makes_windows and not fits:
            self._add_windows(part.branch, outcome)
            return

        if isinstance(part, PlannedBranch):
            outcome.notes += part.plan.notes
        elif part.render_outcome:
            outcome.add(part.render_outcome)
        for sample in samples:
            add_within_limit(sample, self._max_length, self._overflow, outcome)

    # The fast path

    def _assemble(self, planned: list[PlannedBranch]) -> list[Tokenized]:
        if not planned or not self._layout_renderer:
            return []
        texts = [part.texts for part in planned]
        weights = [part.branch.weights for part in planned]
        plans = list(dict.fromkeys(part.plan for part in planned))
        plan_numbers = {plan: number for number, plan in enumerate(plans)}
        branches = BranchColumns(
            plans=plans,
            plan_numbers=np.array([plan_numbers[part.plan] for part in planned]),
            texts=objects(chain.from_iterable(texts)),
            first_texts=starts_of(lengths_of(texts)),
            weights=np.fromiter(chain.from_iterable(weights), np.float64),
            first_weights=starts_of(lengths_of(weights)),
            escaped=flags_of(part.branch.escaped for part in planned),
        )
        columns, sample_counts = assemble(branches, self._layout_renderer.tokenizer)
        samples = iter(columns.bare_samples())
        return [list(islice(samples, count)) for count in sample_counts.tolist()]

    # The slow path

    def _render(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        drafts = self._renderer.drafts(branch, outcome)
        if _is_trained_in_part(branch):
            drafts = apply_part_weights(drafts, branch)
        if branch.images:
            drafts = [self._images.expand(draft, branch) for draft in drafts]
        return drafts

    def _encode(self, drafts: Sequence[Draft]) -> Tokenized:
        if self._makes_windows or self._overflow == "drop":  # no token of a sample that is too long will be used
            return encode_or_estimate(self._renderer.tokenizer, drafts, self._max_length)
        return self._renderer.tokenizer.encode(drafts)

    def _set_image_spans(self, drafts: Sequence[Draft], samples: Tokenized) -> None:
        for draft, sample in zip(drafts, samples, strict=True):
            if draft.images and isinstance(sample, Sample):
                set_image_spans(draft, sample, self._renderer.tokenizer)

    # Windows

    def _goes_straight_to_windows(self, branch: Branch) -> bool:
        """Return whether the branch is so long that it is not worth trying whole."""
        if not self._makes_windows:
            return False
        content_characters = sum([MARKER_CHARACTERS + len(message.content) for message in branch.messages])
        if content_characters > SURELY_TOO_LONG * self._max_length:
            return True
        # Reasoning and calls count only past a wide margin, since the template may leave them out of the history.
        reasoning_and_calls = [(message.reasoning, message.tool_calls) for message in branch.messages]
        other_characters = len(to_json([reasoning_and_calls, branch.tools]))
        return other_characters > SURELY_TOO_LONG * (self._max_length + EXACT_PAST_LIMIT)

    def _add_windows(self, branch: Branch, outcome: Outcome) -> None:
        windows = None
        if self._layout_renderer and not _is_trained_in_part(branch):
            if not branch.adapted_for:
                branch = self._layout_renderer.adapt(branch, outcome)
            if not branch.images:
                windows = self._cut_on_fast_path(branch, self._layout_renderer)
                if windows is None:
                    self.slow_path_count += 1
        if not branch.messages:
            return
        if windows is None:
            maker = RenderedWindows(branch, self._render_window)
            windows = cut_into_windows(branch, maker, self._max_length, self._pack_length)
        outcome.add(windows)

    def _cut_on_fast_path(self, branch: Branch, renderer: FastPathRenderer) -> Outcome | None:
        if not self.planner:
            return None

        def cut(layout: Layout, texts: list[str]) -> Outcome:
            notes = renderer.omission_harms(branch)
            maker = LaidOutWindows(layout, texts, branch, notes, renderer.tokenizer, self._max_length)
            return cut_into_windows(branch, maker, self._max_length, self._pack_length)

        return self.planner.cut_with_layout(branch, cut)

    def _render_window(self, window: Branch, outcome: Outcome) -> list[WindowSample]:
        drafts = self._render(window, outcome)
        samples = self._encode(drafts)
        self._set_image_spans(drafts, samples)
        for sample in samples:
            sample.targets = trim_overlaps(sample.targets)
        fitting = [sample for sample in samples if isinstance(sample, Sample) and sample.length <= self._max_length]
        if len(fitting) == len(samples):
            samples = share_prefixes(fitting)

        window_samples = []
        for draft, sample in zip(drafts, samples, strict=True):
            if sample.targets:
                turns = draft.turns or [0, len(window.messages) - 1]
                window_samples.append(WindowSample(sample, turns[0], turns[-1]))
        return window_samples


def _is_trained_in_part(branch: Branch) -> bool:
    return any(message.parts and weight for message, weight in zip(branch.messages, branch.weights, strict=True))
