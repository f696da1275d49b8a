"""Run packs through a model, and return the arrays that are saved as their scores. This knows nothing of Ray.

Each trained token gets its `logprobs`. With `top_k` it also gets the likeliest tokens (`top_ids`, `top_logprobs`) and
the log-probability of the `rest`. Each sample gets its summed `loss`, and with `ifd` its loss `alone`, without its
prompt. Answers with good or bad labels also get `mismatched`: their log-probability after another record's prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from raysft.loading.answers import mismatched_packs
from raysft.loading.collate import Collator
from raysft.loading.device import to_device
from raysft.loading.slices import unsliced
from raysft.modeling.head import describe_targets
from raysft.modeling.logprobs import sample_logprobs
from raysft.modeling.teacher import stored_scores
from raysft.objectives import OBJECTIVES
from raysft.packing.bins import best_fit_decreasing
from raysft.packing.packs import flat_pack
from raysft.store.reader import Store
from raysft.store.scores import PackScores, Wanted
from raysft.types import Pack, Sample


@dataclass(frozen=True)
class Scorer:
    """A scorer calls its model even if it is given no packs, since the ranks of a sharded model must call it alike."""

    store: Store
    model: Any
    collator: Collator
    wanted: Wanted

    def __call__(self, packs: Sequence[Pack]) -> list[PackScores]:
        """Score at most one micro-batch of packs."""
        self.model.eval()
        all_scores = []
        for pack, rows in zip(packs, self._token_rows(packs, self.wanted.top_k), strict=True):
            scores = self._token_columns(rows)
            scores["loss"] = _sample_losses(pack, scores["logprobs"])
            scores["alone"] = np.empty(0)
            scores["mismatched"] = np.empty(0)
            all_scores.append(scores)
        if OBJECTIVES[self.store.objective].has_labels:
            for scores, logprobs in zip(all_scores, self._mismatched_logprobs(packs), strict=True):
                scores["mismatched"] = logprobs
        if self.wanted.ifd:
            for scores, pack in zip(all_scores, packs, strict=True):
                scores["alone"] = self._losses_without_prompts(pack)
        return all_scores

    def _collate(self, packs: Sequence[Pack]) -> dict[str, Any]:
        collator = replace(self.collator, fixed_shape=False, objective="sft", fields=())
        return to_device(collator(packs), next(self.model.parameters()).device)

    def _token_rows(self, packs: Sequence[Pack], top_k: int) -> list[np.ndarray]:
        """Call the model once, and return for each pack a matrix with a row for each of its trained tokens."""
        batch = self._collate(packs)
        describe = partial(stored_scores, top_k=top_k, words=self.store.manifest.tokenizer.vocab_size)
        batch_rows = describe_targets(self.model, batch, describe)[unsliced(batch)["target_weights"] != 0].cpu().numpy()

        rows_by_pack = []
        start = 0
        for pack in packs:
            trained_tokens = _count_trained_tokens(pack)
            if self.collator.attention == "padded":  # the batch has each sample whole, and so repeats shared tokens
                token_indices = _tokens_in_sample_order(pack)
            else:
                token_indices = np.arange(trained_tokens)
            rows = np.empty((trained_tokens, batch_rows.shape[1]), np.float32)
            rows[token_indices] = batch_rows[start : start + len(token_indices)]
            rows_by_pack.append(rows)
            start += len(token_indices)
        return rows_by_pack

    def _token_columns(self, rows: np.ndarray) -> PackScores:
        """Split the matrix of `_token_rows` into its named columns."""
        if not self.wanted.top_k:
            return {"logprobs": rows[:, 0]}
        top_logprobs, top_ids = np.split(rows[:, 2:], 2, axis=1)
        return {
            "logprobs": rows[:, 0],
            "rest": rows[:, 1],
            "top_logprobs": top_logprobs.astype(np.float16),
            "top_ids": top_ids.astype(np.int32),
        }

    def _mismatched_logprobs(self, packs: Sequence[Pack]) -> list[np.ndarray]:
        """Call the model once, and return for each pack the log-probability of each of its mismatched samples."""
        mismatched_by_pack = [mismatched_packs(pack, self.store.layout == "tree") for pack in packs]
        batch = self._collate(list(chain.from_iterable(mismatched_by_pack)))
        with torch.no_grad():
            logprobs = iter(sample_logprobs(self.model, batch).tolist())
        logprobs_by_pack = []
        for mismatched in mismatched_by_pack:
            sample_count = sum(len(pack.members) for pack in mismatched)
            logprobs_by_pack.append(np.array(list(islice(logprobs, sample_count))))
        return logprobs_by_pack

    def _losses_without_prompts(self, pack: Pack) -> np.ndarray:
        """Return each sample's summed loss, when each of its targets is scored as a sample of its own."""
        samples = list(pack.samples())
        targets: list[Sample] = []
        sample_of_target = []
        for index, sample in enumerate(samples):
            for start, end, weight in sample.targets:
                targets.append(_target_without_prompt(sample, start, end, weight))
                sample_of_target.append(index)

        losses = np.zeros(len(samples))
        for indices in best_fit_decreasing([target.length for target in targets], self.store.pack_length):
            packed = [targets[index] for index in indices]
            [rows] = self._token_rows([flat_pack(packed)], top_k=0)
            weights = np.concatenate([_trained_weights(target) for target in packed])
            token_counts = [target.trained_tokens for target in packed]
            sample_of_token = np.repeat([sample_of_target[index] for index in indices], token_counts)
            np.add.at(losses, sample_of_token, -rows[:, 0] * weights)
        return losses


def _sample_losses(pack: Pack, logprobs: np.ndarray) -> np.ndarray:
    """Return the weighted sum of each sample's losses, given the log-probabilities of the pack's trained tokens."""
    samples = replace(pack, values={"logprobs": logprobs}).samples()
    return np.array([-_trained_weights(sample) @ (sample.values or {})["logprobs"] for sample in samples])


def _trained_weights(sample: Sample) -> np.ndarray:
    weights = sample.weights()
    return weights[weights != 0].astype(np.float64)


def _count_trained_tokens(pack: Pack) -> int:
    return int(pack.run_length[pack.run_weight != 0].sum())


def _tokens_in_sample_order(pack: Pack) -> np.ndarray:
    """Return, for each trained token of each sample in turn, its index among the pack's trained tokens."""
    samples = replace(pack, values={"index": np.arange(_count_trained_tokens(pack))}).samples()
    return np.concatenate([(sample.values or {})["index"] for sample in samples])


def _target_without_prompt(sample: Sample, start: int, end: int, weight: float) -> Sample:
    """Return a sample in which the target follows only the sample's first token and the token just before it."""
    first_token = sample.ids[: min(1, start - 1)]  # it is empty if those two are the same token
    ids = np.concatenate([first_token, sample.ids[start - 1 : end]])
    return Sample(ids, [(len(ids) - (end - start), len(ids), weight)])
