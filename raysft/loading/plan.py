"""The packs of every step, as a pure function of store, seed, weights and batch size. It needs the manifest alone."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from raysft.errors import RaysftError, UsageError
from raysft.loading import mixing
from raysft.loading.mixing import MixBy, SourceSize
from raysft.loading.shuffle import SourceOrder
from raysft.ragged import Indices
from raysft.store.manifest import totals
from raysft.store.reader import Store
from raysft.types import Side

STATE_VERSION = 1
"""Changes whenever the same settings would give other batches."""

WINDOW_GROUPS = 96
"""Row groups that are read and shuffled together: at most 25 M tokens, or 100 MB."""

_STATE_NAMES = {
    "version": "version of raysft's order",
    "fingerprint": "store",
    "side": "side",
    "seed": "seed",
    "weights": "weights",
    "repeat": "`repeat`",
    "mix_by": "mix_by",
    "global_batch": "global batch",
}


class Plan:
    """Steps count from 0, and go on through any number of epochs. An epoch's last step may be short."""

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
        self.store, self.global_batch, self.mix_by, self.side = store, global_batch, mix_by, side
        self.seed = int(store.manifest.recipe.get("seed", 0) if seed is None else seed)
        self.shards = store.shards(side)
        self.first_ids = [0, *accumulate(shard.packs for shard in self.shards)]
        if not self.first_ids[-1]:
            remedy = "Prepare it with --eval or --eval-fraction." if side == "eval" else "Lower --eval-fraction."
            raise RaysftError(f"the store has no {side} packs. {remedy}")
        places: dict[str, list[int]] = {}
        for at, shard in enumerate(self.shards):
            places.setdefault(shard.source, []).append(at)
        described = {source.name: source for source in reversed(store.manifest.sources)}
        given = store.manifest.recipe.get("sources", ()) if side == "train" else ()
        repeats = {source.get("name", source["path"]): source.get("repeat", 1) for source in given}
        sources, self._orders = [], []
        for name, held in places.items():
            size = totals(self.shards[at] for at in held)
            weight = described[name].weight if side == "train" else None
            counts = size["packs"], size["tokens"], size["trained_tokens"]
            sources.append(SourceSize(name, *counts, weight, repeats.get(name, 1)))
            # Not keyed by name: the same files give the same order wherever they lie.
            key = f"{self.seed}/{len(sources)}" if side == "train" and described[name].shuffle else None
            firsts, packs = [self.first_ids[at] for at in held], [self.shards[at].packs for at in held]
            self._orders.append(SourceOrder(firsts, packs, store.manifest.group_packs, key))
        self.sources = mixing.reweigh(sources, weights or {})
        self._rates = mixing.rates(self.sources, mix_by)
        self.epoch_packs = mixing.epoch_packs(self.sources)
        self.steps_per_epoch = mixing.steps_per_epoch(self.sources, global_batch)
        # Each source ends a window inside a row group, which the next reads again: many sources need a longer window.
        window = WINDOW_GROUPS * min(4, 1 + len(sources) // 16) * store.manifest.group_packs
        self._window_steps = -(-window // global_batch)

    def packs(self, step: int) -> list[int]:
        """The ids of the packs of a step."""
        return list(self.steps(range(step, step + 1))[0].tolist())

    def steps(self, steps: range) -> list[Indices]:
        """The pack ids of each of some consecutive steps."""
        found: list[Indices] = []
        while (step := steps.start + len(found)) < steps.stop:
            window = self._window(step)
            ids, size = self._ids(window), self.global_batch
            wanted = range(step - window.start, min(steps.stop, window.stop) - window.start)
            found += [ids[at * size : (at + 1) * size] for at in wanted]
        return found

    def fetches(self, steps: range) -> Iterator[range]:
        """The steps in stretches to read at once: a window, or as many epochs of a small store as fill one."""
        start = steps.start
        while start < steps.stop:
            stop = self._window(start).stop
            stop += max(0, self._window_steps // self.steps_per_epoch - 1) * self.steps_per_epoch
            yield range(start, min(stop, steps.stop))
            start = stop

    def _window(self, step: int) -> range:
        """Windows hold whole steps of one epoch. The last takes the remainder too, so that none is too small to mix."""
        within = step % self.steps_per_epoch
        last = max(0, self.epoch_packs // (self._window_steps * self.global_batch) - 1)
        index = min(within // self._window_steps, last)
        stop = self.steps_per_epoch if index == last else (index + 1) * self._window_steps
        return range(step - within + index * self._window_steps, step - within + stop)

    def _ids(self, window: range) -> Indices:
        start, stop = (
            mixing.position_of(at, self.epoch_packs, self.global_batch) for at in (window.start, window.stop)
        )
        before, after = mixing.drawn_before(self._rates, start), mixing.drawn_before(self._rates, stop)
        drawn = [order.window(low, high) for order, low, high in zip(self._orders, before, after, strict=True)]
        ids = np.empty(stop - start, np.int64)
        ids[np.argsort(mixing.sources_at(self._rates, start, stop - start), kind="stable")] = np.concatenate(drawn)
        return ids

    def state(self, step: int) -> dict[str, Any]:
        """All that is needed to go on at `step`, as plain JSON values."""
        repeats = {source.name: source.repeat for source in self.sources if source.repeat > 1}
        return {
            **({"repeat": repeats} if repeats else {}),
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
        """How this plan differs from the one that a state was saved with."""
        now = self.state(0)
        differing = [key for key in _STATE_NAMES if state.get(key) != now.get(key)]
        return [f"the {_STATE_NAMES[key]} was {state.get(key)} and is now {now.get(key)}" for key in differing]
