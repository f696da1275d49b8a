"""Samples in columns. Their tokens are slices of one array, and are copied only into their packs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.ragged import Flags, Indices, Objects, bounds_of, empty, items_of, lengths_of, objects, sums_of
from raysft.samples.sharing import SharedSample
from raysft.types import AnswerPart, Ids, ImageSpan, Sample

NO_GROUP = -1


class Extras(NamedTuple):
    """What few samples carry."""

    fields: dict[str, float] | None
    images: Sequence[ImageSpan]
    mismatch: Ids | None


@dataclass
class Slices:
    counts: Indices
    """How many each sample has."""
    starts: Indices
    lengths: Indices


@dataclass
class Targets:
    counts: Indices
    """How many each sample has."""
    starts: Indices
    ends: Indices
    weights: NDArray[np.float64]


@dataclass
class About:
    """A value for each sample. See `Sample` and `AnswerPart`."""

    sources: Objects
    lines: Indices
    groups: Indices
    answers: Indices
    scores: NDArray[np.float64]
    closes: Flags
    extras: Objects
    """An `Extras`, or None."""

    @classmethod
    def blank(cls, count: int) -> "About":
        return cls(
            sources=np.full(count, "", np.object_),
            lines=np.zeros(count, np.int64),
            groups=np.full(count, NO_GROUP),
            answers=np.zeros(count, np.int64),
            scores=np.zeros(count),
            closes=np.zeros(count, bool),
            extras=np.full(count, None),
        )


@dataclass
class SampleColumns:
    ids: Ids
    slices: Slices
    targets: Targets
    about: About

    def __len__(self) -> int:
        return len(self.slices.counts)

    @cached_property
    def lengths(self) -> Indices:
        return sums_of(self.slices.lengths, self.slices.counts)

    @cached_property
    def trained_tokens(self) -> Indices:
        return sums_of(self.targets.ends - self.targets.starts, self.targets.counts)

    @property
    def extras(self) -> list[tuple[int, Extras]]:
        """Of each sample that has any, after its number."""
        extras = self.about.extras.tolist()
        if not any(extras):
            return []
        return [(at, one) for at, one in enumerate(extras) if one]

    def record_numbers(self) -> Indices:
        """They count from 0, and rise where the file or the line changes."""
        about = self.about
        is_new = np.zeros(len(self), bool)
        is_new[1:] = (about.lines[1:] != about.lines[:-1]) | (about.sources[1:] != about.sources[:-1])
        return np.cumsum(is_new)

    def select(self, numbers: Indices) -> "SampleColumns":
        slices = items_of(self.slices.counts, numbers)
        targets = items_of(self.targets.counts, numbers)
        return SampleColumns(
            self.ids,
            Slices(self.slices.counts[numbers], self.slices.starts[slices], self.slices.lengths[slices]),
            Targets(self.targets.counts[numbers], *(column[targets] for column in _columns(self.targets)[1:])),
            About(*(column[numbers] for column in _columns(self.about))),
        )

    def bare_samples(self) -> list[Sample]:
        """Each as an object with its tokens and targets alone."""
        starts, ends = self.slices.starts.tolist(), (self.slices.starts + self.slices.lengths).tolist()
        targets = list(zip(*(column.tolist() for column in _columns(self.targets)[1:]), strict=True))
        slice_bounds = pairwise(bounds_of(self.slices.counts).tolist())
        target_bounds = pairwise(bounds_of(self.targets.counts).tolist())
        samples: list[Sample] = []
        for (first, last), (first_target, last_target) in zip(slice_bounds, target_bounds, strict=True):
            own = targets[first_target:last_target]
            if last == first + 1:
                samples.append(Sample(self.ids[starts[first] : ends[first]], own))
            else:
                samples.append(SharedSample.of([(self.ids, starts[at], ends[at]) for at in range(first, last)], own))
        return samples

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "SampleColumns":
        """An array that several samples share is copied once."""
        own_slices = [sample.slices for sample in samples]
        slices = list(chain.from_iterable(own_slices))
        ids, places = _end_to_end([array for array, _, _ in slices])
        starts = np.array([start for _, start, _ in slices], np.int64)
        ends = np.array([end for _, _, end in slices], np.int64)
        own_targets = [sample.targets for sample in samples]
        targets = np.fromiter(chain.from_iterable(chain.from_iterable(own_targets)), np.float64).reshape(-1, 3)
        return cls(
            ids,
            Slices(lengths_of(own_slices), places + starts, ends - starts),
            Targets(
                lengths_of(own_targets), targets[:, 0].astype(np.int64), targets[:, 1].astype(np.int64), targets[:, 2]
            ),
            _about(samples),
        )


class SampleBuffer:
    """Collects samples. Their ids are copied as they come, while the CPU's cache still holds them."""

    def __init__(self, expected_tokens: int) -> None:
        self._ids = empty(expected_tokens, np.int32)
        self._used = 0
        self._slices: list[Slices] = []
        self._targets: list[Targets] = []
        self._about: list[About] = []

    def add(self, samples: SampleColumns) -> None:
        start, end = self._used, self._used + len(samples.ids)
        if end > len(self._ids):
            larger = empty(2 * end, np.int32)
            larger[:start] = self._ids[:start]
            self._ids = larger
        self._ids[start:end] = samples.ids
        self._used = end
        self._slices.append(replace(samples.slices, starts=samples.slices.starts + start))
        self._targets.append(samples.targets)
        self._about.append(samples.about)

    def samples(self) -> SampleColumns:
        return SampleColumns(
            self._ids[: self._used],
            Slices(*_joined(self._slices)),
            Targets(*_joined(self._targets)),
            About(*_joined(self._about)),
        )


def _columns(table: Slices | Targets | About) -> list[Any]:
    return [getattr(table, field.name) for field in fields(table)]


def _joined(tables: Sequence[Slices] | Sequence[Targets] | Sequence[About]) -> list[Any]:
    return [np.concatenate(column) for column in zip(*map(_columns, tables), strict=True)]


def _end_to_end(arrays: list[Ids]) -> tuple[Ids, Indices]:
    """The distinct arrays as one, and where each of `arrays` begins in that."""
    distinct = {id(array): array for array in arrays}
    places = dict(zip(distinct, bounds_of(lengths_of(list(distinct.values()))).tolist(), strict=False))
    ids = np.concatenate([np.zeros(0, np.int32), *distinct.values()], dtype=np.int32)
    return ids, np.array([places[id(array)] for array in arrays], np.int64)


def _about(samples: Sequence[Sample]) -> About:
    about = About.blank(len(samples))
    about.sources = objects([sample.source for sample in samples])
    about.lines[:] = [sample.line for sample in samples]
    for at, sample in enumerate(samples):
        if sample.group is not None:
            about.groups[at] = sample.group
        part = sample.part or _NO_PART
        if sample.part:
            about.answers[at] = part.answer
            about.scores[at] = sample.score
            about.closes[at] = part.closes
        if sample.fields or sample.images or part.mismatch is not None:
            about.extras[at] = Extras(sample.fields, sample.images, part.mismatch)
    return about


_NO_PART = AnswerPart(0)
