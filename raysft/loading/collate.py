"""Packs to tensors, in the shape that each attention back end wants. Labels are shifted here and nowhere else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import numpy as np
import pyarrow as pa
import torch

from raysft.errors import RaysftError, UsageError
from raysft.loading.rows import Row, chain, has_branches, unroll
from raysft.store.reader import Store
from raysft.store.shards import from_table
from raysft.types import IGNORE, Member, Pack, Sample

Batch = dict[str, Any]
FLEX_BLOCK = 128
_OWN_KEYS = frozenset(
    """input_ids position_ids attention_mask labels label_mask subtree_end target_index target_ids target_weights
    use_cache num_items_in_batch cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k step ends_step pack_ids tokens
    """.split()  # noqa: SIM905
)
_TREES = "token trees, where a token does not always follow the one before it"
_WEIGHTS = "loss weights other than 1"


class NoLabels:
    """Stands in for `labels` where shifting them would train the wrong thing, and fails when it is used."""

    def __init__(self, holds: str) -> None:
        self.holds = holds

    def refuse(self, *args: Any) -> NoReturn:
        raise RaysftError(
            f"this batch holds {self.holds}, and `labels` cannot express that. "
            "Compute the loss with raysft.loss(model, batch), or use raysft.StoreTrainer."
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
    """Makes a batch from packs, or from an Arrow table of them. No packs give a batch with no weight."""

    pad_id: int
    attention: str = "sdpa"
    """`padded` for a row per sample. Else the model's back end: eager, sdpa, flex_attention or flash_attention_2."""
    row_length: int | None = None
    """FlexAttention's one row is always this long, so that its kernel is compiled once."""
    pad_to_multiple_of: int = 8
    padding_side: Literal["left", "right"] = "right"
    """For `padded`."""
    fields: Sequence[str] | None = None
    """The samples' numbers to put in the batch. By default, those that the batch's own samples have."""
    trees: bool = False
    weighted: bool = False
    """These two refuse the use of `labels` in every batch, not only in those where it would be wrong."""

    def __post_init__(self) -> None:
        if self.attention not in ("padded", "eager", "sdpa", "flex_attention") and "flash" not in self.attention:
            raise UsageError(
                f"attention is {self.attention!r}. Use padded, eager, sdpa, flex_attention or flash_attention_2."
            )
        if self.padding_side not in ("left", "right") or self.pad_to_multiple_of < 1:
            raise UsageError("padding_side is left or right, and pad_to_multiple_of is at least 1.")
        if self.trees and "flash" in self.attention:
            _refuse_flash()

    @classmethod
    def for_store(cls, store: Store, attention: str = "sdpa", micro_batch: int = 1, **options: Any) -> "Collator":
        """The collator for up to `micro_batch` packs of a store."""
        manifest = store.manifest
        known = {"fields": manifest.fields, "trees": store.layout == "tree", "weighted": manifest.weighted}
        return cls(manifest.tokenizer.pad_id, attention, store.max_length * micro_batch, **{**known, **options})

    def __call__(self, packs: Sequence[Pack] | pa.Table) -> Batch:
        packs = from_table(packs) if isinstance(packs, pa.Table) else packs
        if self.attention == "padded":
            return self.pad([sample for pack in packs for sample in pack.samples()])
        if not packs:
            rows = [self._filler()]
        elif self.attention in ("eager", "sdpa"):  # these compute every pair of tokens in a row
            rows = [unroll([pack]) for pack in packs]
        else:
            rows = [unroll(packs)]
        width, multiple = max(len(row.ids) for row in rows), self.pad_to_multiple_of
        if self.attention == "flex_attention":
            width, multiple = max(width, self.row_length or 0), FLEX_BLOCK
        width = width if "flash" in self.attention else -(-width // multiple) * multiple
        branches = any(map(has_branches, packs))
        batch = self._tensors(rows, width, [0] * len(rows), self.trees or branches)
        if "flash" in self.attention:
            if branches:
                _refuse_flash()
            bounds = np.append(np.flatnonzero(rows[0].position == 0), width).astype(np.int32)
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.from_numpy(bounds)
            batch["max_length_q"] = batch["max_length_k"] = int(np.diff(bounds).max())
        else:
            # Each padding token is a sample of its own, so that no row of the mask is empty.
            ends = np.empty((len(rows), width), np.int32)
            for line, row in zip(ends, rows, strict=True):
                line[: len(row.end)] = row.end
                line[len(row.end) :] = np.arange(len(row.end), width) + 1
            batch["subtree_end"] = torch.from_numpy(ends)
        members = [member for pack in packs for member in pack.members] if self.fields is None or self.fields else []
        return {**batch, "tokens": sum(len(pack.ids) for pack in packs), **self._fields(members)}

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
        return {**batch, **masks, "tokens": sum(len(sample.ids) for sample in samples), **self._fields(samples)}

    def _filler(self) -> Row:
        return chain(np.full(2, self.pad_id), np.zeros(2, np.float32))

    def _tensors(self, rows: Sequence[Row], width: int, offsets: Sequence[int], trees: bool) -> Batch:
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

    def _fields(self, samples: Sequence[Sample] | Sequence[Member]) -> Batch:
        held = [sample.fields or {} for sample in samples]
        names = sorted({name for fields in held for name in fields}) if self.fields is None else self.fields
        return {
            f"field_{name}" if name in _OWN_KEYS else name: torch.tensor(
                [fields.get(name, np.nan) for fields in held], dtype=torch.float32
            )
            for name in names
        }


def _refuse_flash() -> NoReturn:
    raise UsageError("FlashAttention cannot mask token trees. Use flex_attention or sdpa, or prepare --layout flat.")


def by_length(samples: Sequence[Sample], budget: int) -> list[list[Sample]]:
    """Samples in groups of similar length, each at most `budget` tokens once it is padded."""
    groups: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -len(sample.ids)):
        if not groups or (len(groups[-1]) + 1) * len(groups[-1][0].ids) > budget:
            groups.append([])
        groups[-1].append(sample)
    return groups
