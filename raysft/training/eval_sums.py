"""Adding up a model's loss over evaluation data, for the training loop, `StoreTrainer` and `raysft evaluate`.

The sums are one flat tensor, so that they can be added over batches, ranks and sources before anything is divided.
Only this file knows what lies where in that tensor.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch

from raysft.loading.collate import Batch
from raysft.loading.slices import unsliced
from raysft.store.reader import Store
from raysft.training.batches import Batches
from raysft.training.objectives.group_loss import FIGURES, GroupLoss
from raysft.training.objectives.loss import token_loss


def evaluation_sources(store: Store) -> dict[str, dict[str, float]]:
    """Return, for each source of the evaluation data, the mixing weights that leave out all the others."""
    names = dict.fromkeys(shard.source for shard in store.shards("eval"))
    weights_by_source = {}
    for name in names:
        weights_by_source[name] = {other: 0.0 for other in names if other != name}
    return weights_by_source


def sum_figures(
    model: Any,
    loader: Batches,
    group_loss: GroupLoss | None,
    sft_weight: float,
    before_step: Callable[[list[Batch]], list[Batch]] = list,
) -> torch.Tensor:
    """Return the sums over this rank's batches. `before_step` takes a step's batches, and returns those to run."""

    def batches() -> Iterator[Batch]:
        for step_batches in loader.by_step():
            yield from before_step(step_batches)

    model.eval()
    with torch.no_grad():
        if group_loss is None:
            batch_sums = (_token_sums(model, batch, sft_weight) for batch in batches())
        else:
            baseline = group_loss.baseline(model, batches())
            batch_sums = (_group_sums(model, batch, group_loss, baseline) for batch in batches())
        return reduce(torch.add, (sums.double() for sums in batch_sums))


def _token_sums(model: Any, batch: Batch, sft_weight: float) -> torch.Tensor:
    summed_loss = token_loss(model, batch, sft_weight)
    weight = unsliced(batch)["target_weights"].sum()
    return torch.stack([summed_loss, weight])


def _group_sums(model: Any, batch: Batch, group_loss: GroupLoss, baseline: torch.Tensor | float) -> torch.Tensor:
    loss_sums = group_loss.sums(model, batch, baseline)
    best_tokens = (batch["answer_tokens"] * batch["answer_is_best"]).sum()
    groups = torch.full_like(best_tokens, batch["groups"])
    return torch.cat([loss_sums, torch.stack([groups, best_tokens])])


def mean_figures(sums: torch.Tensor, group_loss: GroupLoss | None) -> dict[str, float]:
    """Return the weighted mean `loss` over tokens, or the mean `loss`, `accuracy` and `margin` over groups."""
    if group_loss is None:
        summed_loss, weight = sums
        return {"loss": float(summed_loss / weight)}
    *loss_sums, groups, best_tokens = sums
    means = group_loss.means(torch.stack(loss_sums), groups, best_tokens.clamp(min=1))
    return dict(zip(FIGURES, means.tolist(), strict=True))


def groups_summed(sums: torch.Tensor) -> int:
    """Return the number of groups that the sums of a group loss cover."""
    *_, groups, _best_tokens = sums
    return int(groups)


def add_sources(sums_by_source: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.stack(list(sums_by_source.values())).sum(0)
