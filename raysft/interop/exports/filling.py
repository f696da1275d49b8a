"""Pack an export's samples into as few bins as possible, for the trainers that take packs."""

from collections import deque
from typing import NamedTuple

from raysft.packing.bins import best_fit_decreasing

_FULL_ENOUGH = 0.98
_MOST_CANDIDATES = 64


def full_bins(lengths: list[int], capacity: int) -> list[list[int]]:
    """Return the indices into `lengths` that go in each bin. The lengths must be in a random order.

    Best fit leaves gaps if few samples go into a pack and none is short, as is usual with unfolded trees. Then we also
    try a search for samples that add up to a pack, and keep whichever needs fewer bins.
    """
    bins = best_fit_decreasing(lengths, capacity)
    if sum(lengths) >= _FULL_ENOUGH * capacity * (len(bins) - 1):
        return bins
    return min(bins, _bins_by_subset_sum(lengths, capacity), key=len)


class _Candidate(NamedTuple):
    sample: int
    sums_before: int
    """The sums that the candidates before this one can reach."""


def _bins_by_subset_sum(lengths: list[int], capacity: int) -> list[list[int]]:
    """Start each bin with the next sample, and add those of the following samples that come closest to filling it.

    A set of sums is one integer, in which bit n is set if some candidates add up to n. So one shift adds a candidate.
    """
    queue = deque(range(len(lengths)))
    bins = []
    while queue:
        chosen = [queue.popleft()]
        room = capacity - lengths[chosen[0]]
        sums_that_fit = (2 << room) - 1

        sums = 1
        candidates: list[_Candidate] = []
        while queue and len(candidates) < _MOST_CANDIDATES and not sums >> room:
            sample = queue.popleft()
            candidates.append(_Candidate(sample, sums))
            sums = (sums | (sums << lengths[sample])) & sums_that_fit

        # Walk back from the largest sum, and take a candidate only if that sum cannot be reached without it.
        remaining = sums.bit_length() - 1
        for sample, sums_before in reversed(candidates):
            if (sums_before >> remaining) & 1:
                queue.append(sample)
            else:
                chosen.append(sample)
                remaining -= lengths[sample]
        bins.append(chosen)
    return bins
