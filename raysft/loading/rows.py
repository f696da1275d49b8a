"""Packs token by token, as a model and a loss need them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.loading.shuffle import Indices
from raysft.types import Pack


class Row(NamedTuple):
    """Per token: id, depth, the end of its subtree, the token that predicts it, and its loss weight."""

    ids: NDArray[Any]
    position: Indices
    end: Indices
    parent: Indices
    weight: NDArray[np.float32]


def unroll(packs: Sequence[Pack]) -> Row:
    """Packs end to end, token by token."""
    lengths: list[int] = []
    parents: list[int] = []
    for pack in packs:
        parents += np.where(pack.run_parent < 0, -1, pack.run_parent + len(lengths)).tolist()
        lengths += pack.run_length.tolist()
    stops = np.cumsum(lengths)
    starts, depths, ends = stops - lengths, [0] * len(lengths), stops.tolist()
    for run, above in enumerate(parents):
        if above >= 0:
            depths[run] = depths[above] + lengths[above]
    for run in reversed(range(len(parents))):
        if (above := parents[run]) >= 0 and ends[run] > ends[above]:
            ends[above] = ends[run]
    index = np.arange(stops[-1])
    parent = index - 1
    parent[starts] = np.where(np.array(parents) < 0, -1, stops[parents] - 1)
    ids, weights = np.concatenate([pack.ids for pack in packs]), np.concatenate([pack.run_weight for pack in packs])
    return Row(
        ids, index + np.repeat(depths - starts, lengths), np.repeat(ends, lengths), parent, weights.repeat(lengths)
    )


def chain(ids: NDArray[Any], weights: NDArray[np.float32]) -> Row:
    """The row of one plain sample."""
    index = np.arange(len(ids))
    return Row(ids, index, np.full(len(ids), len(ids)), index - 1, weights)
