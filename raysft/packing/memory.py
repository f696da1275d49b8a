"""`raysft.pack`, which checks and packs samples that a caller has in memory, such as an RL loop's rollouts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from raysft.errors import UsageError
from raysft.packing.packs import pack_merged, pack_samples
from raysft.types import Pack, Sample


def pack(samples: Sequence[Sample], pack_length: int, layout: Literal["tree", "flat"] = "tree") -> list[Pack]:
    """Return packs of at most `pack_length` tokens, for a `Collator`. On trees, a common prefix is stored once.

    Each sample keeps its place in the list, and its `values`: arrays by name, with a row for each trained token.

    Example:
        packs = raysft.pack(raysft.samples_from_ids([[5, 6], [5, 6]], [[7, 8], [9]]), 4096)
    """
    if layout not in ("tree", "flat"):
        raise UsageError(f"layout is {layout!r}. Use tree or flat.")
    ungrouped = []
    for place, sample in enumerate(samples):
        _check_tokens(sample, place, pack_length)
        _check_values(sample, place, samples[0])
        ungrouped.append(replace(sample, place=place, group=None, score=None, part=None))
    if layout == "tree":
        return pack_merged(ungrouped, pack_length)
    return pack_samples(ungrouped, pack_length)


def _check_tokens(sample: Sample, place: int, pack_length: int) -> None:
    length = sample.length
    if not length:
        raise UsageError(f"samples[{place}] has no tokens. Leave it out.")
    if length > pack_length:
        raise UsageError(f"samples[{place}] has {length:,} tokens. Raise pack_length from {pack_length:,}.")
    earliest_start = 1
    for start, end, weight in sample.targets:
        if not (earliest_start <= start < end <= length and weight > 0):
            raise UsageError(
                f"samples[{place}] has the target {start, end, weight}. Targets lie in order after the first token, "
                "and have weights above 0. Give advantages as `values`."
            )
        earliest_start = end


def _check_values(sample: Sample, place: int, first_sample: Sample) -> None:
    values_by_name = sample.values or {}
    if values_by_name.keys() != (first_sample.values or {}).keys():
        raise UsageError(f"samples[{place}] has values of other names than samples[0]. Give all the same.")
    for name, values in values_by_name.items():
        if len(values) != sample.trained_tokens:
            raise UsageError(
                f"samples[{place}] has {len(values):,} values of {name!r} for {sample.trained_tokens:,} trained "
                "tokens. Give one for each."
            )
