"""The loss, for every layout and every kind of batch."""

import torch

from raysft.loading.collate import Batch
from raysft.loading.head import summed_loss


def loss(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """Run a transformers causal model on a batch, and give the batch's part of the step's loss.

    Call `backward` on it as it is. Summed over a step's batches and averaged over ranks, as DDP and FSDP average
    gradients, it is the weighted mean over every target token of the global batch.

    Example:
        raysft.loss(model, batch).backward()
    """
    return summed_loss(model, batch) / batch["num_items_in_batch"]
