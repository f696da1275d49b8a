"""The keys that the collator adds to a batch of groups, which the preference losses read.

A group is one context with its scored answers. An answer is one sample, or several where the chat template rewrites
earlier turns. docs/preferences.md describes each key.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raysft.loading.sample_keys import RowContents, placed_samples
from raysft.packing.packs import flat_pack, pack_merged
from raysft.samples.scored.group_counts import answers_of, best_answers, pairs_of
from raysft.types import Pack, Sample


def group_keys(
    samples: Sequence[Sample], contents: RowContents, row_starts: Sequence[int], pad_id: int
) -> dict[str, Any]:
    """Return the keys that describe a batch's groups. Answers are numbered through the batch, group by group."""
    groups = answers_of(samples)
    answers = [answer for group in groups for answer in group]
    number_of = {id(answer): number for number, answer in enumerate(answers)}

    answer_of_sample = np.zeros(len(samples), np.int64)
    for number, answer in enumerate(answers):
        answer_of_sample[answer.samples] = number

    # A sequence classifier reads its result at an answer's last token that is not padding.
    answer_ends = [0] * len(answers)
    for sample_number, (sample, indices, ids) in enumerate(placed_samples(contents, row_starts)):
        if sample.part and sample.part.closes:
            last_token = np.flatnonzero(ids != pad_id)[-1]
            answer_ends[answer_of_sample[sample_number]] = int(indices[last_token])

    pairs = []
    pair_weights = []  # those of a group add up to 1
    is_best = [False] * len(answers)
    best_tokens = 0
    for group in groups:
        group_pairs = pairs_of(group)
        for better, worse in group_pairs:
            pairs.append([number_of[id(better)], number_of[id(worse)]])
            pair_weights.append(1 / len(group_pairs))
        for answer in best_answers(group):
            is_best[number_of[id(answer)]] = True
            best_tokens += answer.tokens

    return {
        "group": torch.tensor([sample.group or 0 for sample in samples], dtype=torch.int64),
        "answer": torch.from_numpy(answer_of_sample),
        "answer_scores": torch.tensor([answer.score for answer in answers], dtype=torch.float32),
        "answer_tokens": torch.tensor([answer.tokens for answer in answers], dtype=torch.int64),
        "answer_is_best": torch.tensor(is_best, dtype=torch.bool),
        "answer_ends": torch.tensor(answer_ends, dtype=torch.int64),
        "pairs": torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2).T.contiguous(),  # (2, pairs)
        "pair_weights": torch.tensor(pair_weights, dtype=torch.float32),
        "groups": len(groups),
        "num_items_in_batch": float(len(groups) or 1),
        "best_tokens_in_batch": float(best_tokens or 1),
    }


def reference_logprobs(batch: dict[str, Any]) -> Tensor:
    """Return the log-probability of each answer under the reference model, whose scores the batch holds."""
    sums = torch.zeros(len(batch["answer_scores"]), dtype=torch.float64)
    if not len(sums):
        return sums
    sample_numbers, slots = batch["sample_index"]
    logprobs = batch["scored"]["logprobs"].flatten()[slots].double()
    return sums.index_add(0, batch["answer"][sample_numbers], logprobs)


def mismatched_packs(pack: Pack, as_trees: bool) -> list[Pack]:
    """Return a pack in which each context is followed by the answer to another context, for the baseline of KTO.

    The list has that one pack, or none if no sample brings such an answer.
    """
    samples = []
    for sample in pack.samples():
        if sample.part is None or sample.part.mismatch is None:
            continue
        context_length = sample.targets[0][0]
        ids = np.concatenate([sample.ids[:context_length], sample.part.mismatch])
        swapped = sample.derived(ids, [(context_length, len(ids), 1.0)])
        context_images = [span for span in swapped.images if span.end <= context_length]
        samples.append(replace(swapped, images=context_images, group=None, score=None, part=None))
    if not samples:
        return []
    new_pack = pack_merged(samples, sys.maxsize)[0] if as_trees else flat_pack(samples)
    return [replace(new_pack, pixels=pack.pixels)]
