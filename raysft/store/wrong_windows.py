"""Finding the stores in which an earlier raysft wrote wrong windows.

Before revision 8, a long chat of short messages could be cut by its estimated lengths. Its windows then lack tokens,
which shifts the other samples of their packs, or they hold the tokens of a later part of the chat.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from raysft.store.arrays import sizes_of
from raysft.store.manifest import Manifest, Shard
from raysft.store.shards import from_table
from raysft.types import Sample

_MENDED_IN = 8
_FEWEST_TURNS = 150
"""The markers of a shorter chat were too few to bring its estimate on."""
_FEWEST_ASTRAY = 20

ReadColumns = Callable[[Shard, Sequence[str] | None], pa.Table]
"""Gives some columns of a shard, or all of them."""


def has_wrong_windows(manifest: Manifest, read: ReadColumns) -> bool:
    if manifest.revision >= _MENDED_IN:
        return False
    total = manifest.statistics.get("total", {})
    if not total.get("notes", {}).get("windowed"):
        return False
    tokens = manifest.counts["tokens"]
    if manifest.recipe["layout"] == "flat" and total.get("counts", {}).get("flat_tokens", tokens) != tokens:
        return True
    if _trains_more_than_turns(manifest):
        return False
    suspects = (shard for shard in manifest.shards if _has_a_long_chat(read(shard, ["samples"])))
    return any(_has_targets_astray(read(shard, None), manifest.tokenizer.stop_ids) for shard in suspects)


def _trains_more_than_turns(manifest: Manifest) -> bool:
    recipe = manifest.recipe
    train_on = [recipe.get("train_on"), *(source.get("train_on") for source in recipe["sources"])]
    return "all" in train_on or bool(recipe.get("concat_docs"))


def _has_a_long_chat(packs: pa.Table) -> bool:
    samples = packs["samples"].combine_chunks().flatten()
    turns = Counter[int]()
    for line, count in zip(samples.field("line").to_pylist(), sizes_of(samples.field("targets")).tolist(), strict=True):
        turns[line] += count
    return max(turns.values(), default=0) >= _FEWEST_TURNS


def _has_targets_astray(packs: pa.Table, stop_ids: list[int]) -> bool:
    astray = Counter[tuple[str, int]]()
    for pack in from_table(packs):
        for sample in pack.samples():
            astray[sample.source, sample.line] += _targets_astray(sample, stop_ids)
    return max(astray.values(), default=0) >= _FEWEST_ASTRAY


def _targets_astray(sample: Sample, stop_ids: list[int]) -> int:
    """How many of its targets lie in a turn whose stop token ends no target."""
    turn_ends = np.flatnonzero(np.isin(sample.ids, stop_ids)) + 1
    if len(turn_ends) < 2:  # it is no chat, or its turns end with no token
        return 0
    ends = np.array([end for _, end, _ in sample.targets])
    own_turn_ends = np.append(turn_ends, -1)[np.searchsorted(turn_ends, ends)]
    return int(np.count_nonzero(~np.isin(own_turn_ends, ends)))
