"""These functions give what losses over whole answers are built from: log-probabilities and rewards."""

from typing import NamedTuple

import torch
from torch import Tensor

from raysft.loading.collate import Batch
from raysft.modeling.anatomy import unwrapped
from raysft.modeling.forward import classifier_returning, logits_of
from raysft.modeling.head import target_logprobs
from raysft.modeling.sliced import all_tokens


class SampleTargets(NamedTuple):
    """Where the targets of a batch's samples lie. Both tensors have an entry for each target of each sample."""

    sample_numbers: Tensor
    slots: Tensor
    """The target's index in the flattened `target_ids`. Samples of a tree that share a target have the same one."""
    sample_count: int


def sample_targets(batch: Batch) -> SampleTargets:
    """Read a batch's `sample_index`. It is a tensor in a batch of groups, and else a function that makes one."""
    index = batch["sample_index"]
    if callable(index):
        index, sample_count = index()
    else:
        sample_count = len(batch["answer"])
    sample_numbers, slots = index.to(batch["input_ids"].device)
    return SampleTargets(sample_numbers, slots, sample_count)


def sample_logprobs(model: torch.nn.Module, batch: Batch) -> Tensor:
    """Run a transformers causal model on a batch, and return the summed log-probability of each sample's targets.

    The samples are in the order of the packs, and of `pack.samples()`. A token that a tree shares is computed once,
    and counts in each of its samples. Loss weights are not applied.

    Example:
        better, worse = raysft.sample_logprobs(model, batch)[batch["pairs"]]
    """
    logprobs = target_logprobs(model, batch)
    targets = sample_targets(batch)
    # The sums are in float64, since those of two long answers differ by far less than either.
    sums = logprobs.new_zeros(targets.sample_count, dtype=torch.float64)
    return sums.index_add(0, targets.sample_numbers, logprobs[targets.slots].double())


def token_logprobs(model: torch.nn.Module, batch: Batch) -> dict[int, Tensor]:
    """Run a transformers causal model on a batch, and return the log-probability of each target of each sample.

    The keys are the samples' places in the list that `raysft.pack` was given. For a store's packs they count the
    batch's samples from 0. A token that a tree shares is computed once. Loss weights are not applied.

    Example:
        for place, logprobs in raysft.token_logprobs(model, batch).items():
            loss -= advantages[place] * logprobs.sum()
    """
    logprobs = target_logprobs(model, batch)
    targets = sample_targets(batch)
    if not targets.sample_count:
        return {}
    targets_per_sample = targets.sample_numbers.bincount(minlength=targets.sample_count).tolist()
    places = batch.get("places", range(targets.sample_count))
    return dict(zip(places, logprobs[targets.slots].split(targets_per_sample), strict=True))


def answer_logprobs(model: torch.nn.Module, batch: Batch) -> Tensor:
    """Return the log-probability of each answer, which is the sum over its samples."""
    logprobs = sample_logprobs(model, batch)
    return logprobs.new_zeros(len(batch["answer_scores"])).index_add(0, batch["answer"], logprobs)


def answer_rewards(model: torch.nn.Module, batch: Batch) -> Tensor:
    """Return, for each answer, the score that a sequence classifier with one label gives its last sample alone."""
    # One more score is taken and then dropped, so that a batch with no answers has a gradient too.
    ends = torch.nn.functional.pad(batch["answer_ends"], (0, 1))

    def scores_at_ends(hidden: Tensor, scores: Tensor) -> Tensor:
        return all_tokens(scores, batch.get("slicing")).flatten()[ends]

    with classifier_returning(unwrapped(model), scores_at_ends):
        return logits_of(model, batch)[0, :-1].double()
