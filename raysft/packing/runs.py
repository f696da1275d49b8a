"""The runs of many flat packs at once: the fast twin of `flat_pack`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Runs(NamedTuple):
    lengths: NDArray[np.int32]
    parents: NDArray[np.int32]
    weights: NDArray[np.float32]
    counts: NDArray
    """How many each pack has."""
    lasts: NDArray
    """Each sample's last, counted within its pack."""


def flat_runs(lengths: NDArray, counts: NDArray, targets: NDArray, sizes: NDArray) -> Runs:
    """Takes each sample's length and number of targets, a row for each target, and each pack's number of samples."""
    # A sample has a place for each target, one for the gap before it, and one for the tail. Empty places go.
    tails = np.cumsum(2 * counts + 1) - 1
    gaps = 2 * np.arange(len(targets)) + np.repeat(np.arange(len(counts)), counts)
    ends, weights = np.empty(tails[-1] + 1, np.int32), np.zeros(tails[-1] + 1, np.float32)
    ends[gaps], ends[gaps + 1], weights[gaps + 1] = targets.T
    ends[tails] = lengths
    starts = np.append(np.int32(0), ends[:-1])
    starts[tails[:-1] + 1] = 0
    kept = ends > starts
    bounds = np.append(0, np.cumsum(kept)[tails])  # of the samples, in runs
    packs = bounds[np.append(0, np.cumsum(sizes))]
    parents = (np.arange(bounds[-1]) - np.repeat(packs[:-1] + 1, np.diff(packs))).astype(np.int32)
    parents[bounds[:-1]] = -1
    lasts = bounds[1:] - 1 - np.repeat(packs[:-1], sizes)
    return Runs((ends - starts)[kept], parents, weights[kept], np.diff(packs), lasts)
