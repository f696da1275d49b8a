"""The losses over groups of scored answers: DPO and its variants, SimPO, KTO, and a reward model's loss.

Each turns an answer into a reward. KTO then compares each reward with a baseline, and the others compare the rewards of
a better and a worse answer. The margin is that difference, and the accuracy is the share of margins above zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import logsigmoid

from raysft.errors import UsageError
from raysft.loading.collate import Batch
from raysft.modeling.logprobs import answer_logprobs, answer_rewards, sample_logprobs
from raysft.objectives import OBJECTIVES
from raysft.recipe.training import LossOptions
from raysft.store.reader import Store
from raysft.store.scores import Wanted
from raysft.training.precision import precision_name

FIGURES = ("loss", "accuracy", "margin")
"""What a group loss reports, in the order in which its tensors hold them."""
_WITH_REFERENCE = ("dpo", "dpo_norm", "ipo", "kto")
_LENGTH_NORMALIZED = ("dpo_norm", "ipo", "simpo")


@dataclass(frozen=True)
class GroupLoss:
    name: str
    options: LossOptions

    @property
    def has_reference(self) -> bool:
        """Whether the batches need the `reference` log-probability of each answer."""
        return self.name in _WITH_REFERENCE

    @property
    def settings(self) -> dict[str, Any]:
        """The options that a checkpoint records of this loss."""
        keys = set(LossOptions.model_fields) - {"reference", "teacher", "top_k"}
        return {**self.options.model_dump(include=keys), "loss": self.name}

    def baseline(self, model: Any, batches: Iterable[Batch]) -> Tensor | float:
        """Return KTO's estimate of the divergence from the reference, over these batches of every rank, or else 0."""
        if self.name != "kto":
            return 0.0
        totals = torch.zeros(2, dtype=torch.float64, device=next(model.parameters()).device)
        log_ratio, count = totals  # views, so that one collective call adds up both
        with torch.no_grad():
            for batch in batches:
                mismatched = batch["mismatched"]
                log_ratio += (sample_logprobs(model, mismatched) - mismatched["reference"]).sum()
                count += len(mismatched["reference"])
        if dist.is_initialized():
            dist.all_reduce(totals)
        return (log_ratio / count.clamp(min=1)).clamp(min=0)

    def figures(self, model: Any, batch: Batch, baseline: Tensor | float, parts: list[Tensor] | None = None) -> Tensor:
        """Return the batch's part of its step's `FIGURES`."""
        sums = self.sums(model, batch, baseline, parts)
        return self.means(sums, groups=batch["num_items_in_batch"], best_tokens=batch["best_tokens_in_batch"])

    def sums(self, model: Any, batch: Batch, baseline: Tensor | float, parts: list[Tensor] | None = None) -> Tensor:
        """Return the `FIGURES`, each summed over the batch's groups, and then the cross-entropy of its best answers.

        The loss of each pair or lone answer is appended to `parts`, and then each answer's summed SFT term.
        """
        if self.name == "reward":
            outputs = answer_rewards(model, batch)
            rewards = outputs
        else:
            outputs = answer_logprobs(model, batch)
            rewards = self._implicit_rewards(outputs, batch)

        if self.name == "kto":
            losses, margins = self._kto_losses(rewards, batch, baseline)
            weights = 1.0
        else:
            losses, margins = self._pair_losses(rewards, batch)
            weights = batch["pair_weights"]
        if parts is not None:
            parts += [losses.detach(), -self.options.sft_weight * outputs.detach()]
        figures = (torch.stack([losses, margins > 0, margins]) * weights).sum(1)
        cross_entropy = -(outputs * batch["answer_is_best"]).sum()
        return torch.cat([figures, cross_entropy[None]])

    def means(self, sums: Tensor, groups: Tensor | float, best_tokens: Tensor | float) -> Tensor:
        """Turn `sums` into the `FIGURES`. The SFT term is a mean over tokens, as the `sft` loss is."""
        loss, accuracy, margin, cross_entropy = sums
        sft_term = self.options.sft_weight * cross_entropy / best_tokens
        return torch.stack([loss / groups + sft_term, accuracy / groups, margin / groups])

    def _implicit_rewards(self, logprobs: Tensor, batch: Batch) -> Tensor:
        """Return the reward that a language model's log-probability of each answer implies."""
        if self.has_reference:
            logprobs = logprobs - batch["reference"]
        if self.name in _LENGTH_NORMALIZED:
            logprobs = logprobs / batch["answer_tokens"]
        return self.options.beta * logprobs

    def _kto_losses(self, rewards: Tensor, batch: Batch, baseline: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return the loss and the margin of each answer."""
        is_good = batch["answer_scores"] > 0
        above_baseline = rewards - self.options.beta * baseline
        margins = torch.where(is_good, above_baseline, -above_baseline)
        weights = torch.where(is_good, self.options.desirable_weight, self.options.undesirable_weight)
        return weights * torch.sigmoid(-margins), margins

    def _pair_losses(self, rewards: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss and the margin of each pair."""
        better, worse = rewards[batch["pairs"]]
        margins = better - worse
        if self.name == "ipo":
            losses = ((margins - 0.5) / self.options.beta) ** 2
        elif self.name == "simpo":
            losses = -logsigmoid(margins - self.options.simpo_gamma)
        else:
            losses = -logsigmoid(margins)
        return losses, margins


def choose_group_loss(store: Store, options: LossOptions) -> GroupLoss | None:
    """Return the loss that the options name, or else the store's default. Return None for a loss over tokens.

    It raises if the loss does not fit the store or the other options.
    """
    objective = OBJECTIVES[store.objective]
    if options.loss:
        name: str = options.loss
    elif options.teacher:
        name = "distill"
    else:
        name = objective.losses[0]

    if name not in objective.losses:
        fitting_objective = next(key for key, other in OBJECTIVES.items() if name in other.losses)
        raise UsageError(
            f"the {name} loss does not fit this store, whose objective is {store.objective}. "
            f"Use --loss {' or '.join(objective.losses)}, or prepare the data with --objective {fitting_objective}."
        )
    if options.reference and name not in _WITH_REFERENCE:
        raise UsageError(f"the {name} loss has no reference model. Remove `reference`.")
    if options.sft_weight and name in ("sft", "reward"):
        raise UsageError(f"the {name} loss takes no SFT term. Remove `sft_weight`.")
    if name == "distill" and not options.teacher:
        raise UsageError("the distill loss has a teacher. Name it with --teacher.")
    if name != "distill" and options.teacher:
        raise UsageError(f"the {name} loss has no teacher. Remove `teacher`.")
    return GroupLoss(name, options) if objective.has_groups else None


def wanted_scores(loss: GroupLoss | None, options: LossOptions, bf16: bool) -> Wanted | None:
    """Return what the loss needs of a teacher's or a reference's pass over the store, if anything."""
    if options.teacher:
        return Wanted(options.top_k)
    if loss and loss.has_reference:
        return Wanted(precision=precision_name(bf16))  # the model's own precision, so that rounding cancels
    return None
