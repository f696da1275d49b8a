"""The samples of a split, from the batches that made them to their shards."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from raysft.accounting.tally import Tally, bucket_width
from raysft.objectives import OBJECTIVES
from raysft.packing.packs import plan_packs
from raysft.packing.runs import lay_out
from raysft.packing.trees import grow_trees
from raysft.ragged import Flags, Indices
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.samples.columns import NO_GROUP, SampleBuffer, SampleColumns
from raysft.samples.length.overflow import concatenate
from raysft.samples.scored.group_counts import count_groups
from raysft.samples.scored.mismatches import add_mismatches
from raysft.store.shards import to_table
from raysft.types import Sample, Side

_SHARD_TOKENS = 12_000_000
"""Samples are packed once this many tokens wait. It bounds memory where a template multiplies a split's tokens."""
_TREE_ESTIMATE_SAMPLES = 500


class Sharder:
    """Samples wait here until there are enough. `write` gets each shard's side and packs."""

    def __init__(
        self,
        recipe: Recipe,
        source: Source,
        random: np.random.Generator,
        tally: Tally,
        write: Callable[[Side, pa.Table], None],
    ) -> None:
        self._recipe = recipe
        self._source = source
        self._random = random
        self._tally = tally
        self._write = write
        self._buffer: SampleBuffer | None = None
        self._places: list[Indices] = []
        self._held_out: list[Flags] = []
        self._documents: dict[Side, list[Sample]] = {"train": [], "eval": []}
        self._tokens = 0

    def add(self, samples: SampleColumns, places: Indices, is_held_out: Flags) -> None:
        """`places` has the place in the split of each sample's record. Samples are packed in that order."""
        if len(samples):
            self._buffer = self._buffer or SampleBuffer(2 * _SHARD_TOKENS)
            self._buffer.add(samples)
            self._places.append(places)
            self._held_out.append(is_held_out)
            self._tokens += int(samples.lengths.sum())

    def add_documents(self, documents: list[Sample], is_held_out: bool) -> None:
        """These are joined end to end, and then cut."""
        self._documents["eval" if is_held_out else "train"] += documents
        self._tokens += sum(document.length for document in documents)

    def is_full(self) -> bool:
        return self._tokens > _SHARD_TOKENS

    def flush(self) -> None:
        for side, documents in self._documents.items():
            if documents:
                windows = SampleColumns.of(concatenate(documents, self._recipe.max_length))
                last = np.full(len(windows), np.iinfo(np.int64).max)
                self.add(windows, last, np.full(len(windows), side == "eval"))
                documents.clear()
        self._tokens = 0
        if self._buffer is None:
            return
        samples = self._buffer.samples()
        order = np.argsort(np.concatenate(self._places), kind="stable")
        is_held_out = np.concatenate(self._held_out)[order]
        self._buffer, self._places, self._held_out = None, [], []
        self._pack_side(samples.select(order[~is_held_out]), "train")
        self._pack_side(samples.select(order[is_held_out]), "eval")

    def _pack_side(self, samples: SampleColumns, side: Side) -> None:
        if not len(samples):
            return
        objective = OBJECTIVES[self._recipe.objective]
        if objective.has_groups:
            self._tally.groups.update(count_groups(samples, side))
        if objective.has_labels:
            add_mismatches(samples, self._random)
        for some in _by_shard(samples, self._recipe.layout):
            self._pack(some, side)

    def _pack(self, samples: SampleColumns, side: Side) -> None:
        recipe, shuffles = self._recipe, self._source.shuffle
        packs = plan_packs(
            samples, recipe.pack_tokens, recipe.layout, recipe.merge_records, not shuffles, recipe.pack_samples
        )
        if shuffles:  # best fit leaves them sorted by length
            packs = packs.select(self._random.permutation(len(packs.counts)))
        laid_out = lay_out(samples, packs)
        self._measure(samples, len(laid_out.ids))
        self._write(side, to_table(laid_out))

    def _measure(self, samples: SampleColumns, stored_tokens: int) -> None:
        tally, recipe = self._tally, self._recipe
        width = bucket_width(recipe.max_length)
        for bucket, count in enumerate(np.bincount(-(-samples.lengths // width)).tolist()):
            if count:
                tally.lengths[str(bucket * width)] += count
        tally.counts["weighted"] += int(np.count_nonzero(samples.targets.weights.astype(np.float32) != 1))
        tally.sample_fields.update([name for _, extras in samples.extras for name in extras.fields or ()])
        flat_tokens = int(samples.lengths.sum())
        tree_tokens = stored_tokens
        if recipe.layout == "flat":
            some = samples.select(np.arange(min(len(samples), _TREE_ESTIMATE_SAMPLES)))
            merged = grow_trees(some, recipe.pack_tokens, recipe.merge_records).sizes(some.lengths).sum()
            tree_tokens = round(flat_tokens * int(merged) / int(some.lengths.sum()))
        tally.counts.update(flat_tokens=flat_tokens, tree_tokens=tree_tokens)


def _by_shard(samples: SampleColumns, layout: str) -> Iterator[SampleColumns]:
    """The samples, in several parts if flat packs would unfold their shared tokens to more than two shards' worth."""
    ends = np.cumsum(samples.lengths)
    if layout != "flat" or ends[-1] <= 2 * _SHARD_TOKENS:
        yield samples
        return
    groups = samples.about.groups
    may_end = np.flatnonzero((groups == NO_GROUP) | (np.diff(groups, append=NO_GROUP) != 0))
    start = 0
    while start < len(samples):
        full = np.searchsorted(ends[may_end], ends[start] - samples.lengths[start] + _SHARD_TOKENS)
        end = may_end[min(full, len(may_end) - 1)] + 1
        yield samples.select(np.arange(start, end))
        start = end
