"""Many samples as a few arrays, which is the form that packing works on.

A sample's tokens are slices of one array of ids, so samples can share tokens, and ids are copied only into their packs.
Slices and targets are ragged arrays (see `ragged.py`). The samples `5 6 7` and `5 6 8 9` can be held like this:

    ids               5 6 7 8 9
    slices.counts     1  2          the first sample is one slice, and the second is two
    slices.starts     0  0 3
    slices.lengths    3  2 2
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from raysft.ragged import Flags, Indices, Objects, bounds_of, empty, items_of, lengths_of, objects, starts_of, sums_of
from raysft.samples.sharing import SharedSample
from raysft.types import Ids, ImageSpan, Sample

NO_GROUP = -1


class Extras(NamedTuple):
    """The things that few samples carry, which therefore have no column of their own."""

    fields: dict[str, float] | None
    images: Sequence[ImageSpan]
    mismatch: Ids | None


@dataclass
class Slices:
    counts: Indices
    """How many slices each sample has. The other arrays have an item for each slice."""
    starts: Indices
    """Where each slice starts in `SampleColumns.ids`."""
    lengths: Indices

    def select(self, samples: Indices) -> "Slices":
        rows = items_of(self.counts, samples)
        return Slices(self.counts[samples], self.starts[rows], self.lengths[rows])


@dataclass
class Targets:
    counts: Indices
    """How many targets each sample has. The other arrays have an item for each target."""
    starts: Indices
    """Starts and ends are counted along the target's own sample."""
    ends: Indices
    weights: NDArray[np.float64]

    def select(self, samples: Indices) -> "Targets":
        rows = items_of(self.counts, samples)
        return Targets(self.counts[samples], self.starts[rows], self.ends[rows], self.weights[rows])


@dataclass
class About:
    """The other fields of `Sample` and `AnswerPart`, with an item for each sample."""

    sources: Objects
    lines: Indices
    groups: Indices
    """A sample that is in no group has `NO_GROUP`."""
    answers: Indices
    scores: NDArray[np.float64]
    closes: Flags
    extras: Objects
    """Each is an `Extras`, or None."""

    @classmethod
    def defaults(cls, count: int) -> "About":
        return cls(
            sources=np.full(count, "", np.object_),
            lines=np.zeros(count, np.int64),
            groups=np.full(count, NO_GROUP),
            answers=np.zeros(count, np.int64),
            scores=np.zeros(count),
            closes=np.zeros(count, bool),
            extras=np.full(count, None),
        )

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "About":
        about = cls.defaults(len(samples))
        about.sources = objects([sample.source for sample in samples])
        about.lines[:] = [sample.line for sample in samples]
        for number, sample in enumerate(samples):
            if sample.group is not None:
                about.groups[number] = sample.group
            mismatch = None
            if sample.part:
                about.answers[number] = sample.part.answer
                about.scores[number] = sample.score
                about.closes[number] = sample.part.closes
                mismatch = sample.part.mismatch
            if sample.fields or sample.images or mismatch is not None:
                about.extras[number] = Extras(sample.fields, sample.images, mismatch)
        return about

    def select(self, samples: Indices) -> "About":
        return About(**{name: column[samples] for name, column in vars(self).items()})


@dataclass
class SampleColumns:
    ids: Ids
    slices: Slices
    targets: Targets
    about: About

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "SampleColumns":
        """Put samples into columns. An array that several of them share is copied once."""
        slices_by_sample = [sample.slices for sample in samples]
        all_slices = list(chain.from_iterable(slices_by_sample))
        ids, array_starts = _join_distinct([array for array, _, _ in all_slices])
        starts = np.array([start for _, start, _ in all_slices], np.int64)
        ends = np.array([end for _, _, end in all_slices], np.int64)
        slices = Slices(lengths_of(slices_by_sample), array_starts + starts, ends - starts)

        targets_by_sample = [sample.targets for sample in samples]
        all_targets = chain.from_iterable(targets_by_sample)
        target_table = np.fromiter(chain.from_iterable(all_targets), np.float64).reshape(-1, 3)
        target_starts, target_ends, weights = target_table.T
        targets = Targets(
            lengths_of(targets_by_sample), target_starts.astype(np.int64), target_ends.astype(np.int64), weights
        )
        return cls(ids, slices, targets, About.of(samples))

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
        """The number and the extras of each sample that has any."""
        all_extras = self.about.extras.tolist()
        if not any(all_extras):
            return []
        return [(number, extras) for number, extras in enumerate(all_extras) if extras]

    @property
    def has_images(self) -> bool:
        return any(extras.images for _, extras in self.extras)

    def record_numbers(self) -> Indices:
        """Return a number for each sample's record. They count from 0, and rise where the file or the line changes."""
        about = self.about
        opens_record = np.zeros(len(self), bool)
        opens_record[1:] = (about.lines[1:] != about.lines[:-1]) | (about.sources[1:] != about.sources[:-1])
        return np.cumsum(opens_record)

    def select(self, numbers: Indices) -> "SampleColumns":
        """Return the samples with these numbers, in this order. No ids are copied."""
        return SampleColumns(
            self.ids, self.slices.select(numbers), self.targets.select(numbers), self.about.select(numbers)
        )

    def bare_samples(self) -> list[Sample]:
        """Return each sample as an object, with only its tokens and targets."""
        starts = self.slices.starts.tolist()
        ends = (self.slices.starts + self.slices.lengths).tolist()
        targets = self.targets
        all_targets = list(zip(targets.starts.tolist(), targets.ends.tolist(), targets.weights.tolist(), strict=True))
        slice_bounds = pairwise(bounds_of(self.slices.counts).tolist())
        target_bounds = pairwise(bounds_of(targets.counts).tolist())
        samples: list[Sample] = []
        for (first_slice, end_slice), (first_target, end_target) in zip(slice_bounds, target_bounds, strict=True):
            sample_targets = all_targets[first_target:end_target]
            if end_slice == first_slice + 1:
                samples.append(Sample(self.ids[starts[first_slice] : ends[first_slice]], sample_targets))
            else:
                slices = [(self.ids, starts[row], ends[row]) for row in range(first_slice, end_slice)]
                samples.append(SharedSample.of(slices, sample_targets))
        return samples


class SampleBuffer:
    """It collects the samples of many batches. Their ids are copied as they come, while the CPU's cache holds them."""

    def __init__(self, expected_tokens: int) -> None:
        self._ids = empty(expected_tokens, np.int32)
        self._used = 0
        self._slices: list[Slices] = []
        self._targets: list[Targets] = []
        self._about: list[About] = []

    def add(self, samples: SampleColumns) -> None:
        start = self._used
        end = start + len(samples.ids)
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
            ids=self._ids[: self._used],
            slices=_concatenate(self._slices),
            targets=_concatenate(self._targets),
            about=_concatenate(self._about),
        )


_Table = TypeVar("_Table", Slices, Targets, About)


def _concatenate(tables: list[_Table]) -> _Table:
    columns = {}
    for field in fields(tables[0]):
        columns[field.name] = np.concatenate([getattr(table, field.name) for table in tables])
    return replace(tables[0], **columns)


def _join_distinct(arrays: list[Ids]) -> tuple[Ids, Indices]:
    """Return the distinct arrays end to end, and where each of `arrays` begins in that."""
    distinct = {id(array): array for array in arrays}
    starts = starts_of(lengths_of(list(distinct.values()))).tolist()
    starts_by_id = dict(zip(distinct, starts, strict=True))
    ids = np.concatenate([np.zeros(0, np.int32), *distinct.values()], dtype=np.int32)
    return ids, np.array([starts_by_id[id(array)] for array in arrays], np.int64)
