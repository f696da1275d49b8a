"""Refuse the stores in which an earlier raysft wrote wrong windows. A window is a piece of a chat that was too long.

Before revision 8, a long chat of short messages could be cut by its estimated lengths. Its windows then lack tokens,
which shifts the other samples of their packs, or they all hold the tokens of one later part of the chat. Both faults
leave targets that are misplaced: they do not end with a stop token, as a right target does.
"""

from collections import Counter, defaultdict
from typing import Protocol

import numpy as np
import pyarrow as pa

from raysft import files
from raysft.errors import RaysftError
from raysft.store.arrays import list_lengths
from raysft.store.manifest import Manifest, Shard
from raysft.store.shards import from_table
from raysft.types import Ids

_FIRST_RIGHT_REVISION = 8
_FEWEST_TURNS = 150
"""A shorter chat had too few turn markers for its lengths to be estimated."""
_FEWEST_MISPLACED = 20
_FEWEST_REPEATS = 10


class ShardReader(Protocol):
    def __call__(self, store: str, shard: Shard, *, columns: list[str] | None = None) -> pa.Table: ...


def refuse_wrong_windows(store: str, manifest: Manifest, read_shard: ShardReader) -> None:
    """Raise if the store has wrong windows. Only an older store that has windows is read to find out."""
    try:
        is_wrong = _has_wrong_windows(store, manifest, read_shard)
    except RaysftError:  # a damaged shard is named when it is used, and `verify` must be able to open the store
        return
    if is_wrong:
        raise RaysftError(
            f"{files.redact(store)} has packs with missing or wrong tokens, which an earlier raysft wrote for a "
            "long chat of short messages. Repeat its `raysft prepare` command with --overwrite, and train again."
        )


def _has_wrong_windows(store: str, manifest: Manifest, read_shard: ShardReader) -> bool:
    if manifest.revision >= _FIRST_RIGHT_REVISION:
        return False
    tally = manifest.statistics.get("total", {})
    if not tally.get("notes", {}).get("windowed"):
        return False

    stored_tokens = manifest.counts["tokens"]
    if manifest.recipe["layout"] == "flat":
        sample_tokens = tally.get("counts", {}).get("flat_tokens", stored_tokens)
        if sample_tokens != stored_tokens:
            return True

    # The windows of these sources were never cut by estimates, and their right targets run over the ends of turns.
    exempt_sources = _sources_trained_on_all(manifest)
    for shard in manifest.shards:
        if shard.source in exempt_sources or not _has_long_chat(read_shard(store, shard, columns=["samples"])):
            continue
        if _has_misplaced_targets(read_shard(store, shard), manifest.tokenizer.stop_ids):
            return True
    return False


def _sources_trained_on_all(manifest: Manifest) -> set[str]:
    recipe = manifest.recipe
    names = set()
    for info, source in zip(manifest.sources, [*recipe["sources"], *recipe["eval"]], strict=True):
        train_on = source.get("train_on") or recipe.get("train_on")
        if train_on == "all":
            names.add(info.name)
    return names


def _has_long_chat(packs: pa.Table) -> bool:
    samples = packs["samples"].combine_chunks().flatten()
    lines = samples.field("line").to_pylist()
    target_counts = list_lengths(samples.field("targets")).tolist()
    turns_by_line = Counter[int]()
    for line, count in zip(lines, target_counts, strict=True):
        turns_by_line[line] += count
    return max(turns_by_line.values(), default=0) >= _FEWEST_TURNS


def _has_misplaced_targets(packs: pa.Table, stop_ids: list[int]) -> bool:
    unclosed_by_record: defaultdict[tuple[str, int], list[Ids]] = defaultdict(list)
    for pack in from_table(packs):
        for sample in pack.samples():
            is_stop = np.isin(sample.ids, stop_ids)
            if np.count_nonzero(is_stop) <= 1:  # it is not a chat, or its turns end with no token
                continue
            for start, end, _ in sample.targets:
                if not is_stop[end - 1]:
                    unclosed_by_record[sample.source, sample.line].append(sample.ids[start:end])
    return any(_are_misplaced(targets, stop_ids) for targets in unclosed_by_record.values())


def _are_misplaced(unclosed_targets: list[Ids], stop_ids: list[int]) -> bool:
    """Return whether a record's targets that end with no stop token are misplaced.

    A message that is trained only in part has such targets too. Misplaced ones run over the ends of turns, or are the
    same few again and again.
    """
    if len(unclosed_targets) < _FEWEST_MISPLACED:
        return False
    running_over = [target for target in unclosed_targets if np.isin(target, stop_ids).any()]
    distinct = {target.tobytes() for target in unclosed_targets}
    return len(running_over) >= _FEWEST_MISPLACED or len(distinct) * _FEWEST_REPEATS <= len(unclosed_targets)
