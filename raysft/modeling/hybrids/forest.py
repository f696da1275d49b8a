"""A forest describes a batch's rows, laid end to end, as the mixers need them.

A stretch is a run of tokens in which each follows the one before it, and which branches only at its end.
A leaf is a stretch that no other continues. Tokens are named by their index in the flattened batch.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np

from raysft.ragged import Indices

SHORTEST_CHUNK = 16
"""A scan works on chunks of at least this many tokens."""


class Forest:
    """It is made from each token's depth alone, which says everything about trees that lie depth first."""

    def __init__(self, depth: Indices) -> None:
        self.tokens = len(depth)
        chain_starts = _chain_starts(depth)
        self._token_parents = _token_parents(depth, chain_starts)
        # A chain is cut again after each token from which another chain branches off.
        self._starts = np.union1d(chain_starts, self._token_parents[chain_starts] + 1)
        self.lengths: list[int] = np.diff(self._starts, append=self.tokens).tolist()
        """The number of tokens in each stretch."""
        self.parents: list[int] = (self._starts.searchsorted(self._token_parents[self._starts], "right") - 1).tolist()
        """For each stretch, the one that it continues, or -1."""
        self.continued = sorted(set(self.parents) - {-1})
        """The stretches that are not leaves."""

    @cached_property
    def leaf_buckets(self) -> list[list[int]]:
        """The leaves of a bucket are within a factor of two in length, and either all of them are roots or none is."""
        continued = set(self.continued)
        buckets = defaultdict(list)
        for stretch, length in enumerate(self.lengths):
            if stretch not in continued:
                length_class = (max(length, SHORTEST_CHUNK) - 1).bit_length()
                is_root = self.parents[stretch] < 0
                buckets[length_class, is_root].append(stretch)
        return list(buckets.values())

    def with_history(self, count: int) -> tuple[Indices, Indices]:
        """Return the tokens of a row in which each stretch follows a copy of its last `count` ancestors.

        In that row, -1 stands for an ancestor that does not exist. Also return the place of each token in the row.
        """
        stretches = len(self.lengths)
        copies_before = count * np.repeat(np.arange(stretches) + 1, self.lengths)
        places = np.arange(self.tokens) + copies_before
        row = np.empty(self.tokens + count * stretches, np.int64)
        row[places] = np.arange(self.tokens)
        ancestors = self._starts
        for distance in range(1, count + 1):
            ancestors = np.where(ancestors < 0, -1, self._token_parents[ancestors])
            row[places[self._starts] - distance] = ancestors
        return row, places

    @cached_property
    def paths(self) -> tuple[Indices, Indices]:
        """The first array has a padded row for each leaf, with the tokens from the root to that leaf's end.

        The second has, for each token, one of its places in the first array once that is flattened.
        """
        path_to: list[Indices] = []
        for start, length, parent in zip(self._starts, self.lengths, self.parents, strict=True):
            path = np.arange(start, start + length)
            if parent >= 0:
                path = np.concatenate([path_to[parent], path])
            path_to.append(path)
        leaf_paths = [path_to[leaf] for bucket in self.leaf_buckets for leaf in bucket]

        width = max(map(len, leaf_paths))
        rows = np.zeros((len(leaf_paths), width), np.int64)
        places = np.empty(self.tokens, np.int64)
        for number, path in enumerate(leaf_paths):
            rows[number, : len(path)] = path
            places[path] = number * width + np.arange(len(path))
        return rows, places


def _chain_starts(depth: Indices) -> list[int]:
    """Return the tokens that do not follow the one before them. Consecutive padding tokens count as one chain."""
    is_padding = (depth == 0) & (np.append(depth[1:], 0) == 0)
    follows = (depth[1:] == depth[:-1] + 1) | (is_padding[1:] & is_padding[:-1])
    return [0, *(np.flatnonzero(~follows) + 1).tolist()]


def _token_parents(depth: Indices, chain_starts: list[int]) -> Indices:
    """Return the token that each token follows, or -1 for a root."""
    parents = np.arange(len(depth)) - 1
    open_chains: list[int] = []  # the starts of the chains on the path from the root to the current one
    for start in chain_starts:
        while open_chains and depth[open_chains[-1]] >= depth[start]:
            open_chains.pop()
        if open_chains:
            above = open_chains[-1]
            parents[start] = above + (depth[start] - 1 - depth[above])
        else:
            parents[start] = -1
        open_chains.append(start)
    return parents
