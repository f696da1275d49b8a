"""This file runs a stock transformers model on a batch, with the inputs and masks that keep packed samples apart.

`head.py` and `logprobs.py` build the losses on it.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from raysft.errors import RaysftError, UsageError
from raysft.loading.collate import FLEX_BLOCK, Batch
from raysft.loading.slices import unsliced
from raysft.modeling.anatomy import MASKED_LAYERS, is_classifier, layer_kinds, unwrapped
from raysft.modeling.attention import block_mask, dense_mask
from raysft.modeling.backends import attention_setting
from raysft.modeling.hybrids.mixers import route_of
from raysft.modeling.vision import image_inputs, image_reach, two_way_layers

STAND_IN_LOGITS = 64
"""A sequence classifier has no logits to check, so this many features of its last hidden state stand in for them."""

_INPUT_KEYS = ("input_ids", "position_ids", "attention_mask", "use_cache", "max_length_q", "max_length_k", "slicing")
_VARYING_INPUT_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "key_index")
"""The length of these inputs differs between batches of one shape."""
_MASK_BACKENDS = ("eager", "sdpa", "flex_attention")
_MIXER_LAYERS = ("linear_attention", "conv")


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that puts torch's random generators back as they were, on the CPU and on this device."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device])


def classifier_returning(inner: Any, pick: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """Return a context in which each row of a classifier's `logits` is the vector `pick(hidden, scores)`.

    Those two have the shapes (rows, tokens, features) and (rows, tokens, labels). The result must leave through the
    model's output, because DDP and FSDP hang the hooks of their backward pass on that.
    """

    def replace_scores(layer: Any, inputs: tuple[Tensor, ...], scores: Tensor) -> Tensor:
        # Every token gets the vector, so it does not matter which one the classifier takes for a row's last.
        rows, tokens = scores.shape[:2]
        return pick(inputs[0], scores).expand(rows, tokens, -1)

    return inner.score.register_forward_hook(replace_scores)


def logits_of(model: Any, batch: Batch, **options: Any) -> Tensor:
    """Run the model on a batch, with its masks, its images and the route of its mixers. Return its `logits`."""
    inner = unwrapped(model)
    route = route_of(inner, batch)
    inputs = model_inputs(batch, inner.config, inner.dtype, has_mixers=route is not None)
    if route is not None:
        inputs["route"] = route
    with image_inputs(inner, batch, inputs) as all_inputs:
        logits = model(**all_inputs, **options).logits
    if route is not None and not route.taken:
        raise RaysftError(
            f"the mixers of {type(inner).__name__} cannot be told where a sample ends. Use padded batches."
        )
    return logits


def target_logits(model: Any, batch: Batch) -> Tensor:
    """Return the logits that predict `target_ids`, of shape (rows, targets, vocabulary).

    No other logits are computed, where the model allows that.
    """
    inner = unwrapped(model)
    index = batch["target_index"]  # (rows, targets)
    if is_classifier(inner):

        def stand_in_logits(hidden: Tensor, scores: Tensor) -> Tensor:
            return hidden[..., :STAND_IN_LOGITS].take_along_dim(index[..., None], 1).ravel()

        with classifier_returning(inner, stand_in_logits):
            return logits_of(model, batch)[0].view(*index.shape, -1)
    if "logits_to_keep" in inspect.signature(inner.forward).parameters:
        to_keep = index[0] if len(index) == 1 else index
        return logits_of(model, batch, logits_to_keep=to_keep)
    return logits_of(model, batch).take_along_dim(index[..., None], dim=1)


def model_inputs(
    batch: Batch, config: Any, dtype: torch.dtype = torch.float32, has_mixers: bool = False
) -> dict[str, Any]:
    """Return a transformers model's arguments for a batch's text: no labels, and the mask that its back end takes."""
    inputs = {key: batch[key] for key in _INPUT_KEYS if key in batch}
    for key in _VARYING_INPUT_KEYS:
        if key in batch:
            inputs[key] = batch[key]
            torch._dynamo.maybe_mark_dynamic(inputs[key], 0)  # so that a compiled block serves any number of samples
    if getattr(config.get_text_config(), "output_router_logits", False):
        inputs["output_router_logits"] = False  # the model's own balancing loss cannot take a pack's mask

    backend, is_sliced = attention_setting(config)
    if "slicing" in batch and not is_sliced:
        raise UsageError(
            "the batch is a slice of its packs, and the model is not set for that. Pass model= to the loader."
        )
    kinds = layer_kinds(config)
    two_way_kinds = two_way_layers(config) if "image_rows" in batch else ()

    if "subtree_end" not in batch:  # the batch is padded, or keeps its samples apart by their bounds
        if "key_index" in batch and backend != "varlen":
            raise UsageError(f"the batch was made for varlen, and the model uses {backend}. Pass model= to the loader.")
        if two_way_kinds:
            raise UsageError(f"{backend} cannot let an image's tokens see each other. Use flex_attention or sdpa.")
        return inputs

    layers_take_mask = has_mixers or set(kinds) <= set(MASKED_LAYERS)
    if backend not in _MASK_BACKENDS or not layers_take_mask:
        # Position ids alone must keep the samples apart here, and they cannot describe a branch.
        if batch.get("branches") or two_way_kinds:
            raise RaysftError(
                f"a model with {', '.join(kinds)} layers on {backend} cannot take the mask of a token tree. "
                "Use sdpa, flex_attention or varlen, or prepare with --layout flat."
            )
        return inputs

    if backend == "flex_attention" and batch["subtree_end"].shape[1] % FLEX_BLOCK:
        raise UsageError("the model uses flex_attention and the batch was not made for it. Pass model= to the loader.")
    # transformers takes one mask, or a mask for each kind of layer. That of a mixer is None.
    masks: dict[str, Any] = {}
    if has_mixers:
        masks = dict.fromkeys([*_MIXER_LAYERS, *kinds])
    masked_kinds = [kind for kind in kinds if kind in MASKED_LAYERS] or ["full_attention"]
    for kind in masked_kinds:
        masks[kind] = _mask(batch, config.get_text_config(), kind, backend, dtype, is_two_way=kind in two_way_kinds)
    inputs["attention_mask"] = masks if len(masks) > 1 else masks[masked_kinds[0]]
    return inputs


def _mask(batch: Batch, text_config: Any, kind: str, backend: str, dtype: torch.dtype, *, is_two_way: bool) -> Any:
    """Return the mask for one kind of layer, in the form that the back end takes."""
    limits = {}
    if kind == "sliding_attention":
        limits["window"] = text_config.sliding_window
    if kind == "chunked_attention":
        limits["chunk"] = text_config.attention_chunk_size
    if is_two_way:
        limits["reach"] = image_reach(batch)
    end = batch["subtree_end"]
    position = unsliced(batch)["position_ids"]
    if backend == "flex_attention":
        return block_mask(end, position, **limits)
    mask = dense_mask(end, position, **limits)
    if backend == "eager":  # it adds the mask to its scores
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
    return mask
