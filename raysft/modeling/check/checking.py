"""The check before training tries each fast path on the real model, and drops one that fails or gives another result.

The fast paths are the loss in chunks, each attention back end on packs, the states of mixers, and compiled blocks.
A fault is a clause that says what went wrong with one, such as "one sample sees another". `probe.py` finds the faults.
This file decides what to try, and what to tell the user. With `together`, every rank makes the same call, and a fault
on any rank drops the path on all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from raysft.console import say
from raysft.errors import RaysftError
from raysft.loading.collate import Collator
from raysft.modeling.anatomy import unwrapped, without_ddp
from raysft.modeling.backends import attention_setting, set_attention
from raysft.modeling.check.probe import Probe
from raysft.modeling.check.samples import longest_sample
from raysft.modeling.check.thinning import thinned
from raysft.modeling.chunks import Head
from raysft.modeling.compiling import set_compiled
from raysft.modeling.forward import forked_rng
from raysft.modeling.head import heads
from raysft.modeling.hybrids.mixers import Mixing, mixers, mixings


@dataclass(frozen=True)
class Paths:
    """The paths that passed the check. They hold for the same model, device, shapes and versions, and are cached."""

    attention: str
    """A back end, or `padded`."""
    head: Head | None
    """It is None where the loss cannot be taken in chunks."""
    notices: list[str] = field(default_factory=list)
    """They tell the user why each faster path was dropped."""
    mixing: Mixing = "paths"
    """Only a hybrid model uses this."""


def checked_collator(
    model: torch.nn.Module, collator: Collator, backends: Sequence[str] = (), tell: Callable[[str], None] = say
) -> Collator:
    """Return the collator that is right for this model: packed where that is safe, and else padded.

    Token trees cannot be padded, so a model that fails on them raises an error. The model's attention is set to each of
    `backends` in turn until one passes. By default it is left as it is, unless the collator is for `varlen`, which a
    model cannot be loaded with.

    Example:
        collator = raysft.checked_collator(model, raysft.Collator.for_store(store))
    """
    if not backends:
        current = attention_setting(unwrapped(model).config).backend
        backends = ["varlen" if collator.attention == "varlen" else current]
    is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())
    paths = check_paths(model, collator, backends, together=is_sharded or collator.slicing is not None)
    return take_paths(model, collator, paths, tell)


def check_paths(model: Any, collator: Collator, backends: Sequence[str], together: bool) -> Paths:
    """Check the loss in chunks, and find the first of `backends` that passes. If none does, batches are padded."""
    inner = unwrapped(model)
    notices = []
    faults: list[str] = []
    with _probing(model, collator, together=together) as probe:
        head_fault = _run_trial(probe.head_fault, together=together)
        if head_fault:
            heads[inner] = None
            notices.append(
                "The loss holds every target's logits at once, which takes more memory, "
                f"because in chunks {head_fault}."
            )

        mixing_choices: list[Mixing] = ["states", "paths"] if mixers(inner) else ["paths"]
        for backend, mixing in product(backends, mixing_choices):
            mixings[inner] = mixing
            fault = _backend_fault(inner, probe, collator, backend, together=together)
            if fault:
                if f"with {backend} {fault}" not in faults:
                    faults.append(f"with {backend} {fault}")
                continue
            if faults:
                chosen = f"{backend} attention"
                if mixing != mixing_choices[0]:
                    chosen += " and mixers that run along every path"
                notices.append(f"Using {chosen}, because {'; '.join(faults)}.")
            return Paths(backend, heads.get(inner), notices, mixing)

    if faults:
        name = type(inner).__name__
        why = "; ".join(faults)
        if collator.slicing:
            raise RaysftError(f"the packs of {name} cannot be shared: {why}. Leave out --context-parallel.")
        if collator.trees:
            raise RaysftError(f"{name} cannot train on token trees: {why}. Prepare the store with --layout flat.")
        notices.append(
            f"{name} cannot train on packs: {why}. Falling back to padded batches, which are slower and as exact."
        )
    return Paths("padded", heads.get(inner), notices)


def take_paths(model: Any, collator: Collator, paths: Paths, tell: Callable[[str], None]) -> Collator:
    """Put the model on these paths, tell the user their notices, and return the collator for them."""
    inner = unwrapped(model)
    heads[inner] = paths.head
    mixings[inner] = paths.mixing
    for notice in paths.notices:
        tell(notice)
    if paths.attention == "padded":
        threshold = _longrope_threshold(inner.config, longest_sample(inner, collator))
        return replace(collator, attention="padded", padding_side="right", apart_above=threshold)
    set_attention(inner, paths.attention, sliced=collator.slicing is not None)
    return replace(collator, attention=paths.attention)


def compile_blocks(model: Any, collator: Collator, tell: Callable[[str], None], together: bool) -> Collator:
    """Compile the model by running it on a made-up batch, and leave it compiled if that gives the right gradient.

    Return the collator to train with, which has a fixed shape if the model stays compiled.
    """
    fixed_collator = replace(collator, fixed_shape=True)
    with _probing(model, collator, together=together) as probe:

        def compiled_fault() -> str | None:
            set_attention(unwrapped(model), collator.attention, sliced=collator.slicing is not None)
            set_compiled(model, compiled=True)
            return probe.backward_fault(fixed_collator)

        fault = _run_trial(compiled_fault, together=together)
    if not fault:
        return fixed_collator
    set_compiled(model, compiled=False)
    tell(f"The model is not compiled, which is slower, because compiled {fault}.")
    return collator


def _backend_fault(inner: Any, probe: Probe, collator: Collator, backend: str, *, together: bool) -> str | None:
    """Return the first fault of a back end, or None."""

    def on_backend(find_fault: Callable[[Collator], str | None]) -> str | None:
        set_attention(inner, backend, sliced=collator.slicing is not None)
        return find_fault(replace(collator, attention=backend))

    # The ranks agree after each trial, since those that share packs must all make the next one or none.
    for find_fault in (probe.forward_fault, probe.backward_fault, probe.image_fault):
        fault = _run_trial(partial(on_backend, find_fault), together=together)
        if fault:
            return fault
    return None


def _run_trial(find_fault: Callable[[], str | None], *, together: bool) -> str | None:
    """Return the fault that a trial finds, or the way in which it fails. With `together`, it is any rank's first."""
    try:
        fault = find_fault()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # any model's code and any kernel run here, and may refuse in any way
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        fault = f"it fails with {type(error).__name__}: {cause[:200]}"
    if not (together and dist.is_initialized()):
        return fault
    fault_by_rank: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(fault_by_rank, fault)
    return next(filter(None, fault_by_rank), None)


@contextmanager
def _probing(model: Any, collator: Collator, *, together: bool) -> Iterator[Probe]:
    """Yield a probe of the model with one block of each kind running, or with all where it cannot run so."""
    model = without_ddp(model)
    probes: list[Probe] = []

    def make_probe() -> None:
        probes.append(Probe(model, collator))

    with _restored_afterwards(model):
        with thinned(model):
            fault = _run_trial(make_probe, together=together)
            if not fault:
                yield probes[0]
                return
        with thinned(model, every_block=True):
            yield Probe(model, collator)


@contextmanager
def _restored_afterwards(model: Any) -> Iterator[None]:
    """Start on a plain back end. Afterwards the attention, each module's mode and the generators are as before."""
    inner = unwrapped(model)
    setting = attention_setting(inner.config)
    was_training = {module: module.training for module in model.modules()}
    set_attention(inner, _plain_backend(inner, setting.backend))
    try:
        with forked_rng(next(model.parameters()).device):
            yield
    finally:
        set_attention(inner, setting.backend, sliced=setting.is_sliced)
        torch.clear_autocast_cache()  # it would hold bfloat16 copies of weights that FSDP has let go
        for module, training in was_training.items():
            module.training = training


def _plain_backend(inner: Any, current: str) -> str:
    if current in ("eager", "sdpa"):
        return current
    return "sdpa" if inner._supports_sdpa else "eager"


def _longrope_threshold(config: Any, longest: int) -> int | None:
    """Return the length above which one sample makes LongRoPE rotate a whole batch by other angles.

    Return None for a model without LongRoPE, and where no sample is that long.
    """
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    threshold = rope.get("original_max_position_embeddings")
    if threshold and longest > threshold:
        return threshold
    return None
