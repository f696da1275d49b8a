"""The search for a source's `take`, which keeps the records with the lowest draws among those that are still in.

A record's draw is a seeded hash, and the cut is the first record that is not taken. No task holds all the draws. One
stage counts them in buckets by their top bits, a second fetches the one bucket in which the cut falls, and a third
drops the records from the cut on.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.cluster.executor import Executor
from raysft.curation.words import HashArray, scramble
from raysft.preparing.searches.shares import DropFiles, Shares
from raysft.ragged import Indices
from raysft.types import Omission

_BUCKET_BITS = 12
_BUCKETS = 1 << _BUCKET_BITS
_NOT_TAKEN = Omission("not_taken", "`take` did not pick it.")


class _Rank(NamedTuple):
    """Records are taken in this order. Equal draws go by the order of the input."""

    draw: int
    split: int
    number: int


class _CutPosition(NamedTuple):
    bucket: int
    index_in_bucket: int


class _SplitDraws(NamedTuple):
    """The records of a split that are still in."""

    source: str
    split: int
    numbers: NDArray[np.int32]
    draws: HashArray


class _FetchStage(NamedTuple):
    shares: Shares
    positions: dict[str, _CutPosition]
    """By the name of each source that loses records."""


class _DropStage(NamedTuple):
    shares: Shares
    cuts: dict[str, _Rank]
    """By the name of each source that loses records."""


def find_not_taken(shares: Shares, executor: Executor) -> list[DropFiles]:
    label = "records to be picked"
    counts = {source.name: np.zeros(_BUCKETS, np.int64) for source in shares.job.recipe.all_sources}
    for counts_of_share in executor.map(_count_draws, shares, shares.all, label):
        for name, bucket_sizes in counts_of_share.items():
            counts[name] += bucket_sizes

    positions = {}
    for source in shares.job.recipe.all_sources:
        position = _locate_cut(source.take, counts[source.name])
        if position is not None:
            positions[source.name] = position
    if not positions:
        return []

    ranks: defaultdict[str, list[_Rank]] = defaultdict(list)
    for ranks_of_share in executor.map(_fetch_cut_buckets, _FetchStage(shares, positions), shares.all, label):
        for name, bucket in ranks_of_share.items():
            ranks[name] += bucket
    cuts = {name: sorted(ranks[name])[position.index_in_bucket] for name, position in positions.items()}

    return executor.map(_drop_from_cuts, _DropStage(shares, cuts), shares.all, label)


def _locate_cut(take: int | float | None, bucket_sizes: Indices) -> _CutPosition | None:
    """Return where the first record that is not taken lies, or None if all are taken."""
    total = int(bucket_sizes.sum())
    if isinstance(take, float):
        take = max(1, round(take * total))
    if not take or take >= total:
        return None
    bucket = int(np.searchsorted(np.cumsum(bucket_sizes), take, "right"))
    return _CutPosition(bucket, take - int(bucket_sizes[:bucket].sum()))


def _read_draws(shares: Shares, share: int) -> Iterator[_SplitDraws]:
    """Yield the draws of each of the share's splits whose source has a `take`."""
    recipe = shares.job.recipe
    sources_with_take = {source.name for source in recipe.all_sources if source.take}
    splits = [split for split in shares.splits_in(share) if shares.splits[split].source in sources_with_take]
    for split, keys, is_kept in shares.read_keyed_splits(splits):
        kept = keys[is_kept]
        # The line is part of the draw, so that the copies of a record are not all taken or all left.
        draws = scramble(scramble(kept["high"] ^ np.uint64(recipe.seed)) + kept["line"].astype(np.uint64))
        yield _SplitDraws(shares.splits[split].source, split, kept["number"], draws)


def _buckets_of(draws: HashArray) -> Indices:
    return (draws >> np.uint64(64 - _BUCKET_BITS)).astype(np.int64)


def _count_draws(shares: Shares, share: int) -> dict[str, Indices]:
    """Return the size of each bucket, by source."""
    counts: defaultdict[str, Indices] = defaultdict(lambda: np.zeros(_BUCKETS, np.int64))
    for source, _, _, draws in _read_draws(shares, share):
        counts[source] += np.bincount(_buckets_of(draws), minlength=_BUCKETS)
    return dict(counts)


def _fetch_cut_buckets(stage: _FetchStage, share: int) -> dict[str, list[_Rank]]:
    """Return, by source, the records in the bucket that holds its cut."""
    ranks = defaultdict(list)
    for source, split, numbers, draws in _read_draws(stage.shares, share):
        if source in stage.positions:
            for index in np.flatnonzero(_buckets_of(draws) == stage.positions[source].bucket):
                ranks[source].append(_Rank(int(draws[index]), split, int(numbers[index])))
    return dict(ranks)


def _drop_from_cuts(stage: _DropStage, share: int) -> DropFiles:
    drops = {}
    for source, split, numbers, draws in _read_draws(stage.shares, share):
        if source not in stage.cuts:
            continue
        cut = stage.cuts[source]
        is_dropped = draws > np.uint64(cut.draw)
        for index in np.flatnonzero(draws == np.uint64(cut.draw)):
            is_dropped[index] = _Rank(cut.draw, split, int(numbers[index])) >= cut
        drops[split] = dict.fromkeys(numbers[is_dropped].tolist(), _NOT_TAKEN)
    return stage.shares.write_drops(drops)
