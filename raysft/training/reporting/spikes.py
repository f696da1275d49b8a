"""Finding the steps that spiked, among the events of a run. docs/training.md states the rule for users.

One bad record hardly moves the mean of a large step, so records are judged one by one. A step's event lists its
`suspects` for that, and the `medians` of its sources' records, from which the usual loss is taken. Steps that an
earlier release logged have no key about sources or records.
"""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from raysft.store.reader import Store

LEAST_EXCESS = 1.75
"""An outlier's loss is more than this above the usual one. Each of its tokens is then about 6 times less likely."""
MOST_OUTLIERS = 10
"""A step's `suspects` have room for this many."""

_CHANCE_TOKENS = 15
"""Half of the excess of a record with this many trained tokens is put down to chance."""
_GROUP_FACTOR = 4
"""A loss over groups must also be this many times the usual one, since IPO's has a far larger scale than DPO's."""
_NEIGHBOURS = 10
"""The usual loss is a median over this many steps on either side."""

# A small source may be all noise, so it has no usual loss of its own. Between these two numbers of samples, a source
# is small if it has under this share of the largest one's.
_ALWAYS_SMALL_BELOW = 20
_NEVER_SMALL_FROM = 200
_SMALL_SHARE = 0.1
_SMALL_SOURCE_ALLOWANCE = 1.0
"""This much of a record's excess is put down to its small source being harder than the others."""

_EARLIER_STEPS = 20
_LEAST_EARLIER_STEPS = 5
_JUMP_FACTOR = 1.5
_JUMP_MARGIN = 0.1
"""Without this, every ripple in a loss near 0 would be a jump."""
_RARE_SHARE = 0.1
"""A source is rare if it is in under this share of the steps."""

_Event = dict[str, Any]


class Spike(NamedTuple):
    step: int
    loss: float
    """The step's loss."""
    excess: float
    """How far its loss, or that of one of its records, lay above the usual one."""
    jumped_from: float | None
    """The median loss of the steps before it, if the loss of the whole step jumped."""
    records: list[dict[str, Any]]
    """Its outliers, the furthest first, or its worst records if it has none."""
    may_have_more: bool
    """Whether it has as many outliers as there is room for."""
    fingerprint: str
    """That of the store that the step read."""


class _Outlier(NamedTuple):
    excess: float
    step: int
    fingerprint: str
    record: dict[str, Any]


def discount(tokens: Any) -> Any:
    """Return the share of an excess that counts, for a mean over this many tokens. With 0, it is no such mean."""
    return np.where(tokens > 0, tokens / (tokens + _CHANCE_TOKENS), 1.0)


def find_spikes(events: Sequence[_Event], store: Store) -> list[Spike]:
    """Return the steps that spiked, in order."""
    steps = [event for event in events if "step" in event and event["loss"] is not None]
    all_outliers = _outliers(steps, store)
    outlier_counts = Counter(outlier.step for outlier in all_outliers)
    outliers_by_step = _each_record_once(all_outliers)
    jumps = _jumps(steps)
    spikes = []
    for event in steps:
        step = event["step"]
        outliers = outliers_by_step.get(step, [])[:MOST_OUTLIERS]
        excesses = [outlier.excess for outlier in outliers]
        if step in jumps:
            excesses.append(event["loss"] - jumps[step])
        if excesses:
            spike = Spike(
                step=step,
                loss=event["loss"],
                excess=max(excesses),
                jumped_from=jumps.get(step),
                records=[outlier.record for outlier in outliers] or event.get("worst", []),
                may_have_more=outlier_counts[step] >= MOST_OUTLIERS,
                fingerprint=event.get("fingerprint", store.fingerprint),
            )
            spikes.append(spike)
    return spikes


def _outliers(steps: Sequence[_Event], store: Store) -> list[_Outlier]:
    small_sources = _small_sources(store)
    usual_losses = _UsualLosses(steps, small_sources)
    outliers = []
    for event in steps:
        for record in event.get("suspects", ()):
            usual_loss = usual_losses.of(record["name"], event["step"])
            excess = _excess(record, usual_loss, is_of_small_source=record["name"] in small_sources)
            if excess > LEAST_EXCESS:
                outliers.append(_Outlier(excess, event["step"], event.get("fingerprint", store.fingerprint), record))
    return outliers


def _each_record_once(outliers: Sequence[_Outlier]) -> dict[int, list[_Outlier]]:
    """Return each step's outliers, the furthest first. A record that is one in several steps counts in one of them."""
    outliers_by_step = defaultdict(list)
    named_records = set()
    for outlier in sorted(outliers, key=lambda outlier: -outlier.excess):
        place = (outlier.fingerprint, outlier.record["source"], outlier.record["line"])
        if place not in named_records:
            named_records.add(place)
            outliers_by_step[outlier.step].append(outlier)
    return outliers_by_step


def _small_sources(store: Store) -> set[str]:
    samples: Counter[str] = Counter()
    for shard in store.shards():
        samples[shard.source] += shard.samples
    limit = np.clip(_SMALL_SHARE * max(samples.values()), _ALWAYS_SMALL_BELOW, _NEVER_SMALL_FROM)
    return {name for name, count in samples.items() if count < limit}


def _excess(record: dict[str, Any], usual_loss: float, *, is_of_small_source: bool) -> float:
    if not record["tokens"] and record["loss"] < _GROUP_FACTOR * usual_loss:
        return 0.0
    excess = record["loss"] - usual_loss
    if is_of_small_source:
        excess -= _SMALL_SOURCE_ALLOWANCE
    return float(excess * discount(record["tokens"]))


def _jumps(steps: Sequence[_Event]) -> dict[int, float]:
    """Return, for each step whose loss jumped, the median loss of the steps before it.

    The loss of one of its sources must have jumped too. Otherwise the step only drew more of a harder source. A rare
    source is no such excuse, so its loss is compared with those of the steps, and not with its own.
    """
    draws = Counter(name for event in steps for name in event.get("sources", ()))
    rare_sources = {name for name, count in draws.items() if count < _RARE_SHARE * len(steps)}
    jumps = {}
    earlier: deque[float] = deque(maxlen=_EARLIER_STEPS)
    earlier_by_source: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_EARLIER_STEPS))
    for event in steps:
        loss_by_source = event.get("sources", {"": event["loss"]})
        source_jumps = (
            _is_jump(earlier if name in rare_sources else earlier_by_source[name], loss)
            for name, loss in loss_by_source.items()
        )
        if _is_jump(earlier, event["loss"]) and any(source_jumps):
            jumps[event["step"]] = median_low(earlier)
        earlier.append(event["loss"])
        for name, loss in loss_by_source.items():
            earlier_by_source[name].append(loss)
    return jumps


def _is_jump(earlier: Sequence[float], loss: float) -> bool:
    """Compare with the second highest of the earlier losses, so that one spike does not hide the next."""
    if len(earlier) < _LEAST_EARLIER_STEPS:
        return False
    return loss > _JUMP_FACTOR * sorted(earlier)[-2] + _JUMP_MARGIN


class _Series:
    """A loss at each of some steps."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self.losses: list[float] = []

    def add(self, step: int, loss: float) -> None:
        self._steps.append(step)
        self.losses.append(loss)

    def usual_at(self, step: int) -> float:
        """Return the median around a step. It looks no further ahead than back, so it follows a loss that falls."""
        index = bisect_left(self._steps, step)
        if index == 0 and len(self.losses) >= 3:
            # One record may be all of the first step. So the next two say how high it can be: Tukey's end-point rule.
            first, second, third = self.losses[:3]
            return min(first, max(second, 3 * second - 2 * third))
        reach = min(_NEIGHBOURS, index)
        return median_low(self.losses[index - reach : index + reach + 1])


class _UsualLosses:
    """The loss of an ordinary record, by source and step."""

    def __init__(self, steps: Sequence[_Event], small_sources: set[str]) -> None:
        self._small_sources = small_sources
        self._overall = _Series()
        self._by_source: dict[str, _Series] = defaultdict(_Series)
        for event in steps:
            medians = event.get("medians")
            if not medians:
                continue
            of_large_sources = [median for name, median in medians.items() if name not in small_sources]
            self._overall.add(event["step"], median_low(of_large_sources or medians.values()))
            for name, median in medians.items():
                self._by_source[name].add(event["step"], median)

    def of(self, name: str, step: int) -> float:
        """Return that of the source, or that of all sources if it is higher or the source is small."""
        overall = self._overall.usual_at(step)
        if name in self._small_sources:
            return overall
        own = self._by_source[name]
        if len(own.losses) < 3:  # too few for a median, and one record may have set either
            return max(overall, min(own.losses))
        return max(overall, own.usual_at(step))
