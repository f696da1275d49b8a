"""Deciding which samples go into which pack, in the flat layout or on trees.

`plan_packs` first makes bundles of the samples that must stay together, and then puts the bundles into bins. `prepare`
hands its plan to `runs.lay_out` and writes the arrays. The other functions here give `Pack` objects to callers that
hold `Sample` objects.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from raysft.packing.bins import best_fit_decreasing, next_fit
from raysft.packing.runs import lay_out
from raysft.packing.trees import MIN_SHARED_TOKENS, Bundles, grow_forests, grow_trees
from raysft.ragged import Objects, bounds_of, changes_in, lengths_of, sizes_of, starts_of, sums_of
from raysft.samples.columns import NO_GROUP, SampleColumns
from raysft.types import Image, Member, Pack, Sample


def plan_packs(
    samples: SampleColumns,
    capacity: int,
    layout: str = "flat",
    merge_records: bool = True,
    ordered: bool = False,
    most: int | None = None,
    min_shared: int = MIN_SHARED_TOKENS,
) -> Bundles:
    """Return the samples of each pack, with at most `capacity` tokens to a pack.

    A group's samples must come one after another, and must fit one pack. `ordered` keeps the records' order, at the
    cost of emptier packs. `most` limits how many samples, trees or groups a pack holds. `merge_records` lets samples of
    different records form a tree, if they begin with the same `min_shared` tokens.
    """
    if ordered or most:
        merge_records = False
    bundles = _bundle(samples, capacity, layout, merge_records, min_shared)
    sizes = bundles.sizes(samples.lengths)
    if most:  # each counts as so large that `most + 1` cannot fit
        sizes = np.maximum(sizes, capacity // (most + 1) + 1)

    if ordered:
        bins = next_fit(sizes.tolist(), capacity)
    elif samples.has_images:
        first_samples = bundles.samples[starts_of(bundles.counts)]
        bins = _bin_by_image(sizes.tolist(), samples.about.extras[first_samples], capacity)
    else:
        bins = best_fit_decreasing(sizes.tolist(), capacity)

    in_bin_order = bundles.select(np.fromiter(chain.from_iterable(bins), np.int64))
    return in_bin_order._replace(counts=sums_of(in_bin_order.counts, lengths_of(bins)))


def _bundle(samples: SampleColumns, capacity: int, layout: str, merge_records: bool, min_shared: int) -> Bundles:
    """Return what must stay in one pack: each ungrouped sample or tree, and then each group or forest of groups."""
    ungrouped = np.flatnonzero(samples.about.groups == NO_GROUP)
    grouped = np.flatnonzero(samples.about.groups != NO_GROUP)
    opens_group = changes_in(samples.record_numbers()[grouped]) | changes_in(samples.about.groups[grouped])
    if layout == "flat":
        counts = np.append(np.ones_like(ungrouped), sizes_of(opens_group))
        return Bundles.unshared(np.append(ungrouped, grouped), counts)
    trees = grow_trees(samples.select(ungrouped), capacity, merge_records, min_shared)
    forests = grow_forests(samples.select(grouped), np.cumsum(opens_group), capacity)
    return Bundles(
        samples=np.append(ungrouped[trees.samples], grouped[forests.samples]),
        shared=np.append(trees.shared, forests.shared),
        counts=np.append(trees.counts, forests.counts),
    )


def _bin_by_image(sizes: list[int], first_extras: Objects, capacity: int) -> list[list[int]]:
    """Bin the bundles that show one image among themselves first, so that the vision tower gets it once for them all.

    `first_extras` holds the `Extras` of each bundle's first sample.
    """
    bundles_by_image: dict[Image | int, list[int]] = defaultdict(list)
    for bundle, extras in enumerate(first_extras):
        if extras and extras.images:
            bundles_by_image[extras.images[0].image].append(bundle)
        else:
            bundles_by_image[bundle].append(bundle)

    clusters = []  # each is a list of bundles that show one image and fit one pack
    for bundles in bundles_by_image.values():
        for indices in best_fit_decreasing([sizes[bundle] for bundle in bundles], capacity):
            clusters.append([bundles[index] for index in indices])
    cluster_sizes = [sum(sizes[bundle] for bundle in cluster) for cluster in clusters]

    bins = []
    for indices in best_fit_decreasing(cluster_sizes, capacity):
        bins.append([bundle for index in indices for bundle in clusters[index]])
    return bins


def pack_samples(
    samples: Sequence[Sample],
    capacity: int,
    layout: str = "flat",
    merge_records: bool = True,
    ordered: bool = False,
    most: int | None = None,
) -> list[Pack]:
    """Return the packs of `plan_packs` as objects."""
    columns = SampleColumns.of(samples)
    plan = plan_packs(columns, capacity, layout, merge_records=merge_records, ordered=ordered, most=most)
    return packs_of(samples, columns, plan)


def pack_merged(samples: Sequence[Sample], capacity: int) -> list[Pack]:
    """Return packs of trees in which samples share every token that they can, whatever their records."""
    columns = SampleColumns.of(samples)
    return packs_of(samples, columns, plan_packs(columns, capacity, "tree", min_shared=1))


def packs_of(samples: Sequence[Sample], columns: SampleColumns, packs: Bundles) -> list[Pack]:
    """Return a `Pack` for each bundle of these samples. `columns` holds the same samples."""
    if not samples:
        return []
    laid_out = lay_out(columns, packs)
    in_pack_order = [samples[number] for number in packs.samples.tolist()]
    members = list(map(Member.of, in_pack_order, laid_out.last_runs.tolist()))

    writable_ids = laid_out.ids.copy()  # Arrow's memory is read-only
    run_bounds = bounds_of(laid_out.run_counts)[1:-1]
    ids = np.split(writable_ids, bounds_of(laid_out.token_counts)[1:-1])
    run_lengths = np.split(laid_out.run_lengths.astype(np.int32), run_bounds)
    run_parents = np.split(laid_out.run_parents.astype(np.int32), run_bounds)
    run_weights = np.split(laid_out.run_weights.astype(np.float32), run_bounds)
    members_by_pack = [members[start:end] for start, end in pairwise(bounds_of(laid_out.sample_counts).tolist())]
    return list(map(Pack, ids, run_lengths, run_parents, run_weights, members_by_pack))


def flat_pack(samples: Sequence[Sample]) -> Pack:
    """Return one pack of these samples end to end. This is the slow twin of `lay_out` for flat packs."""
    ids = [sample.ids for sample in samples]
    run_lengths: list[int] = []
    run_weights: list[float] = []
    root_runs = []
    members = []
    for sample, length in zip(samples, map(len, ids), strict=True):
        root_runs.append(len(run_lengths))
        position = 0
        for start, end, weight in sample.targets:
            if start > position:
                run_lengths.append(start - position)
                run_weights.append(0.0)
            run_lengths.append(end - start)
            run_weights.append(weight)
            position = end
        if position < length:
            run_lengths.append(length - position)
            run_weights.append(0.0)
        members.append(Member.of(sample, len(run_lengths) - 1))

    run_parents = list(range(-1, len(run_lengths) - 1))
    for run in root_runs:
        run_parents[run] = -1
    return Pack(
        ids=np.concatenate(ids),
        run_length=np.array(run_lengths, np.int32),
        run_parent=np.array(run_parents, np.int32),
        run_weight=np.array(run_weights, np.float32),
        members=members,
    )
