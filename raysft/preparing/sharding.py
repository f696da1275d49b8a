"""Collecting a split's samples from batch after batch, and packing them into shards.

Packing fills packs better the more samples it sees, so samples wait until there are enough for a shard, or the split
ends. The train and the eval samples are packed apart.
"""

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
"""`is_full` is true once this many tokens wait. It bounds memory where a template multiplies a split's tokens."""
_TREE_ESTIMATE_SAMPLES = 500
_AFTER_ALL_RECORDS = np.iinfo(np.int64).max


class Sharder:
    """Samples wait here until `flush`, which calls `write` with the side and the packs of each shard."""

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
        self._is_held_out: list[Flags] = []
        self._documents: dict[Side, list[Sample]] = {"train": [], "eval": []}
        self._waiting_tokens = 0

    def add(self, samples: SampleColumns, places: Indices, is_held_out: Flags) -> None:
        """Add samples. `places` has the index in the split of each one's record, and they are packed in that order."""
        if not len(samples):
            return
        if self._buffer is None:
            self._buffer = SampleBuffer(2 * _SHARD_TOKENS)
        self._buffer.add(samples)
        self._places.append(places)
        self._is_held_out.append(is_held_out)
        self._waiting_tokens += int(samples.lengths.sum())

    def add_documents(self, documents: list[Sample], is_held_out: bool) -> None:
        """Add documents that `concat_docs` is to join end to end, and then cut."""
        side: Side = "eval" if is_held_out else "train"
        self._documents[side] += documents
        self._waiting_tokens += sum(document.length for document in documents)

    def is_full(self) -> bool:
        return self._waiting_tokens > _SHARD_TOKENS

    def flush(self) -> None:
        """Pack and write all that waits."""
        self._join_documents()
        self._waiting_tokens = 0
        if self._buffer is None:
            return
        samples = self._buffer.samples()
        order = np.argsort(np.concatenate(self._places), kind="stable")
        is_held_out = np.concatenate(self._is_held_out)[order]
        self._buffer = None
        self._places = []
        self._is_held_out = []
        self._pack_side(samples.select(order[~is_held_out]), "train")
        self._pack_side(samples.select(order[is_held_out]), "eval")

    def _join_documents(self) -> None:
        for side, documents in self._documents.items():
            if documents:
                segments = SampleColumns.of(concatenate(documents, self._recipe.max_length))
                places = np.full(len(segments), _AFTER_ALL_RECORDS)
                self.add(segments, places, is_held_out=np.full(len(segments), side == "eval"))
                documents.clear()

    def _pack_side(self, samples: SampleColumns, side: Side) -> None:
        if not len(samples):
            return
        objective = OBJECTIVES[self._recipe.objective]
        if objective.has_groups:
            self._tally.groups.update(count_groups(samples, side))
        if objective.has_labels:
            add_mismatches(samples, self._random)  # other records' answers, for KTO's baseline
        for shard_samples in _divide_into_shards(samples, self._recipe.layout):
            self._pack_shard(shard_samples, side)

    def _pack_shard(self, samples: SampleColumns, side: Side) -> None:
        recipe = self._recipe
        packs = plan_packs(
            samples,
            recipe.pack_tokens,
            recipe.layout,
            merge_records=recipe.merge_records,
            ordered=not self._source.shuffle,
            most=recipe.pack_samples,
        )
        if self._source.shuffle:  # best fit leaves the packs sorted by length
            packs = packs.select(self._random.permutation(len(packs.counts)))
        laid_out = lay_out(samples, packs)
        self._count(samples, stored_tokens=len(laid_out.ids))
        self._write(side, to_table(laid_out))

    def _count(self, samples: SampleColumns, stored_tokens: int) -> None:
        """Add a shard's lengths, weights and fields to the tally, and its tokens in either layout."""
        tally = self._tally
        width = bucket_width(self._recipe.max_length)
        buckets = (samples.lengths + width - 1) // width
        for bucket, count in enumerate(np.bincount(buckets).tolist()):
            if count:
                tally.lengths[str(bucket * width)] += count
        tally.counts["weighted"] += int(np.count_nonzero(samples.targets.weights.astype(np.float32) != 1))
        tally.sample_fields.update([name for _, extras in samples.extras for name in extras.fields or ()])

        flat_tokens = int(samples.lengths.sum())
        tree_tokens = stored_tokens
        if self._recipe.layout == "flat":
            tree_tokens = self._estimate_tree_tokens(samples, flat_tokens)
        tally.counts.update(flat_tokens=flat_tokens, tree_tokens=tree_tokens)

    def _estimate_tree_tokens(self, samples: SampleColumns, flat_tokens: int) -> int:
        """Estimate how many tokens trees would store, from what they save on the first samples."""
        first_samples = samples.select(np.arange(min(len(samples), _TREE_ESTIMATE_SAMPLES)))
        trees = grow_trees(first_samples, self._recipe.pack_tokens, self._recipe.merge_records)
        merged_tokens = int(trees.sizes(first_samples.lengths).sum())
        return round(flat_tokens * merged_tokens / int(first_samples.lengths.sum()))


def _divide_into_shards(samples: SampleColumns, layout: str) -> Iterator[SampleColumns]:
    """Yield the samples whole, unless flat packs would unfold their shared tokens to more than two shards' worth."""
    token_ends = np.cumsum(samples.lengths)
    if layout != "flat" or token_ends[-1] <= 2 * _SHARD_TOKENS:
        yield samples
        return
    groups = samples.about.groups
    closes_group = np.diff(groups, append=NO_GROUP) != 0
    possible_lasts = np.flatnonzero((groups == NO_GROUP) | closes_group)  # the samples with which a shard may end
    start = 0
    while start < len(samples):
        tokens_before = token_ends[start] - samples.lengths[start]
        first_full = np.searchsorted(token_ends[possible_lasts], tokens_before + _SHARD_TOKENS)
        end = possible_lasts[min(first_full, len(possible_lasts) - 1)] + 1
        yield samples.select(np.arange(start, end))
        start = end
