"""Branches to their samples: whole where they fit, and else in windows, or cut as `overflow` says."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from raysft.ragged import flags_of, lengths_of, objects, starts_of
from raysft.reading.decode import to_json
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.layout import Layout, LaysOut
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import Renderer
from raysft.samples.assembly import Branches, assemble
from raysft.samples.images import Expander, find_images
from raysft.samples.length.laid_out import LaidOutWindows
from raysft.samples.length.overflow import keep
from raysft.samples.length.oversized import EXACT_PAST_LIMIT, LengthEstimate, encode_within
from raysft.samples.length.windows import SURELY_TOO_LONG, Built, Maker, WholeRenders, cut_into_windows
from raysft.samples.partial import narrowed
from raysft.samples.planning import Planned, Planner
from raysft.samples.sharing import compacted
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.tokenizer import Draft, disjoint
from raysft.types import Sample

Tokenized = Sequence[Sample | LengthEstimate]


class Drafted(NamedTuple):
    """A branch as the definition writes it."""

    branch: Branch
    drafts: Sequence[Draft]
    remarks: Outcome | None
    """What drafting noted. It is void if the branch needs windows, and None if that was sure before."""


class BranchSampler:
    def __init__(self, renderer: Renderer, model: ModelFiles, recipe: Recipe, fast: bool) -> None:
        self._expander = Expander(model, fast)
        self._renderer, self._limit, self._overflow = renderer, recipe.max_length, recipe.overflow
        self._capacity = recipe.pack_tokens
        self._makes_windows = recipe.overflow == "turns" and not renderer.whole_branches
        self._adapter = renderer if isinstance(renderer, LaysOut) and recipe.train_on != "all" else None
        self.planner = Planner(self._adapter) if self._adapter and fast else None
        self.by_definition = 0
        """How many branches the fast way has not served, so far."""

    def draft(self, branch: Branch, characters: int, in_part: bool) -> Drafted | Planned:
        """`characters` is at least the size of its text. `in_part`: a message may be trained in part."""
        if characters > SURELY_TOO_LONG * self._limit and self._surely_too_long(branch):
            return Drafted(branch, (), None)
        if self.planner and not branch.images and not (in_part and _is_trained_in_part(branch)):
            if planned := self.planner.plan(branch):
                return planned
            self.by_definition += 1
        remarks = Outcome()
        return Drafted(branch, self._drafts(branch, remarks), remarks)

    def tokenize(self, branches: Sequence[Drafted | Planned]) -> list[Tokenized]:
        """The samples of each branch, whatever their lengths."""
        drafts = [draft for one in branches if isinstance(one, Drafted) for draft in one.drafts]
        encoded = iter(self._encode(drafts))
        assembled = iter(self._assemble([one for one in branches if isinstance(one, Planned)]))
        return [
            next(assembled) if isinstance(one, Planned) else list(islice(encoded, len(one.drafts))) for one in branches
        ]

    def _assemble(self, planned: list[Planned]) -> list[Tokenized]:
        if not planned or not self._adapter:
            return []
        texts = [one.texts for one in planned]
        weights = [one.branch.weights for one in planned]
        numbers = {plan: number for number, plan in enumerate(dict.fromkeys(one.plan for one in planned))}
        branches = Branches(
            plans=list(numbers),
            plan_numbers=np.array([numbers[one.plan] for one in planned]),
            texts=objects(chain.from_iterable(texts)),
            first_texts=starts_of(lengths_of(texts)),
            weights=np.fromiter(chain.from_iterable(weights), np.float64),
            first_weights=starts_of(lengths_of(weights)),
            escaped=flags_of(one.branch.escaped for one in planned),
        )
        columns, counts = assemble(branches, self._adapter.tokenizer)
        samples = iter(columns.bare_samples())
        return [list(islice(samples, count)) for count in counts.tolist()]

    def finish(self, drafted: Drafted | Planned, samples: Tokenized, outcome: Outcome) -> None:
        """Add the branch's samples to the outcome."""
        if isinstance(drafted, Planned):
            outcome.add(drafted.remarks)
        else:
            self._find_images(drafted.drafts, samples)
        fits = drafted.remarks is not None
        for sample in samples:
            fits &= sample.length <= self._limit
        if self._makes_windows and not fits:
            self._in_windows(drafted.branch, outcome)
            return
        if isinstance(drafted, Planned):
            outcome.notes += drafted.plan.notes
        elif drafted.remarks:
            outcome.add(drafted.remarks)
        for sample in samples:
            keep(sample, self._limit, self._overflow, outcome)

    def _surely_too_long(self, branch: Branch) -> bool:
        """It is then not tried whole. Reasoning and calls count only past a wide margin, as history may lack them."""
        if not self._makes_windows:
            return False
        if sum([24 + len(message.content) for message in branch.messages]) > SURELY_TOO_LONG * self._limit:
            return True
        others = [(message.reasoning, message.tool_calls) for message in branch.messages]
        return len(to_json([others, branch.tools])) > SURELY_TOO_LONG * (self._limit + EXACT_PAST_LIMIT)

    def _in_windows(self, branch: Branch, outcome: Outcome) -> None:
        def cut(maker: Maker) -> Outcome:
            made = Outcome()
            made.samples = cut_into_windows(branch, self._limit, self._capacity, maker, made)
            return made

        def cut_layout(layout: Layout, texts: list[str]) -> Outcome:
            assert self._adapter
            notes = self._adapter.unshown(branch)
            return cut(LaidOutWindows(layout, texts, branch, notes, self._renderer.tokenizer, self._limit))

        made = None
        if self._adapter and not _is_trained_in_part(branch):
            branch = branch if branch.adapted_for else self._adapter.adapt(branch, outcome)
            made = self.planner.windows(branch, cut_layout) if self.planner and not branch.images else None
            self.by_definition += made is None and not branch.images
        if branch.messages:
            outcome.add(made or cut(WholeRenders(branch, self._built)))

    def _drafts(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        drafts = self._renderer.drafts(branch, outcome)
        drafts = narrowed(drafts, branch) if _is_trained_in_part(branch) else drafts
        return [self._expander.expanded(draft, branch) for draft in drafts] if branch.images else drafts

    def _encode(self, drafts: Sequence[Draft]) -> Tokenized:
        if self._makes_windows or self._overflow == "drop":
            return encode_within(self._renderer.tokenizer, drafts, self._limit)
        return self._renderer.tokenizer.encode(drafts)

    def _find_images(self, drafts: Sequence[Draft], samples: Tokenized) -> None:
        for draft, sample in zip(drafts, samples, strict=True):
            if isinstance(sample, Sample):
                find_images(draft, sample, self._renderer.tokenizer)

    def _built(self, window: Branch, outcome: Outcome) -> list[Built]:
        drafts = self._drafts(window, outcome)
        samples = self._encode(drafts)
        self._find_images(drafts, samples)
        for sample in samples:
            sample.targets = disjoint(sample.targets)
        fitting = [sample for sample in samples if isinstance(sample, Sample) and sample.length <= self._limit]
        if len(fitting) == len(samples):
            samples = compacted(fitting)
        everything = [0, len(window.messages) - 1]
        return [
            Built(sample, (draft.turns or everything)[0], (draft.turns or everything)[-1])
            for draft, sample in zip(drafts, samples, strict=True)
            if sample.targets
        ]


def _is_trained_in_part(branch: Branch) -> bool:
    return any(message.parts and weight for message, weight in zip(branch.messages, branch.weights, strict=True))
