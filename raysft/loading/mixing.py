"""Training draws an endless stream of packs. Mixing decides which source each position of that stream draws from.

A source's rate is a whole number, in proportion to how often its packs are drawn. All else is integer arithmetic on
the rates, so any position can be worked out without those before it. `plan.py` and the reports call this.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from raysft.errors import UsageError

MixBy = Literal["packs", "tokens"]
_RATE_TOTAL = 1 << 30
"""Rates that are made from weights add up to about this."""


@dataclass(frozen=True)
class SourceSize:
    name: str
    packs: int
    tokens: int
    trained_tokens: int
    weight: float | None = None
    repeat: int = 1
    """How often an epoch goes through the source. This counts only where no source has a positive weight."""


@dataclass(frozen=True)
class Draw:
    """What a run takes from one source. The tokens are estimated from the source's mean pack."""

    name: str
    packs: int
    tokens: int
    trained_tokens: int
    epochs: float


def reweigh(sources: Sequence[SourceSize], weights: Mapping[str, float]) -> list[SourceSize]:
    """Return the sources with some weights replaced. A key is a source's name, or the last parts of its path."""
    names = [source.name for source in sources]
    new_weights = {}
    for key, weight in weights.items():
        matches = [name for name in names if name == key]
        if not matches:
            matches = [name for name in names if name.endswith(f"/{key}")]
        if len(matches) != 1:
            known = ", ".join(names)
            raise UsageError(f"a weight is given for {key!r}, which is not one source of this store. It has: {known}.")
        if not 0 <= weight < math.inf:
            raise UsageError(f"the weight of {key} is {weight}. Give a positive number, or 0 to leave the source out.")
        new_weights[matches[0]] = float(weight)
    return [replace(source, weight=new_weights.get(source.name, source.weight)) for source in sources]


def rates(sources: Sequence[SourceSize], by: MixBy = "packs") -> list[int]:
    """Return the rate of each source."""
    if by not in ("packs", "tokens"):
        raise UsageError(f"mix_by is {by!r}. Weights are shares of 'packs' or of trained 'tokens'.")
    if not any(source.packs and source.weight != 0 for source in sources):
        raise UsageError("every source has weight 0 or no packs. Give a positive weight to one that has some.")
    if not is_weighted(sources):
        return [source.packs * source.repeat if source.weight is None else 0 for source in sources]

    weights = [_weight_in_mix(source) for source in sources]
    largest = max(weights)
    shares = []
    for source, weight in zip(sources, weights, strict=True):
        share = weight / largest
        if by == "tokens":
            share = share * source.packs / max(source.trained_tokens, 1)
        shares.append(share)
    total = math.fsum(shares)
    return [max(1, round(share / total * _RATE_TOTAL)) if share else 0 for share in shares]


def is_weighted(sources: Sequence[SourceSize]) -> bool:
    """Return whether any source has a positive weight. A weight of 0 only leaves its source out."""
    return any(source.weight for source in sources)


def _weight_in_mix(source: SourceSize) -> float:
    if not source.packs:
        return 0.0
    if source.weight is None:
        return 1.0
    return source.weight


def epoch_packs(sources: Sequence[SourceSize]) -> int:
    """Return the number of packs in an epoch."""
    included = [source for source in sources if source.weight != 0]
    if is_weighted(sources):
        return sum(source.packs for source in included)
    return sum(source.packs * source.repeat for source in included)


def steps_per_epoch(sources: Sequence[SourceSize], global_batch: int) -> int:
    return math.ceil(epoch_packs(sources) / global_batch)


def position_of(step: int, packs_per_epoch: int, global_batch: int) -> int:
    """Return the number of packs before a step. The last step of each epoch may be short."""
    epochs, step_in_epoch = divmod(step, math.ceil(packs_per_epoch / global_batch))
    return epochs * packs_per_epoch + step_in_epoch * global_batch


# The sources are cut into two halves, and the stream goes to the one or the other as evenly as Bresenham's algorithm
# draws a line on a grid. Each half then divides its own stream in the same way. Over any stretch of the stream, a
# source's count is off by less than one pack for each halving.


def _first_half_count(source_rates: Sequence[int], position: int) -> tuple[int, int]:
    """Return how many packs before a position come from the first half of the sources, and the division's remainder."""
    total_rate = sum(source_rates)
    first_half_rate = sum(source_rates[: len(source_rates) // 2])
    return divmod(position * first_half_rate + total_rate // 2, total_rate)


def drawn_before(source_rates: Sequence[int], position: int) -> list[int]:
    """Return how many packs each source has given before a position of the stream."""
    if position == 0:
        return [0] * len(source_rates)
    if len(source_rates) == 1:
        return [position]
    half = len(source_rates) // 2
    from_first, _ = _first_half_count(source_rates, position)
    return drawn_before(source_rates[:half], from_first) + drawn_before(source_rates[half:], position - from_first)


def sources_at(source_rates: Sequence[int], position: int, count: int) -> NDArray[np.int64]:
    """Return the index of the source of each of `count` positions, from `position` on."""
    sources = np.zeros(count, np.int64)
    if len(source_rates) <= 1 or count == 0:
        return sources
    half = len(source_rates) // 2
    from_first, remainder = _first_half_count(source_rates, position)
    # A position draws from the first half wherever that half's count goes up.
    running_count = (remainder + np.arange(count + 1) * sum(source_rates[:half])) // sum(source_rates)
    is_first_half = np.diff(running_count) > 0
    in_first = int(is_first_half.sum())
    sources[is_first_half] = sources_at(source_rates[:half], from_first, in_first)
    sources[~is_first_half] = half + sources_at(source_rates[half:], position - from_first, count - in_first)
    return sources


def forecast(sources: Sequence[SourceSize], global_batch: int, steps: int, by: MixBy = "packs") -> list[Draw]:
    """Return what the first `steps` steps take from each source."""
    packs_drawn = drawn_before(rates(sources, by), position_of(steps, epoch_packs(sources), global_batch))
    draws = []
    for source, packs in zip(sources, packs_drawn, strict=True):
        epochs = packs / max(source.packs, 1)
        tokens = round(source.tokens * epochs)
        trained_tokens = round(source.trained_tokens * epochs)
        draws.append(Draw(source.name, packs, tokens, trained_tokens, epochs))
    return draws
