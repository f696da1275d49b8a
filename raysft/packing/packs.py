"""Samples to packs, in either layout."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from raysft.packing.bins import best_fit_decreasing, in_order
from raysft.packing.runs import lay_out
from raysft.packing.trees import MIN_SHARED_TOKENS, Bundles, grow_forests, grow_trees
from raysft.ragged import Objects, bounds_of, lengths_of, starts_of, sums_of
from raysft.samples.columns import NO_GROUP, SampleColumns
from raysft.types import Member, Pack, Sample


def flat_pack(samples: Sequence[Sample]) -> Pack:
    """Samples end to end, each a chain of runs. It is the slow twin of `lay_out` for flat packs."""
    lengths: list[int] = []
    weights: list[float] = []
    roots, members, ids = [], [], [sample.ids for sample in samples]
    for sample, length in zip(samples, map(len, ids), strict=True):
        roots.append(len(lengths))
        at = 0
        for start, end, weight in sample.targets:
            if start > at:
                lengths.append(start - at)
                weights.append(0.0)
            lengths.append(end - start)
            weights.append(weight)
            at = end
        if at < length:
            lengths.append(length - at)
            weights.append(0.0)
        members.append(Member.of(sample, len(lengths) - 1))
    parents = list(range(-1, len(lengths) - 1))
    for root in roots:
        parents[root] = -1
    runs = np.array(lengths, np.int32), np.array(parents, np.int32), np.array(weights, np.float32)
    return Pack(np.concatenate(ids), *runs, members)


def _bundles(samples: SampleColumns, capacity: int, layout: str, merge_records: bool, min_shared: int) -> Bundles:
    """What packing does not part: each loose sample or tree, and then each group or forest of groups."""
    loose = np.flatnonzero(samples.about.groups == NO_GROUP)
    grouped = np.flatnonzero(samples.about.groups != NO_GROUP)
    opens_group = np.diff(samples.record_numbers()[grouped], prepend=-1) != 0
    opens_group |= np.diff(samples.about.groups[grouped], prepend=NO_GROUP) != 0
    if layout == "flat":
        counts = np.diff(np.flatnonzero(np.append(opens_group, True)))
        return Bundles.unshared(np.append(loose, grouped), np.append(np.ones_like(loose), counts))
    trees = grow_trees(samples.select(loose), capacity, merge_records, min_shared)
    forests = grow_forests(samples.select(grouped), np.cumsum(opens_group), capacity)
    return Bundles(
        np.append(loose[trees.samples], grouped[forests.samples]),
        np.append(trees.shared, forests.shared),
        np.append(trees.counts, forests.counts),
    )


def plan_packs(
    samples: SampleColumns,
    capacity: int,
    layout: str = "flat",
    merge_records: bool = True,
    ordered: bool = False,
    most: int | None = None,
    min_shared: int = MIN_SHARED_TOKENS,
) -> Bundles:
    """Packs of at most `capacity` tokens. `ordered` keeps the records' order, at the cost of emptier packs.

    A group's samples come one after another, and must fit one pack. A pack has at `most` so many samples, trees
    or groups.
    """
    bundles = _bundles(samples, capacity, layout, merge_records and not ordered and not most, min_shared)
    sizes = bundles.sizes(samples.lengths)
    if most:  # none is so short that one more would fit
        sizes = np.maximum(sizes, capacity // (most + 1) + 1)
    if ordered:
        bins = in_order(sizes.tolist(), capacity)
    elif any(extras.images for _, extras in samples.extras):
        firsts = samples.about.extras[bundles.samples[starts_of(bundles.counts)]]
        bins = _bins_by_image(sizes.tolist(), firsts, capacity)
    else:
        bins = best_fit_decreasing(sizes.tolist(), capacity)
    binned = bundles.select(np.fromiter(chain.from_iterable(bins), np.int64))
    return binned._replace(counts=sums_of(binned.counts, lengths_of(bins)))


def _bins_by_image(sizes: list[int], firsts: Objects, capacity: int) -> list[list[int]]:
    """The items on one image are binned among themselves first, so that the vision tower gets it once for them all.

    `firsts` has the extras of each item's first sample.
    """
    on_image = defaultdict(list)
    for at, extras in enumerate(firsts):
        on_image[extras.images[0].image if extras and extras.images else at].append(at)
    bundles = [
        [items[at] for at in numbers]
        for items in on_image.values()
        for numbers in best_fit_decreasing([sizes[item] for item in items], capacity)
    ]
    bins = best_fit_decreasing([sum(sizes[item] for item in bundle) for bundle in bundles], capacity)
    return [[item for at in numbers for item in bundles[at]] for numbers in bins]


def pack_samples(
    samples: Sequence[Sample],
    capacity: int,
    layout: str = "flat",
    merge_records: bool = True,
    ordered: bool = False,
    most: int | None = None,
) -> list[Pack]:
    """The packs of `plan_packs`, as objects."""
    columns = SampleColumns.of(samples)
    return packs_of(samples, columns, plan_packs(columns, capacity, layout, merge_records, ordered, most))


def packs_of(samples: Sequence[Sample], columns: SampleColumns, packs: Bundles) -> list[Pack]:
    """A pack for each list of these samples, which `columns` also holds."""
    if not samples:
        return []
    laid = lay_out(columns, packs)  # its ids are Arrow's, and so cannot be written
    members = list(map(Member.of, [samples[at] for at in packs.samples.tolist()], laid.last_runs.tolist()))
    run_bounds = bounds_of(laid.run_counts)[1:-1]
    return list(
        map(
            Pack,
            np.split(laid.ids.copy(), bounds_of(laid.token_counts)[1:-1]),
            np.split(laid.run_lengths.astype(np.int32), run_bounds),
            np.split(laid.run_parents.astype(np.int32), run_bounds),
            np.split(laid.run_weights.astype(np.float32), run_bounds),
            [members[start:end] for start, end in pairwise(bounds_of(laid.sample_counts).tolist())],
        )
    )


def pack_merged(samples: Sequence[Sample], capacity: int) -> list[Pack]:
    """Packs of trees in which samples share every token that they can, whatever their records."""
    columns = SampleColumns.of(samples)
    return packs_of(samples, columns, plan_packs(columns, capacity, "tree", min_shared=1))
