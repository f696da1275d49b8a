"""Packs to tensors, in the shape that each attention back end wants. Labels are shifted here and nowhere else."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np
import pyarrow as pa
import torch

from raysft.errors import RaysftError, UsageError
from raysft.images.pixels import Decoder
from raysft.loading.answers import Rows, given_keys, group_keys, mismatched, reference_of, sample_index, scored_keys
from raysft.loading.placing import packed_images, padded_images
from raysft.loading.slices import Slicing, sliced
from raysft.loading.unrolled import Unrolled, chain, has_branches, root_paths, sequence_bounds, unroll
from raysft.objectives import OBJECTIVES
from raysft.samples.scored.group_counts import numbered_samples
from raysft.store.reader import Store
from raysft.store.shards import from_table, has_groups, has_image_columns
from raysft.types import IGNORE, Member, ObjectiveName, Pack, Sample

Batch = dict[str, Any]
FLEX_BLOCK = 128
_ATTENTIONS = ("padded", "eager", "sdpa", "flex_attention", "varlen")
_OWN_KEYS = frozenset(
    """input_ids position_ids attention_mask labels label_mask subtree_end target_index target_ids target_weights
    use_cache num_items_in_batch cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k step ends_step pack_ids tokens
    key_index seq_idx branches sample_index images image_rows slicing whole target_slots scored places values
    """.split()  # noqa: SIM905
)
_TREES = "token trees, where a token does not always follow the one before it"
_WEIGHTS = "loss weights other than 1"
_SLICES = "a slice of each pack"
GROUPS = "groups of scored answers, of which some are not to be imitated"


class NoLabels:
    """Stands in for `labels` where shifting them would train the wrong thing, and fails when it is used."""

    def __init__(self, holds: str) -> None:
        self.holds = holds

    def refuse(self, *args: Any) -> NoReturn:
        own = "from raysft.sample_logprobs" if self.holds == GROUPS else "with raysft.loss"
        raise RaysftError(
            f"this batch holds {self.holds}, and `labels` cannot express that. "
            f"Compute the loss {own}(model, batch), or use raysft.StoreTrainer."
        )

    __getitem__ = __ne__ = __eq__ = __array__ = refuse  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("holds", "pin_memory"):
            raise AttributeError(name)
        self.refuse()

    def to(self, *args: Any, **kwargs: Any) -> "NoLabels":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        found = [one for one in (*args, *(kwargs or {}).values()) if isinstance(one, cls)]
        (found[0] if found else cls(f"{_TREES}, or {_WEIGHTS}")).refuse()


@dataclass(frozen=True)
class Collator:
    """Makes a batch from packs, or from an Arrow table of them. No packs give a batch with no weight.

    Example:
        batch = raysft.Collator.for_store(store, "sdpa")([store.pack(0)])
    """

    pad_id: int
    attention: str = "sdpa"
    """`padded` for a row per sample, else the model's back end: eager, sdpa, flex_attention, varlen or a flash one."""
    row_length: int | None = None
    """The tokens of a full batch. FlexAttention's one row is always this long, so that its kernel is compiled once."""
    pad_to_multiple_of: int = 8
    padding_side: Literal["left", "right"] = "right"
    """For `padded`."""
    fields: Sequence[str] | None = None
    """The samples' numbers to put in the batch. By default, those that the batch's own samples have."""
    trees: bool = False
    weighted: bool = False
    """These two refuse the use of `labels` in every batch, not only in those where it would be wrong."""
    packs: int = 1
    """The packs of a full batch."""
    longest: int | None = None
    """No sample is longer. The check before training goes up to this length."""
    fixed_shape: bool = False
    """Pad every packed batch to the shape of a full one, so that a compiled model is compiled once."""
    bounds: bool = False
    """Make one row with `seq_idx` and sequence bounds, which the kernels of recurrent layers take."""
    apart_above: int | None = None
    """Padded samples that are longer than this never share a batch with the others."""
    objective: ObjectiveName = "sft"
    """With another, a batch of no packs has the keys of groups too. With `binary`, each has a `mismatched` batch."""
    decoder: Decoder | None = None
    """For packs with images: what gives their pixels."""
    slicing: Slicing | None = None
    """Give one rank's slice of each pack."""

    def __post_init__(self) -> None:
        if self.attention not in _ATTENTIONS and "flash" not in self.attention:
            raise UsageError(f"attention is {self.attention!r}. Use {', '.join(_ATTENTIONS)} or flash_attention_2.")
        if self.padding_side not in ("left", "right") or self.pad_to_multiple_of < 1:
            raise UsageError("padding_side is left or right, and pad_to_multiple_of is at least 1.")
        if self.trees and "flash" in self.attention:
            _refuse_flash()

    @classmethod
    def for_store(cls, store: Store, attention: str = "sdpa", micro_batch: int = 1, **options: Any) -> "Collator":
        """The collator for up to `micro_batch` packs of a store."""
        manifest = store.manifest
        known = {"fields": manifest.fields, "trees": store.layout == "tree", "weighted": manifest.weighted}
        known |= {"packs": micro_batch, "longest": store.longest, "objective": store.objective}
        known["decoder"] = store.decoder()
        return cls(manifest.tokenizer.pad_id, attention, store.pack_length * micro_batch, **{**known, **options})

    def __call__(self, packs: Sequence[Pack] | pa.Table) -> Batch:
        packs = from_table(packs) if isinstance(packs, pa.Table) else packs
        if self.slicing and self.attention == "padded":
            raise UsageError("padded batches cannot be shared among ranks. Leave out context_parallel.")
        batch = self.pad(numbered_samples(packs)) if self.attention == "padded" else self._packed(packs)
        if "groups" in batch and all(pack.values for pack in packs):
            batch["reference"] = reference_of(batch)
        if OBJECTIVES[self.objective].has_labels:
            others = [other for pack in packs for other in mismatched(pack, self.trees)]
            batch["mismatched"] = replace(self, objective="sft", fields=(), fixed_shape=False)(others)
            if all(pack.sums for pack in packs):
                sums = [pack.sums["mismatched"] for pack in packs if pack.sums]
                batch["mismatched"]["reference"] = torch.from_numpy(np.concatenate([np.empty(0), *sums]))
        return sliced(batch, self.slicing) | {"labels": NoLabels(_SLICES)} if self.slicing else batch

    def _packed(self, packs: Sequence[Pack]) -> Batch:
        branches = any(map(has_branches, packs))
        if branches and "flash" in self.attention:
            _refuse_flash()
        rows, width = self._rows(packs)
        batch = self._tensors(rows, width, [0] * len(rows), self.trees or branches)
        if branches:
            batch["branches"] = True
        by_bounds = self.attention == "varlen" or "flash" in self.attention
        if by_bounds or self.bounds:
            batch |= self._sequences(rows[0], width, gathered=self.trees or branches)
        if not by_bounds:
            # Each padding token is a sample of its own, so that no row of the mask is empty.
            ends = np.empty((len(rows), width), np.int32)
            for line, row in zip(ends, rows, strict=True):
                line[: len(row.end)] = row.end
                line[len(row.end) :] = np.arange(len(row.end), width) + 1
            batch["subtree_end"] = torch.from_numpy(ends)
        members = [member for pack in packs for member in pack.members] if self.fields is None or self.fields else []
        grouped = OBJECTIVES[self.objective].has_groups or any(map(has_groups, packs))
        held = [packs] if len(rows) == 1 else [packs[at : at + 1] for at in range(len(rows))]
        batch |= self._of_samples(batch, held, [0] * len(rows), numbered_samples(packs) if grouped else None)
        batch |= scored_keys([[pack.values for pack in row] for row in held], batch["target_ids"].shape[1])
        batch |= given_keys([member for pack in packs if isinstance(pack.members, list) for member in pack.members])
        if self.decoder:
            batch |= packed_images(self.decoder, held, rows, width)
        elif any(map(has_image_columns, packs)):
            _refuse_images()
        return {**batch, "tokens": sum(len(pack.ids) for pack in packs), **self._fields(members, batch)}

    def pad(self, samples: Sequence[Sample]) -> Batch:
        """A padded batch, with a row for each sample."""
        rows = [chain(sample.ids, sample.weights()) for sample in samples] or [self._filler()]
        lengths = np.array([len(row.ids) for row in rows])
        width = -(-int(lengths.max()) // self.pad_to_multiple_of) * self.pad_to_multiple_of
        offsets = width - lengths if self.padding_side == "left" else np.zeros_like(lengths)
        batch = self._tensors(rows, width, offsets.tolist(), False)
        real, trained = np.zeros((2, len(rows), width), np.int64)
        for line, (row, offset) in enumerate(zip(rows, offsets, strict=True)):
            real[line, offset : offset + len(row.ids)] = 1
            trained[line, offset : offset + len(row.ids)] = row.weight > 0
        masks = {"attention_mask": torch.from_numpy(real), "label_mask": torch.from_numpy(trained)}
        grouped = OBJECTIVES[self.objective].has_groups or any(sample.part for sample in samples)
        held = [samples[at : at + 1] for at in range(len(rows))]
        batch |= self._of_samples(batch, held, offsets.tolist(), samples if grouped else None)
        batch |= scored_keys([[one.values for one in row] for row in held], batch["target_ids"].shape[1])
        batch |= given_keys(samples)
        if self.decoder:
            batch |= padded_images(self.decoder, samples, batch["input_ids"])
        elif any(sample.images for sample in samples):
            _refuse_images()
        return {**batch, **masks, "tokens": sum(len(sample.ids) for sample in samples), **self._fields(samples, batch)}

    def _of_samples(self, batch: Batch, rows: Rows, offsets: list[int], grouped: Sequence[Sample] | None) -> Batch:
        """The keys that tell samples apart. Outside groups few losses need any, so the index is made on demand."""
        width = batch["input_ids"].shape[1]
        starts = [line * width + offset for line, offset in enumerate(offsets)]
        index = partial(sample_index, rows, starts, width, batch["target_ids"].shape[1])
        if grouped is None:
            return {"sample_index": index}
        return {
            "sample_index": index()[0],
            "labels": NoLabels(GROUPS),
            **group_keys(grouped, rows, starts, self.pad_id),
        }

    def _rows(self, packs: Sequence[Pack]) -> tuple[list[Unrolled], int]:
        """The rows of a packed batch, and its width."""
        flex, full = self.attention == "flex_attention", self.row_length or 0
        if self.attention in ("eager", "sdpa") and not self.bounds:  # these compute every pair of tokens in a row
            rows, full = [unroll([pack]) for pack in packs], full // self.packs
            rows += [self._filler()] * ((self.packs if self.fixed_shape else 1) - len(rows))
        else:
            rows = [unroll(packs) if packs else self._filler()]
        width = max(full if flex or self.fixed_shape else 0, *(len(row.ids) for row in rows))
        multiple = FLEX_BLOCK if flex else 1 if "flash" in self.attention else self.pad_to_multiple_of
        multiple = math.lcm(multiple, self.slicing.size if self.slicing else 1)
        return rows, -(-width // multiple) * multiple

    def _sequences(self, row: Unrolled, width: int, gathered: bool) -> Batch:
        """The arguments of varlen kernels. `gathered` gives each sequence the keys of its whole path in the tree."""
        # A compiled model takes the longest sequence for a constant. The kernels only need a bound.
        bound = (self.row_length or 0) // self.packs if self.fixed_shape else 0
        queries = keys = sequence_bounds(row, width, min(FLEX_BLOCK, bound or FLEX_BLOCK))
        batch: Batch = {}
        if gathered:
            paths = root_paths(row, queries)
            keys, batch["key_index"] = np.cumsum([0, *map(len, paths)]), torch.from_numpy(np.concatenate(paths))
        if self.bounds:
            numbers = np.arange(len(queries) - 1, dtype=np.int32)
            batch["seq_idx"] = torch.from_numpy(numbers.repeat(np.diff(queries))[None])
        for side, bounds in (("q", queries), ("k", keys)):
            batch[f"cu_seq_lens_{side}"] = torch.from_numpy(bounds.astype(np.int32))
            batch[f"max_length_{side}"] = max(bound, int(np.diff(bounds).max()))
        return batch

    def _filler(self) -> Unrolled:
        return chain(np.full(2, self.pad_id), np.zeros(2, np.float32))

    def _tensors(self, rows: Sequence[Unrolled], width: int, offsets: Sequence[int], trees: bool) -> Batch:
        shape, targets = (len(rows), width), [(row.weight != 0).nonzero()[0] for row in rows]
        ids, positions, labels = np.full(shape, self.pad_id), np.zeros(shape, np.int64), np.full(shape, IGNORE)
        shape = (len(rows), max(1, *map(len, targets)))
        index, wanted, weights = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        for line, (row, offset, at) in enumerate(zip(rows, offsets, targets, strict=True)):
            ids[line, offset : offset + len(row.ids)] = row.ids
            positions[line, offset : offset + len(row.ids)] = row.position
            np.copyto(labels[line, offset : offset + len(row.ids)], row.ids, where=row.weight != 0)
            wanted[line, : len(at)] = row.ids.take(at)
            index[line, : len(at)] = row.parent.take(at) + offset
            weights[line, : len(at)] = row.weight.take(at)
        weighted = self.weighted or ((weights != 0) & (weights != 1)).any()
        return {
            "input_ids": torch.from_numpy(ids),
            "position_ids": torch.from_numpy(positions),
            "labels": NoLabels(_TREES if trees else _WEIGHTS) if trees or weighted else torch.from_numpy(labels),
            "target_index": torch.from_numpy(index),
            "target_ids": torch.from_numpy(wanted),
            "target_weights": torch.from_numpy(weights),
            "num_items_in_batch": float(weights.sum(dtype=np.float64)) or 1.0,
            "use_cache": False,  # with a cache, transformers lets packed samples see each other
        }

    def _fields(self, samples: Sequence[Sample] | Sequence[Member], batch: Batch) -> Batch:
        held = [sample.fields or {} for sample in samples]
        names = sorted({name for fields in held for name in fields}) if self.fields is None else self.fields
        return {
            f"field_{name}" if name in _OWN_KEYS or name in batch else name: torch.tensor(
                [fields.get(name, np.nan) for fields in held], dtype=torch.float32
            )
            for name in names
        }


def _refuse_flash() -> NoReturn:
    raise UsageError("flash_attention_2 cannot mask token trees. Use varlen, flex_attention or sdpa.")


def _refuse_images() -> NoReturn:
    raise UsageError("these samples have images. Make the collator with Collator.for_store, which can read them.")


def by_length(samples: Sequence[Sample], budget: int, apart_above: int | None = None) -> list[list[Sample]]:
    """Groups of similar length: each at most `budget` tokens once it is padded, and on one side of `apart_above`."""
    groups: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -len(sample.ids)):
        width = len(groups[-1][0].ids) if groups else 0
        if not groups or (len(groups[-1]) + 1) * width > budget or len(sample.ids) <= (apart_above or 0) < width:
            groups.append([])
        groups[-1].append(sample)
    return groups
