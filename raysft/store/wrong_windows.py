"""Finding the stores in which an earlier raysft wrote wrong windows.

Before revision 8, a long chat of short messages could be cut by its estimated lengths. Its windows then lack tokens,
which shifts the other samples of their packs, or they all hold the tokens of one later part of the chat.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from raysft.store.arrays import sizes_of
from raysft.store.manifest import Manifest, Shard
from raysft.store.shards import from_table
from raysft.types import Ids

_MENDED_IN = 8
_FEWEST_TURNS = 150
"""The markers of a shorter chat were too few to bring its estimate on."""
_FEWEST_ASTRAY = 20
_REPEATS = 10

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
    spared = _sources_trained_whole(manifest)
    for shard in manifest.shards:
        if shard.source in spared or not _has_a_long_chat(read(shard, ["samples"])):
            continue
        if _has_targets_astray(read(shard, None), manifest.tokenizer.stop_ids):
            return True
    return False


def _sources_trained_whole(manifest: Manifest) -> set[str]:
    """Their windows were never cut by estimates, and their targets run over the ends of turns."""
    recipe = manifest.recipe
    sources = zip(manifest.sources, [*recipe["sources"], *recipe["eval"]], strict=True)
    return {info.name for info, source in sources if (source.get("train_on") or recipe.get("train_on")) == "all"}


def _has_a_long_chat(packs: pa.Table) -> bool:
    samples = packs["samples"].combine_chunks().flatten()
    turns = Counter[int]()
    for line, count in zip(samples.field("line").to_pylist(), sizes_of(samples.field("targets")).tolist(), strict=True):
        turns[line] += count
    return max(turns.values(), default=0) >= _FEWEST_TURNS


def _has_targets_astray(packs: pa.Table, stop_ids: list[int]) -> bool:
    """A right target ends with a stop token, unless its message is trained in part."""
    unclosed: defaultdict[tuple[str, int], list[Ids]] = defaultdict(list)
    for pack in from_table(packs):
        for sample in pack.samples():
            is_stop = np.isin(sample.ids, stop_ids)
            if np.count_nonzero(is_stop) > 1:  # else it is no chat, or its turns end with no token
                targets = [sample.ids[start:end] for start, end, _ in sample.targets if not is_stop[end - 1]]
                unclosed[sample.source, sample.line] += targets
    return any(_are_astray(targets, stop_ids) for targets in unclosed.values())


def _are_astray(targets: list[Ids], stop_ids: list[int]) -> bool:
    """Whether a record's unclosed targets run over the ends of turns, or are the same few again and again."""
    if len(targets) < _FEWEST_ASTRAY:
        return False
    running_over = sum(bool(np.isin(target, stop_ids).any()) for target in targets)
    distinct = {target.tobytes() for target in targets}
    return running_over >= _FEWEST_ASTRAY or len(distinct) * _REPEATS <= len(targets)
