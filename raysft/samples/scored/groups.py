"""Records with scored answers to groups of samples. Each answer is built as a chat of its own, as `sft` would."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise

import numpy as np

from raysft.accounting.notes import PER_RECORD
from raysft.errors import Reject, Skip
from raysft.formats.columns.chats import Cell, ChatColumns
from raysft.objectives import OBJECTIVES
from raysft.recipe.schema import Recipe
from raysft.rendering.outcome import LengthLoss, Outcome
from raysft.samples.builder import SampleBuilder
from raysft.samples.column_builder import ColumnOutcomes, PlannedChat
from raysft.samples.length.outline import Outline
from raysft.samples.prefixes import Prefixes
from raysft.samples.sharing import common_length
from raysft.tokenizing.model_files import ModelFiles
from raysft.types import Answer, AnswerPart, Chat, ObjectiveName, Omission, Record, Sample


def make_builder(model: ModelFiles, recipe: Recipe, fast: bool = True) -> SampleBuilder:
    return (SampleBuilder if not OBJECTIVES[recipe.objective].has_groups else GroupBuilder)(model, recipe, fast)


@dataclass
class Group:
    chat: Chat
    history: list[int]
    """The messages on the path to its answers."""
    answers: list[Answer] = field(default_factory=list)

    def number(self, answer: Answer) -> int:
        """Of the answer's first message, as users count."""
        return len(self.chat.messages) + answer.start + 1

    def chats(self, history: Sequence[int]) -> list[Chat]:
        """A chat for each answer, after these messages, which are not trained."""
        messages, chats = self.chat.messages, []
        for answer in self.answers:
            own = messages[answer.start :][: answer.length]
            thread = [replace(messages[at], parent=parent, weight=0.0) for parent, at in enumerate(history, -1)]
            thread += [replace(message, parent=parent) for parent, message in enumerate(own, len(thread) - 1)]
            chats.append(replace(self.chat, messages=thread, answers=None, left_out=None))
        return chats

    def shorter_histories(self) -> list[list[int]]:
        """Each lacks more than the one before. All keep what a window would."""
        outline = Outline([self.chat.messages[at] for at in self.history])
        starts = outline.starts[1 : outline.nearest(len(self.history)) + 1]
        return [[self.history[at] for at in outline.kept(start)] + self.history[start:] for start in starts]


def groups_of(chat: Chat, objective: ObjectiveName) -> list[Group]:
    groups: dict[int, Group] = {}
    for answer in chat.answers or ():
        parent = chat.messages[answer.start].parent
        key = parent if OBJECTIVES[objective].compares else answer.start
        if key not in groups:
            groups[key] = Group(chat, [])
            while parent >= 0:
                groups[key].history.append(parent)
                parent = chat.messages[parent].parent
            groups[key].history.reverse()
        groups[key].answers.append(answer)
    return list(groups.values())


class GroupBuilder(SampleBuilder):
    def __init__(self, model: ModelFiles, recipe: Recipe, fast: bool = True) -> None:
        super().__init__(model, recipe.model_copy(update={"overflow": "drop", "concat_docs": False}), fast)
        self._cuts_history = recipe.overflow == "turns"
        self._groups = 0
        """How many have been numbered."""

    def build(self, records: Sequence[Record]) -> list[Outcome]:
        groups = [groups_of(record, self.recipe.objective) if isinstance(record, Chat) else [] for record in records]
        flat: list[Record] = []
        for record, own in zip(records, groups, strict=True):
            flat += [chat for group in own for chat in group.chats(group.history)] if own else [record]
        built, outcomes = iter(super().build(flat)), []
        for record, own in zip(records, groups, strict=True):
            if own:
                outcomes.append(self._of_chat(record, [(one, list(islice(built, len(one.answers)))) for one in own]))
            else:
                outcomes.append(self._of_text(record, next(built)))
        return outcomes

    def build_columns(self, chats: ChatColumns) -> ColumnOutcomes:
        """Each chat is a pair. One whose answers tie, are the same, or may not fit a pack together is left."""
        outcomes = super().build_columns(chats)
        samples, owners, about = outcomes.samples, outcomes.owners, outcomes.samples.about
        if not len(samples):
            return outcomes
        scores = chats.cells[chats.cell_kinds == Cell.SCORE].astype(np.float64).reshape(-1, 2)
        about.scores = scores[owners, about.answers]
        answers = 2 * owners + about.answers
        about.closes = np.diff(answers, append=-1) != 0
        if OBJECTIVES[self.recipe.objective].compares:
            about.groups = self._groups + owners
        else:  # each answer is a group of its own
            about.groups = self._groups + answers
            about.answers[:] = 0
        self._groups += 2 * len(chats)

        better, worse = np.flatnonzero(about.closes).reshape(-1, 2).T
        is_as_long = samples.lengths[better] == samples.lengths[worse]
        better, worse = better[is_as_long], worse[is_as_long]
        is_same = Prefixes(samples).common_lengths(better, worse, np.zeros_like(better)) == samples.lengths[better]
        is_left = np.bincount(owners, samples.lengths, len(chats)) > self.recipe.pack_tokens
        is_left |= scores[:, 0] == scores[:, 1]
        is_left[owners[better[is_same]]] = True
        return outcomes.without(np.flatnonzero(is_left))

    def _plan_blanks(self, chat: Chat) -> PlannedChat | None:
        answers = []
        notes = []
        for group in groups_of(chat, self.recipe.objective):
            for thread in group.chats(group.history):
                planned = super()._plan_blanks(thread)
                if planned is None:
                    return None
                answers += planned.answers
                notes += planned.notes
        if any(weight not in (0, 1) for answer in answers for one in answer for weight in one.branch.weights):
            return None
        return PlannedChat(answers, _once_for_all_answers(notes))

    def _of_text(self, record: Record, outcome: Outcome) -> Outcome:
        if isinstance(record, Chat) or record.score is None:
            return Outcome(refusal=Skip("no_score", "nothing says how good its answer is. Use --objective sft."))
        self._mark([(outcome.samples, record.score)], outcome)
        return outcome

    def _of_chat(self, chat: Record, groups: list[tuple[Group, list[Outcome]]]) -> Outcome:
        whole, skips = Outcome(dropped=list(chat.left_out or ())), []
        for group, built in groups:
            try:
                whole.samples += self._of_group(group, built, whole)
            except Skip as skip:
                place = f"the answers to message {group.history[-1] + 1}: " * (len(groups) > 1)
                skips.append(Omission(skip.reason, place + skip.detail))
            except Reject as refusal:
                return Outcome(refusal=refusal)
        if not whole.samples:
            whole.refusal, whole.notes = Skip(*skips.pop(0)), []
        whole.dropped += skips
        whole.notes = _once_for_all_answers(whole.notes)
        return whole

    def _of_group(self, group: Group, built: list[Outcome], whole: Outcome) -> list[Sample]:
        """Raises Skip for a group that cannot be trained."""
        self._check_scores(group.answers)
        if shortened := not self._fits(built):
            built = self._shortened(group, built, whole)
        kept, unusable, seen = {}, [], dict[bytes, Answer]()
        for answer, outcome in zip(group.answers, built, strict=True):
            if outcome.refusal and not isinstance(outcome.refusal, Skip):
                raise outcome.refusal
            same = seen.setdefault(b"".join(map(Sample.key, outcome.samples)), answer)
            if outcome.refusal or outcome.dropped:
                reason, detail = _first_fault(outcome)
                unusable.append(Omission(reason, f"the answer at message {group.number(answer)}: {detail}"))
            elif same is not answer:
                numbers = f"{group.number(same)} and {group.number(answer)}"
                unusable.append(Omission("identical_answers", f"the answers at messages {numbers} are the same."))
            else:
                kept[answer] = outcome
        if len(kept) < min(2, len(built)):
            raise Skip(*unusable[0])
        self._check_scores(list(kept))
        whole.dropped += unusable
        whole.notes += [note for outcome in kept.values() for note in outcome.notes] + ["history_cut"] * shortened
        return self._mark([(outcome.samples, answer.score) for answer, outcome in kept.items()], whole)

    def _check_scores(self, answers: list[Answer]) -> None:
        if OBJECTIVES[self.recipe.objective].has_labels:
            return
        if len(answers) == 1:
            raise Skip("one_answer", "there is no second scored answer to compare with. Give it one.")
        if len({answer.score for answer in answers}) == 1:
            raise Skip("tie", "its answers all have the same score, so none is better.")

    def _size(self, built: list[Outcome]) -> int:
        samples = [sample for outcome in built for sample in outcome.samples]
        flat = sum(sample.length for sample in samples)
        return _tree_size(samples) if self.recipe.layout == "tree" and flat > self.recipe.pack_tokens else flat

    def _estimated_size(self, sizes: list[tuple[int, int]]) -> int:
        """From each sample's length and trained tokens. In a tree they share a context, and each has a separator."""
        if self.recipe.layout == "flat":
            return sum(length for length, _ in sizes)
        return max(length - trained for length, trained in sizes) + sum(trained + 1 for _, trained in sizes)

    def _fits(self, built: list[Outcome]) -> bool:
        return not any(map(_is_too_long, built)) and self._size(built) <= self.recipe.pack_tokens

    def _shortened(self, group: Group, built: list[Outcome], whole: Outcome) -> list[Outcome]:
        """The answers after the longest history that fits."""
        histories, tried = group.shorter_histories() if self._cuts_history else [], {}

        def fits(at: int) -> bool:
            tried[at] = SampleBuilder.build(self, group.chats(histories[at]))
            return self._fits(tried[at])

        if (first := bisect_left(range(len(histories)), True, key=fits)) < len(histories):
            return tried[first]
        least = tried.get(len(histories) - 1, built)
        lost = [one for outcome in least for one in outcome.lost]
        sizes = lost + [(sample.length, sample.trained_tokens) for outcome in least for sample in outcome.samples]
        needed = self._estimated_size(sizes) if lost else self._size(least)
        whole.lost.append(LengthLoss(needed, sum(trained for _, trained in sizes)))
        if any(map(_is_too_long, least)):
            detail = _first_fault(next(filter(_is_too_long, least)))[1]
            raise Skip("too_long", f"an answer is never cut, and with its context {detail}")
        limit = self.recipe.pack_tokens
        raise Skip(
            "too_long", f"its answers need {needed:,} tokens together, and a pack has {limit:,}. Raise --pack-length."
        )

    def _mark(self, answers: list[tuple[list[Sample], float]], outcome: Outcome) -> list[Sample]:
        """Make the samples of these answers a group."""
        group = self._groups
        self._groups += 1
        for number, (samples, score) in enumerate(answers):
            for sample in samples:
                sample.group, sample.score, sample.part = group, score, AnswerPart(number, sample is samples[-1])
                if any(weight != 1 for _, _, weight in sample.targets):
                    sample.targets = [(start, end, 1.0) for start, end, _ in sample.targets]
                    outcome.notes.append("weight_unused")
        return [sample for samples, _ in answers for sample in samples]


def _once_for_all_answers(notes: list[str]) -> list[str]:
    once = {note for note in notes if note in PER_RECORD or ":" in note}
    return [note for note in notes if note not in once] + sorted(once)


def _tree_size(samples: Sequence[Sample]) -> int:
    """The tokens that are left when every shared prefix is merged."""
    ordered = sorted(samples, key=Sample.key)
    return sum(sample.length for sample in ordered) - sum(common_length(*pair) for pair in pairwise(ordered))


def _faults(outcome: Outcome) -> list[Omission]:
    return [Omission(outcome.refusal.reason, outcome.refusal.detail)] if outcome.refusal else outcome.dropped


def _is_too_long(outcome: Outcome) -> bool:
    return bool(outcome.lost) or any(reason == "too_long" for reason, _ in _faults(outcome))


def _first_fault(outcome: Outcome) -> Omission:
    """Without the number of its message, which counts in the answer's own chat."""
    reason, detail = _faults(outcome)[0]
    return Omission(reason, next((cause.detail for cause in outcome.causes if cause.reason == reason), detail))
