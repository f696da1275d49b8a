"""This file chooses the precision and the attention back ends for a model on a device, and sets a model's back end.

A back end is what transformers calls an attention implementation: eager, sdpa, flex_attention, flash_attention_2, or
raysft's own varlen. The check before training tries the candidates in order.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from raysft.errors import RaysftError
from raysft.images.rules import has_rule
from raysft.loading.collate import Collator
from raysft.modeling.anatomy import is_classifier, unwrapped
from raysft.modeling.sliced import SLICED_NAMES, sliced_attention
from raysft.modeling.varlen import varlen_attention
from raysft.modeling.vision import two_way_layers
from raysft.recipe.training import TrainOptions
from raysft.store.reader import Store

_DENSE_UP_TO = 512
"""On a CPU, a pack of more tokens than this is faster a sample at a time than under one dense mask."""


class AttentionSetting(NamedTuple):
    backend: str
    is_sliced: bool
    """Whether the model is set to run on slices of packs, under context parallelism."""


def uses_bf16(options: TrainOptions, device: torch.device) -> bool:
    if options.precision != "auto":
        return options.precision == "bf16"
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def attention_backends(store: Store, options: TrainOptions, model: Any, device: torch.device, bf16: bool) -> list[str]:
    """Return the back ends to try, fastest first. An empty list means padded batches."""
    inner = unwrapped(model)
    if options.attention == "flex_attention" and device.type == "cpu":
        raise RaysftError("FlexAttention cannot train on a CPU. Use --attention sdpa.")
    if options.attention == "padded":
        return []
    if options.attention != "auto":
        return [options.attention]
    if store.has_images and not has_rule(inner.config.model_type):
        return []

    backends = []
    if device.type == "cuda":
        backends = _gpu_backends(inner, bf16=bf16, is_flat=store.layout == "flat")
    elif device.type == "cpu" and store.pack_length > _DENSE_UP_TO and options.compile is not True:
        backends = _cpu_backends(inner)
    if store.has_images and two_way_layers(inner.config):  # only a mask can let an image's tokens see each other
        backends = [backend for backend in backends if backend == "flex_attention"]
    return [*backends, attention_setting(inner.config).backend]


def _gpu_backends(inner: Any, *, bf16: bool, is_flat: bool) -> list[str]:
    from transformers.utils import is_flash_attn_2_available

    can_use_flash_kernel = bf16 and inner._supports_flash_attn
    backends = []
    if not getattr(inner.config.get_text_config(), "attention_dropout", 0):
        if inner._supports_flex_attn:
            backends.append("flex_attention")
        if can_use_flash_kernel:
            backends.append("varlen")
    if can_use_flash_kernel and is_flat and is_flash_attn_2_available():
        # It has the same kernel as varlen, but with dropout and soft-capping. It goes second, or first if it is alone.
        backends.insert(1, "flash_attention_2")
    return backends


def _cpu_backends(inner: Any) -> list[str]:
    config = inner.config.get_text_config()
    if getattr(config, "attention_dropout", None) or getattr(config, "attn_logit_softcapping", None):
        return []  # varlen has neither
    if inner._supports_flash_attn and inner._supports_sdpa:
        return ["varlen"]
    return []


def scoring_collator(model: Any, collator: Collator) -> Collator:
    """Return a collator that pads with a classifier's own padding token. Other models need no change.

    A classifier reads the last token that is not its padding. One that has no such token is given the collator's.
    """
    inner = unwrapped(model)
    if not is_classifier(inner):
        return collator
    config = inner.config.get_text_config()
    if config.pad_token_id is None:
        config.pad_token_id = collator.pad_id
    return replace(collator, pad_id=config.pad_token_id)


def attention_setting(config: Any) -> AttentionSetting:
    """Return the attention that a model is set to."""
    name = config.get_text_config()._attn_implementation
    for backend, sliced_name in SLICED_NAMES.items():
        if name == sliced_name:
            return AttentionSetting(backend, is_sliced=True)
    return AttentionSetting(name, is_sliced=False)


def set_attention(inner: Any, backend: str, sliced: bool = False) -> None:
    """Set the attention of the language model. A vision tower keeps its own."""
    _register_backends()
    name = SLICED_NAMES[backend] if sliced else backend
    text_config = inner.config.get_text_config()
    if text_config._attn_implementation == name:
        return
    text_keys = [key for key in inner.config.sub_configs if getattr(inner.config, key) is text_config]
    if text_keys:
        inner.set_attn_implementation({text_keys[0]: name})
    else:
        inner.set_attn_implementation(name)
    if text_config._attn_implementation != name:
        raise ValueError(f"{type(inner).__name__} cannot change its attention")


def _register_backends() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register("varlen", varlen_attention)
    for backend, sliced_name in SLICED_NAMES.items():
        AttentionInterface.register(sliced_name, partial(sliced_attention, backend))
