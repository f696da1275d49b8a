"""raysft turns raw fine-tuning data into exactly the batches a model should see."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Public names load on first use: prepare's workers must not pay for torch, nor `--help` for Ray.
_HOMES = {
    "RaysftError": "raysft.errors",
    "Recipe": "raysft.recipe.schema",
    "Store": "raysft.store.reader",
    "open_store": "raysft.store.reader",
    "prepare": "raysft.pipeline.prepare",
}

__all__ = [*_HOMES, "pipeline"]


def __getattr__(name: str) -> Any:
    if name == "pipeline":
        return import_module("raysft.pipeline")
    if name not in _HOMES:
        raise AttributeError(f"module 'raysft' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
