"""raysft turns raw fine-tuning data into exactly the batches a model should see."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Public names load on first use: prepare's workers must not pay for torch, nor `--help` for Ray.
_HOMES = {
    "Batches": "raysft.loading.batches",
    "Collator": "raysft.loading.collate",
    "RayBatches": "raysft.training.ray_batches",
    "RaysftError": "raysft.errors",
    "Recipe": "raysft.recipe.schema",
    "Store": "raysft.store.reader",
    "StoreTrainer": "raysft.training.hf_trainer",
    "VerdictCollator": "raysft.loading.verdict",
    "checked_collator": "raysft.loading.checking",
    "load_recipe": "raysft.recipe.load",
    "loss": "raysft.training.loss",
    "open_store": "raysft.store.reader",
    "per_token_view": "raysft.samples.memory",
    "prepare": "raysft.pipeline.prepare",
    "samples_from_ids": "raysft.samples.memory",
    "samples_from_messages": "raysft.samples.memory",
    "samples_from_strings": "raysft.samples.memory",
    "train": "raysft.training.launch",
}

__all__ = [*_HOMES, "pipeline"]


def __getattr__(name: str) -> Any:
    if name == "pipeline":
        return import_module("raysft.pipeline")
    if name not in _HOMES:
        raise AttributeError(f"module 'raysft' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
