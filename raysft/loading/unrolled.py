"""Packs token by token, as a model and a loss need them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.ragged import Indices
from raysft.types import Pack


class Unrolled(NamedTuple):
    """Per token: id, depth, the end of its subtree, the token that predicts it, and its loss weight."""

    ids: NDArray[Any]
    position: Indices
    end: Indices
    parent: Indices
    weight: NDArray[np.float32]


def unroll(packs: Sequence[Pack]) -> Unrolled:
    """Packs end to end, token by token."""
    lengths: list[int] = []
    parents: list[int] = []
    for pack in packs:
        first = len(lengths)
        parents += [above + first if above >= 0 else -1 for above in pack.run_parent.tolist()]
        lengths += pack.run_length.tolist()
    # For each run: where it starts, the token before it, and its depth less its start.
    ends = list(accumulate(lengths))
    starts, before, shifts = [0, *ends[:-1]], [-1] * len(ends), [0] * len(ends)
    for run, above in enumerate(parents):
        if above >= 0:
            before[run] = ends[above] - 1
            shifts[run] = shifts[above] + ends[above]
        shifts[run] -= starts[run]
    index = np.arange(ends[-1])
    for run in reversed(range(len(parents))):
        if (above := parents[run]) >= 0 and ends[run] > ends[above]:
            ends[above] = ends[run]
    parent, counts = index - 1, np.array(lengths)
    parent[starts] = before
    ids, weights = np.concatenate([pack.ids for pack in packs]), np.concatenate([pack.run_weight for pack in packs])
    shift, end = np.array([shifts, ends]).repeat(counts, axis=1)
    return Unrolled(ids, index + shift, end, parent, weights.repeat(counts))


def sequence_bounds(row: Unrolled, width: int, padding: int) -> Indices:
    """Where each stretch starts in which every token follows the one before, and then `width`.

    What lies between the row and `width` is cut into stretches of at most `padding` tokens.
    """
    starts = np.flatnonzero((row.parent != np.arange(len(row.ids)) - 1) | (row.position == 0))
    return np.concatenate([starts, np.arange(len(row.ids), width, padding), [width]])


def root_paths(row: Unrolled, bounds: Indices) -> list[Indices]:
    """For each stretch between the bounds: the indices of its tokens' ancestors, and then its own."""
    paths, path = [], np.zeros(0, np.int64)
    for start, end in pairwise(bounds.tolist()):
        depth = row.position[start] if start < len(row.ids) else 0
        paths.append(path := np.concatenate([path[:depth], np.arange(start, end)]))
    return paths


def has_branches(pack: Pack) -> bool:
    return any(0 <= above < run - 1 for run, above in enumerate(pack.run_parent.tolist()))


def chain(ids: NDArray[Any], weights: NDArray[np.float32]) -> Unrolled:
    """The row of one plain sample."""
    index = np.arange(len(ids))
    return Unrolled(ids, index, np.full(len(ids), len(ids)), index - 1, weights)
