"""Decide which of a store's packs an export holds, and in which files. This needs only the manifest.

The mix is the endless sequence of packs that training would draw from one side of the store. An export takes its
start, and cuts that into stretches, whose samples are shuffled and packed together. A file holds a few stretches.
"""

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
"""A stretch has about so many stored tokens, which bounds a task's memory."""
_STRETCH_PACKS = 128
"""A stretch also fills at least this many new packs, since its last one may be nearly empty."""
_FILE_STRETCHES = 4
_MOST_FILES = 4_000
"""Past this number, files grow instead. The Hub takes 10,000 in a folder."""
_MOST_EPOCHS = 20


class Mix(Plan):
    """This is a loader's plan with one pack in each step, so a range of steps is a range of the mix."""

    def __init__(self, store: Store, side: Side, **order: Any) -> None:
        super().__init__(store, 1, side=side, **order)

    def steps(self, steps: range) -> list[Indices]:
        """Return the pack ids of a stretch as one step. It is a shuffle window of its own, so it has few row groups."""
        return [self._window_ids(steps)]

    def packs_by_source(self, packs: int) -> list[int]:
        """Return how many of the first `packs` packs come from each source."""
        return mixing.drawn_before(self._rates, packs)

    def packs_to_cover_sources(self) -> int:
        """Return the length of an epoch, or more if the weights would leave part of a large source to the next one."""

        def covers_sources(packs: int) -> bool:
            for drawn, source in zip(self.packs_by_source(packs), self.sources, strict=True):
                if drawn < source.packs and source.weight != 0:
                    return False
            return True

        lengths = range(self.epoch_packs, _MOST_EPOCHS * self.epoch_packs)
        index = bisect_left(lengths, True, key=covers_sources)
        if index == len(lengths):
            raise UsageError(
                f"at these weights, the export would be over {_MOST_EPOCHS} times the store's size before it held "
                "every source whole. Give --steps and --global-batch for what you will train, or another --weight."
            )
        return lengths[index]

    def estimate_tokens(self, packs: int) -> int:
        """Return about how many stored tokens so many packs hold."""
        size = totals(self.shards)
        return packs * size["tokens"] // size["packs"]


@dataclass(frozen=True)
class ExportFile:
    """This is one data file of an export, which one task writes."""

    side: Side
    number: int
    stretches: list[range]


def plan_files(mix: Mix, packs: int, pack_length: int) -> list[ExportFile]:
    """Divide the first `packs` packs of a mix into files of about equal size."""
    stretch_tokens = max(STRETCH_TOKENS, _STRETCH_PACKS * pack_length)
    stretch_count = min(packs, -(-mix.estimate_tokens(packs) // stretch_tokens))
    stretches = _divide_evenly(packs, stretch_count)
    file_count = min(_MOST_FILES, -(-stretch_count // _FILE_STRETCHES))
    return [
        ExportFile(mix.side, number, stretches[indices.start : indices.stop])
        for number, indices in enumerate(_divide_evenly(stretch_count, file_count))
    ]


def _divide_evenly(total: int, count: int) -> list[range]:
    bounds = [total * index // count for index in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]
