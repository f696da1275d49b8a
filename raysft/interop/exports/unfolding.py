"""The samples of many packs at once, with trees unfolded. It is the fast twin of `Pack.samples`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysft.ragged import Indices, spread, starts_of
from raysft.store.arrays import sizes_of, values_of
from raysft.types import Ids


@dataclass(frozen=True)
class Tokens:
    """Some samples end to end."""

    ids: Ids
    weights: NDArray[np.float32]
    """The loss weight of each token, unshifted."""
    sizes: Indices
    """The tokens of each sample, with its padding."""


class Unfolded:
    """Numbers the samples of a table of packs. Their tokens are copied only when some are gathered."""

    def __init__(self, packs: pa.Table) -> None:
        columns = {name: packs[name].combine_chunks() for name in ("input_ids", "run_length", "run_parent", "samples")}
        self._ids = values_of(columns["input_ids"].flatten())
        self._run_sizes = values_of(columns["run_length"].flatten())
        self._run_starts = starts_of(self._run_sizes)
        self._pack_samples = sizes_of(columns["samples"])
        samples = columns["samples"].flatten()

        # A pack counts its runs from 0. Here they are counted through the table.
        pack_runs = sizes_of(columns["run_length"])
        first_runs = starts_of(pack_runs)
        parents = values_of(columns["run_parent"].flatten())
        parents = np.where(parents < 0, -1, parents + np.repeat(first_runs, pack_runs))
        last_runs = values_of(samples.field("run")) + np.repeat(first_runs, self._pack_samples)
        self._paths, self._path_sizes = _paths(last_runs, parents)
        self._path_starts = starts_of(self._path_sizes)
        self.lengths: Indices = np.add.reduceat(self._run_sizes[self._paths], self._path_starts, dtype=np.int64)

        self._target_counts = sizes_of(samples.field("targets"))
        self._first_targets = starts_of(self._target_counts)
        targets = samples.field("targets").flatten()
        self._targets = [values_of(targets.field(name)) for name in ("start", "end", "weight")]

    def samples_of(self, packs: Indices) -> Indices:
        """The numbers of the samples in these rows of the table."""
        return spread(starts_of(self._pack_samples)[packs], self._pack_samples[packs])

    def gather(self, samples: Indices, sizes: Indices, pad_id: int) -> Tokens:
        """These samples, each padded on the right to its size."""
        runs = self._paths[spread(self._path_starts[samples], self._path_sizes[samples])]
        ids = self._ids[spread(self._run_starts[runs], self._run_sizes[runs])]
        offsets, total = starts_of(sizes), int(sizes.sum())
        if total > len(ids):
            padded = np.full(total, pad_id, np.int32)
            padded[spread(offsets, self.lengths[samples])] = ids
            ids = padded
        counts = self._target_counts[samples]
        targets = spread(self._first_targets[samples], counts)
        start, end, weight = (column[targets] for column in self._targets)
        weights = np.zeros(total, np.float32)
        weights[spread(start + np.repeat(offsets, counts), end - start)] = np.repeat(weight, end - start)
        return Tokens(ids, weights, sizes)


def _paths(last_runs: Indices, parents: Indices) -> tuple[Indices, Indices]:
    """The runs from a root to each of `last_runs`, end to end, and how many each path has."""
    sizes = np.zeros(len(last_runs), np.int64)
    levels = []
    samples, runs = np.arange(len(last_runs)), last_runs
    while len(samples):
        levels.append((samples, runs))
        sizes[samples] += 1
        above = parents[runs]
        samples, runs = samples[above >= 0], above[above >= 0]
    ends = np.cumsum(sizes)
    paths = np.empty(ends[-1], np.int64)
    for height, (samples, runs) in enumerate(levels, 1):
        paths[ends[samples] - height] = runs
    return paths, sizes
