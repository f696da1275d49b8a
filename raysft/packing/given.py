"""Packs of samples that a caller has in memory, such as an RL loop's rollouts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from raysft.errors import UsageError
from raysft.packing.packs import pack_merged, pack_samples
from raysft.types import Pack, Sample


def pack(samples: Sequence[Sample], pack_length: int, layout: Literal["tree", "flat"] = "tree") -> list[Pack]:
    """Packs of at most `pack_length` tokens, for a `Collator`. On trees, samples share the tokens that they begin with.

    Each sample keeps its place in the list, and its `values`: arrays by name, with a row for each trained token.

    Example:
        packs = raysft.pack(raysft.samples_from_ids([[5, 6], [5, 6]], [[7, 8], [9]]), 4096)
    """
    if layout not in ("tree", "flat"):
        raise UsageError(f"layout is {layout!r}. Use tree or flat.")
    for place, sample in enumerate(samples):
        _check(sample, place, pack_length, samples[0])
    placed = [replace(one, place=place, group=None, score=None, part=None) for place, one in enumerate(samples)]
    return pack_merged(placed, pack_length) if layout == "tree" else pack_samples(placed, pack_length)


def _check(sample: Sample, place: int, pack_length: int, first: Sample) -> None:
    if not sample.length:
        raise UsageError(f"samples[{place}] has no tokens. Leave it out.")
    if sample.length > pack_length:
        raise UsageError(f"samples[{place}] has {sample.length:,} tokens. Raise pack_length from {pack_length:,}.")
    done = 1
    for start, end, weight in sample.targets:
        if not (done <= start < end <= sample.length and weight > 0):
            raise UsageError(
                f"samples[{place}] has the target {start, end, weight}. Targets lie in order after the first token, "
                "and have weights above 0. Give advantages as `values`."
            )
        done = end
    if (sample.values or {}).keys() != (first.values or {}).keys():
        raise UsageError(f"samples[{place}] has values of other names than samples[0]. Give all the same.")
    for name, values in (sample.values or {}).items():
        if len(values) != sample.trained_tokens:
            raise UsageError(
                f"samples[{place}] has {len(values):,} values of {name!r} for {sample.trained_tokens:,} trained "
                "tokens. Give one for each."
            )
