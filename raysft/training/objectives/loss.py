"""The losses over tokens, `sft` and `distill`, for every layout and every kind of batch."""

import torch

from raysft.errors import RaysftError
from raysft.loading.collate import Batch
from raysft.loading.labels import GROUPS
from raysft.modeling.head import summed_loss
from raysft.modeling.teacher import teacher_of


def loss(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """Run a transformers causal model on a batch, and return the batch's part of the step's loss.

    Call `backward` on it as it is. Summed over a step's batches and averaged over ranks, as DDP and FSDP average
    gradients, it is the weighted mean over every target token of the global batch.

    Example:
        raysft.loss(model, batch).backward()
    """
    if "groups" in batch:
        raise RaysftError(
            f"this batch holds {GROUPS}, and raysft.loss would train them all. "
            "Compute the loss from raysft.sample_logprobs(model, batch), or use raysft.StoreTrainer."
        )
    return summed_loss(model, batch) / batch["num_items_in_batch"]


def token_loss(
    model: torch.nn.Module, batch: Batch, sft_weight: float, parts: list[torch.Tensor] | None = None
) -> torch.Tensor:
    """Return the batch's summed loss: its divergence from a teacher whose scores it has, or else its cross-entropy.

    The weighted loss of each target is appended to `parts`.
    """
    teacher = None
    if "scored" in batch:
        teacher = teacher_of(batch["scored"], sft_weight)
    return summed_loss(model, batch, teacher, parts)
