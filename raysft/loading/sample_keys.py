"""The keys of a batch that describe its samples: where their targets lie, and the numbers that they carry.

The collator calls these functions. A slot is an index into the flattened `target_ids`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysft.ragged import Indices
from raysft.types import Ids, Member, Pack, Sample, Values

RowContents = Sequence[Sequence[Pack | Sample]]
"""For each row of a batch, the packs or samples that lie end to end in it."""


class PlacedSample(NamedTuple):
    sample: Sample | Member
    indices: Indices
    """The index of each of its tokens in the flattened `input_ids`."""
    ids: Ids


def placed_samples(contents: RowContents, row_starts: Sequence[int]) -> Iterator[PlacedSample]:
    """Yield each sample of a batch. `row_starts` has the index of each row's first token in flattened `input_ids`."""
    for row, start in zip(contents, row_starts, strict=True):
        for pack_or_sample in row:
            offsets = np.arange(len(pack_or_sample.ids))
            if isinstance(pack_or_sample, Sample):
                yield PlacedSample(pack_or_sample, start + offsets, pack_or_sample.ids)
            else:
                for member, path in pack_or_sample.paths():
                    in_pack = np.concatenate([offsets[run] for run in path])
                    yield PlacedSample(member, start + in_pack, pack_or_sample.ids[in_pack])
            start += len(offsets)


def sample_index(contents: RowContents, row_starts: Sequence[int], width: int, target_width: int) -> tuple[Tensor, int]:
    """Return the batch's `sample_index`, and the number of its samples.

    The index has two rows, and a column for each target of each sample: the sample's number, and the target's slot.
    A target that several samples of a tree share has a column for each of them.
    `width` is that of `input_ids`, and `target_width` is that of `target_ids`.
    """
    no_tokens = np.empty(0, np.int64)
    tokens_by_sample = []
    for sample, indices, _ in placed_samples(contents, row_starts):
        spans = [indices[start:end] for start, end, _ in sample.targets]
        tokens_by_sample.append(np.concatenate([no_tokens, *spans]))
    target_tokens = np.concatenate([no_tokens, *tokens_by_sample])

    rows = len(contents)
    is_target = np.zeros((rows, width), bool)
    is_target.flat[target_tokens] = True
    slot_of_token = is_target.cumsum(1) - 1 + target_width * np.arange(rows)[:, None]  # (rows, width)

    sample_count = len(tokens_by_sample)
    sample_numbers = np.arange(sample_count).repeat([len(tokens) for tokens in tokens_by_sample])
    return torch.from_numpy(np.stack([sample_numbers, slot_of_token.flat[target_tokens]])), sample_count


def scored_keys(contents: RowContents, target_width: int) -> dict[str, Any]:
    """Return the key `scored`, if the packs were read with a model's scores.

    It holds what that model gave for each of `target_ids`, as named tensors of shape (rows, target_width, ...).
    """
    scores_by_row = [_model_scores(row) for row in contents]
    if not scores_by_row[0]:
        return {}
    scored = {}
    for name, example in scores_by_row[0][0].items():
        padded = np.zeros((len(contents), target_width, *example.shape[1:]), example.dtype)
        for row, row_scores in enumerate(scores_by_row):
            joined = np.concatenate([example[:0], *(scores[name] for scores in row_scores)])
            padded[row, : len(joined)] = joined
        scored[name] = torch.from_numpy(padded)
    return {"scored": scored}


def _model_scores(row: Sequence[Pack | Sample]) -> list[Values]:
    return [content.values for content in row if content.values and "logprobs" in content.values]


def value_keys(samples: Sequence[Sample] | Sequence[Member]) -> dict[str, Any]:
    """Return the keys `places` and `values`, if the samples come from `raysft.pack`. The values lie end to end."""
    if not samples or samples[0].place is None:
        return {}
    values_by_sample = [sample.values or {} for sample in samples]
    joined = {}
    for name in values_by_sample[0]:
        joined[name] = torch.from_numpy(np.concatenate([values[name] for values in values_by_sample]))
    return {"places": [sample.place for sample in samples], "values": joined}


def field_tensor(fields_by_sample: Sequence[dict[str, float]], name: str) -> Tensor:
    """Return one numeric field of each sample, with NaN where a sample lacks it."""
    return torch.tensor([fields.get(name, np.nan) for fields in fields_by_sample], dtype=torch.float32)
