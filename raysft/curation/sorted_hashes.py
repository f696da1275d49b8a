"""Grouping and joining on sorted arrays of hashes, for the searches for leaks, shared text and duplicates."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from raysft.curation.words import HashArray
from raysft.ragged import Flags, Indices

_FILTER_SIZE = 1 << 24


def opens_group(ordered: NDArray) -> Flags:
    """Return whether each value differs from the one before it. The first always does."""
    opens = np.ones(len(ordered), bool)
    opens[1:] = ordered[1:] != ordered[:-1]
    return opens


class SortedHashes:
    """A table of hashes in ascending order, in which many others are looked up at once."""

    def __init__(self, hashes: HashArray) -> None:
        self.hashes = np.ascontiguousarray(hashes)

    def find(self, wanted: HashArray) -> tuple[Indices, Indices]:
        """Return the indices of the wanted hashes that are in the table, and the first row that holds each."""
        likely = np.flatnonzero(self._filter.take(_low_bits(wanted)))
        rows = np.searchsorted(self.hashes, wanted[likely])
        is_present = self.hashes.take(rows, mode="clip") == wanted[likely]
        return likely[is_present], rows[is_present]

    @cached_property
    def _filter(self) -> Flags:
        """Whether any hash in the table has these low bits. This saves the binary search for most absent hashes."""
        flags = np.zeros(_FILTER_SIZE, bool)
        flags[_low_bits(self.hashes)] = True
        return flags


def _low_bits(hashes: HashArray) -> Indices:
    return (hashes & np.uint64(_FILTER_SIZE - 1)).view(np.int64)
