"""Token trees: samples merged by their common prefixes."""

from collections import deque
from typing import NamedTuple

import numpy as np

from raysft.ragged import Indices, items_of, starts_of, sums_of
from raysft.samples.columns import SampleColumns
from raysft.samples.prefixes import Prefixes

MIN_SHARED_TOKENS = 64
"""Different records merge when they share this much: more than a template's header, less than a real system prompt."""


class Bundles(NamedTuple):
    """Samples in lists that stay together: trees, groups, or whole packs."""

    samples: Indices
    """Their numbers, list by list. Those of a tree are in the order of their tokens, which is depth first."""
    shared: Indices
    """How many tokens each has in common with the one before it in its tree. Those are stored once."""
    counts: Indices
    """How many samples each list has."""

    @classmethod
    def unshared(cls, samples: Indices, counts: Indices) -> "Bundles":
        return cls(samples, np.zeros(len(samples), np.int64), counts)

    def sizes(self, lengths: Indices) -> Indices:
        """The tokens of each list, given the length of every sample."""
        return sums_of(lengths[self.samples] - self.shared, self.counts)

    def select(self, numbers: Indices) -> "Bundles":
        places = items_of(self.counts, numbers)
        return Bundles(self.samples[places], self.shared[places], self.counts[numbers])


def grow_trees(
    samples: SampleColumns, capacity: int, merge_records: bool, min_shared: int = MIN_SHARED_TOKENS
) -> Bundles:
    """Trees of at most `capacity` tokens, of samples that come record by record.

    A sample that shares little with its neighbour from another record starts a new tree: small trees fill packs
    better than one large tree that hangs from a few header tokens.
    """
    records = samples.record_numbers()
    order, shared = Prefixes(samples).in_order(np.zeros_like(records) if merge_records else records)
    is_of_another_record = np.diff(records[order], prepend=-1) != 0
    shared[is_of_another_record & (shared < min_shared)] = 0
    trees = Bundles(order, shared, _counts_of_trees(shared))
    lengths = samples.lengths[order]
    too_large = trees.sizes(samples.lengths) > capacity
    for start, count in zip(starts_of(trees.counts)[too_large], trees.counts[too_large], strict=True):
        own = slice(start, start + count)
        shared[own][_cuts(lengths[own], shared[own], capacity)] = 0
    return Bundles(order, shared, _counts_of_trees(shared))


def _counts_of_trees(shared: Indices) -> Indices:
    return np.diff(np.flatnonzero(np.append(shared, 0) == 0))


def _cuts(lengths: Indices, shared: Indices, capacity: int) -> list[int]:
    """The samples at which to start subtrees that fit, so that the paths to repeat are shortest in sum."""
    # A subtree of samples i..j holds all of sample i, and what each later one adds: `opening[i] + added[j]` tokens.
    added = np.cumsum(lengths - shared)
    opening = (lengths - added).tolist()
    firsts = []
    cost = 0
    starts: deque[tuple[int, int]] = deque()  # each start that may yet be the best, after its cost
    for last, added_here in enumerate(added.tolist()):
        while starts and starts[-1][0] > cost + opening[last]:
            starts.pop()
        starts.append((cost + opening[last], last))
        while opening[starts[0][1]] + added_here > capacity:
            starts.popleft()
        firsts.append(starts[0][1])
        cost = starts[0][0] + added_here
    cuts = [firsts[-1]]
    while cuts[-1]:
        cuts.append(firsts[cuts[-1] - 1])
    return cuts


def grow_forests(samples: SampleColumns, groups: Indices, capacity: int) -> Bundles:
    """Each record's groups, merged as far as they fit a pack together. `groups` numbers them in the samples' order."""
    prefixes = Prefixes(samples)
    opens_forest = np.diff(samples.record_numbers(), prepend=-1) != 0
    while True:
        firsts = np.flatnonzero(opens_forest)
        counts = np.diff(firsts, append=len(samples))
        forests = Bundles(*prefixes.in_order(np.cumsum(opens_forest)), counts)
        group_counts = groups[firsts + counts - 1] - groups[firsts] + 1
        halved = (forests.sizes(samples.lengths) > capacity) & (group_counts > 1)
        if not halved.any():
            return forests
        opens_forest[np.searchsorted(groups, groups[firsts[halved]] + group_counts[halved] // 2)] = True
