"""Samples whose tokens are slices of shared arrays, so that a record's repeated tokens are in memory once.

A long chat can give thousands of samples that repeat most of each other's history. This module works on `Sample`
objects, two at a time. `prefixes.py` compares a whole shard's samples at once, in columns.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import zip_longest

import numpy as np

from raysft.types import Ids, Sample, Slice, Target

_NO_IDS: Ids = np.empty(0, np.int32)
_FIRST_STEP = 4096
_WORTH_SHARING = 250_000
"""Samples with fewer tokens than this in all keep arrays of their own."""
_FIELDS_BESIDE_IDS = [field.name for field in fields(Sample) if field.name != "ids"]


class SharedSample(Sample):
    """A sample made of slices. Reading `ids` joins them anew, but `length` and `between` cost only what they give."""

    __slots__ = ("_length", "_slices")
    _length: int
    _slices: list[Slice]

    @classmethod
    def of(cls, slices: Iterable[Slice], targets: list[Target]) -> "SharedSample":
        sample = cls(_NO_IDS, targets)
        sample._slices = [(ids, start, end) for ids, start, end in slices if start < end]
        sample._length = sum([end - start for _, start, end in sample._slices])
        return sample

    @property
    def ids(self) -> Ids:
        return self.between(0, self._length)

    @ids.setter
    def ids(self, ids: Ids) -> None:
        self._slices = [(ids, 0, len(ids))]
        self._length = len(ids)

    @property
    def length(self) -> int:
        return self._length

    @property
    def slices(self) -> list[Slice]:
        return self._slices

    def between(self, start: int, end: int) -> Ids:
        arrays = [ids[low:high] for ids, low, high in _slices_between(self._slices, start, end)]
        if len(arrays) == 1:
            return arrays[0]
        return np.concatenate([*arrays, _NO_IDS])


def _slices_between(slices: list[Slice], start: int, end: int) -> Iterator[Slice]:
    """Yield the slices that hold a sample's tokens from `start` to `end`."""
    for ids, low, high in slices:
        # `start` and `end` are counted from the beginning of this slice.
        size = high - low
        if start < size and end > 0:
            if end < size:
                high = low + end
            if start > 0:
                low += start
            yield ids, low, high
        start -= size
        end -= size


def share_prefixes(samples: Sequence[Sample]) -> list[Sample]:
    """Return equal samples, in which each that mostly repeats the one before it holds only the tokens that it adds."""
    if sum([sample.length for sample in samples]) < _WORTH_SHARING:
        return list(samples)
    compact = [samples[0]]
    for sample in samples[1:]:
        if type(sample) is Sample:
            sample = _share_prefix(compact[-1], sample)
        compact.append(sample)
    return compact


def _share_prefix(previous: Sample, sample: Sample) -> Sample:
    common = common_length(previous, sample)
    if 2 * common <= sample.length:
        return sample
    new_ids = sample.ids[common:].copy()  # a view would keep the whole array alive
    slices = [*_slices_between(previous.slices, 0, common), (new_ids, 0, len(new_ids))]
    shared = SharedSample.of(slices, sample.targets)
    for name in _FIELDS_BESIDE_IDS:
        setattr(shared, name, getattr(sample, name))
    return shared


def common_length(left: Sample, right: Sample) -> int:
    """Return the length of two samples' common prefix. It ends where their images differ, even if the ids do not."""
    if type(left) is Sample and type(right) is Sample:
        common = _common_length_of_ids(left.ids, right.ids)
    else:
        common = _common_length_of_slices(left.slices, right.slices)
    for left_span, right_span in zip_longest(left.images, right.images):
        if left_span != right_span:
            return min(common, *(span.start for span in (left_span, right_span) if span))
    return common


def _common_length_of_slices(left: list[Slice], right: list[Slice]) -> int:
    """Walk along both lists of slices. Where both point at the same memory, it is not read."""
    left_stack = left[::-1]
    right_stack = right[::-1]
    common = 0
    while left_stack and right_stack:
        left_ids, left_start, left_end = left_stack.pop()
        right_ids, right_start, right_end = right_stack.pop()
        length = min(left_end - left_start, right_end - right_start)
        if left_ids is not right_ids or left_start != right_start:
            equal = _common_length_of_ids(left_ids[left_start:left_end], right_ids[right_start:right_end])
            if equal < length:
                return common + equal
        common += length
        if left_start + length < left_end:
            left_stack.append((left_ids, left_start + length, left_end))
        if right_start + length < right_end:
            right_stack.append((right_ids, right_start + length, right_end))
    return common


def _common_length_of_ids(left: Ids, right: Ids) -> int:
    """Compare in growing steps, since long arrays mostly differ early."""
    length = min(len(left), len(right))
    start = 0
    end = _FIRST_STEP
    while start < length:
        end = min(end, length)
        differs = left[start:end] != right[start:end]
        first_difference = int(differs.argmax())
        if differs[first_difference]:
            return start + first_difference
        start = end
        end *= 4
    return length
