"""The loss on a store's evaluation side, for each source: during a run, or for any model."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from raysft import files
from raysft.console import say
from raysft.errors import RaysftError
from raysft.loading.batches import Batches
from raysft.loading.checking import choose_paths
from raysft.loading.collate import Batch, Collator
from raysft.loading.head import summed_loss
from raysft.recipe.training import TrainOptions
from raysft.store.reader import Store, open_store
from raysft.training.compatibility import check_model, check_shards, starting_model
from raysft.training.model import attention_backends, uses_bf16


def evaluation_sources(store: Store) -> dict[str, dict[str, float]]:
    """For each source of the evaluation side, the weights that leave out the others."""
    names = dict.fromkeys(shard.source for shard in store.shards("eval"))
    return {name: {other: 0.0 for other in names if other != name} for name in names}


def loss_and_weight(model: Any, steps: Iterable[list[Batch]], device: torch.device, bf16: bool) -> torch.Tensor:
    """The summed loss of these batches, and the sum of their targets' weights."""
    total = torch.zeros(2, dtype=torch.float64, device=device)
    model.eval()
    for batch in (batch for batches in steps for batch in batches):
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            total += torch.stack([summed_loss(model, batch), batch["target_weights"].sum()])
    return total


def evaluate(path: str | os.PathLike[str], options: TrainOptions, tell: Callable[[str], None] = say) -> dict[str, Any]:
    """`loss` and `trained_tokens` in all and under `sources`, computed in this process on one device."""
    store = open_store(path)
    if not (sources := evaluation_sources(store)):
        raise RaysftError(
            f"{files.redact(store.path)} has no evaluation data. Prepare it with --eval FILE or --eval-fraction."
        )
    if options.device == "gpu" and not torch.cuda.is_available():
        raise RaysftError("this machine has no GPU that torch can use. Pass --device cpu.")
    device = torch.device("cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu")
    check_shards(store)
    pretrained, bf16 = starting_model(store, options.model), uses_bf16(options, device)
    if check_model(store, pretrained):
        raise RaysftError(
            f"{pretrained.name} lacks the tokens that the store added. Give --model one that was trained with them."
        )
    model = pretrained.load(torch.bfloat16 if bf16 else torch.float32).requires_grad_(False).to(device)
    collator = Collator.for_store(store, "padded", options.micro_batch, fields=[])
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
        collator = choose_paths(model, collator, attention_backends(store, options, model, device, bf16), tell, False)
    shape: dict[str, Any] = {"side": "eval", "collator": collator, "device": device, "rank": 0, "world_size": 1}
    sums = {
        name: loss_and_weight(
            model, Batches(store, options.micro_batch, weights=alone, **shape).by_step(), device, bf16
        )
        for name, alone in sources.items()
    }

    def figures(names: Iterable[str]) -> dict[str, Any]:
        summed, weight = torch.stack([sums[name] for name in names]).sum(0)
        tokens = sum(shard.trained_tokens for shard in store.shards("eval") if shard.source in names)
        return {"loss": float(summed / weight), "perplexity": float((summed / weight).exp()), "trained_tokens": tokens}

    return {"model": pretrained.name, **figures(sums), "sources": {name: figures([name]) for name in sums}}
