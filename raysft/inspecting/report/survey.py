"""Read what the report needs from the shards themselves: figures that the manifest lacks, and some samples to show.

Only a bounded number of shards and packs is read, however large the store is.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from raysft.accounting.tally import bucket_width
from raysft.inspecting.groups import ShownGroup, shown_group
from raysft.inspecting.lookup import NumberedShard, numbered_shards, read_columns
from raysft.inspecting.masks import ShownTree, shown_trees
from raysft.inspecting.vocabulary import Vocabulary, load_vocabulary
from raysft.objectives import OBJECTIVES
from raysft.samples.scored.group_counts import answers_of
from raysft.store.reader import Store
from raysft.types import Pack, Side

FILL_BUCKETS = 50
_SURVEYED_SHARDS = 64
_SAMPLES_FROM_ONE_PACK = 3

_Element = TypeVar("_Element")


@dataclass(frozen=True)
class Survey:
    packs: int
    """How many packs were measured."""
    packs_by_fill: Counter[int]
    """The packs in each of `FILL_BUCKETS` buckets, which count from 1."""
    samples_by_trained_tokens: Counter[int]
    """The samples in each bucket of `bucket_width` tokens. These count from 1 too."""


class ShownRun(NamedTuple):
    """This is a stretch of a pack's tokens that is trained throughout, or not at all."""

    length: int
    is_trained: bool
    starts_tree: bool


@dataclass(frozen=True)
class ShownPack:
    """This is a pack with a few of its trees, or in a store of groups a few of its groups. A plain sample is a tree."""

    source: str
    side: Side
    pack_id: int
    runs: list[ShownRun]
    trees: list[ShownTree]
    groups: list[ShownGroup]

    @property
    def shown_count(self) -> int:
        return len(self.trees) + len(self.groups)


class _Portion(NamedTuple):
    """The packs of one source on one side."""

    source: str
    side: Side
    shards: list[NumberedShard]

    @property
    def packs(self) -> int:
        return sum(shard.packs for shard, _ in self.shards)


def evenly_spaced(elements: Sequence[_Element], most: int) -> list[_Element]:
    """Return at most this many of the elements, evenly spaced."""
    count = min(most, len(elements))
    return [elements[index * len(elements) // count] for index in range(count)]


def survey_store(store: Store) -> Survey:
    shards = evenly_spaced(store.manifest.shards, _SURVEYED_SHARDS)
    width = bucket_width(store.max_length)
    packs_by_fill = Counter[int]()
    samples_by_trained_tokens = Counter[int]()
    for table in read_columns(store, shards, ["run_length", "samples.list.element.targets"]):
        runs_by_pack = table["run_length"].combine_chunks()
        pack_tokens = _sum_each_list(runs_by_pack, runs_by_pack.flatten().to_numpy())
        packs_by_fill.update(_divide_rounding_up(pack_tokens * FILL_BUCKETS, store.pack_length))

        targets_by_sample = table["samples"].combine_chunks().flatten().field("targets")
        targets = targets_by_sample.flatten()
        target_lengths = targets.field("end").to_numpy() - targets.field("start").to_numpy()
        trained_tokens = _sum_each_list(targets_by_sample, target_lengths)
        samples_by_trained_tokens.update(_divide_rounding_up(trained_tokens, width))
    return Survey(sum(shard.packs for shard in shards), packs_by_fill, samples_by_trained_tokens)


def _sum_each_list(lists: pa.ListArray, numbers: np.ndarray) -> np.ndarray:
    """Return a sum for each list. `numbers` has one number for each element of all the lists."""
    running_sums = np.concatenate([[0], np.cumsum(numbers, dtype=np.int64)])
    list_ends = np.cumsum(lists.value_lengths().to_numpy())
    return np.diff(running_sums[list_ends], prepend=0)


def _divide_rounding_up(numbers: np.ndarray, divisor: int) -> list[int]:
    return list(((numbers + divisor - 1) // divisor).tolist())


def pick_packs(store: Store, most_samples: int) -> list[ShownPack]:
    """Pick up to this many trees or groups, shared evenly among the sources and sides. Every call picks the same."""
    portions = _portions(store)
    vocabulary = load_vocabulary(store.tokenizer_files())
    generator = np.random.default_rng(0)
    picks_by_portion: dict[tuple[str, Side], list[ShownPack]] = {}
    samples_left = most_samples
    # The smallest go first, and leave to the others what they cannot fill.
    for done, portion in enumerate(sorted(portions, key=lambda portion: portion.packs)):
        quota = math.ceil(samples_left / (len(portions) - done))
        picks = list(_pick_from(store, portion, quota, generator, vocabulary))
        samples_left -= sum(pick.shown_count for pick in picks)
        picks_by_portion[portion.source, portion.side] = picks
    return [pick for portion in portions for pick in picks_by_portion[portion.source, portion.side]]


def _portions(store: Store) -> list[_Portion]:
    portions = []
    sides: tuple[Side, ...] = ("train", "eval")
    for side in sides:
        shards_by_source = defaultdict(list)
        for numbered in numbered_shards(store, side):
            shards_by_source[numbered.shard.source].append(numbered)
        portions += [_Portion(source, side, shards) for source, shards in shards_by_source.items()]
    return portions


def _pick_from(
    store: Store, portion: _Portion, quota: int, generator: np.random.Generator, vocabulary: Vocabulary
) -> Iterator[ShownPack]:
    indices = generator.choice(portion.packs, min(quota, portion.packs), replace=False).tolist()
    for done, index in enumerate(indices):
        if not quota:
            return
        # Taking a few from each pack spares reading more packs. Where packs are few, each must give more.
        even_share = math.ceil(quota / (len(indices) - done))
        wanted = min(quota, max(_SAMPLES_FROM_ONE_PACK, even_share))
        pick = _shown_pack(store, portion, _pack_id(portion, index), wanted, vocabulary)
        quota -= pick.shown_count
        yield pick


def _pack_id(portion: _Portion, index: int) -> int:
    """Return the id of the pack that has this index among the portion's own."""
    for shard, first_pack_id in portion.shards:
        if index < shard.packs:
            return first_pack_id + index
        index -= shard.packs
    raise IndexError(index)


def _shown_pack(store: Store, portion: _Portion, pack_id: int, most: int, vocabulary: Vocabulary) -> ShownPack:
    pack = store.pack(pack_id, portion.side)
    groups = []
    if OBJECTIVES[store.objective].has_groups:
        samples = list(pack.samples())
        groups = [shown_group(group, samples, vocabulary) for group in evenly_spaced(answers_of(samples), most)]
    trees = []
    if not groups:
        trees = evenly_spaced(shown_trees(pack, vocabulary), most)
    return ShownPack(portion.source, portion.side, pack_id, _shown_runs(pack), trees, groups)


def _shown_runs(pack: Pack) -> list[ShownRun]:
    runs = zip(pack.run_length.tolist(), pack.run_weight.tolist(), pack.run_parent.tolist(), strict=True)
    return [ShownRun(length, is_trained=weight > 0, starts_tree=parent < 0) for length, weight, parent in runs]
