"""The loss of distillation is the KL divergence of the student from a teacher.

A store keeps only the teacher's top k tokens for each target. So the divergence is taken over k + 1 outcomes: each
token of that top, and the rest, which is all the other tokens together. Logits have the shape (targets, vocabulary).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_PROBABILITY = 1e-30
"""This stands for a probability of 0, whose logarithm would be infinite."""


class Teacher(NamedTuple):
    """What the teacher predicts for each target."""

    top_ids: Tensor
    """Its likeliest tokens, of shape (targets, k)."""
    top_probabilities: Tensor
    """Their probabilities, of shape (targets, k)."""
    rest_probability: Tensor
    """The probability of all the other tokens together, of shape (targets, 1)."""
    sft_weight: float
    """The ordinary cross-entropy is added to the divergence with this weight."""

    def select(self, targets: slice) -> "Teacher":
        return Teacher(
            self.top_ids[targets], self.top_probabilities[targets], self.rest_probability[targets], self.sft_weight
        )

    def padded(self, targets: int) -> "Teacher":
        """Return the same with rows of zeros added, up to this many targets."""
        padding = (0, 0, 0, targets - len(self.top_ids))
        return Teacher(
            functional.pad(self.top_ids, padding),
            functional.pad(self.top_probabilities, padding),
            functional.pad(self.rest_probability, padding),
            self.sft_weight,
        )


def teacher_of(scored: dict[str, Tensor], sft_weight: float) -> Teacher:
    """Return the teacher that a batch's `scored` describes, with its rows flattened."""
    logprobs = torch.cat([scored["top_logprobs"].float(), scored["rest"][..., None]], -1).flatten(0, 1)
    probabilities = logprobs.softmax(-1)  # they were stored rounded, so they are made to add up to 1 again
    return Teacher(
        top_ids=scored["top_ids"].flatten(0, 1).long(),
        top_probabilities=probabilities[:, :-1],
        rest_probability=probabilities[:, -1:],
        sft_weight=sft_weight,
    )


def stored_scores(logits: Tensor, ids: Tensor, top_k: int, words: int) -> Tensor:
    """Return what a store keeps of a model's logits, as a row for each target.

    Column 0 is the target's log-probability. With `top_k` there follow that of the rest, the k of the top, and the
    top's k ids. The top is chosen among the first `words` tokens, which are the tokenizer's. A model's further logits
    are padding, which its student need not have.
    """
    target_logprobs = -functional.cross_entropy(logits, ids, reduction="none")[:, None]
    if not top_k:
        return target_logprobs
    logprobs = logits[:, :words].log_softmax(-1)
    top_logprobs, top_ids = logprobs.topk(min(top_k, logprobs.shape[1]))
    rest_logprob = _row_sums(logprobs.exp_().scatter_(1, top_ids, 0)).log()
    return torch.cat([target_logprobs, rest_logprob, top_logprobs.clamp_min(-1e4), top_ids.to(top_logprobs.dtype)], 1)


def token_losses(logits: Tensor, ids: Tensor, teacher: Teacher | None) -> Tensor:
    """Return each target's cross-entropy, or its divergence from a teacher.

    Autograd takes the gradient of this. It is the slow twin of the functions that work one out by hand.
    """
    if teacher is None:
        return functional.cross_entropy(logits, ids, reduction="none")
    logprobs = logits.log_softmax(-1)
    rest_logprob = _row_sums(logprobs.exp().scatter(1, teacher.top_ids, 0)).log()
    top_logprobs = logprobs.gather(1, teacher.top_ids)
    return _divergence(teacher, top_logprobs, rest_logprob, logprobs.gather(1, ids[:, None]))[:, 0]


def divergence_and_gradient(
    raw: Tensor, ids: Tensor, loss_weights: Tensor, head: Any, teacher: Teacher
) -> tuple[Tensor, Tensor]:
    """Return the weighted divergences, of shape (targets, 1), and the gradient of their sum for the raw logits.

    `head` is the `chunks.Head` that turns raw logits into the model's. This passes over the logits no more often than
    the cross-entropy does.
    """
    logits = head.logits(raw)
    ids = ids[:, None]
    loss_weights = loss_weights[:, None]

    # A mass is a probability of the student's that is not yet divided by the normalizer.
    highest = logits.amax(1, keepdim=True)
    masses = (logits - highest).exp_()
    top_masses = masses.gather(1, teacher.top_ids)
    rest_mass = _row_sums(masses.scatter_(1, teacher.top_ids, 0))
    normalizer = rest_mass + top_masses.sum(1, keepdim=True)
    log_normalizer = highest + normalizer.log()
    top_logprobs = logits.gather(1, teacher.top_ids) - log_normalizer
    target_logprobs = logits.gather(1, ids) - log_normalizer
    losses = _divergence(teacher, top_logprobs, (rest_mass / normalizer).log(), target_logprobs)

    # A logit's gradient is (1 + sft_weight) times the student's probability, less the teacher's, and less sft_weight at
    # the target. The teacher's rest is shared among its tokens in the student's proportions.
    scale = loss_weights * head.scale
    per_mass = (1 + teacher.sft_weight) / normalizer
    gradient = masses.mul_((per_mass - teacher.rest_probability / rest_mass) * scale)
    gradient.scatter_(1, teacher.top_ids, (top_masses * per_mass - teacher.top_probabilities) * scale)
    gradient.scatter_add_(1, ids, -teacher.sft_weight * scale)
    if head.cap is not None:
        gradient *= 1 - (logits / head.cap) ** 2  # the derivative of tanh
    return losses * loss_weights, gradient.to(raw.dtype)


def _row_sums(probabilities: Tensor) -> Tensor:
    """Return sums of shape (targets, 1), which are never 0."""
    return probabilities.sum(1, keepdim=True).clamp_min(_LEAST_PROBABILITY)


def _divergence(teacher: Teacher, top_logprobs: Tensor, rest_logprob: Tensor, target_logprobs: Tensor) -> Tensor:
    """Return each target's loss, of shape (targets, 1). The log-probabilities are the student's."""
    probabilities = torch.cat([teacher.top_probabilities, teacher.rest_probability], 1)
    student_logprobs = torch.cat([top_logprobs, rest_logprob], 1)
    divergence = (torch.xlogy(probabilities, probabilities) - probabilities * student_logprobs).sum(1, keepdim=True)
    return divergence - teacher.sft_weight * target_logprobs
