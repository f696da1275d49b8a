"""Which source each place in the stream draws from. All of it is integer arithmetic on sizes and weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from raysft.errors import UsageError

MixBy = Literal["packs", "tokens"]
_RESOLUTION = 1 << 30


@dataclass(frozen=True)
class SourceSize:
    name: str
    packs: int
    tokens: int
    trained_tokens: int
    weight: float | None = None
    repeat: int = 1
    """Its passes in an epoch, where no source has a positive weight."""


@dataclass(frozen=True)
class Draw:
    """What a run takes from one source. Tokens are estimated from the source's mean pack."""

    name: str
    packs: int
    tokens: int
    trained_tokens: int
    epochs: float


def reweigh(sources: Sequence[SourceSize], weights: Mapping[str, float]) -> list[SourceSize]:
    """The sources with some weights replaced. A source goes by its name, or by the last parts of its path."""
    changed = {}
    for name, weight in weights.items():
        found = [one.name for one in sources if one.name == name]
        found = found or [one.name for one in sources if one.name.endswith(f"/{name}")]
        if len(found) != 1:
            known = ", ".join(source.name for source in sources)
            raise UsageError(f"a weight is given for {name!r}, which is not one source of this store. It has: {known}.")
        if not 0 <= weight < math.inf:
            raise UsageError(f"the weight of {name} is {weight}. Give a positive number, or 0 to leave the source out.")
        changed[found[0]] = float(weight)
    return [replace(source, weight=changed.get(source.name, source.weight)) for source in sources]


def rates(sources: Sequence[SourceSize], by: MixBy = "packs") -> list[int]:
    """Whole numbers in the proportion in which the sources' packs are drawn."""
    if by not in ("packs", "tokens"):
        raise UsageError(f"mix_by is {by!r}. Weights are shares of 'packs' or of trained 'tokens'.")
    if not any(source.packs and source.weight != 0 for source in sources):
        raise UsageError("every source has weight 0 or no packs. Give a positive weight to one that has some.")
    if not any(source.weight for source in sources):
        return [source.packs * source.repeat if source.weight is None else 0 for source in sources]
    shares = [(1.0 if source.weight is None else source.weight) if source.packs else 0.0 for source in sources]
    shares = [share / max(shares) for share in shares]
    if by == "tokens":
        shares = [share * one.packs / max(one.trained_tokens, 1) for share, one in zip(shares, sources, strict=True)]
    total = math.fsum(shares)
    return [max(1, round(share / total * _RESOLUTION)) if share else 0 for share in shares]


def epoch_packs(sources: Sequence[SourceSize]) -> int:
    weighed = any(source.weight for source in sources)
    return sum(source.packs * (1 if weighed else source.repeat) for source in sources if source.weight != 0)


# The stream is dealt between two halves of the sources as a line is drawn on a grid, and so on within each half.
# Over any stretch, a source's count is then off by less than one pack for each halving.


def _to_first_half(rate: Sequence[int], position: int) -> tuple[int, int]:
    total = sum(rate)
    return divmod(position * sum(rate[: len(rate) // 2]) + total // 2, total)


def drawn_before(rate: Sequence[int], position: int) -> list[int]:
    """How many packs each source has given before a position of the stream."""
    if len(rate) == 1 or not position:
        return [position] * len(rate)
    half, (first, _) = len(rate) // 2, _to_first_half(rate, position)
    return drawn_before(rate[:half], first) + drawn_before(rate[half:], position - first)


def sources_at(rate: Sequence[int], position: int, count: int) -> NDArray[np.int64]:
    """The index of the source of each of `count` positions."""
    sources = np.zeros(count, np.int64)
    if len(rate) > 1 and count:
        half, (first, remainder) = len(rate) // 2, _to_first_half(rate, position)
        in_first = np.diff((remainder + np.arange(count + 1) * sum(rate[:half])) // sum(rate)) > 0
        taken = int(in_first.sum())
        sources[in_first] = sources_at(rate[:half], first, taken)
        sources[~in_first] = half + sources_at(rate[half:], position - first, count - taken)
    return sources


def steps_per_epoch(sources: Sequence[SourceSize], global_batch: int) -> int:
    return -(-epoch_packs(sources) // global_batch)


def position_of(step: int, epoch: int, global_batch: int) -> int:
    """The number of packs before a step, where an epoch has `epoch` packs and its last batch may be short."""
    epochs, within = divmod(step, -(-epoch // global_batch))
    return epochs * epoch + within * global_batch


def forecast(sources: Sequence[SourceSize], global_batch: int, steps: int, by: MixBy = "packs") -> list[Draw]:
    """What the first `steps` steps take from each source."""
    counts = drawn_before(rates(sources, by), position_of(steps, epoch_packs(sources), global_batch))
    draws = []
    for source, packs in zip(sources, counts, strict=True):
        epochs = packs / max(source.packs, 1)
        tokens, trained = round(source.tokens * epochs), round(source.trained_tokens * epochs)
        draws.append(Draw(source.name, packs, tokens, trained, epochs))
    return draws
