"""A batch's rows end to end, as stretches of tokens that are cut at every branch point."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from raysft.ragged import Indices

SHORTEST_CHUNK = 16


class Forest:
    """Made from the depth of each token, which in depth-first order says all."""

    def __init__(self, depth: Indices) -> None:
        self.tokens = len(depth)
        is_padding = (depth == 0) & (np.append(depth[1:], 0) == 0)
        follows = (depth[1:] == depth[:-1] + 1) | (is_padding[1:] & is_padding[:-1])
        self._before = np.arange(self.tokens) - 1
        """The token that each follows, or -1."""
        chains, path = [0, *(np.flatnonzero(~follows) + 1).tolist()], list[int]()
        for start in chains:
            while path and depth[path[-1]] >= depth[start]:
                path.pop()
            self._before[start] = path[-1] + depth[start] - 1 - depth[path[-1]] if path else -1
            path.append(start)
        self._starts = np.union1d(chains, self._before[chains] + 1)
        self.lengths: list[int] = np.diff(self._starts, append=self.tokens).tolist()
        self.parents: list[int] = (self._starts.searchsorted(self._before[self._starts], "right") - 1).tolist()
        """For each stretch, the one that it continues, or -1."""
        self.inner = sorted(set(self.parents) - {-1})
        """The stretches that others continue."""

    @cached_property
    def leaves(self) -> list[list[int]]:
        """The other stretches, in groups that are within a factor of two in length, and are all roots or none."""
        groups, inner = defaultdict(list), set(self.inner)
        for at, length in enumerate(self.lengths):
            if at not in inner:
                groups[(max(length, SHORTEST_CHUNK) - 1).bit_length(), self.parents[at] < 0].append(at)
        return list(groups.values())

    def with_history(self, count: int) -> tuple[Indices, Indices]:
        """The tokens of a row in which each stretch follows its `count` ancestors, and where each token is in that.

        -1 stands for an ancestor that a root lacks.
        """
        places = np.arange(self.tokens) + count * np.repeat(np.arange(len(self.lengths)) + 1, self.lengths)
        row = np.empty(self.tokens + count * len(self.lengths), np.int64)
        row[places] = np.arange(self.tokens)
        ancestors = self._starts
        for back in range(1, count + 1):
            ancestors = np.where(ancestors < 0, -1, self._before[ancestors])
            row[places[self._starts] - back] = ancestors
        return row, places

    @cached_property
    def paths(self) -> tuple[Indices, Indices]:
        """The tokens from a root to each leaf, in padded rows, and a place of each token among all those."""
        ways: list[Indices] = []
        for start, length, parent in zip(self._starts, self.lengths, self.parents, strict=True):
            own = np.arange(start, start + length)
            ways.append(own if parent < 0 else np.concatenate([ways[parent], own]))
        ways = [ways[at] for group in self.leaves for at in group]
        rows, places = np.zeros((len(ways), max(map(len, ways))), np.int64), np.empty(self.tokens, np.int64)
        for line, way in enumerate(ways):
            rows[line, : len(way)] = way
            places[way] = line * rows.shape[1] + np.arange(len(way))
        return rows, places
