"""The plan says which packs each step trains on. It is a pure function of the store, seed, weights and batch size.

It needs only the manifest, so a run can resume at any step, on any number of workers. A pack's id is its number among
all the packs of its side. A window is a range of consecutive steps whose packs are shuffled together and read at once.
`mixing.py` picks the source of each pack, and `shuffle.py` picks the pack within that source.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from raysft.errors import RaysftError, UsageError
from raysft.loading import mixing
from raysft.loading.mixing import MixBy, SourceSize
from raysft.loading.shuffle import SourceOrder
from raysft.ragged import Indices
from raysft.recipe.training import TrainOptions
from raysft.store.manifest import totals
from raysft.store.reader import Store
from raysft.types import Side

STATE_VERSION = 1
"""Raise this whenever the same settings would give other batches."""

WINDOW_GROUPS = 96
"""A window holds the packs of this many row groups: at most 25 M tokens, or 100 MB."""

_SETTING_NAMES = {
    "version": "version of raysft's order",
    "fingerprint": "store",
    "side": "side",
    "seed": "seed",
    "weights": "weights",
    "repeat": "`repeat`",
    "mix_by": "mix_by",
    "global_batch": "global batch",
}
"""The keys of a saved state that decide the order, and what a message calls each."""


class Plan:
    """The packs of every step. Steps count from 0 through any number of epochs, and an epoch's last may be short."""

    def __init__(
        self,
        store: Store,
        global_batch: int,
        *,
        seed: int | None = None,
        weights: Mapping[str, float] | None = None,
        mix_by: MixBy = "packs",
        side: Side = "train",
    ) -> None:
        if global_batch < 1:
            raise UsageError(f"the global batch is {global_batch}. It must be at least 1 pack.")
        if seed is None:
            seed = store.manifest.recipe.get("seed", 0)
        self.store = store
        self.global_batch = global_batch
        self.mix_by = mix_by
        self.side = side
        self.seed = int(seed)
        self.shards = store.shards(side)
        self.first_ids = [0, *accumulate(shard.packs for shard in self.shards)]
        """The id of each shard's first pack, and then the number of all packs."""
        if not self.first_ids[-1]:
            remedy = "Prepare it with --eval or --eval-fraction." if side == "eval" else "Lower --eval-fraction."
            raise RaysftError(f"the store has no {side} packs. {remedy}")

        stored_sources, self._orders = self._sizes_and_orders()
        self.sources = mixing.reweigh(stored_sources, weights or {})
        self._rates = mixing.rates(self.sources, mix_by)
        self.epoch_packs = mixing.epoch_packs(self.sources)
        self.steps_per_epoch = mixing.steps_per_epoch(self.sources, global_batch)

        # Each source ends a window inside a row group, which the next reads again: many sources need a longer window.
        window_groups = WINDOW_GROUPS * min(4, 1 + len(self.sources) // 16)
        self._window_steps = math.ceil(window_groups * store.manifest.group_packs / global_batch)

    @classmethod
    def of_run(cls, store: Store, global_batch: int, options: TrainOptions) -> "Plan":
        return cls(store, global_batch, seed=options.seed, weights=options.weights, mix_by=options.mix_by)

    def _sizes_and_orders(self) -> tuple[list[SourceSize], list[SourceOrder]]:
        """Return the size and the order of each source. Evaluation has no weights, repeats or shuffling."""
        manifest = self.store.manifest
        is_training = self.side == "train"
        shard_numbers_of: dict[str, list[int]] = {}
        for number, shard in enumerate(self.shards):
            shard_numbers_of.setdefault(shard.source, []).append(number)
        # A name may stand twice, for training and then for evaluation. The first one counts.
        info_of = {source.name: source for source in reversed(manifest.sources)}
        repeat_of = {}
        if is_training:
            for source in manifest.recipe.get("sources", ()):
                repeat_of[source.get("name", source["path"])] = source.get("repeat", 1)

        sizes = []
        orders = []
        for source_number, (name, shard_numbers) in enumerate(shard_numbers_of.items(), start=1):
            shards = [self.shards[number] for number in shard_numbers]
            counts = totals(shards)
            weight = info_of[name].weight if is_training else None
            repeat = repeat_of.get(name, 1)
            sizes.append(SourceSize(name, counts["packs"], counts["tokens"], counts["trained_tokens"], weight, repeat))

            shuffle_key = None
            if is_training and info_of[name].shuffle:
                # The key has no name in it, so that the same files give the same order wherever they lie.
                shuffle_key = f"{self.seed}/{source_number}"
            first_ids = [self.first_ids[number] for number in shard_numbers]
            orders.append(SourceOrder(first_ids, [shard.packs for shard in shards], manifest.group_packs, shuffle_key))
        return sizes, orders

    def packs(self, step: int) -> list[int]:
        """Return the pack ids of one step."""
        [ids] = self.steps(range(step, step + 1))
        return ids.tolist()

    def steps(self, steps: range) -> list[Indices]:
        """Return the pack ids of each of some consecutive steps."""
        ids_by_step = []
        next_step = steps.start
        while next_step < steps.stop:
            window = self._window(next_step)
            window_ids = self._window_ids(window)
            for step in range(next_step, min(steps.stop, window.stop)):
                start = (step - window.start) * self.global_batch
                ids_by_step.append(window_ids[start : start + self.global_batch])
            next_step = window.stop
        return ids_by_step

    def fetches(self, steps: range) -> Iterator[range]:
        """Cut the steps into ranges to read at once: a window, or as many epochs of a small store as fill one."""
        further_epochs = max(0, self._window_steps // self.steps_per_epoch - 1)
        start = steps.start
        while start < steps.stop:
            stop = self._window(start).stop + further_epochs * self.steps_per_epoch
            yield range(start, min(stop, steps.stop))
            start = stop

    def _window(self, step: int) -> range:
        """Return the steps of the window that holds this step.

        A window lies within one epoch. The epoch's last window also takes the steps that are left over, so that no
        window is too small to mix.
        """
        step_in_epoch = step % self.steps_per_epoch
        epoch_start = step - step_in_epoch
        windows_per_epoch = max(1, self.epoch_packs // (self._window_steps * self.global_batch))
        number = min(step_in_epoch // self._window_steps, windows_per_epoch - 1)
        start = epoch_start + number * self._window_steps
        if number == windows_per_epoch - 1:
            return range(start, epoch_start + self.steps_per_epoch)
        return range(start, start + self._window_steps)

    def _window_ids(self, window: range) -> Indices:
        """Return the pack ids of all the steps of a window, end to end."""
        start = mixing.position_of(window.start, self.epoch_packs, self.global_batch)
        stop = mixing.position_of(window.stop, self.epoch_packs, self.global_batch)
        source_starts = mixing.drawn_before(self._rates, start)
        source_stops = mixing.drawn_before(self._rates, stop)
        ids_by_source = [
            order.window(source_start, source_stop)
            for order, source_start, source_stop in zip(self._orders, source_starts, source_stops, strict=True)
        ]
        # A stable sort by source lists the window's positions in the order in which those ids lie.
        positions = np.argsort(mixing.sources_at(self._rates, start, stop - start), kind="stable")
        ids = np.empty(stop - start, np.int64)
        ids[positions] = np.concatenate(ids_by_source)
        return ids

    def state(self, step: int) -> dict[str, Any]:
        """Return all that is needed to resume at `step`, as plain JSON values."""
        state: dict[str, Any] = {}
        repeats = {source.name: source.repeat for source in self.sources if source.repeat > 1}
        if repeats:
            state["repeat"] = repeats
        return state | {
            "version": STATE_VERSION,
            "step": step,
            "fingerprint": self.store.fingerprint,
            "side": self.side,
            "seed": self.seed,
            "weights": {source.name: source.weight for source in self.sources if source.weight is not None},
            "mix_by": self.mix_by,
            "global_batch": self.global_batch,
        }

    def changes(self, state: Mapping[str, Any]) -> list[str]:
        """Return a phrase for each setting in which this plan differs from the one that saved `state`."""
        current = self.state(0)
        return [
            f"the {name} was {state.get(key)} and is now {current.get(key)}"
            for key, name in _SETTING_NAMES.items()
            if state.get(key) != current.get(key)
        ]
