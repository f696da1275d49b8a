"""Merging samples into token trees, in which a common prefix is stored once.

No tree is built of nodes. Sorting the samples by their tokens puts them in depth-first order, and a tree is then
described by how many tokens each sample shares with the one before it:

    ids        shared
    5 6 7      0         opens a tree
    5 6 8 4    2
    5 6 8 9    3
    9 9        0         opens the next tree

The first tree stores 3 + 2 + 1 tokens. `packs.py` puts the trees into packs.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from raysft.ragged import Indices, changes_in, items_of, sizes_of, starts_of, sums_of
from raysft.samples.columns import SampleColumns
from raysft.samples.prefixes import Prefixes

MIN_SHARED_TOKENS = 64
"""Different records merge when they share this much: more than a template's header, less than a real system prompt."""


class Bundles(NamedTuple):
    """A bundle is a list of samples that stay together: a tree, a group, a forest of groups, or a whole pack."""

    samples: Indices
    """The numbers of the samples, bundle after bundle. Those of a tree are sorted by their tokens."""
    shared: Indices
    """For each of `samples`, how many tokens it shares with the one before it in its tree."""
    counts: Indices
    """How many samples each bundle has."""

    @classmethod
    def unshared(cls, samples: Indices, counts: Indices) -> "Bundles":
        return cls(samples, np.zeros(len(samples), np.int64), counts)

    def sizes(self, lengths: Indices) -> Indices:
        """Return how many tokens each bundle stores, given the length of every sample."""
        return sums_of(lengths[self.samples] - self.shared, self.counts)

    def select(self, numbers: Indices) -> "Bundles":
        """Return the bundles with these numbers, in this order."""
        rows = items_of(self.counts, numbers)
        return Bundles(self.samples[rows], self.shared[rows], self.counts[numbers])


def grow_trees(
    samples: SampleColumns, capacity: int, merge_records: bool, min_shared: int = MIN_SHARED_TOKENS
) -> Bundles:
    """Return trees of at most `capacity` tokens. The samples of each record must come one after another.

    A sample that shares little with its neighbour from another record starts a new tree: small trees fill packs
    better than one large tree that hangs from a few header tokens.
    """
    records = samples.record_numbers()
    scopes = np.zeros_like(records) if merge_records else records
    order, shared = Prefixes(samples).sort(scopes)
    follows_another_record = changes_in(records[order])
    shared[follows_another_record & (shared < min_shared)] = 0

    trees = Bundles(order, shared, sizes_of(shared == 0))
    lengths = samples.lengths[order]
    is_too_large = trees.sizes(samples.lengths) > capacity
    for start, count in zip(starts_of(trees.counts)[is_too_large], trees.counts[is_too_large], strict=True):
        tree = slice(start, start + count)
        subtree_starts = _cut_tree(lengths[tree], shared[tree], capacity)
        shared[tree][subtree_starts] = 0
    return Bundles(order, shared, sizes_of(shared == 0))


def _cut_tree(lengths: Indices, shared: Indices, capacity: int) -> list[int]:
    """Return the samples at which to start subtrees that fit, such that the fewest tokens are stored in all.

    This is dynamic programming over the subtree that ends with each sample. A subtree of the samples `first` to `last`
    stores all of `first`, and the new tokens of each later sample: `opening[first] + added[last]` tokens.
    """
    added = np.cumsum(lengths - shared)
    opening = (lengths - added).tolist()
    best_firsts = []  # for each sample, where the best subtree that ends with it starts
    cost = 0  # the fewest tokens in which the samples so far can be stored
    # A candidate is `(cost before it + its opening, first sample)`. The cheapest stands at the left.
    candidates: deque[tuple[int, int]] = deque()
    for last, added_to_last in enumerate(added.tolist()):
        opening_cost = cost + opening[last]
        while candidates and candidates[-1][0] > opening_cost:
            candidates.pop()
        candidates.append((opening_cost, last))
        best_cost, first = candidates[0]
        while opening[first] + added_to_last > capacity:
            candidates.popleft()
            best_cost, first = candidates[0]
        best_firsts.append(first)
        cost = best_cost + added_to_last

    starts = [best_firsts[-1]]
    while starts[-1] > 0:
        starts.append(best_firsts[starts[-1] - 1])
    return starts


def grow_forests(samples: SampleColumns, groups: Indices, capacity: int) -> Bundles:
    """Merge the groups of each record into one bundle, a forest, and halve every forest until it fits a pack.

    `groups` has the group of each sample. The groups are numbered consecutively, in the samples' order.
    """
    prefixes = Prefixes(samples)
    opens_forest = changes_in(samples.record_numbers())
    while True:
        first_samples = np.flatnonzero(opens_forest)
        counts = sizes_of(opens_forest)
        order, shared = prefixes.sort(scopes=np.cumsum(opens_forest))
        forests = Bundles(order, shared, counts)

        first_groups = groups[first_samples]
        group_counts = groups[first_samples + counts - 1] - first_groups + 1
        must_halve = (forests.sizes(samples.lengths) > capacity) & (group_counts > 1)
        if not must_halve.any():
            return forests
        middle_groups = first_groups[must_halve] + group_counts[must_halve] // 2
        opens_forest[np.searchsorted(groups, middle_groups)] = True
