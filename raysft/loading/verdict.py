"""A collator for raw process-reward records, for a plain DataLoader or a transformers Trainer."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from raysft.errors import RaysftError, Reject, UsageError
from raysft.formats.context import context_of
from raysft.formats.load_recipe import load_recipe
from raysft.formats.records.verdict import parse_verdict
from raysft.loading.collate import Collator
from raysft.recipe.source import Source
from raysft.samples.builder import SampleBuilder
from raysft.samples.memory import model_files_of
from raysft.types import Document, Sample

_TENSORS = ("input_ids", "attention_mask", "labels", "label_mask")


class VerdictCollator:
    """Makes a padded batch of records with `text`, `reward`, `I-sample` and `I-all`. Only the verdict is trained.

    The batch has `input_ids`, `attention_mask`, `labels`, `label_mask`, and a float32 tensor for each numeric field but
    `y`. `model` is a transformers tokenizer, a Hub name or a folder. A Trainer needs `remove_unused_columns=False`.

    Example:
        loader = DataLoader(records, batch_size=4, collate_fn=raysft.VerdictCollator(tokenizer, preset="verdict-zh"))
    """

    def __init__(
        self,
        model: Any,
        *,
        preset: str | None = None,
        accept: str | None = None,
        reject: str | None = None,
        rewrites: Sequence[tuple[str, str]] | None = None,
        max_length: int = 4096,
        padding_side: Literal["left", "right"] | None = None,
        pad_to_multiple_of: int = 1,
    ) -> None:
        verdict = {"accept": accept, "reject": reject, "rewrites": rewrites}
        self._recipe = load_recipe(preset=preset, verdict=verdict, max_length=max_length)
        self._model = model_files_of(model, self._recipe)
        self._context = context_of(Source.model_validate({"path": "batch"}), self._recipe)
        side = padding_side or getattr(model, "padding_side", "right")
        pad_id = self._builder.tokenizer.pad_id
        self._collator = Collator(pad_id, "padded", fields=(), pad_to_multiple_of=pad_to_multiple_of, padding_side=side)

    @cached_property
    def _builder(self) -> SampleBuilder:
        return SampleBuilder(self._model, self._recipe, fast=False)

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's worker makes its own tokenizer."""
        return {key: value for key, value in vars(self).items() if key != "_builder"}

    def __call__(self, records: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        samples: list[Sample] = []
        for at, outcome in enumerate(self._builder.build([self._parsed(*one) for one in enumerate(records)])):
            if outcome.refusal:
                raise _refused(at, outcome.refusal)
            samples += outcome.samples
        batch = self._collator.pad(samples)
        own = [sample.fields or {} for sample in samples]
        fields = {
            name: torch.tensor([one.get(name, np.nan) for one in own], dtype=torch.float32)
            for name in dict.fromkeys(name for one in own for name in one)
        }
        return fields | {key: batch[key] for key in _TENSORS}

    def _parsed(self, at: int, record: Mapping[str, Any]) -> Document:
        if not isinstance(record, Mapping) or not record:
            raise UsageError("VerdictCollator takes a list of records. Give a Trainer remove_unused_columns=False.")
        plain = {key: value.item() if _is_scalar(value) else value for key, value in record.items()}
        try:
            return parse_verdict(self._context.keys.respelled(plain), self._context)
        except Reject as refusal:
            raise _refused(at, refusal) from None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0


def _refused(at: int, refusal: Reject) -> RaysftError:
    advice = " A Trainer needs remove_unused_columns=False." if refusal.reason == "missing_field" else ""
    return RaysftError(f"record {at} of the batch ({refusal.reason}): {refusal.detail}{advice}")
