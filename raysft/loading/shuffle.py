"""The order of one source's packs, which `plan.py` mixes with that of the other sources.

A pass goes through all the source's packs once. Each pass puts the row groups in a new order, and the packs are then
shuffled within each window, the stretch that is read at once. So the order is well mixed, and reading stays cheap.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from raysft.ragged import Indices


def permutation(count: int, *key: object) -> Indices:
    """Return a permutation that depends on the key alone. numpy's own generators may change between its versions."""
    seed = xxhash.xxh3_64_intdigest("/".join(map(str, key)).encode(errors="replace"))
    # This is SplitMix64. It has no collisions, so the sort has no ties to break.
    hashes = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    hashes += np.uint64(seed)
    hashes = (hashes ^ (hashes >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ (hashes >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(hashes ^ (hashes >> np.uint64(31)))


def _joined_ranges(starts: Indices, counts: Indices, step: int = 1) -> Indices:
    """Return ranges end to end. Range i has `counts[i]` numbers, which begin at `starts[i]` and lie `step` apart."""
    offsets = np.cumsum(counts) - counts
    return np.repeat(starts - offsets * step, counts) + np.arange(counts.sum()) * step


class _Pass(NamedTuple):
    number: int
    groups: Indices
    """The row groups, in the order of this pass."""
    ends: Indices
    """The number of packs up to the end of each of them."""


class SourceOrder:
    """An endless sequence of a source's pack ids, in which each pass holds every pack once.

    `first_ids` and `shard_packs` have the first pack id and the number of packs of each of the source's shards.
    With no `shuffle_key`, the packs keep their stored order.
    """

    def __init__(
        self, first_ids: Sequence[int], shard_packs: Sequence[int], group_packs: int, shuffle_key: str | None
    ) -> None:
        shard_starts = np.array(first_ids, np.int64)
        shard_sizes = np.array(shard_packs, np.int64)
        groups_per_shard = (shard_sizes + group_packs - 1) // group_packs
        self._group_starts = _joined_ranges(shard_starts, groups_per_shard, step=group_packs)
        # A shard's last row group may be short.
        left_in_shard = np.repeat(shard_starts + shard_sizes, groups_per_shard) - self._group_starts
        self._group_sizes = np.minimum(group_packs, left_in_shard)
        self._packs = int(shard_sizes.sum())
        self._shuffle_key = shuffle_key
        self._cached_pass: _Pass | None = None

    def window(self, start: int, stop: int) -> Indices:
        """Return the ids from `start` to `stop` of the sequence. They lie in few row groups, and are shuffled."""
        pieces = [np.empty(0, np.int64)]
        while start < stop:
            pass_number, start_in_pass = divmod(start, self._packs)
            count = min(stop - start, self._packs - start_in_pass)
            ids = self._unshuffled_ids(self._pass(pass_number), start_in_pass, count)
            if self._shuffle_key is not None:
                ids = ids[permutation(len(ids), self._shuffle_key, "packs", start)]
            pieces.append(ids)
            start += count
        return np.concatenate(pieces)

    def _pass(self, number: int) -> _Pass:
        cached = self._cached_pass  # read once, since another thread may replace it
        if cached is not None and cached.number == number:
            return cached
        if self._shuffle_key is None:
            groups = np.arange(len(self._group_sizes))
        else:
            groups = permutation(len(self._group_sizes), self._shuffle_key, "groups", number)
        new_pass = _Pass(number, groups, np.cumsum(self._group_sizes[groups]))
        self._cached_pass = new_pass
        return new_pass

    def _unshuffled_ids(self, current: _Pass, start: int, count: int) -> Indices:
        """Return `count` ids of a pass from `start` on, row group by row group."""
        first, last = np.searchsorted(current.ends, [start, start + count - 1], "right")
        groups = current.groups[first : last + 1]
        ids = _joined_ranges(self._group_starts[groups], self._group_sizes[groups])
        before_first_group = current.ends[first] - self._group_sizes[groups[0]]
        skipped = start - before_first_group
        return ids[skipped : skipped + count]
