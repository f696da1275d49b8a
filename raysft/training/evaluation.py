"""`raysft evaluate`: any model's loss on a store's evaluation data, computed in this process on one device."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from raysft import files
from raysft.console import say
from raysft.errors import RaysftError
from raysft.loading.collate import Collator
from raysft.loading.plan import Plan
from raysft.modeling.backends import uses_bf16
from raysft.modeling.weights.compatibility import check_shards, starting_model
from raysft.modeling.weights.pretrained import Pretrained
from raysft.recipe.training import TrainOptions
from raysft.scoring.models import check_scorer, load_scoring_model, weights_identity
from raysft.scoring.packs import Scorer
from raysft.scoring.ranks import missing_parts, score_parts
from raysft.store.reader import Store, open_store
from raysft.store.scores import Scores, find_scores
from raysft.training.batches import Batches
from raysft.training.eval_sums import add_sources, evaluation_sources, groups_summed, mean_figures, sum_figures
from raysft.training.objectives.group_loss import GroupLoss, choose_group_loss, wanted_scores
from raysft.training.precision import autocast, precision_name
from raysft.training.saving.trained_with import evaluation_reference, with_trained_loss


def evaluate(path: str | os.PathLike[str], options: TrainOptions, tell: Callable[[str], None] = say) -> dict[str, Any]:
    """Return the figures over all of the store's evaluation data, and under `sources` those of each source."""
    store = open_store(path)
    if not evaluation_sources(store):
        raise RaysftError(
            f"{files.redact(store.path)} has no evaluation data. Prepare it with --eval FILE or --eval-fraction."
        )
    device = _choose_device(options)
    check_shards(store)
    pretrained = starting_model(store, options.model)
    bf16 = uses_bf16(options, device)
    is_reward_model = _is_reward_model(pretrained)
    options = with_trained_loss(options, store, pretrained)
    group_loss = _choose_loss(store, options, pretrained.name, is_reward_model=is_reward_model)

    evaluation = _Evaluation(store=store, options=options, group_loss=group_loss, device=device, bf16=bf16, tell=tell)
    with autocast(device, bf16):
        scores = evaluation.reference_scores(pretrained)
        sums_by_source = evaluation.sum_sources(replace(pretrained, classifier=is_reward_model), scores)
    return {
        "model": pretrained.name,
        **evaluation.figures(sums_by_source),
        "sources": {name: evaluation.figures({name: sums}) for name, sums in sums_by_source.items()},
    }


def _choose_device(options: TrainOptions) -> torch.device:
    if options.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if options.device == "gpu":
        raise RaysftError("this machine has no GPU that torch can use. Pass --device cpu.")
    return torch.device("cpu")


def _is_reward_model(pretrained: Pretrained) -> bool:
    architectures = pretrained.config().architectures or ()
    return any(name.endswith("ForSequenceClassification") for name in architectures)


def _choose_loss(store: Store, options: TrainOptions, model_name: str, *, is_reward_model: bool) -> GroupLoss | None:
    """Return the group loss, if any. A reward model is evaluated by the reward loss, and no other model is."""
    if is_reward_model and not options.loss:
        options = options.model_copy(update={"loss": "reward"})
    group_loss = choose_group_loss(store, options)
    is_reward_loss = group_loss is not None and group_loss.name == "reward"
    if is_reward_model and not is_reward_loss:
        raise RaysftError(f"{model_name} is a reward model. Leave out --loss.")
    if is_reward_loss and not is_reward_model:
        raise RaysftError(f"{model_name} is no reward model. Leave out --loss.")
    return group_loss


@dataclass(frozen=True)
class _Evaluation:
    store: Store
    options: TrainOptions
    group_loss: GroupLoss | None
    device: torch.device
    bf16: bool
    tell: Callable[[str], None]

    def reference_scores(self, pretrained: Pretrained) -> Scores | None:
        """Return the scores of this model's reference or teacher, if the loss has one. Missing ones are computed."""
        wanted = wanted_scores(self.group_loss, self.options, self.bf16)
        if not wanted:
            return None
        reference = evaluation_reference(self.options, self.store, pretrained)
        if self.group_loss:
            self.tell(f"The reference is {reference.name}, and beta is {self.options.beta}.")
        else:
            self.tell(f"The teacher is {reference.name}.")
        identity = weights_identity(reference, reference.weights_name())
        scores = find_scores(self.store, reference.name, identity, wanted)
        missing = missing_parts(scores, Plan(self.store, 1, side="eval"), range(0))
        if missing:
            model, collator = self._load(reference)
            scorer = Scorer(self.store, model, collator, wanted)
            list(score_parts(scores, scorer, missing, precision_name(self.bf16), self.tell))
        return scores

    def sum_sources(self, pretrained: Pretrained, scores: Scores | None) -> dict[str, torch.Tensor]:
        """Load the model, and return its sums over each source."""
        model, collator = self._load(pretrained)
        sums_by_source = {}
        for name, weights in evaluation_sources(self.store).items():
            loader = Batches(
                self.store,
                self.options.micro_batch,
                side="eval",
                weights=weights,
                collator=collator,
                device=self.device,
                rank=0,
                world_size=1,
            )
            loader.scores = scores
            sums_by_source[name] = sum_figures(model, loader, self.group_loss, self.options.sft_weight)
        return sums_by_source

    def figures(self, sums_by_source: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Return the figures of these sources together."""
        sums = add_sources(sums_by_source)
        figures: dict[str, Any] = mean_figures(sums, self.group_loss)
        if self.group_loss:
            figures["groups"] = groups_summed(sums)
            return figures
        if not self.options.teacher:
            # torch's exp gives infinity where math.exp would raise.
            figures["perplexity"] = float(torch.tensor(figures["loss"], dtype=torch.float64).exp())
        shards = [shard for shard in self.store.shards("eval") if shard.source in sums_by_source]
        figures["trained_tokens"] = sum(shard.trained_tokens for shard in shards)
        return figures

    def _load(self, pretrained: Pretrained) -> tuple[Any, Collator]:
        check_scorer(self.store, pretrained)
        return load_scoring_model(self.store, pretrained, self.options, [self.device], self.bf16, self.tell)
