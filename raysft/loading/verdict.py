"""`raysft.VerdictCollator` collates raw process-reward records for a plain DataLoader or a transformers Trainer.

A verdict is the short text that accepts or rejects the record's `text`. No other module imports this one: it is reached
through the table of public names alone.
"""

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
from raysft.loading.sample_keys import field_tensor
from raysft.recipe.source import Source
from raysft.samples.builder import SampleBuilder
from raysft.samples.memory import model_files_of
from raysft.types import Document, Sample

_TOKEN_KEYS = ("input_ids", "attention_mask", "labels", "label_mask")


class VerdictCollator:
    """This collator pads records with `text`, `reward`, `I-sample` and `I-all`. Only their verdicts are trained.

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
        """Leave out the builder, so that each worker of a DataLoader makes its own tokenizer."""
        state = dict(vars(self))
        state.pop("_builder", None)
        return state

    def __call__(self, records: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        documents = [self._parse(index, record) for index, record in enumerate(records)]
        samples: list[Sample] = []
        for index, outcome in enumerate(self._builder.build(documents)):
            if outcome.refusal:
                raise _record_error(index, outcome.refusal)
            samples += outcome.samples
        padded = self._collator.pad(samples)

        fields_by_sample = [sample.fields or {} for sample in samples]
        field_names = dict.fromkeys(name for fields in fields_by_sample for name in fields)
        batch = {name: field_tensor(fields_by_sample, name) for name in field_names}
        return batch | {key: padded[key] for key in _TOKEN_KEYS}

    def _parse(self, index: int, record: Mapping[str, Any]) -> Document:
        if not isinstance(record, Mapping) or not record:
            raise UsageError("VerdictCollator takes a list of records. Give a Trainer remove_unused_columns=False.")
        row = {key: _as_python(field) for key, field in record.items()}
        try:
            return parse_verdict(self._context.keys.respelled(row), self._context)
        except Reject as refusal:
            raise _record_error(index, refusal) from None


def _as_python(field: Any) -> Any:
    """Turn a scalar of numpy or torch into one of Python, and leave all else as it is."""
    if isinstance(field, np.generic | np.ndarray | torch.Tensor) and field.ndim == 0:
        return field.item()
    return field


def _record_error(index: int, refusal: Reject) -> RaysftError:
    message = f"record {index} of the batch ({refusal.reason}): {refusal.detail}"
    if refusal.reason == "missing_field":
        message += " A Trainer needs remove_unused_columns=False."
    return RaysftError(message)
