"""Which of a store's packs an export holds, and in which files. It needs the manifest alone."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from raysft.errors import UsageError
from raysft.loading import mixing
from raysft.loading.plan import Plan
from raysft.ragged import Indices
from raysft.store.manifest import totals
from raysft.store.reader import Store
from raysft.types import Side

STRETCH_TOKENS = 1 << 21
"""Stored tokens that are shuffled and packed together. They bound a task's memory."""
_STRETCH_PACKS = 128
"""A stretch also fills at least this many new packs, since its last one may be nearly empty."""
_FILE_STRETCHES = 4
_MOST_FILES = 4_000
"""Past this, files grow. The Hub takes 10,000 in a folder."""
_MOST_EPOCHS = 20


class Mix(Plan):
    """The endless stream of packs that training draws from a side, read in stretches of any length."""

    def __init__(self, store: Store, side: Side, **order: Any) -> None:
        super().__init__(store, 1, side=side, **order)

    def steps(self, steps: range) -> list[Indices]:
        """The pack ids at these places. They are a window of their own, so they lie in few row groups."""
        return [self._ids(steps)]

    def drawn(self, packs: int) -> list[int]:
        """How many of the first `packs` packs each source gives."""
        return mixing.drawn_before(self._rates, packs)

    def whole(self) -> int:
        """The length of an epoch, or more where weights would leave a part of a large source to the next epoch."""

        def has_all(packs: int) -> bool:
            pairs = zip(self.drawn(packs), self.sources, strict=True)
            return all(drawn >= source.packs or source.weight == 0 for drawn, source in pairs)

        lengths = range(self.epoch_packs, _MOST_EPOCHS * self.epoch_packs)
        at = bisect_left(lengths, True, key=has_all)
        if at == len(lengths):
            raise UsageError(
                f"at these weights, the export would be over {_MOST_EPOCHS} times the store's size before it held "
                "every source whole. Give --steps and --global-batch for what you will train, or another --weight."
            )
        return lengths[at]

    def tokens(self, packs: int) -> int:
        """About how many stored tokens so many packs hold."""
        size = totals(self.shards)
        return packs * size["tokens"] // size["packs"]


@dataclass(frozen=True)
class Part:
    """One file of an export, which one task writes."""

    side: Side
    number: int
    stretches: list[range]
    """Places in the side's mix."""


def parts_of(mix: Mix, packs: int, pack_length: int) -> list[Part]:
    """The first `packs` packs of a mix, in files of about equal size."""
    stretch_tokens = max(STRETCH_TOKENS, _STRETCH_PACKS * pack_length)
    count = min(packs, -(-mix.tokens(packs) // stretch_tokens))
    stretches = _divided(packs, count)
    files = min(_MOST_FILES, -(-count // _FILE_STRETCHES))
    return [Part(mix.side, at, stretches[own.start : own.stop]) for at, own in enumerate(_divided(count, files))]


def _divided(total: int, count: int) -> list[range]:
    return [range(*ends) for ends in pairwise(total * at // count for at in range(count + 1))]
