"""Chats in columns to samples in columns.

The builder plans one chat of blanks for each shape, just as it would plan a record. All the chats of that shape are
then filled in, tokenized and sliced at once. A chat that is anything but whole and trained is left to the builder.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.formats.columns.chats import ChatColumns, Skeleton
from raysft.ragged import Flags, Indices, items_of, lengths_of, owners_of, repeated, starts_of, sums_of
from raysft.recipe.schema import Recipe
from raysft.rendering.jinja.adapting import CALL_TAGS
from raysft.rendering.jinja.shapes import Parter
from raysft.samples.assembly import Branches, Plan, assemble
from raysft.samples.cells import CellTexts, Patterns, cell_texts, with_blanks
from raysft.samples.columns import SampleColumns
from raysft.samples.planning import MOST_PLANNED_MESSAGES, Planned, against_guards
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.types import Chat

_MOST_SHAPES = 5_000
_LIKELY_TOO_LONG = 6
"""Characters for each token of the limit, past which a chat is left to the builder before it is tokenized."""


class PlannedChat(NamedTuple):
    """What the builder would do with any chat of one shape."""

    answers: list[list[Planned]]
    """The branches of each scored answer. A chat with none is one list."""
    notes: list[str]


@dataclass(frozen=True, eq=False)
class _ShapePlan:
    """The same as tables, with a row for each branch, or for each of their texts or messages."""

    plans: list[Plan]
    answers: Indices
    text_counts: Indices
    text_numbers: Indices
    message_counts: Indices
    weights: NDArray[np.float64]
    notes: list[str]


class ColumnOutcomes(NamedTuple):
    samples: SampleColumns
    owners: Indices
    """The number of each sample's chat. A chat that has none is left to the builder."""
    notes: list[list[str]]
    note_numbers: Indices
    """For each chat, which of the lists of notes is its own."""

    @classmethod
    def none(cls, chats: ChatColumns) -> "ColumnOutcomes":
        return cls(SampleColumns.of([]), np.zeros(0, np.int64), [[]], np.zeros(len(chats), np.int64))

    def are_built(self) -> Flags:
        return np.bincount(self.owners, minlength=len(self.note_numbers)) > 0

    def without(self, chats: Indices) -> "ColumnOutcomes":
        if not len(chats):
            return self
        kept = np.flatnonzero(~np.isin(self.owners, chats))
        return self._replace(samples=self.samples.select(kept), owners=self.owners[kept])

    def counted_notes(self) -> Counter[str]:
        counts = Counter[str]()
        for notes, chats in zip(self.notes, np.bincount(self.note_numbers[self.are_built()]).tolist(), strict=False):
            for note in notes if chats else ():
                counts[note] += chats
        return counts


class ColumnBuilder:
    def __init__(
        self,
        plan: Callable[[Chat], PlannedChat | None],
        parter: Parter,
        tokenizer: HuggingFaceTokenizer,
        recipe: Recipe,
    ) -> None:
        """The parter's markers are all that the template or the builder looks for in a text."""
        self._plan = plan
        self._parter = parter
        self._tokenizer = tokenizer
        self._limit = recipe.max_length
        self._shape_plans: dict[tuple[Skeleton, Patterns], _ShapePlan | None] = {}

    def build(self, chats: ChatColumns) -> ColumnOutcomes:
        numbers = np.flatnonzero(self._may_fit(chats))
        if not len(numbers):
            return ColumnOutcomes.none(chats)
        some = chats.select(numbers) if len(numbers) < len(chats) else chats
        texts = cell_texts(some, self._parter)
        shapes, shape_numbers = self._shapes(some, texts)
        guards = frozenset().union(*(plan.guards for shape in shapes for plan in shape.plans))
        if guards:
            shape_numbers[sums_of(against_guards(guards, texts.texts.tolist()), texts.counts) > 0] = -1
        planned = np.flatnonzero(shape_numbers >= 0)
        if not len(planned):
            return ColumnOutcomes.none(chats)
        samples, counts = self._samples(shapes, shape_numbers[planned], texts, planned)
        owners = np.repeat(numbers[planned], counts)
        samples.about.sources = chats.sources[owners]
        samples.about.lines = chats.lines[owners]
        note_numbers = np.zeros(len(chats), np.int64)
        note_numbers[numbers[planned]] = shape_numbers[planned]
        outcomes = ColumnOutcomes(samples, owners, [shape.notes for shape in shapes], note_numbers)
        return outcomes.without(owners[~self._are_whole(samples)])

    def _may_fit(self, chats: ChatColumns) -> Flags:
        is_short = sums_of(chats.cell_lengths, chats.cell_counts) <= _LIKELY_TOO_LONG * self._limit
        return is_short & (chats.message_counts <= MOST_PLANNED_MESSAGES)

    def _shapes(self, chats: ChatColumns, texts: CellTexts) -> tuple[list[_ShapePlan], Indices]:
        """The plans of the chats' shapes, and each chat's number among them, or -1."""
        keys: dict[tuple[int, Patterns], int] = {(number, ()): number for number in range(len(chats.skeletons))}
        key_numbers = chats.skeleton_numbers.copy()
        for at, patterns in texts.patterns.items():
            key_numbers[at] = keys.setdefault((int(key_numbers[at]), patterns), len(keys))
        shapes: list[_ShapePlan] = []
        numbers = np.full(len(keys), -1)
        is_used = np.bincount(key_numbers, minlength=len(keys)) > 0
        for (skeleton, patterns), number in keys.items():
            if is_used[number] and (shape := self._shape_plan(chats.skeletons[skeleton], patterns)):
                numbers[number] = len(shapes)
                shapes.append(shape)
        return shapes, numbers[key_numbers]

    def _shape_plan(self, skeleton: Skeleton, patterns: Patterns) -> _ShapePlan | None:
        key = skeleton, patterns
        if key not in self._shape_plans:
            if len(self._shape_plans) >= _MOST_SHAPES:
                self._shape_plans.clear()
            self._shape_plans[key] = self._new_shape_plan(skeleton, patterns)
        return self._shape_plans[key]

    def _new_shape_plan(self, skeleton: Skeleton, patterns: Patterns) -> _ShapePlan | None:
        if any(tag in shape for _, shape in patterns for tag in CALL_TAGS):
            return None
        blanked = with_blanks(skeleton, patterns)
        planned = blanked and self._plan(blanked[0])
        if not blanked or not planned:
            return None
        numbers = blanked[1]
        branches = [branch for answer in planned.answers for branch in answer]
        texts = [text for branch in branches for text in branch.texts]
        if not numbers.keys() >= set(texts):  # adapting has joined two
            return None
        return _ShapePlan(
            plans=[branch.plan for branch in branches],
            answers=owners_of(lengths_of(planned.answers)),
            text_counts=lengths_of([branch.texts for branch in branches]),
            text_numbers=np.array([numbers[text] for text in texts], np.int64),
            message_counts=lengths_of([branch.branch.weights for branch in branches]),
            weights=np.array([weight for branch in branches for weight in branch.branch.weights], np.float64),
            notes=planned.notes,
        )

    def _samples(
        self, shapes: list[_ShapePlan], chosen: Indices, texts: CellTexts, chats: Indices
    ) -> tuple[SampleColumns, Indices]:
        """The samples of these chats, whose shapes are the `chosen`, and how many each has."""
        branch_counts = lengths_of([shape.plans for shape in shapes])
        numbers = items_of(branch_counts, chosen)
        text_numbers, text_counts = repeated([shape.text_numbers for shape in shapes], chosen)
        branches = Branches(
            plans=[plan for shape in shapes for plan in shape.plans],
            plan_numbers=numbers,
            texts=texts.texts[text_numbers + np.repeat(starts_of(texts.counts)[chats], text_counts)],
            first_texts=starts_of(np.concatenate([shape.text_counts for shape in shapes])[numbers]),
            weights=np.concatenate([shape.weights for shape in shapes]),
            first_weights=starts_of(np.concatenate([shape.message_counts for shape in shapes]))[numbers],
            escaped=np.zeros(len(numbers), bool),
        )
        samples, counts = assemble(branches, self._tokenizer)
        samples.about.answers = np.repeat(np.concatenate([shape.answers for shape in shapes])[numbers], counts)
        return samples, sums_of(counts, branch_counts[chosen])

    def _are_whole(self, samples: SampleColumns) -> Flags:
        """Whether each fits, and has targets that need no mending."""
        targets = samples.targets
        earliest = np.roll(targets.ends, 1)
        earliest[starts_of(targets.counts)] = 1
        is_astray = (targets.starts < earliest) | (targets.ends <= targets.starts)
        return (samples.lengths <= self._limit) & (sums_of(is_astray, targets.counts) == 0)
