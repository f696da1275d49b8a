"""raysft turns raw fine-tuning data into exactly the batches a model should see."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# The module that defines each public name. It is imported when the name is first used, so that the workers of `prepare`
# do not pay for torch, and `--help` does not pay for Ray.
_MODULE_OF = {
    "Batches": "raysft.training.batches",
    "Collator": "raysft.loading.collate",
    "RayBatches": "raysft.training.ray_batches",
    "RaysftError": "raysft.errors",
    "Recipe": "raysft.recipe.schema",
    "Store": "raysft.store.reader",
    "StoreTrainer": "raysft.training.hf_trainer",
    "VerdictCollator": "raysft.loading.verdict",
    "checked_collator": "raysft.modeling.check.checking",
    "load_recipe": "raysft.formats.load_recipe",
    "loss": "raysft.training.objectives.loss",
    "open_store": "raysft.store.reader",
    "pack": "raysft.packing.memory",
    "per_token_view": "raysft.samples.memory",
    "pipeline": "raysft.preparing.pipeline",
    "prepare": "raysft.preparing.prepare",
    "read": "raysft.preparing.read",
    "sample_logprobs": "raysft.modeling.logprobs",
    "samples_from_ids": "raysft.samples.memory",
    "samples_from_messages": "raysft.samples.memory",
    "samples_from_strings": "raysft.samples.memory",
    "token_logprobs": "raysft.modeling.logprobs",
    "train": "raysft.training.driver.launch",
}

if TYPE_CHECKING:  # Type checkers and editors cannot follow `__getattr__`, so they get the same names here.
    from raysft.errors import RaysftError as RaysftError
    from raysft.formats.load_recipe import load_recipe as load_recipe
    from raysft.loading.collate import Collator as Collator
    from raysft.loading.verdict import VerdictCollator as VerdictCollator
    from raysft.modeling.check.checking import checked_collator as checked_collator
    from raysft.modeling.logprobs import sample_logprobs as sample_logprobs
    from raysft.modeling.logprobs import token_logprobs as token_logprobs
    from raysft.packing.memory import pack as pack
    from raysft.preparing.pipeline import pipeline as pipeline
    from raysft.preparing.prepare import prepare as prepare
    from raysft.preparing.read import read as read
    from raysft.recipe.schema import Recipe as Recipe
    from raysft.samples.memory import per_token_view as per_token_view
    from raysft.samples.memory import samples_from_ids as samples_from_ids
    from raysft.samples.memory import samples_from_messages as samples_from_messages
    from raysft.samples.memory import samples_from_strings as samples_from_strings
    from raysft.store.reader import Store as Store
    from raysft.store.reader import open_store as open_store
    from raysft.training.batches import Batches as Batches
    from raysft.training.driver.launch import train as train
    from raysft.training.hf_trainer import StoreTrainer as StoreTrainer
    from raysft.training.objectives.loss import loss as loss
    from raysft.training.ray_batches import RayBatches as RayBatches
else:
    __all__ = list(_MODULE_OF)

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'raysft' has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name]), name)

    def __dir__():
        return [*__all__, "__version__"]
