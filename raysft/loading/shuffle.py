"""The order of one source's packs: row groups in a new order on each pass, and packs shuffled within a window."""

from collections.abc import Sequence

import numpy as np
import xxhash

from raysft.ragged import Indices


def permutation(count: int, *key: object) -> Indices:
    """A permutation that depends on the key alone. numpy's generators may change between its versions; this cannot."""
    values = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    values += np.uint64(xxhash.xxh3_64_intdigest("/".join(map(str, key)).encode(errors="replace")))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64, which has no collisions
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(values ^ (values >> np.uint64(31)))


def _ranges(starts: Indices, sizes: Indices, step: int = 1) -> Indices:
    """For each start, `size` numbers from it on."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes) * step, sizes) + np.arange(sizes.sum()) * step


class SourceOrder:
    """An endless sequence of a source's pack ids, in which each pass holds every pack once."""

    def __init__(self, first_ids: Sequence[int], packs: Sequence[int], group: int, key: str | None) -> None:
        """`first_ids` and `packs` describe the source's shards. With no `key` the order is the stored one."""
        firsts, counts = np.array(first_ids, np.int64), np.array(packs, np.int64)
        groups = -(-counts // group)
        self._starts = _ranges(firsts, groups, group)
        self._sizes = np.minimum(group, np.repeat(firsts + counts, groups) - self._starts)
        self._packs, self._key = int(counts.sum()), key
        self._latest: tuple[int, Indices, Indices] | None = None

    def window(self, start: int, stop: int) -> Indices:
        """The ids at these places of the sequence. They lie in few row groups, and are shuffled among themselves."""
        pieces = [np.empty(0, np.int64)]
        while start < stop:
            lap, low = divmod(start, self._packs)
            high = min(self._packs, low + stop - start)
            ids = self._by_group(lap, low, high)
            pieces.append(ids if self._key is None else ids[permutation(len(ids), self._key, "packs", start)])
            start += high - low
        return np.concatenate(pieces)

    def _by_group(self, lap: int, low: int, high: int) -> Indices:
        latest = self._latest
        if latest is None or latest[0] != lap:
            count = len(self._sizes)
            order = np.arange(count) if self._key is None else permutation(count, self._key, "groups", lap)
            latest = self._latest = (lap, order, np.cumsum(self._sizes[order]))
        _, order, ends = latest
        first, last = np.searchsorted(ends, [low, high - 1], "right")
        groups = order[first : last + 1]
        skipped = low - (ends[first] - self._sizes[groups[0]])
        return _ranges(self._starts[groups], self._sizes[groups])[skipped : skipped + high - low]
