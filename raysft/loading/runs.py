"""The runs of a table of packs, as arrays in which those of all the packs lie end to end."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysft.ragged import Indices, starts_of
from raysft.store.arrays import as_numpy, list_lengths, one_array


class Runs(NamedTuple):
    """`firsts` has the number of each pack's first run. The other arrays have an entry for each run."""

    firsts: Indices
    lengths: Indices
    parents: Indices
    """The number of its parent among all the runs, or -1."""
    weights: NDArray[np.float32]
    end_depths: Indices

    def sequence_starts(self) -> Indices:
        """Return the first run of each run's sequence, in which every run continues the one before it."""
        numbers = np.arange(len(self.parents))
        return np.maximum.accumulate(np.where(self.parents == numbers - 1, 0, numbers))


def runs_of(packs: pa.Table) -> Runs:
    length_lists = one_array(packs["run_length"])
    runs_per_pack = list_lengths(length_lists)
    firsts = starts_of(runs_per_pack)
    lengths = as_numpy(length_lists.flatten()).astype(np.int64)
    parents = as_numpy(one_array(packs["run_parent"]).flatten())
    parents = np.where(parents < 0, -1, parents + firsts.repeat(runs_per_pack))
    weights = as_numpy(one_array(packs["run_weight"]).flatten())
    return Runs(firsts, lengths, parents, weights, _end_depths(lengths, parents))


def _end_depths(run_lengths: Indices, run_parents: Indices) -> Indices:
    """Return the number of tokens from the root to the end of each run.

    This is pointer doubling: each round adds what the ancestor has summed so far, and jumps to the ancestor's ancestor.
    """
    # The extra last entry, which index -1 finds, is the parent of every root.
    ancestors = np.append(run_parents, -1)
    depths = np.append(run_lengths, 0)
    while (ancestors >= 0).any():
        depths = depths + depths[ancestors]
        ancestors = ancestors[ancestors]
    return depths[:-1]
