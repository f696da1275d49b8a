"""Laying planned packs out as arrays: their tokens, and their runs. All packs are done at once.

A run is here a stretch of a pack's tokens with one loss weight and no fork inside it (see `Pack` in `types.py`). It has
nothing to do with the runs of a chat template.

Each sample stores only its new tokens: those after the prefix that it shares with the sample before it. A depth counts
tokens along one sample, and a position counts them along the stored tokens of all the packs.

    sample    ids        shared    new tokens    at positions
    0         5 6 7      0         5 6 7         0 1 2
    1         5 6 8 9    2         8 9           3 4

Sample 1 forks off at position 2, so a run must end there. In a flat pack no sample shares anything.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.packing.trees import Bundles
from raysft.ragged import Indices, bounds_of, changes_in, owners_of, slices_of, spread, starts_of
from raysft.samples.columns import SampleColumns, Targets
from raysft.types import Ids


@dataclass
class PackColumns:
    """Many packs end to end. The three arrays of counts say how many tokens, runs and samples each pack has."""

    ids: Ids
    token_counts: Indices
    run_counts: Indices
    sample_counts: Indices
    run_lengths: Indices
    run_parents: Indices
    """The parent of each run, counted within its pack, or -1."""
    run_weights: NDArray[np.float64]
    samples: SampleColumns
    last_runs: Indices
    """The run that each sample ends with, counted within its pack."""


class _Stretches(NamedTuple):
    """Ranges of positions, each with a loss weight. They overlap where samples train a token that they share."""

    starts: Indices
    ends: Indices
    weights: NDArray[np.float64]


def lay_out(samples: SampleColumns, packs: Bundles) -> PackColumns:
    """Return the packs as arrays. The weight of a shared token is the sum of its weights in all its samples."""
    token_counts = packs.sizes(samples.lengths)
    samples = samples.select(packs.samples)
    paths = _Paths(samples.lengths, packs.shared)
    # A run ends where a sample ends, where a sample forks off, and where the weight changes.
    forced_ends = np.concatenate([paths.ends, paths.forks])
    run_ends, run_weights = _find_runs(forced_ends, paths.stretches_of(samples.targets))

    # A run continues the one before it, but a sample's first new run continues the run that ends at its fork.
    run_parents = np.arange(-1, len(run_ends) - 1)
    has_new_tokens = paths.new_lengths > 0
    first_new_runs = np.searchsorted(run_ends, paths.new_starts[has_new_tokens], "right")
    run_parents[first_new_runs] = np.searchsorted(run_ends, paths.forks[has_new_tokens], "right") - 1

    # So far the runs are numbered through all the packs.
    run_bounds = np.searchsorted(run_ends, bounds_of(token_counts), "right")
    run_counts = np.diff(run_bounds)
    first_runs = run_bounds[:-1]
    return PackColumns(
        ids=_new_ids(samples, packs.shared),
        token_counts=token_counts,
        run_counts=run_counts,
        sample_counts=packs.counts,
        run_lengths=np.diff(run_ends, prepend=0),
        run_parents=np.maximum(-1, run_parents - np.repeat(first_runs, run_counts)),
        run_weights=run_weights,
        samples=samples,
        last_runs=np.searchsorted(run_ends, paths.ends) - np.repeat(first_runs, packs.counts),
    )


class _Paths:
    """The positions at which the samples lie. Every array has an item for each sample."""

    def __init__(self, lengths: Indices, shared: Indices) -> None:
        self._shared = shared
        self.new_lengths = lengths - shared
        self.new_starts = starts_of(self.new_lengths)
        self._shifts = self.new_starts - shared
        """Adding this to the depth of one of a sample's new tokens gives its position."""
        self._parents = _parent_samples(shared)
        self.forks = np.where(shared > 0, shared + self._shifts[self._parents], 0)
        """The position after a sample's last shared token, or 0."""
        self.ends = np.where(self.new_lengths > 0, self.new_starts + self.new_lengths, self.forks)
        """The position after a sample's last token."""

    def stretches_of(self, targets: Targets) -> _Stretches:
        """Return the positions of the targets, in the targets' order.

        A target that reaches back into its sample's shared prefix lies in several stretches. Each pass finds the part
        that one sample stores, and hands the rest of the target on to that sample's parent.
        """
        # These three have an item for each target that is not yet wholly placed.
        numbers = np.arange(len(targets.ends))
        holders = owners_of(targets.counts)
        ends = targets.ends
        passes = []
        while True:
            starts = np.maximum(targets.starts[numbers], self._shared[holders])
            shifts = self._shifts[holders]
            passes.append(np.stack([numbers, starts + shifts, ends + shifts])[:, starts < ends])
            has_rest = starts > targets.starts[numbers]
            if not has_rest.any():
                break
            numbers = numbers[has_rest]
            holders = self._parents[holders[has_rest]]
            ends = np.minimum(starts, ends)[has_rest]
        numbers, starts, ends = np.concatenate(passes, axis=1)
        order = np.argsort(numbers, kind="stable")
        return _Stretches(starts[order], ends[order], targets.weights[numbers[order]])


def _parent_samples(shared: Indices) -> Indices:
    """Return the sample that stores each sample's last shared token. One that shares nothing is its own parent."""
    depths = shared.tolist()
    parents = list(range(len(depths)))
    for sample in np.flatnonzero(shared).tolist():
        parent = sample - 1
        while depths[parent] >= depths[sample]:
            parent = parents[parent]
        parents[sample] = parent
    return np.array(parents, np.int64)


def _find_runs(forced_ends: Indices, stretches: _Stretches) -> tuple[Indices, NDArray[np.float64]]:
    """Return the end and the weight of each run."""
    # Cut at every position that may end a run. Piece `i` lies between the cuts `i` and `i + 1`.
    cuts = np.sort(np.concatenate([[0], forced_ends, stretches.starts, stretches.ends]))
    cuts = cuts[changes_in(cuts)]
    first_pieces = np.searchsorted(cuts, stretches.starts)
    piece_counts = np.searchsorted(cuts, stretches.ends) - first_pieces
    piece_weights = np.bincount(
        spread(first_pieces, piece_counts), np.repeat(stretches.weights, piece_counts), minlength=len(cuts) - 1
    )
    ends_run = np.zeros(len(cuts), bool)
    ends_run[np.searchsorted(cuts, forced_ends)] = True
    ends_run[1:-1] |= piece_weights[1:] != piece_weights[:-1]
    is_last_piece = ends_run[1:]
    return cuts[1:][is_last_piece], piece_weights[is_last_piece]


def _new_ids(samples: SampleColumns, shared: Indices) -> Ids:
    """Gather the new tokens of all the samples, by skipping the shared part of each slice."""
    slices = samples.slices
    slice_depths = starts_of(slices.lengths) - np.repeat(starts_of(samples.lengths), slices.counts)
    skipped = np.clip(np.repeat(shared, slices.counts) - slice_depths, 0, slices.lengths)
    has_new_tokens = skipped < slices.lengths
    starts = (slices.starts + skipped)[has_new_tokens]
    lengths = (slices.lengths - skipped)[has_new_tokens]
    return slices_of(samples.ids, starts, lengths)
