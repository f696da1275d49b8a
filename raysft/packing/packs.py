"""Samples to packs, in either layout."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from raysft.packing.bins import best_fit_decreasing, in_order
from raysft.packing.trees import Tree, grow_trees, tree_pack
from raysft.types import Member, Pack, Sample

MIN_SHARED_TOKENS = 64
"""Different records merge when they share this much: more than a template's header, less than a real system prompt."""


def flat_pack(samples: Sequence[Sample]) -> Pack:
    """Samples end to end, each a chain of runs."""
    lengths: list[int] = []
    weights: list[float] = []
    roots, members = [], []
    for sample in samples:
        roots.append(len(lengths))
        at = 0
        for start, end, weight in sample.targets:
            if start > at:
                lengths.append(start - at)
                weights.append(0.0)
            lengths.append(end - start)
            weights.append(weight)
            at = end
        if at < len(sample.ids):
            lengths.append(len(sample.ids) - at)
            weights.append(0.0)
        members.append(Member(len(lengths) - 1, sample.targets, sample.source, sample.line, sample.fields))
    parents = list(range(-1, len(lengths) - 1))
    for root in roots:
        parents[root] = -1
    ids = np.concatenate([sample.ids for sample in samples])
    return Pack(ids, np.array(lengths, np.int32), np.array(parents, np.int32), np.array(weights, np.float32), members)


def trees_of(samples: Sequence[Sample], capacity: int, merge_records: bool) -> list[Tree]:
    """The token trees of samples that come record by record."""
    if merge_records:
        return grow_trees(samples, capacity, MIN_SHARED_TOKENS)
    records = groupby(samples, key=lambda sample: (sample.source, sample.line))
    return [tree for _, record in records for tree in grow_trees(list(record), capacity)]


def pack_samples(
    samples: Sequence[Sample], capacity: int, layout: str = "flat", merge_records: bool = True, ordered: bool = False
) -> list[Pack]:
    """Packs of at most `capacity` tokens. `ordered` keeps the records' order, at the cost of emptier packs."""
    plan = in_order if ordered else best_fit_decreasing
    if layout == "flat":
        bins = plan([len(sample.ids) for sample in samples], capacity)
        return [flat_pack([samples[item] for item in items]) for items in bins]
    trees = trees_of(samples, capacity, merge_records and not ordered)
    return [tree_pack([trees[item] for item in items]) for items in plan([tree.size for tree in trees], capacity)]
