"""The collator turns packs into a batch of tensors, in the shape that the model's attention back end takes.

A packed batch has a row for each pack, or one row for all of them. A padded batch has a row for each sample.
Targets are shifted here and nowhere else: `target_index` names the token that predicts each of `target_ids`.
docs/loading.md describes every key.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np
import pyarrow as pa
import torch

from raysft.errors import UsageError
from raysft.images.pixels import Decoder
from raysft.loading.answers import group_keys, mismatched_packs, reference_logprobs
from raysft.loading.image_keys import packed_image_keys, padded_image_keys
from raysft.loading.labels import GROUPS, SLICES, TREES, WEIGHTS, NoLabels
from raysft.loading.sample_keys import RowContents, field_tensor, sample_index, scored_keys, value_keys
from raysft.loading.slices import Slicing, slice_batch
from raysft.loading.unrolled import Unrolled, has_branches, plain_row, root_paths, sequence_bounds, unroll
from raysft.objectives import OBJECTIVES
from raysft.samples.scored.group_counts import numbered_samples
from raysft.store.reader import Store
from raysft.store.shards import from_table, has_groups, has_image_columns
from raysft.types import IGNORE, Member, ObjectiveName, Pack, Sample

Batch = dict[str, Any]
FLEX_BLOCK = 128
"""FlexAttention works on blocks of this many tokens."""

_ATTENTIONS = ("padded", "eager", "sdpa", "flex_attention", "varlen")
_RESERVED_KEYS = frozenset(
    """input_ids position_ids attention_mask labels label_mask subtree_end target_index target_ids target_weights
    use_cache num_items_in_batch cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k step ends_step pack_ids tokens
    key_index seq_idx branches sample_index images image_rows slicing whole target_slots scored places values
    """.split()  # noqa: SIM905
)
"""A numeric field that has one of these names goes into the batch with `field_` before it."""


@dataclass(frozen=True)
class Collator:
    """A collator makes a batch from packs, or from an Arrow table of them. No packs give a batch with no loss weight.

    Example:
        batch = raysft.Collator.for_store(store, "sdpa")([store.pack(0)])
    """

    pad_id: int
    attention: str = "sdpa"
    """The model's back end (eager, sdpa, flex_attention, varlen or a flash one), or `padded` for a row per sample."""
    row_length: int | None = None
    """The tokens of a full batch. FlexAttention's one row is always this long, so that its kernel is compiled once."""
    pad_to_multiple_of: int = 8
    padding_side: Literal["left", "right"] = "right"
    """Only padded batches use this."""
    fields: Sequence[str] | None = None
    """The numeric fields to put in the batch. By default, they are those that the batch's samples have."""
    trees: bool = False
    """The store has token trees. `labels` is then refused in every batch, even in one that has no branch."""
    weighted: bool = False
    """The store has loss weights other than 1. `labels` is then refused in every batch, even in one that has none."""
    packs: int = 1
    """The number of packs in a full batch."""
    longest: int | None = None
    """No sample is longer than this. The check before training goes up to this length."""
    fixed_shape: bool = False
    """Pad every packed batch to the shape of a full one, so that a compiled model is compiled once."""
    bounds: bool = False
    """Make one row with `seq_idx` and sequence bounds, which the kernels of recurrent layers take."""
    apart_above: int | None = None
    """Padded samples that are longer than this never share a batch with shorter ones."""
    objective: ObjectiveName = "sft"
    """Under any but `sft`, even an empty batch has the keys of groups. Under `binary`, each has a `mismatched` one."""
    decoder: Decoder | None = None
    """It gives the pixels of images. Packs that have images need it."""
    slicing: Slicing | None = None
    """Under context parallelism, this says which slice of each pack to keep."""

    def __post_init__(self) -> None:
        if self.attention not in _ATTENTIONS and not self._is_flash:
            raise UsageError(f"attention is {self.attention!r}. Use {', '.join(_ATTENTIONS)} or flash_attention_2.")
        if self.padding_side not in ("left", "right") or self.pad_to_multiple_of < 1:
            raise UsageError("padding_side is left or right, and pad_to_multiple_of is at least 1.")
        if self.trees and self._is_flash:
            _refuse_flash()

    @classmethod
    def for_store(cls, store: Store, attention: str = "sdpa", micro_batch: int = 1, **options: Any) -> "Collator":
        """Return the collator for up to `micro_batch` packs of a store. `options` override what the store says."""
        manifest = store.manifest
        from_store: dict[str, Any] = {
            "fields": manifest.fields,
            "trees": store.layout == "tree",
            "weighted": manifest.weighted,
            "packs": micro_batch,
            "longest": store.longest,
            "objective": store.objective,
            "decoder": store.decoder(),
        }
        return cls(manifest.tokenizer.pad_id, attention, store.pack_length * micro_batch, **(from_store | options))

    def __call__(self, packs: Sequence[Pack] | pa.Table) -> Batch:
        if isinstance(packs, pa.Table):
            packs = from_table(packs)
        if self.attention != "padded":
            batch = self._packed_batch(packs)
        elif self.slicing:
            raise UsageError("padded batches cannot be shared among ranks. Leave out context_parallel.")
        else:
            batch = self.pad(numbered_samples(packs))

        if "groups" in batch and all(pack.values for pack in packs):
            batch["reference"] = reference_logprobs(batch)
        if OBJECTIVES[self.objective].has_labels:
            batch["mismatched"] = self._mismatched_batch(packs)
        if self.slicing:
            batch = slice_batch(batch, self.slicing)
            batch["labels"] = NoLabels(SLICES)
        return batch

    def pad(self, samples: Sequence[Sample]) -> Batch:
        """Return a padded batch, which has a row for each sample."""
        rows = [plain_row(sample.ids, sample.weights()) for sample in samples] or [self._filler_row()]
        width = _round_up(max(len(row.ids) for row in rows), self.pad_to_multiple_of)
        offsets = [0] * len(rows)
        if self.padding_side == "left":
            offsets = [width - len(row.ids) for row in rows]
        batch = self._token_keys(rows, width, offsets, has_trees=False)

        contents = [samples[number : number + 1] for number in range(len(rows))]
        is_grouped = OBJECTIVES[self.objective].has_groups or any(sample.part for sample in samples)
        batch |= self._sample_keys(batch, contents, offsets, grouped_samples=samples if is_grouped else None)
        batch |= value_keys(samples)

        if self.decoder:
            batch |= padded_image_keys(self.decoder, samples, batch["input_ids"])
        elif any(sample.images for sample in samples):
            _refuse_images()
        batch |= _padding_masks(rows, width, offsets)
        batch["tokens"] = sum(len(sample.ids) for sample in samples)
        return batch | self._field_keys(samples, batch)

    @property
    def _is_flash(self) -> bool:
        return "flash" in self.attention

    def _packed_batch(self, packs: Sequence[Pack]) -> Batch:
        any_branches = any(map(has_branches, packs))
        if any_branches and self._is_flash:
            _refuse_flash()
        has_trees = self.trees or any_branches
        rows, width = self._packed_rows(packs)
        offsets = [0] * len(rows)
        batch = self._token_keys(rows, width, offsets, has_trees=has_trees)
        if any_branches:
            batch["branches"] = True

        # A back end keeps samples apart either by their bounds, or by a mask that is made from `subtree_end`.
        attends_by_bounds = self.attention == "varlen" or self._is_flash
        if attends_by_bounds or self.bounds:
            batch |= self._bounds_keys(rows[0], width, has_trees=has_trees)
        if not attends_by_bounds:
            batch["subtree_end"] = _subtree_ends(rows, width)

        contents = [packs]
        if len(rows) > 1:
            contents = [packs[number : number + 1] for number in range(len(rows))]
        is_grouped = OBJECTIVES[self.objective].has_groups or any(map(has_groups, packs))
        grouped_samples = numbered_samples(packs) if is_grouped else None
        batch |= self._sample_keys(batch, contents, offsets, grouped_samples=grouped_samples)
        # A stored pack makes its members only when they are read, and that takes time. `raysft.pack` gives a list.
        batch |= value_keys(_members_of([pack for pack in packs if isinstance(pack.members, list)]))

        if self.decoder:
            batch |= packed_image_keys(self.decoder, contents, rows, width)
        elif any(map(has_image_columns, packs)):
            _refuse_images()
        batch["tokens"] = sum(len(pack.ids) for pack in packs)
        if self.fields is None or self.fields:
            batch |= self._field_keys(_members_of(packs), batch)
        return batch

    def _mismatched_batch(self, packs: Sequence[Pack]) -> Batch:
        """Return the batch in which the packs' contexts have the answers of other contexts."""
        mismatched = []
        for pack in packs:
            mismatched += mismatched_packs(pack, as_trees=self.trees)
        batch = replace(self, objective="sft", fields=(), fixed_shape=False)(mismatched)
        if all(pack.sums for pack in packs):
            sums = [pack.sums["mismatched"] for pack in packs if pack.sums]
            batch["reference"] = torch.from_numpy(np.concatenate([np.empty(0), *sums]))
        return batch

    def _packed_rows(self, packs: Sequence[Pack]) -> tuple[list[Unrolled], int]:
        """Return the rows of a packed batch, and its width."""
        full_width = self.row_length or 0
        if self.attention in ("eager", "sdpa") and not self.bounds:
            # These back ends compute every pair of tokens in a row, so each pack gets a row of its own.
            rows = [unroll([pack]) for pack in packs]
            full_width //= self.packs
            least_rows = self.packs if self.fixed_shape else 1
            while len(rows) < least_rows:
                rows.append(self._filler_row())
        elif packs:
            rows = [unroll(packs)]
        else:
            rows = [self._filler_row()]

        width = max(len(row.ids) for row in rows)
        if self.attention == "flex_attention" or self.fixed_shape:
            width = max(width, full_width)
        return rows, _round_up(width, self._width_multiple())

    def _width_multiple(self) -> int:
        if self.attention == "flex_attention":
            multiple = FLEX_BLOCK
        elif self._is_flash:
            multiple = 1
        else:
            multiple = self.pad_to_multiple_of
        if self.slicing:
            return math.lcm(multiple, self.slicing.size)
        return multiple

    def _filler_row(self) -> Unrolled:
        """Return a row of two padding tokens with no loss weight. A model cannot run on an empty row."""
        return plain_row(np.full(2, self.pad_id), np.zeros(2, np.float32))

    def _token_keys(self, rows: Sequence[Unrolled], width: int, offsets: Sequence[int], *, has_trees: bool) -> Batch:
        """Return the keys that every batch has. `offsets` is the padding on the left of each row."""
        token_shape = (len(rows), width)
        input_ids = np.full(token_shape, self.pad_id)
        position_ids = np.zeros(token_shape, np.int64)
        labels = np.full(token_shape, IGNORE)

        # A row with fewer targets than the others is filled up with targets of weight 0.
        targets_by_row = [(row.weight != 0).nonzero()[0] for row in rows]
        target_shape = (len(rows), max(1, *map(len, targets_by_row)))
        target_index = np.zeros(target_shape, np.int64)
        target_ids = np.zeros(target_shape, np.int64)
        target_weights = np.zeros(target_shape, np.float32)

        for number, (row, offset, targets) in enumerate(zip(rows, offsets, targets_by_row, strict=True)):
            columns = slice(offset, offset + len(row.ids))
            input_ids[number, columns] = row.ids
            position_ids[number, columns] = row.position
            np.copyto(labels[number, columns], row.ids, where=row.weight != 0)
            target_ids[number, : len(targets)] = row.ids.take(targets)
            target_index[number, : len(targets)] = row.parent.take(targets) + offset
            target_weights[number, : len(targets)] = row.weight.take(targets)

        batch_labels: NoLabels | torch.Tensor
        if has_trees:
            batch_labels = NoLabels(TREES)
        elif self.weighted or ((target_weights != 0) & (target_weights != 1)).any():
            batch_labels = NoLabels(WEIGHTS)
        else:
            batch_labels = torch.from_numpy(labels)
        return {
            "input_ids": torch.from_numpy(input_ids),
            "position_ids": torch.from_numpy(position_ids),
            "labels": batch_labels,
            "target_index": torch.from_numpy(target_index),
            "target_ids": torch.from_numpy(target_ids),
            "target_weights": torch.from_numpy(target_weights),
            "num_items_in_batch": float(target_weights.sum(dtype=np.float64)) or 1.0,
            "use_cache": False,  # with a cache, transformers lets packed samples see each other
        }

    def _bounds_keys(self, row: Unrolled, width: int, *, has_trees: bool) -> Batch:
        """Return the arguments of varlen kernels. In a tree, a sequence's keys are its whole path from the root."""
        # A compiled model takes the longest sequence for a constant. The kernels only need an upper bound.
        fixed_longest = 0
        if self.fixed_shape:
            fixed_longest = (self.row_length or 0) // self.packs
        query_bounds = sequence_bounds(row, width, longest_padding=min(FLEX_BLOCK, fixed_longest or FLEX_BLOCK))
        key_bounds = query_bounds

        keys: Batch = {}
        if has_trees:
            paths = root_paths(row, query_bounds)
            key_bounds = np.cumsum([0, *map(len, paths)])
            keys["key_index"] = torch.from_numpy(np.concatenate(paths))
        if self.bounds:
            sequence_numbers = np.arange(len(query_bounds) - 1, dtype=np.int32)
            keys["seq_idx"] = torch.from_numpy(sequence_numbers.repeat(np.diff(query_bounds))[None])
        for suffix, bounds in (("q", query_bounds), ("k", key_bounds)):
            keys[f"cu_seq_lens_{suffix}"] = torch.from_numpy(bounds.astype(np.int32))
            keys[f"max_length_{suffix}"] = max(fixed_longest, int(np.diff(bounds).max()))
        return keys

    def _sample_keys(
        self, batch: Batch, contents: RowContents, offsets: list[int], *, grouped_samples: Sequence[Sample] | None
    ) -> Batch:
        """Return the keys that tell samples apart, and a model's scores. Only groups have `grouped_samples`."""
        width = batch["input_ids"].shape[1]
        target_width = batch["target_ids"].shape[1]
        row_starts = [number * width + offset for number, offset in enumerate(offsets)]
        make_index = partial(sample_index, contents, row_starts, width, target_width)
        keys: Batch
        if grouped_samples is None:
            keys = {"sample_index": make_index}  # outside groups few losses need it, so it is made on demand
        else:
            index, _ = make_index()
            keys = {"sample_index": index, "labels": NoLabels(GROUPS)}
            keys |= group_keys(grouped_samples, contents, row_starts, self.pad_id)
        return keys | scored_keys(contents, target_width)

    def _field_keys(self, samples: Sequence[Sample] | Sequence[Member], batch: Batch) -> Batch:
        fields_by_sample = [sample.fields or {} for sample in samples]
        names = self.fields
        if names is None:
            names = sorted({name for fields in fields_by_sample for name in fields})
        keys = {}
        for name in names:
            is_taken = name in _RESERVED_KEYS or name in batch
            key = f"field_{name}" if is_taken else name
            keys[key] = field_tensor(fields_by_sample, name)
        return keys


def _members_of(packs: Sequence[Pack]) -> list[Member]:
    return [member for pack in packs for member in pack.members]


def _subtree_ends(rows: Sequence[Unrolled], width: int) -> torch.Tensor:
    """Return `subtree_end`, of shape (rows, width). A token is seen by the tokens from itself up to that index."""
    ends = np.empty((len(rows), width), np.int32)
    for number, row in enumerate(rows):
        length = len(row.end)
        ends[number, :length] = row.end
        # Each padding token is a sample of its own, so that no row of the mask is empty.
        ends[number, length:] = np.arange(length, width) + 1
    return torch.from_numpy(ends)


def _padding_masks(rows: Sequence[Unrolled], width: int, offsets: Sequence[int]) -> Batch:
    attention_mask, label_mask = np.zeros((2, len(rows), width), np.int64)
    for number, (row, offset) in enumerate(zip(rows, offsets, strict=True)):
        columns = slice(offset, offset + len(row.ids))
        attention_mask[number, columns] = 1
        label_mask[number, columns] = row.weight > 0
    return {"attention_mask": torch.from_numpy(attention_mask), "label_mask": torch.from_numpy(label_mask)}


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _refuse_flash() -> NoReturn:
    raise UsageError("flash_attention_2 cannot mask token trees. Use varlen, flex_attention or sdpa.")


def _refuse_images() -> NoReturn:
    raise UsageError("these samples have images. Make the collator with Collator.for_store, which can read them.")


def bucket_by_length(samples: Sequence[Sample], budget: int, apart_above: int | None = None) -> list[list[Sample]]:
    """Sort samples into buckets of similar length, each of which has at most `budget` tokens once it is padded.

    No bucket holds both a sample that is longer than `apart_above` and one that is not.
    """

    def fits(sample: Sample, bucket: list[Sample]) -> bool:
        width = len(bucket[0].ids)
        if apart_above and len(sample.ids) <= apart_above < width:
            return False
        return (len(bucket) + 1) * width <= budget

    buckets: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -len(sample.ids)):
        if buckets and fits(sample, buckets[-1]):
            buckets[-1].append(sample)
        else:
            buckets.append([sample])
    return buckets
