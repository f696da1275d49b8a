"""Building records with scored answers into groups of samples.

A group is one context with its answers, and always stays in one pack. Each answer is built as a chat of its own, just
as `sft` would build it. An answer is never cut: where a group is too long, all its answers lose the same history.
`make_builder` chooses between that builder and the plain one, for every objective.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise

import numpy as np

from raysft.accounting.notes import PER_RECORD
from raysft.errors import Reject, Skip
from raysft.formats.columns.chats import Cell, ChatColumns
from raysft.objectives import OBJECTIVES
from raysft.ragged import Indices
from raysft.recipe.schema import Recipe
from raysft.rendering.outcome import LengthLoss, Outcome
from raysft.samples.builder import SampleBuilder
from raysft.samples.column_builder import ColumnOutcomes, PlannedChat
from raysft.samples.length.outline import ChatOutline
from raysft.samples.prefixes import Prefixes
from raysft.samples.sharing import common_length
from raysft.tokenizing.model_files import ModelFiles
from raysft.types import Answer, AnswerPart, Chat, ObjectiveName, Omission, Record, Sample


def make_builder(model: ModelFiles, recipe: Recipe, fast: bool = True) -> SampleBuilder:
    """Return the builder that the recipe's objective needs."""
    if OBJECTIVES[recipe.objective].has_groups:
        return GroupBuilder(model, recipe, fast)
    return SampleBuilder(model, recipe, fast)


@dataclass
class Group:
    """The answers of a chat that are trained together."""

    chat: Chat
    history: list[int]
    """The indices of the messages on the path to the answers."""
    answers: list[Answer] = field(default_factory=list)

    def message_number(self, answer: Answer) -> int:
        """Return the number of the answer's first message, counted from 1 as users do."""
        return len(self.chat.messages) + answer.start + 1

    def chats(self, history: Sequence[int]) -> list[Chat]:
        """Return a chat for each answer, in which it follows this history. The history is not trained."""
        messages = self.chat.messages
        chats = []
        for answer in self.answers:
            chain = [replace(messages[index], parent=parent, weight=0.0) for parent, index in enumerate(history, -1)]
            for message in messages[answer.start :][: answer.length]:
                chain.append(replace(message, parent=len(chain) - 1))
            chats.append(replace(self.chat, messages=chain, answers=None, left_out=None))
        return chats

    def shorter_histories(self) -> list[list[int]]:
        """Return the shortened histories, from the longest to the shortest. Each keeps what a window would keep."""
        outline = ChatOutline([self.chat.messages[index] for index in self.history])
        latest = outline.nearest(len(self.history))
        histories = []
        for start in outline.starts[1 : latest + 1]:
            kept = [self.history[position] for position in outline.kept(start)]
            histories.append(kept + self.history[start:])
        return histories


def groups_of(chat: Chat, objective: ObjectiveName) -> list[Group]:
    """Return the chat's groups. If answers are compared, those to one message are a group. Else each is its own."""
    groups: dict[int, Group] = {}
    for answer in chat.answers or ():
        parent = chat.messages[answer.start].parent
        key = parent if OBJECTIVES[objective].compares else answer.start
        if key not in groups:
            history = []
            while parent >= 0:
                history.append(parent)
                parent = chat.messages[parent].parent
            groups[key] = Group(chat, history[::-1])
        groups[key].answers.append(answer)
    return list(groups.values())


class GroupBuilder(SampleBuilder):
    def __init__(self, model: ModelFiles, recipe: Recipe, fast: bool = True) -> None:
        super().__init__(model, recipe.model_copy(update={"overflow": "drop", "concat_docs": False}), fast)
        self._objective = OBJECTIVES[recipe.objective]
        self._cuts_history = recipe.overflow == "turns"
        self._next_group_number = 0

    # Records as objects

    def build(self, records: Sequence[Record]) -> list[Outcome]:
        groups_by_record = []
        to_build: list[Record] = []
        for record in records:
            groups = groups_of(record, self.recipe.objective) if isinstance(record, Chat) else []
            groups_by_record.append(groups)
            for group in groups:
                to_build += group.chats(group.history)
            if not groups:
                to_build.append(record)

        built = iter(super().build(to_build))
        outcomes = []
        for record, groups in zip(records, groups_by_record, strict=True):
            if groups:
                built_by_group = [list(islice(built, len(group.answers))) for group in groups]
                outcomes.append(self._finish_chat(record, groups, built_by_group))
            else:
                outcomes.append(self._finish_lone_answer(record, next(built)))
        return outcomes

    def _finish_lone_answer(self, record: Record, outcome: Outcome) -> Outcome:
        """Make a group of a record that has no groups of its own: a text, or token ids, with one score."""
        if isinstance(record, Chat) or record.score is None:
            return Outcome(refusal=Skip("no_score", "nothing says how good its answer is. Use --objective sft."))
        self._mark_as_group([(outcome.samples, record.score)], outcome)
        return outcome

    def _finish_chat(self, chat: Record, groups: list[Group], built_by_group: list[list[Outcome]]) -> Outcome:
        """Return the chat's outcome, given the outcome of each answer of each of its groups."""
        outcome = Outcome(dropped=list(chat.left_out or ()))
        skipped_groups = []
        for group, built in zip(groups, built_by_group, strict=True):
            try:
                self._add_group(group, built, outcome)
            except Skip as skip:
                detail = skip.detail
                if len(groups) > 1:
                    detail = f"the answers to message {group.history[-1] + 1}: {detail}"
                skipped_groups.append(Omission(skip.reason, detail))
            except Reject as refusal:
                return Outcome(refusal=refusal)
        if not outcome.samples:
            reason, detail = skipped_groups.pop(0)
            outcome.refusal = Skip(reason, detail)
            outcome.notes = []
        outcome.dropped += skipped_groups
        outcome.notes = _once_for_all_answers(outcome.notes)
        return outcome

    def _add_group(self, group: Group, built: list[Outcome], outcome: Outcome) -> None:
        """Add the group's usable answers to its record's outcome. Raise `Skip` if the group cannot be trained."""
        self._check_scores(group.answers)
        is_shortened = not self._fits(built)
        if is_shortened:
            built = self._build_with_less_history(group, built, outcome)
        usable, unusable = _sort_out_answers(group, built)
        if len(usable) < min(2, len(built)):
            raise Skip(unusable[0].reason, unusable[0].detail)
        self._check_scores(list(usable))

        outcome.dropped += unusable
        scored_samples = []
        for answer, answer_outcome in usable.items():
            outcome.samples += answer_outcome.samples
            outcome.notes += answer_outcome.notes
            scored_samples.append((answer_outcome.samples, answer.score))
        if is_shortened:
            outcome.notes.append("history_cut")
        self._mark_as_group(scored_samples, outcome)

    def _check_scores(self, answers: list[Answer]) -> None:
        if self._objective.has_labels:
            return
        if len(answers) == 1:
            raise Skip("one_answer", "there is no second scored answer to compare with. Give it one.")
        if len({answer.score for answer in answers}) == 1:
            raise Skip("tie", "its answers all have the same score, so none is better.")

    def _mark_as_group(self, answers: list[tuple[list[Sample], float]], outcome: Outcome) -> None:
        """Give the samples of each answer their group and its score. A group's targets all have the weight 1."""
        group_number = self._next_group_number
        self._next_group_number += 1
        for answer_number, (samples, score) in enumerate(answers):
            for sample in samples:
                sample.group = group_number
                sample.score = score
                sample.part = AnswerPart(answer_number, sample is samples[-1])
                if any(weight != 1 for _, _, weight in sample.targets):
                    sample.targets = [(start, end, 1.0) for start, end, _ in sample.targets]
                    outcome.notes.append("weight_unused")

    # Groups that are too long

    def _fits(self, built: list[Outcome]) -> bool:
        return not any(map(_is_too_long, built)) and self._packed_size(built) <= self.recipe.pack_tokens

    def _packed_size(self, built: list[Outcome]) -> int:
        """Return how many tokens of a pack the answers take. A tree is measured only if they do not fit flat."""
        samples = [sample for outcome in built for sample in outcome.samples]
        flat_size = sum(sample.length for sample in samples)
        if self.recipe.layout == "flat" or flat_size <= self.recipe.pack_tokens:
            return flat_size
        in_tree_order = sorted(samples, key=Sample.key)
        return flat_size - sum(common_length(left, right) for left, right in pairwise(in_tree_order))

    def _build_with_less_history(self, group: Group, built: list[Outcome], outcome: Outcome) -> list[Outcome]:
        """Return the answers as built after the longest history that fits. Raise `Skip` if none does."""
        histories = group.shorter_histories() if self._cuts_history else []
        built_by_history = {}

        def fits(index: int) -> bool:
            built_by_history[index] = SampleBuilder.build(self, group.chats(histories[index]))
            return self._fits(built_by_history[index])

        first_fitting = bisect_left(range(len(histories)), True, key=fits)
        if first_fitting < len(histories):
            return built_by_history[first_fitting]
        shortest = built_by_history.get(len(histories) - 1, built)
        loss = self._loss_of(shortest)
        outcome.lost.append(loss)
        raise self._explain_too_long(shortest, loss.needed_length)

    def _loss_of(self, built: list[Outcome]) -> LengthLoss:
        """Return what is lost with a group that does not fit, and the length that it would need."""
        lost = [loss for outcome in built for loss in outcome.lost]
        samples = [sample for outcome in built for sample in outcome.samples]
        sizes = lost + [LengthLoss(sample.length, sample.trained_tokens) for sample in samples]
        trained_tokens = sum(trained for _, trained in sizes)
        if not lost:
            needed = self._packed_size(built)
        elif self.recipe.layout == "flat":
            needed = sum(length for length, _ in sizes)
        else:  # some answers have no tokens to merge, so estimate: one context, and each answer with a separator
            needed = max(length - trained for length, trained in sizes) + trained_tokens + len(sizes)
        return LengthLoss(needed, trained_tokens)

    def _explain_too_long(self, built: list[Outcome], needed: int) -> Skip:
        for outcome in built:
            if _is_too_long(outcome):
                return Skip("too_long", f"an answer is never cut, and with its context {_first_fault(outcome).detail}")
        limit = self.recipe.pack_tokens
        return Skip(
            "too_long", f"its answers need {needed:,} tokens together, and a pack has {limit:,}. Raise --pack-length."
        )

    # The fast path, for chats in columns

    def build_columns(self, chats: ChatColumns) -> ColumnOutcomes:
        """Build pairs of answers. A pair that ties, has equal answers, or may not fit a pack is left to `build`."""
        outcomes = super().build_columns(chats)
        samples = outcomes.samples
        if not len(samples):
            return outcomes
        owners = outcomes.owners
        about = samples.about
        scores = chats.cells[chats.cell_kinds == Cell.SCORE].astype(np.float64).reshape(-1, 2)  # a row for each chat
        about.scores = scores[owners, about.answers]
        answer_numbers = 2 * owners + about.answers  # counted through the batch
        about.closes = np.diff(answer_numbers, append=-1) != 0
        if self._objective.compares:
            about.groups = self._next_group_number + owners
        else:  # each answer is a group of its own
            about.groups = self._next_group_number + answer_numbers
            about.answers[:] = 0
        self._next_group_number += 2 * len(chats)

        flat_sizes = np.bincount(owners, weights=samples.lengths, minlength=len(chats))
        is_left_to_build = (flat_sizes > self.recipe.pack_tokens) | (scores[:, 0] == scores[:, 1])
        is_left_to_build[_chats_with_equal_answers(outcomes)] = True
        return outcomes.without(np.flatnonzero(is_left_to_build))

    def _plan_placeholder_chat(self, chat: Chat) -> PlannedChat | None:
        answers = []
        notes = []
        for group in groups_of(chat, self.recipe.objective):
            for answer_chat in group.chats(group.history):
                planned = super()._plan_placeholder_chat(answer_chat)
                if planned is None:
                    return None
                answers += planned.answers
                notes += planned.notes
        for branches in answers:
            if any(weight not in (0, 1) for branch in branches for weight in branch.branch.weights):
                return None  # `build` sets the weight to 1, and notes that
        return PlannedChat(answers, _once_for_all_answers(notes))


def _chats_with_equal_answers(outcomes: ColumnOutcomes) -> Indices:
    """Return the numbers of the pairs whose two answers end with the same sample."""
    samples = outcomes.samples
    first, second = np.flatnonzero(samples.about.closes).reshape(-1, 2).T
    is_as_long = samples.lengths[first] == samples.lengths[second]
    first = first[is_as_long]
    second = second[is_as_long]
    common = Prefixes(samples).common_lengths(first, second, known=np.zeros_like(first))
    return outcomes.owners[first[common == samples.lengths[first]]]


def _sort_out_answers(group: Group, built: list[Outcome]) -> tuple[dict[Answer, Outcome], list[Omission]]:
    """Return the answers that are whole and distinct, and why each other is unusable. A malformed one raises."""
    usable = {}
    unusable = []
    answers_by_tokens: dict[bytes, Answer] = {}
    for answer, outcome in zip(group.answers, built, strict=True):
        if outcome.refusal and not isinstance(outcome.refusal, Skip):
            raise outcome.refusal
        first_equal = answers_by_tokens.setdefault(b"".join(map(Sample.key, outcome.samples)), answer)
        if outcome.refusal or outcome.dropped:
            reason, detail = _first_fault(outcome)
            unusable.append(Omission(reason, f"the answer at message {group.message_number(answer)}: {detail}"))
        elif first_equal is not answer:
            numbers = f"{group.message_number(first_equal)} and {group.message_number(answer)}"
            unusable.append(Omission("identical_answers", f"the answers at messages {numbers} are the same."))
        else:
            usable[answer] = outcome
    return usable, unusable


def _once_for_all_answers(notes: list[str]) -> list[str]:
    """Keep one of each note that is about the whole record, or names a key after a colon. Every answer has it."""
    once = {note for note in notes if note in PER_RECORD or ":" in note}
    return [note for note in notes if note not in once] + sorted(once)


def _faults(outcome: Outcome) -> list[Omission]:
    if outcome.refusal:
        return [Omission(outcome.refusal.reason, outcome.refusal.detail)]
    return outcome.dropped


def _is_too_long(outcome: Outcome) -> bool:
    return bool(outcome.lost) or any(fault.reason == "too_long" for fault in _faults(outcome))


def _first_fault(outcome: Outcome) -> Omission:
    """Return an answer's first fault without its message's number, which would count in the answer's own chat."""
    fault = _faults(outcome)[0]
    for cause in outcome.causes:
        if cause.reason == fault.reason:
            return Omission(cause.reason, cause.detail)
    return fault
