"""Finding the answers that the samples of groups make up, and the pairs among those answers.

The loader and `inspect` do that for one pack's samples, as objects. `prepare` counts a whole shard's, in columns.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.ragged import Flags, Indices, changes_in, items_of, owners_of, sizes_of, starts_of
from raysft.samples.columns import SampleColumns
from raysft.types import Member, Pack, Sample, Side


@dataclass(slots=True)
class ScoredAnswer:
    """One answer of a group."""

    score: float
    tokens: int = 0
    """How many tokens it trains."""
    samples: list[int] = field(default_factory=list)
    """The indices of its samples in the list that `answers_of` was given."""


def numbered_samples(packs: Sequence[Pack]) -> list[Sample]:
    """Return the packs' samples, with their groups numbered through all the packs."""
    group_numbers: dict[tuple[int, int], int] = {}
    samples = []
    for pack_number, pack in enumerate(packs):
        for sample in pack.samples():
            if sample.group is not None:
                sample.group = group_numbers.setdefault((pack_number, sample.group), len(group_numbers))
            samples.append(sample)
    return samples


def answers_of(samples: Sequence[Sample | Member]) -> list[list[ScoredAnswer]]:
    """Return the groups among the samples of one pack or one builder, each as its answers in the record's order."""
    groups: dict[int | None, dict[int, ScoredAnswer]] = {}
    for index, sample in enumerate(samples):
        if sample.part is None or sample.score is None:
            continue
        answers = groups.setdefault(sample.group, {})
        answer = answers.setdefault(sample.part.answer, ScoredAnswer(sample.score))
        answer.tokens += sum(end - start for start, end, _ in sample.targets)
        answer.samples.append(index)
    return [[answers[number] for number in sorted(answers)] for answers in groups.values()]


def pairs_of(group: Sequence[ScoredAnswer]) -> list[tuple[ScoredAnswer, ScoredAnswer]]:
    """Return every two answers of unequal score, the better one first."""
    return [(better, worse) for better in group for worse in group if better.score > worse.score]


def best_answers(group: Sequence[ScoredAnswer]) -> list[ScoredAnswer]:
    """Return the answers that an SFT term trains: those with the top score, but a lone answer only if it is good."""
    top_score = max(answer.score for answer in group)
    if len(group) == 1 and top_score <= 0:
        return []
    return [answer for answer in group if answer.score == top_score]


class AnswerColumns(NamedTuple):
    """The answers among samples in columns, group after group. This is the fast twin of `answers_of`."""

    counts: Indices
    """How many answers each group has. The other arrays have an item for each answer."""
    scores: NDArray[np.float64]
    tokens: Indices
    first_samples: Indices

    @classmethod
    def of(cls, samples: SampleColumns) -> "AnswerColumns":
        about = samples.about
        order = np.lexsort((about.answers, about.groups))
        opens_group = changes_in(about.groups[order])
        answer_starts = np.flatnonzero(opens_group | changes_in(about.answers[order]))  # indices into `order`
        first_samples = order[answer_starts]
        return cls(
            counts=sizes_of(opens_group[answer_starts]),
            scores=about.scores[first_samples],
            tokens=np.add.reduceat(samples.trained_tokens[order], answer_starts),
            first_samples=first_samples,
        )

    def are_best(self) -> Flags:
        """Flag the answers that `best_answers` would return."""
        top_scores = np.maximum.reduceat(self.scores, starts_of(self.counts))
        has_best = (self.counts > 1) | (top_scores > 0)
        return (self.scores == np.repeat(top_scores, self.counts)) & np.repeat(has_best, self.counts)


def count_groups(samples: SampleColumns, side: Side) -> Counter[str]:
    """Return the counts of a tally's `groups`.

    They are the groups, under their side's name; the `answers`; the `pairs`; the lone answers that are `good`; and the
    pairs whose better answer is the `longer` one.
    """
    answers = AnswerColumns.of(samples)
    groups = owners_of(answers.counts)
    group_sizes = answers.counts[groups]
    # Pair each answer with every answer of its group. A group of two gives `left` 0 0 1 1 and `right` 0 1 0 1.
    left = owners_of(group_sizes)
    right = items_of(answers.counts, groups)
    is_better = answers.scores[left] > answers.scores[right]
    is_longer = answers.tokens[left] > answers.tokens[right]
    counts = {
        side: len(answers.counts),
        "answers": len(groups),
        "pairs": is_better.sum(),
        "good": ((group_sizes == 1) & (answers.scores > 0)).sum(),
        "longer": (is_better & is_longer).sum(),
    }
    return Counter({name: int(count) for name, count in counts.items() if count})
