"""The check before training: on the real model, packed samples must behave as they do alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from raysft.console import say
from raysft.errors import RaysftError
from raysft.loading.collate import Collator
from raysft.loading.device import to_device
from raysft.loading.forward import MASKED_LAYERS, layer_kinds, target_logits, unwrapped
from raysft.packing.packs import flat_pack, pack_samples
from raysft.types import Pack, Sample

_PREFIX, _TARGETS = 3, 8
_BETWEEN = 288
"""Tokens of another branch. They outlast the 256-token windows that some older models count by index."""

# Relative errors of the logits. A neighbour's tokens may change nothing but how mixture-of-experts layers round;
# a sample's place in the row changes how every sum rounds.
_LEAK = {torch.float32: 1e-4, None: 2e-2}
_DRIFT = {torch.float32: 1e-3, None: 1e-1}


def checked_collator(
    model: Any, collator: Collator, backends: Sequence[str] = (), tell: Callable[[str], None] = say
) -> Collator:
    """The collator that is right for this model: packed where that is safe, else padded. Trees raise instead.

    The model's attention is set to each of `backends` in turn until one passes. By default it is left as it is.
    """
    inner = unwrapped(model)
    faults: list[str] = []
    current = inner.config.get_text_config()._attn_implementation
    for backend in backends or [current]:
        try:
            if backends:
                inner.set_attn_implementation(backend)
            packed = replace(collator, attention=backend)
            fault = _fault(model, packed)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # any model's code runs here, and it may refuse a packed row in any way
            fault = f"it fails on a pack with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
            if hasattr(model, "reset_iter_state"):  # FSDP is still in the middle of that forward pass
                model.reset_iter_state()
        if fault is None:
            if faults:
                tell(f"Using {backend} attention, because {'; '.join(faults)}.")
            return packed
        faults.append(f"with {backend} {fault}")
    name, why = type(inner).__name__, "; ".join(faults)
    if collator.trees:
        raise RaysftError(f"{name} cannot train on token trees: {why}. Prepare the store with --layout flat.")
    if backends:
        inner.set_attn_implementation(current)
    tell(f"{name} cannot train on packs: {why}. Falling back to padded batches, which are slower and as exact.")
    return replace(collator, attention="padded", padding_side="right")


def _fault(model: Any, collator: Collator) -> str | None:
    inner = unwrapped(model)
    config, embeddings = inner.config.get_text_config(), inner.get_input_embeddings().weight
    if collator.trees and (others := set(layer_kinds(config)) - set(MASKED_LAYERS)):
        return f"its {', '.join(sorted(others))} layers take no attention mask"
    room = min(collator.row_length or _BETWEEN * 2, getattr(config, "max_position_embeddings", None) or _BETWEEN * 2)
    between = max(1, min(_BETWEEN, room - 2 * _PREFIX - _TARGETS))
    random, words = np.random.default_rng(0), embeddings.shape[0]
    prefix, ending = random.integers(2, words, _PREFIX), random.integers(2, words, _TARGETS)
    sample = Sample(np.concatenate([prefix, ending]).astype(np.int32), [(_PREFIX, _PREFIX + _TARGETS, 1.0)])

    def after_another() -> Pack:
        """The sample behind a neighbour, which in a tree is a branch that sorts first."""
        other = Sample(np.concatenate([prefix, [0], random.integers(2, words, between - 1)]).astype(np.int32), [])
        if not collator.trees:
            return flat_pack([other, sample])
        sample.ids[_PREFIX] = 1
        return pack_samples([other, sample], _BETWEEN * 2, "tree")[0]

    packs = [after_another(), after_another(), flat_pack([sample])]
    was_training = model.training
    try:
        model.eval()
        with torch.no_grad():
            batches = (to_device(collator([pack]), embeddings.device) for pack in packs)
            first, second, alone = (target_logits(model, batch)[0] for batch in batches)
    finally:
        model.train(was_training)
    exact = first.dtype == embeddings.dtype == torch.float32 and not torch.is_autocast_enabled(first.device.type)
    precision = torch.float32 if exact else None
    if not _error(first, second) <= _LEAK[precision]:
        return "one sample sees another"
    if not _error(first, alone) <= _DRIFT[precision]:
        return "a sample's result depends on its place in the pack"
    return None


def _error(one: torch.Tensor, other: torch.Tensor) -> float:
    one, other = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (one, other))
    return float(((one - other).norm(dim=-1) / other.norm(dim=-1).clamp_min(1e-30)).mean())
