"""The answers that the samples of groups make up, and the pairs among them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.ragged import Flags, Indices, items_of, owners_of, starts_of
from raysft.samples.columns import NO_GROUP, SampleColumns
from raysft.types import Member, Pack, Sample, Side


@dataclass(slots=True)
class Scored:
    """One answer of a group."""

    score: float
    tokens: int = 0
    """Its targets."""
    samples: list[int] = field(default_factory=list)
    """Indices into the samples that it was found among."""


def numbered_samples(packs: Sequence[Pack]) -> list[Sample]:
    """The packs' samples, with groups numbered through them all."""
    numbers: dict[tuple[int, int], int] = {}
    return [
        one if one.group is None else replace(one, group=numbers.setdefault((at, one.group), len(numbers)))
        for at, pack in enumerate(packs)
        for one in pack.samples()
    ]


def answers_of(samples: Sequence[Sample | Member]) -> list[list[Scored]]:
    """The groups among the samples of one pack, or of one builder, each with its answers in the record's order."""
    groups: dict[int | None, dict[int, Scored]] = {}
    for at, sample in enumerate(samples):
        if sample.part is not None and sample.score is not None:
            answer = groups.setdefault(sample.group, {}).setdefault(sample.part.answer, Scored(sample.score))
            answer.tokens += sum(end - start for start, end, _ in sample.targets)
            answer.samples.append(at)
    return [[group[number] for number in sorted(group)] for group in groups.values()]


def pairs_of(group: Sequence[Scored]) -> list[tuple[Scored, Scored]]:
    """Every two answers of unequal score, the better one first."""
    return [(better, worse) for better in group for worse in group if better.score > worse.score]


def best_answers(group: Sequence[Scored]) -> list[Scored]:
    """Those that an SFT term trains. An answer that stands alone is one if it is good."""
    top = max(answer.score for answer in group)
    return [answer for answer in group if answer.score == top and (len(group) > 1 or top > 0)]


class AnswerColumns(NamedTuple):
    """The answers among samples in columns, group by group."""

    counts: Indices
    """How many each group has."""
    scores: NDArray[np.float64]
    tokens: Indices
    first_samples: Indices

    @classmethod
    def of(cls, samples: SampleColumns) -> "AnswerColumns":
        about = samples.about
        order = np.lexsort((about.answers, about.groups))
        opens_group = np.diff(about.groups[order], prepend=NO_GROUP) != 0
        firsts = np.flatnonzero(opens_group | (np.diff(about.answers[order], prepend=-1) != 0))
        counts = np.diff(np.flatnonzero(np.append(opens_group[firsts], True)))
        tokens = np.add.reduceat(samples.trained_tokens[order], firsts)
        return cls(counts, about.scores[order[firsts]], tokens, order[firsts])

    def are_best(self) -> Flags:
        """The fast twin of `best_answers`."""
        tops = np.maximum.reduceat(self.scores, starts_of(self.counts))
        is_trained = (self.counts > 1) | (tops > 0)
        return (self.scores == np.repeat(tops, self.counts)) & np.repeat(is_trained, self.counts)


def count_groups(samples: SampleColumns, side: Side) -> Counter[str]:
    """The groups, under their side's name; `answers`; `pairs`, and in how many the better is `longer`; `good`."""
    answers = AnswerColumns.of(samples)
    groups = owners_of(answers.counts)
    some = owners_of(answers.counts[groups])
    others = items_of(answers.counts, groups)
    is_better = answers.scores[some] > answers.scores[others]
    counts = {
        side: len(answers.counts),
        "answers": len(groups),
        "pairs": is_better.sum(),
        "good": ((answers.counts[groups] == 1) & (answers.scores > 0)).sum(),
        "longer": (is_better & (answers.tokens[some] > answers.tokens[others])).sum(),
    }
    return Counter({name: int(count) for name, count in counts.items() if count})
