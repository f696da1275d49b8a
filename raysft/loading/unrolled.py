"""A pack describes its trees run by run. This file unrolls it into arrays with an entry for each token.

The collator calls it. A run is a stretch of a pack that has one loss weight and does not branch.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.ragged import Indices
from raysft.types import Pack


class Unrolled(NamedTuple):
    """One row of a batch, without its padding. Each array has an entry for each token."""

    ids: NDArray[Any]
    position: Indices
    """The token's depth in its tree, which is its position in every sample that has it."""
    end: Indices
    """The index after the last token that descends from it."""
    parent: Indices
    """The index of the token that predicts it, or -1 for the first token of a tree."""
    weight: NDArray[np.float32]
    """Its loss weight."""


def unroll(packs: Sequence[Pack]) -> Unrolled:
    """Return the row in which these packs lie end to end."""
    run_lengths: list[int] = []
    run_parents: list[int] = []
    for pack in packs:
        first_run = len(run_lengths)
        run_parents += [parent + first_run if parent >= 0 else -1 for parent in pack.run_parent.tolist()]
        run_lengths += pack.run_length.tolist()
    run_ends = list(accumulate(run_lengths))
    run_starts = [0, *run_ends[:-1]]

    # For each run: the token that it continues, and what to add to the index of its tokens to get their depth.
    token_before = [-1] * len(run_ends)
    depth_shifts = [0] * len(run_ends)
    for run, parent in enumerate(run_parents):
        start_depth = 0
        if parent >= 0:
            token_before[run] = run_ends[parent] - 1
            start_depth = run_ends[parent] + depth_shifts[parent]
        depth_shifts[run] = start_depth - run_starts[run]

    # Children lie after their parents, so one pass from the back finds where each subtree ends.
    subtree_ends = run_ends.copy()
    for run in reversed(range(len(run_parents))):
        parent = run_parents[run]
        if parent >= 0 and subtree_ends[run] > subtree_ends[parent]:
            subtree_ends[parent] = subtree_ends[run]

    index = np.arange(run_ends[-1])
    token_parents = index - 1
    token_parents[run_starts] = token_before
    lengths = np.array(run_lengths)
    token_shifts, token_ends = np.array([depth_shifts, subtree_ends]).repeat(lengths, axis=1)
    return Unrolled(
        ids=np.concatenate([pack.ids for pack in packs]),
        position=index + token_shifts,
        end=token_ends,
        parent=token_parents,
        weight=np.concatenate([pack.run_weight for pack in packs]).repeat(lengths),
    )


def plain_row(ids: NDArray[Any], weights: NDArray[np.float32]) -> Unrolled:
    """Return the row of one sample, in which each token follows the one before it."""
    index = np.arange(len(ids))
    return Unrolled(ids, position=index, end=np.full(len(ids), len(ids)), parent=index - 1, weight=weights)


def has_branches(pack: Pack) -> bool:
    """Return whether any run continues another run than the one just before it."""
    return any(0 <= parent < run - 1 for run, parent in enumerate(pack.run_parent.tolist()))


def sequence_bounds(row: Unrolled, width: int, longest_padding: int) -> Indices:
    """Return where each sequence of a row starts, and then `width`.

    A sequence is a stretch in which every token follows the one before it. The padding between the row's end and
    `width` is cut into sequences of at most `longest_padding` tokens.
    """
    length = len(row.ids)
    starts_sequence = (row.parent != np.arange(length) - 1) | (row.position == 0)
    return np.concatenate([np.flatnonzero(starts_sequence), np.arange(length, width, longest_padding), [width]])


def root_paths(row: Unrolled, bounds: Indices) -> list[Indices]:
    """Return, for each sequence between the bounds, the indices of its ancestors and then of its own tokens."""
    paths = []
    path = np.zeros(0, np.int64)
    for start, end in pairwise(bounds.tolist()):
        is_padding = start >= len(row.ids)
        ancestors = 0 if is_padding else row.position[start]
        # Trees lie depth first, so a sequence's ancestors are the beginning of the path before it.
        path = np.concatenate([path[:ancestors], np.arange(start, end)])
        paths.append(path)
    return paths
