"""Where each sample's targets lie in a batch, and what a batch of groups has beside its tokens."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raysft.packing.packs import flat_pack, pack_merged
from raysft.ragged import Indices
from raysft.samples.scored.group_counts import answers_of, best_answers, pairs_of
from raysft.types import Ids, Member, Pack, Sample, Values

Rows = Sequence[Sequence[Pack | Sample]]
"""What lies end to end in each row of a batch."""


def _placed(rows: Rows, starts: Sequence[int]) -> Iterator[tuple[Sample | Member, Indices, Ids]]:
    """Each sample, the index of each of its tokens among the batch's, and its ids. `starts` has that of each row."""
    for row, start in zip(rows, starts, strict=True):
        for held in row:
            places = np.arange(len(held.ids))
            if isinstance(held, Sample):
                yield held, start + places, held.ids
            else:
                for member, path in held.paths():
                    own = np.concatenate([places[part] for part in path])
                    yield member, start + own, held.ids[own]
            start += len(places)


def sample_index(rows: Rows, starts: Sequence[int], width: int, targets: int) -> tuple[Tensor, int]:
    """For each target of each sample, the sample's number and its place in `target_ids`, flattened. And the samples.

    `width` is that of `input_ids`, and `targets` that of `target_ids`.
    """
    spans = [
        np.concatenate([places[:0], *(places[start:end] for start, end, _ in sample.targets)])
        for sample, places, _ in _placed(rows, starts)
    ]
    tokens = np.concatenate([np.empty(0, np.int64), *spans])
    trained = np.zeros((len(rows), width), bool)
    trained.flat[tokens] = True
    slots = trained.cumsum(1) - 1 + targets * np.arange(len(rows))[:, None]
    owners = np.arange(len(spans)).repeat([len(span) for span in spans])
    return torch.from_numpy(np.stack([owners, slots.flat[tokens]])), len(spans)


def group_keys(samples: Sequence[Sample], rows: Rows, starts: Sequence[int], pad_id: int) -> dict[str, Any]:
    """The keys that docs/preferences.md lists. Answers are numbered through the batch, group by group."""
    groups = answers_of(samples)
    answers = [answer for group in groups for answer in group]
    numbers = {id(answer): at for at, answer in enumerate(answers)}
    of_sample, ends = np.zeros(len(samples), np.int64), [0] * len(answers)
    for at, answer in enumerate(answers):
        of_sample[answer.samples] = at
    for at, (sample, places, ids) in enumerate(_placed(rows, starts)):
        if sample.part and sample.part.closes:  # where a sequence classifier reads its result
            ends[of_sample[at]] = int(places[np.flatnonzero(ids != pad_id)[-1]])
    paired = [pairs_of(group) for group in groups]
    pairs = [[numbers[id(one)] for one in pair] for own in paired for pair in own]
    best = {id(answer) for group in groups for answer in best_answers(group)}
    return {
        "group": torch.tensor([sample.group or 0 for sample in samples], dtype=torch.int64),
        "answer": torch.from_numpy(of_sample),
        "answer_scores": torch.tensor([answer.score for answer in answers], dtype=torch.float32),
        "answer_tokens": torch.tensor([answer.tokens for answer in answers], dtype=torch.int64),
        "answer_is_best": torch.tensor([id(answer) in best for answer in answers], dtype=torch.bool),
        "answer_ends": torch.tensor(ends, dtype=torch.int64),
        "pairs": torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2).T.contiguous(),
        "pair_weights": torch.tensor([1 / len(own) for own in paired for _ in own], dtype=torch.float32),
        "groups": len(groups),
        "num_items_in_batch": float(len(groups) or 1),
        "best_tokens_in_batch": float(sum(answer.tokens for answer in answers if id(answer) in best) or 1),
    }


def scored_keys(rows: Sequence[Sequence[Values | None]], targets: int) -> dict[str, Any]:
    """`scored`: what a model's pass gave for each of `target_ids`. `rows` has the values that lie in each row."""
    held = [[values for values in row if values and "logprobs" in values] for row in rows]
    scored = {}
    for name, first in held[0][0].items() if held[0] else ():
        array = np.zeros((len(rows), targets, *first.shape[1:]), first.dtype)
        for line, row in zip(array, held, strict=True):
            own = np.concatenate([first[:0], *(values[name] for values in row)])
            line[: len(own)] = own
        scored[name] = torch.from_numpy(array)
    return {"scored": scored} if scored else {}


def given_keys(samples: Sequence[Sample] | Sequence[Member]) -> dict[str, Any]:
    """For samples from `raysft.pack`: their `places`, and their `values` end to end."""
    if not samples or samples[0].place is None:
        return {}
    every = [sample.values or {} for sample in samples]
    values = {name: torch.from_numpy(np.concatenate([own[name] for own in every])) for name in every[0]}
    return {"places": [sample.place for sample in samples], "values": values}


def reference_of(batch: dict[str, Any]) -> Tensor:
    """The log-probability of each answer in the model's pass."""
    (owners, slots), sums = batch["sample_index"], torch.zeros(len(batch["answer_scores"]), dtype=torch.float64)
    if not len(sums):
        return sums
    return sums.index_add(0, batch["answer"][owners], batch["scored"]["logprobs"].flatten()[slots].double())


def mismatched(pack: Pack, as_trees: bool) -> list[Pack]:
    """A pack of this one's contexts, each with its mismatched answer. No pack where it has no mismatch."""
    samples = []
    for one in pack.samples():
        if one.part and one.part.mismatch is not None:
            ids = np.concatenate([one.ids[: one.targets[0][0]], one.part.mismatch])
            other = one.derived(ids, [(one.targets[0][0], len(ids), 1.0)])
            images = [span for span in other.images if span.end <= one.targets[0][0]]
            samples.append(replace(other, images=images, group=None, score=None, part=None))
    if not samples:
        return []
    made = pack_merged(samples, sys.maxsize)[0] if as_trees else flat_pack(samples)
    return [replace(made, pixels=pack.pixels)]
