"""Arrange a group for the terminal and the report: its shared context once, and then each of its scored answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from raysft.console import counted
from raysft.inspecting.masks import ShownText, shown_texts, shown_tokens
from raysft.inspecting.vocabulary import Vocabulary
from raysft.packing.packs import flat_pack
from raysft.samples.scored.group_counts import ScoredAnswer, answers_of
from raysft.samples.sharing import common_length
from raysft.types import Sample


@dataclass(frozen=True)
class ShownAnswer:
    title: str
    samples: list[list[ShownText]]
    """The text that each of its samples has after the context."""


@dataclass(frozen=True)
class ShownGroup:
    file_line: str
    title: str
    context: list[ShownText]
    answers: list[ShownAnswer]
    """The best comes first."""
    samples: list[Sample]


def shown_groups(samples: Sequence[Sample], vocabulary: Vocabulary) -> list[ShownGroup]:
    return [shown_group(group, samples, vocabulary) for group in answers_of(samples)]


def shown_group(group: Sequence[ScoredAnswer], samples: Sequence[Sample], vocabulary: Vocabulary) -> ShownGroup:
    """Arrange one of the groups that `answers_of(samples)` returns."""
    indices = [index for answer in group for index in answer.samples]
    group_samples = [samples[index] for index in indices]
    context_length = _context_length(group_samples)
    tokens_of_sample = {index: shown_tokens(flat_pack([samples[index]]), vocabulary) for index in indices}

    answers = []
    for answer in sorted(group, key=lambda answer: -answer.score):
        texts = [shown_texts(tokens_of_sample[index][context_length:]) for index in answer.samples]
        answers.append(ShownAnswer(_answer_title(answer, is_alone=len(group) == 1), texts))
    return ShownGroup(
        file_line=f"{group_samples[0].source}:{group_samples[0].line}",
        title=f"{counted(len(group), 'answer')} after {counted(context_length, 'token')} of context",
        context=shown_texts(tokens_of_sample[indices[0]][:context_length]),
        answers=answers,
        samples=group_samples,
    )


def _context_length(samples: Sequence[Sample]) -> int:
    """Return how many opening tokens the samples all share, and none of them trains."""
    shared_length = min(common_length(samples[0], sample) for sample in samples)
    first_trained = min(sample.targets[0][0] for sample in samples)
    return min(shared_length, first_trained)


def _answer_title(answer: ScoredAnswer, *, is_alone: bool) -> str:
    if not is_alone:
        rating = f"score {answer.score:g}"
    elif answer.score:
        rating = "good"
    else:
        rating = "bad"
    return f"{rating}, {counted(answer.tokens, 'token')}"
