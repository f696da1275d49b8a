"""These functions find the parts of a transformers model.

A block is one of a model's repeated layers. A tower is a module beside the language model, such as a vision encoder,
an audio encoder or the projector of either.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

MASKED_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
"""The kinds of layer that take an attention mask."""
_PROJECTOR_NAME = re.compile(r"(connector|projector|\.merger|merger_list\.\d+|embed_vision)$")


def layer_kinds(config: Any) -> list[str]:
    """Return the distinct kinds of layer in a model, in transformers' words."""
    config = config.get_text_config()
    if getattr(config, "layer_types", None):
        return sorted(set(config.layer_types))
    # A config.json may carry a window that its architecture never reads.
    if _has_parameter(type(config).__init__, "sliding_window") and config.sliding_window:
        return ["sliding_attention"]
    return ["full_attention"]


@cache  # every batch asks, and a config's signature takes as long to read as a small layer does to run
def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def unwrapped(model: Any) -> Any:
    """Return the transformers model inside DDP, torch.compile and peft."""
    while (wrapped := model._modules.get("module") or model._modules.get("_orig_mod")) is not None:
        model = wrapped
    if hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model


def without_ddp(model: Any) -> Any:
    """Return the model to call on one rank alone. DDP would wait for the other ranks."""
    return getattr(model, "module", model)


def is_classifier(inner: Any) -> bool:
    return inner.get_output_embeddings() is None and hasattr(inner, "score")


def output_layer(model: Any) -> Any:
    """Return the layer that gives a model's logits, or a classifier's score."""
    return model.score if is_classifier(model) else model.get_output_embeddings()


def blocks(inner: Any) -> list[Any]:
    """Return the blocks of the language model and of any tower."""
    class_names = set(inner._no_split_modules or ())

    def is_block(module: torch.nn.Module) -> bool:
        # FSDP gives a module a new subclass, so the base classes count too.
        return any(base.__name__ in class_names for base in type(module).__mro__)

    return [module for module in inner.modules() if is_block(module)]


def text_blocks(inner: Any) -> list[Any]:
    """Return the blocks of the language model alone."""
    in_towers = set(tower_modules(inner))
    return [block for block in blocks(inner) if block not in in_towers]


def towers(model: Any) -> dict[str, torch.nn.Module]:
    """Return a model's towers by name. They are the largest modules that hold no part of the language model."""
    if model.config.get_text_config() is model.config:
        return {}
    text_parts = (model.get_decoder(), model.get_input_embeddings(), output_layer(model))

    def towers_within(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, torch.nn.Module]]:
        for name, child in module.named_children():
            if not any(descendant in text_parts for descendant in child.modules()):
                yield prefix + name, child
            elif child not in text_parts:
                yield from towers_within(child, f"{prefix}{name}.")

    return dict(towers_within(model, ""))


def tower_modules(model: Any) -> list[torch.nn.Module]:
    """Return the towers, and every module within them."""
    return [module for tower in towers(model).values() for module in tower.modules()]


def trained_vision_modules(model: Any, vision: str) -> dict[str, torch.nn.Module]:
    """Return by name the modules beside the language model that are trained under this value of `train.vision`."""
    vision_towers = {name: tower for name, tower in towers(model).items() if "audio" not in name}
    if vision == "all":
        return vision_towers
    projectors = {}
    if vision == "projector":
        for tower_name, tower in vision_towers.items():
            for name, module in tower.named_modules(prefix=tower_name):
                if _PROJECTOR_NAME.search(name):
                    projectors[name] = module
    return projectors
