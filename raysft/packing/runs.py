"""Laying packs out: the tokens of their trees depth first, and the runs of those. A flat pack's trees do not branch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from raysft.packing.trees import Bundles
from raysft.ragged import Indices, bounds_of, owners_of, slices_of, spread, starts_of
from raysft.samples.columns import SampleColumns
from raysft.types import Ids


@dataclass
class PackColumns:
    ids: Ids
    token_counts: Indices
    run_counts: Indices
    sample_counts: Indices
    """These three have a number for each pack."""
    run_lengths: Indices
    run_parents: Indices
    """Counted within the pack."""
    run_weights: NDArray[np.float64]
    samples: SampleColumns
    last_runs: Indices
    """Each sample's, counted within its pack."""


def lay_out(samples: SampleColumns, packs: Bundles) -> PackColumns:
    """A merged token's weight is the sum over its samples. Places count through the tokens of all the packs."""
    token_counts = packs.sizes(samples.lengths)
    samples = samples.select(packs.samples)
    paths = _Paths(samples.lengths, packs.shared)
    # A run ends where a sample ends, where a branch leaves, and where the weight changes.
    run_ends, run_weights = _runs(np.concatenate([paths.ends, paths.forks]), *paths.stretches_of(samples))

    run_parents = np.arange(-1, len(run_ends) - 1)
    branching = paths.own_lengths > 0
    first_runs = np.searchsorted(run_ends, paths.own_starts[branching], "right")
    run_parents[first_runs] = np.searchsorted(run_ends, paths.forks[branching], "right") - 1
    pack_runs = np.searchsorted(run_ends, bounds_of(token_counts), "right")
    run_counts = np.diff(pack_runs)
    run_parents = np.maximum(-1, run_parents - np.repeat(pack_runs[:-1], run_counts))
    return PackColumns(
        ids=_own_ids(samples, packs.shared),
        token_counts=token_counts,
        run_counts=run_counts,
        sample_counts=packs.counts,
        run_lengths=np.diff(run_ends, prepend=0),
        run_parents=run_parents,
        run_weights=run_weights,
        samples=samples,
        last_runs=np.searchsorted(run_ends, paths.ends) - np.repeat(pack_runs[:-1], packs.counts),
    )


class _Paths:
    """Where samples lie. Each stores its own tokens, those that it does not share with the one before it."""

    def __init__(self, lengths: Indices, shared: Indices) -> None:
        self._shared = shared
        self.own_lengths = lengths - shared
        self.own_starts = starts_of(self.own_lengths)
        self._shifts = self.own_starts - shared
        """What turns a depth among a sample's own tokens into a place."""
        self._above = _samples_above(shared)
        self.forks = np.where(shared > 0, shared + self._shifts[self._above], 0)
        """The place after each sample's last shared token, or 0."""
        self.ends = np.where(self.own_lengths > 0, self.own_starts + self.own_lengths, self.forks)

    def stretches_of(self, samples: SampleColumns) -> tuple[Indices, Indices, NDArray[np.float64]]:
        """The start, the end and the weight of each stretch that a target lies in, in the targets' order."""
        targets = samples.targets
        numbers, holders, ends = np.arange(len(targets.ends)), owners_of(targets.counts), targets.ends
        found = []
        while True:
            starts = np.maximum(targets.starts[numbers], self._shared[holders])
            shifts = self._shifts[holders]
            found.append(np.stack([numbers, starts + shifts, ends + shifts])[:, starts < ends])
            goes_up = starts > targets.starts[numbers]
            if not goes_up.any():
                break
            numbers, holders, ends = numbers[goes_up], self._above[holders[goes_up]], np.minimum(starts, ends)[goes_up]
        stretches = np.concatenate(found, axis=1)
        numbers, starts, ends = stretches[:, np.argsort(stretches[0], kind="stable")]
        return starts, ends, targets.weights[numbers]


def _samples_above(shared: Indices) -> Indices:
    """For each sample that shares tokens, the one that stores the last of them."""
    depths = shared.tolist()
    above = list(range(len(depths)))
    for at in np.flatnonzero(shared).tolist():
        other = at - 1
        while depths[other] >= depths[at]:
            other = above[other]
        above[at] = other
    return np.array(above, np.int64)


def _runs(
    breaks: Indices, starts: Indices, ends: Indices, weights: NDArray[np.float64]
) -> tuple[Indices, NDArray[np.float64]]:
    """The end and the weight of each run, given the places where one must end, and the weighted stretches."""
    places = np.sort(np.concatenate([[0], breaks, starts, ends]))
    places = places[np.diff(places, prepend=-1) != 0]
    firsts = np.searchsorted(places, starts)
    counts = np.searchsorted(places, ends) - firsts
    between = np.bincount(spread(firsts, counts), np.repeat(weights, counts), len(places) - 1)
    closes = np.zeros(len(places), bool)
    closes[np.searchsorted(places, breaks)] = True
    closes[1:-1] |= between[1:] != between[:-1]
    return places[1:][closes[1:]], between[closes[1:]]


def _own_ids(samples: SampleColumns, shared: Indices) -> Ids:
    slices = samples.slices
    depths = starts_of(slices.lengths) - np.repeat(starts_of(samples.lengths), slices.counts)
    skipped = np.clip(np.repeat(shared, slices.counts) - depths, 0, slices.lengths)
    is_own = skipped < slices.lengths
    return slices_of(samples.ids, (slices.starts + skipped)[is_own], (slices.lengths - skipped)[is_own])
