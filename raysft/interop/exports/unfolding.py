"""Unfold the token trees of many packs at once, so that each sample has all its tokens in a row.

This is the fast twin of `Pack.samples`. store/shards.py says how a pack's runs make up its samples.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysft.ragged import Indices, spread, starts_of
from raysft.store.arrays import as_numpy, list_lengths
from raysft.types import Ids


@dataclass(frozen=True)
class PaddedSamples:
    """These are some samples, end to end."""

    ids: Ids
    weights: NDArray[np.float32]
    """The loss weight of each token, unshifted."""
    lengths: Indices
    """The number of tokens in each sample, with its padding."""


class UnfoldedPacks:
    """This numbers the samples of a table of packs. Their tokens are copied only when `gather` asks for them."""

    def __init__(self, packs: pa.Table) -> None:
        run_lengths_by_pack = packs["run_length"].combine_chunks()
        samples_by_pack = packs["samples"].combine_chunks()
        samples = samples_by_pack.flatten()
        self._ids = as_numpy(packs["input_ids"].combine_chunks().flatten())
        self._run_lengths = as_numpy(run_lengths_by_pack.flatten())
        self._run_starts = starts_of(self._run_lengths)
        self._samples_per_pack = list_lengths(samples_by_pack)

        # A pack numbers its runs from 0. Here they are numbered through the table.
        runs_per_pack = list_lengths(run_lengths_by_pack)
        first_runs = starts_of(runs_per_pack)
        parents = as_numpy(packs["run_parent"].combine_chunks().flatten())
        parents = np.where(parents < 0, -1, parents + np.repeat(first_runs, runs_per_pack))
        last_runs = as_numpy(samples.field("run")) + np.repeat(first_runs, self._samples_per_pack)

        self._paths, self._runs_per_sample = _paths_from_roots(last_runs, parents)
        self._path_starts = starts_of(self._runs_per_sample)
        self.lengths: Indices = np.add.reduceat(self._run_lengths[self._paths], self._path_starts, dtype=np.int64)
        """The number of tokens in each sample."""

        self._targets_per_sample = list_lengths(samples.field("targets"))
        self._first_targets = starts_of(self._targets_per_sample)
        targets = samples.field("targets").flatten()
        self._target_starts = as_numpy(targets.field("start"))
        self._target_ends = as_numpy(targets.field("end"))
        self._target_weights = as_numpy(targets.field("weight"))

    def samples_in(self, packs: Indices) -> Indices:
        """Return the numbers of the samples in these rows of the table."""
        return spread(starts_of(self._samples_per_pack)[packs], self._samples_per_pack[packs])

    def gather(self, samples: Indices, padded_lengths: Indices, pad_id: int) -> PaddedSamples:
        """Copy out these samples, each padded on the right to its length in `padded_lengths`."""
        runs = self._paths[spread(self._path_starts[samples], self._runs_per_sample[samples])]
        ids = self._ids[spread(self._run_starts[runs], self._run_lengths[runs])]
        sample_starts = starts_of(padded_lengths)
        total = int(padded_lengths.sum())
        if total > len(ids):
            padded_ids = np.full(total, pad_id, np.int32)
            padded_ids[spread(sample_starts, self.lengths[samples])] = ids
            ids = padded_ids

        target_counts = self._targets_per_sample[samples]
        targets = spread(self._first_targets[samples], target_counts)
        starts = self._target_starts[targets]
        lengths = self._target_ends[targets] - starts
        trained_positions = spread(starts + np.repeat(sample_starts, target_counts), lengths)
        weights = np.zeros(total, np.float32)
        weights[trained_positions] = np.repeat(self._target_weights[targets], lengths)
        return PaddedSamples(ids, weights, padded_lengths)


def _paths_from_roots(last_runs: Indices, parents: Indices) -> tuple[Indices, Indices]:
    """Return the runs from a root to each of `last_runs`, end to end, and the number of runs in each path."""
    # All paths climb towards their roots together, one level in each pass.
    path_lengths = np.zeros(len(last_runs), np.int64)
    levels = []
    climbing = np.arange(len(last_runs))
    runs = last_runs
    while len(climbing):
        levels.append((climbing, runs))
        path_lengths[climbing] += 1
        next_runs = parents[runs]
        has_parent = next_runs >= 0
        climbing = climbing[has_parent]
        runs = next_runs[has_parent]

    # Each path is filled in from its end.
    path_ends = np.cumsum(path_lengths)
    paths = np.empty(path_ends[-1], np.int64)
    for height, (climbing, runs) in enumerate(levels, 1):
        paths[path_ends[climbing] - height] = runs
    return paths, path_lengths
