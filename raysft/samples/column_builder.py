"""Building the samples of chats that are in columns, with no Python work for each chat.

Chats have the same shape if they have the same skeleton and the same patterns (see `cells.py`). The sample builder
plans one chat of placeholders for each shape, just as it would plan a record. All the chats are then filled in,
tokenized and sliced at once. A chat that is too long, or loses anything, gets no sample here. It is built as an
object instead.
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
from raysft.rendering.jinja.shapes import ShapeSplitter
from raysft.samples.assembly import BranchColumns, ShapePlan, assemble
from raysft.samples.cells import CellTexts, Patterns, placeholder_chat, split_cells
from raysft.samples.columns import SampleColumns
from raysft.samples.planning import MOST_PLANNED_MESSAGES, PlannedBranch, caught_by_guards
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.types import Chat

_MOST_SHAPES = 5_000
_LIKELY_TOO_LONG = 6
"""A chat with more characters than this for each token of `max_length` is not even tokenized here."""
_NO_PLAN = -1


class PlannedChat(NamedTuple):
    """What the sample builder would do with any chat of one shape."""

    answers: list[list[PlannedBranch]]
    """The branches of each scored answer. A chat without scored answers has one list."""
    notes: list[str]


@dataclass(frozen=True, eq=False)
class _ChatPlan:
    """A `PlannedChat` as arrays. The first four fields have an item for each branch."""

    branch_plans: list[ShapePlan]
    answers: Indices
    text_counts: Indices
    message_counts: Indices
    text_numbers: Indices
    """For each text of each branch, its number among the chat's texts."""
    weights: NDArray[np.float64]
    """The loss weight of each message of each branch."""
    notes: list[str]


class ColumnOutcomes(NamedTuple):
    """What became of a batch of chats in columns. A chat without samples has yet to be built as an object."""

    samples: SampleColumns
    owners: Indices
    """For each sample, the number of its chat."""
    notes: list[list[str]]
    note_numbers: Indices
    """For each chat, the index of its list in `notes`."""

    @classmethod
    def none(cls, chats: ChatColumns) -> "ColumnOutcomes":
        return cls(
            samples=SampleColumns.of([]),
            owners=np.zeros(0, np.int64),
            notes=[[]],
            note_numbers=np.zeros(len(chats), np.int64),
        )

    def are_built(self) -> Flags:
        """Flag each chat that has samples."""
        return np.bincount(self.owners, minlength=len(self.note_numbers)) > 0

    def without(self, chat_numbers: Indices) -> "ColumnOutcomes":
        """Return the outcomes without the samples of these chats."""
        if not len(chat_numbers):
            return self
        kept = np.flatnonzero(~np.isin(self.owners, chat_numbers))
        return self._replace(samples=self.samples.select(kept), owners=self.owners[kept])

    def count_notes(self) -> Counter[str]:
        chat_counts = np.bincount(self.note_numbers[self.are_built()], minlength=len(self.notes))
        counts = Counter[str]()
        for notes, chat_count in zip(self.notes, chat_counts.tolist(), strict=True):
            if chat_count:
                for note in notes:
                    counts[note] += chat_count
        return counts


class ColumnBuilder:
    def __init__(
        self,
        plan_chat: Callable[[Chat], PlannedChat | None],
        splitter: ShapeSplitter,
        tokenizer: HuggingFaceTokenizer,
        recipe: Recipe,
    ) -> None:
        """The splitter's markers must be all that the template or the sample builder looks for in a text."""
        self._plan_chat = plan_chat
        self._splitter = splitter
        self._tokenizer = tokenizer
        self._max_length = recipe.max_length
        self._plans: dict[tuple[Skeleton, Patterns], _ChatPlan | None] = {}

    def build(self, chats: ChatColumns) -> ColumnOutcomes:
        short_numbers = np.flatnonzero(self._may_fit(chats))
        if not len(short_numbers):
            return ColumnOutcomes.none(chats)
        short_chats = chats
        if len(short_numbers) < len(chats):
            short_chats = chats.select(short_numbers)

        # `texts` and `plan_numbers` are those of the short chats.
        texts = split_cells(short_chats, self._splitter)
        plans, plan_numbers = self._find_plans(short_chats, texts)
        plan_numbers[_are_caught_by_guards(plans, texts)] = _NO_PLAN
        planned = np.flatnonzero(plan_numbers != _NO_PLAN)
        if not len(planned):
            return ColumnOutcomes.none(chats)

        first_texts = starts_of(texts.counts)[planned]
        samples, sample_counts = self._assemble(plans, plan_numbers[planned], texts, first_texts)
        chat_numbers = short_numbers[planned]
        owners = np.repeat(chat_numbers, sample_counts)
        samples.about.sources = chats.sources[owners]
        samples.about.lines = chats.lines[owners]
        note_numbers = np.zeros(len(chats), np.int64)
        note_numbers[chat_numbers] = plan_numbers[planned]
        outcomes = ColumnOutcomes(samples, owners, [plan.notes for plan in plans], note_numbers)
        return outcomes.without(owners[~self._are_finished(samples)])

    def _may_fit(self, chats: ChatColumns) -> Flags:
        characters = sums_of(chats.cell_lengths, chats.cell_counts)
        return (characters <= _LIKELY_TOO_LONG * self._max_length) & (chats.message_counts <= MOST_PLANNED_MESSAGES)

    def _find_plans(self, chats: ChatColumns, texts: CellTexts) -> tuple[list[_ChatPlan], Indices]:
        """Return the plans of the chats' shapes, and for each chat the number of its plan, or `_NO_PLAN`."""
        # Number the shapes. Most chats have no patterns, and their shape takes the number of their skeleton.
        shapes: dict[tuple[int, Patterns], int] = {(number, ()): number for number in range(len(chats.skeletons))}
        shape_numbers = chats.skeleton_numbers.copy()
        for chat_number, patterns in texts.patterns.items():
            skeleton_number = int(shape_numbers[chat_number])
            shape_numbers[chat_number] = shapes.setdefault((skeleton_number, patterns), len(shapes))

        plans: list[_ChatPlan] = []
        plan_of_shape = np.full(len(shapes), _NO_PLAN)
        is_used = np.bincount(shape_numbers, minlength=len(shapes)) > 0
        for (skeleton_number, patterns), shape_number in shapes.items():
            if not is_used[shape_number]:
                continue
            plan = self._cached_plan(chats.skeletons[skeleton_number], patterns)
            if plan:
                plan_of_shape[shape_number] = len(plans)
                plans.append(plan)
        return plans, plan_of_shape[shape_numbers]

    def _cached_plan(self, skeleton: Skeleton, patterns: Patterns) -> _ChatPlan | None:
        key = (skeleton, patterns)
        if key not in self._plans:
            if len(self._plans) >= _MOST_SHAPES:
                self._plans.clear()
            self._plans[key] = self._make_plan(skeleton, patterns)
        return self._plans[key]

    def _make_plan(self, skeleton: Skeleton, patterns: Patterns) -> _ChatPlan | None:
        if any(tag in pattern for _, pattern in patterns for tag in CALL_TAGS):
            return None
        placeholders = placeholder_chat(skeleton, patterns)
        if placeholders is None:
            return None
        planned = self._plan_chat(placeholders.chat)
        if planned is None:
            return None
        branches = [branch for answer in planned.answers for branch in answer]
        texts = [text for branch in branches for text in branch.texts]
        if not placeholders.text_numbers.keys() >= set(texts):  # adapting to the template has joined two texts
            return None
        weights_by_branch = [branch.branch.weights for branch in branches]
        return _ChatPlan(
            branch_plans=[branch.plan for branch in branches],
            answers=owners_of(lengths_of(planned.answers)),
            text_counts=lengths_of([branch.texts for branch in branches]),
            message_counts=lengths_of(weights_by_branch),
            text_numbers=np.array([placeholders.text_numbers[text] for text in texts], np.int64),
            weights=np.array([weight for weights in weights_by_branch for weight in weights], np.float64),
            notes=planned.notes,
        )

    def _assemble(
        self, plans: list[_ChatPlan], plan_numbers: Indices, texts: CellTexts, first_texts: Indices
    ) -> tuple[SampleColumns, Indices]:
        """Return the samples of some chats, and how many each has. Each has a plan's number and a first text."""
        # These have an item for each branch of each plan.
        branch_plans = [branch_plan for plan in plans for branch_plan in plan.branch_plans]
        answers = np.concatenate([plan.answers for plan in plans])
        text_counts = np.concatenate([plan.text_counts for plan in plans])
        message_counts = np.concatenate([plan.message_counts for plan in plans])

        branch_counts = lengths_of([plan.branch_plans for plan in plans])
        rows = items_of(branch_counts, plan_numbers)  # for each branch of each chat, its index in the four above
        text_numbers, texts_by_chat = repeated([plan.text_numbers for plan in plans], plan_numbers)
        branches = BranchColumns(
            plans=branch_plans,
            plan_numbers=rows,
            texts=texts.texts[text_numbers + np.repeat(first_texts, texts_by_chat)],
            first_texts=starts_of(text_counts[rows]),
            weights=np.concatenate([plan.weights for plan in plans]),
            first_weights=starts_of(message_counts)[rows],
            escaped=np.zeros(len(rows), bool),
        )
        samples, samples_by_branch = assemble(branches, self._tokenizer)
        samples.about.answers = np.repeat(answers[rows], samples_by_branch)
        return samples, sums_of(samples_by_branch, branch_counts[plan_numbers])

    def _are_finished(self, samples: SampleColumns) -> Flags:
        """Flag each sample that fits, and whose targets are not empty, do not overlap, and spare the first token."""
        targets = samples.targets
        earliest_starts = np.roll(targets.ends, 1)
        earliest_starts[starts_of(targets.counts)] = 1
        needs_mending = (targets.starts < earliest_starts) | (targets.ends <= targets.starts)
        return (samples.lengths <= self._max_length) & (sums_of(needs_mending, targets.counts) == 0)


def _are_caught_by_guards(plans: list[_ChatPlan], texts: CellTexts) -> Flags:
    """Flag each chat with a text that a guard of any of the plans catches."""
    guards = frozenset().union(*(branch_plan.guards for plan in plans for branch_plan in plan.branch_plans))
    if not guards:
        return np.zeros(len(texts.counts), bool)
    return sums_of(caught_by_guards(guards, texts.texts.tolist()), texts.counts) > 0
