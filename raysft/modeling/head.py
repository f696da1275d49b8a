"""This file computes a batch's loss, or its targets' log-probabilities, without ever holding all the logits.

The model runs as it is, through any DDP, FSDP or peft wrapper. Only the `forward` of its output layer is replaced, by a
function of `chunks.py`. The head is what the model does to the logits after that layer, and it is learned by trying it.
Where that fails, the plain functions here hold the logits of every target.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional

from raysft.loading.collate import Batch
from raysft.modeling.anatomy import unwrapped, without_ddp
from raysft.modeling.chunks import Head, chunked_descriptions, chunked_logprobs, chunked_loss, sum_of_parts
from raysft.modeling.forward import forked_rng, logits_of, target_logits
from raysft.modeling.sliced import all_targets, sum_over_slices
from raysft.modeling.teacher import Teacher, token_losses

_TINY_LOGIT = 2.0**-12
"""No soft cap bends a logit this small, so it shows the head's scale."""
_HUGE_LOGIT = 2.0**24
"""Any soft cap turns a logit this large into the cap itself."""

heads: WeakKeyDictionary[torch.nn.Module, Head | None] = WeakKeyDictionary()
"""The head of each transformers model. It is None if it could not be learned, or failed the check before training."""


def summed_loss(model: Any, batch: Batch, teacher: Teacher | None = None, parts: list[Tensor] | None = None) -> Tensor:
    """Return the weighted sum of the targets' cross-entropies. With a teacher, it is that of their divergences.

    The weighted loss of each of `target_ids` is appended to `parts`, as in `chunks.py`. A slice gives only its own.
    """
    head = head_of(model, batch)
    if head is None:
        return plain_loss(model, batch, teacher, parts)
    loss = _run_in_chunks(model, batch, head, partial(chunked_loss, teacher=teacher, parts=parts))
    return sum_over_slices(loss, batch.get("slicing"))


def target_logprobs(model: Any, batch: Batch) -> Tensor:
    """Return the log-probability of each of `target_ids`, flattened. A slice gets those of the whole batch."""
    head = head_of(model, batch)
    logprobs = plain_logprobs(model, batch) if head is None else _run_in_chunks(model, batch, head, chunked_logprobs)
    return all_targets(logprobs.view(batch["target_ids"].shape), batch).flatten()


def describe_targets(model: Any, batch: Batch, describe: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return `describe(logits, ids)` for every target, in the shape (rows, targets, ...). It has no gradient."""
    head = head_of(model, batch)
    ids = batch["target_ids"]
    with torch.no_grad():
        if head is None:
            descriptions = describe(_flat_logits(model, batch), ids.flatten())
        else:
            descriptions = _run_in_chunks(model, batch, head, partial(chunked_descriptions, describe=describe))
        return all_targets(descriptions.unflatten(0, ids.shape), batch)


def plain_loss(model: Any, batch: Batch, teacher: Teacher | None = None, parts: list[Tensor] | None = None) -> Tensor:
    """This is the slow twin of `summed_loss`. It holds the logits of every target."""
    losses = token_losses(_flat_logits(model, batch), batch["target_ids"].flatten(), teacher)
    loss = sum_of_parts(losses * batch["target_weights"].flatten(), parts)
    return sum_over_slices(loss, batch.get("slicing"))


def plain_logprobs(model: Any, batch: Batch) -> Tensor:
    """This is the slow twin of `chunked_logprobs`. It holds the logits of every target."""
    return -functional.cross_entropy(_flat_logits(model, batch), batch["target_ids"].flatten(), reduction="none")


def _flat_logits(model: Any, batch: Batch) -> Tensor:
    """Return float32 logits of shape (rows * targets, vocabulary)."""
    return target_logits(model, batch).flatten(0, 1).float()


def _run_in_chunks(model: Any, batch: Batch, head: Head, compute: Callable[..., Tensor]) -> Tensor:
    """Run the model with `compute`, a function of `chunks.py`, in place of its output layer. Return what that gives.

    DDP and FSDP hang their hooks on the model's output, so the gradient must come back through it. But the model would
    scale and cap any value that went out that way. So the value is kept aside, and the model gets zeros that carry only
    its gradient. At zero, the slope of the head is its scale, which is then divided out.
    """
    layer = unwrapped(model).get_output_embeddings()
    kept_aside = []

    def output_layer(hidden: Tensor) -> Tensor:  # `hidden` has the shape (rows, tokens, features)
        device = hidden.device
        index_in_row = batch["target_index"].to(device)
        row_starts = hidden.shape[1] * torch.arange(len(index_in_row), device=device)[:, None]
        predictors = hidden.flatten(0, 1).index_select(0, (index_in_row + row_starts).flatten())
        ids = batch["target_ids"].to(device).flatten()
        loss_weights = batch["target_weights"].to(device).flatten()
        computed = compute(layer, head, predictors, ids, loss_weights)
        kept_aside.append(computed.detach())
        return (computed - kept_aside[0]).reshape(1, 1, -1).clone()

    with _replaced_forward(layer, output_layer):
        zeros = logits_of(model, batch)
    return kept_aside[0] + zeros.view_as(kept_aside[0]) / head.scale


def head_of(model: Any, batch: Batch) -> Head | None:
    """Return the model's head, or None where the loss cannot be taken in chunks.

    The first call for a model costs a forward pass on the batch.
    """
    inner = unwrapped(model)
    layer = inner.get_output_embeddings()
    if layer is None or _is_hooked(layer):
        return None  # someone else expects logits from it
    if _is_compiled_whole(model) or _is_compiled_whole(without_ddp(model)):
        return None  # it would be compiled again each time that the layer is replaced
    if inner not in heads:
        heads[inner] = _learn_head(without_ddp(model), layer, batch)
    return heads[inner]


def _is_hooked(layer: Any) -> bool:
    """Return whether someone has replaced the layer's `forward`, or hooked it. The hooks of FSDP do not count."""
    if "forward" in vars(layer):
        return True
    return bool(layer._forward_hooks) and not isinstance(layer, FSDPModule)


def _is_compiled_whole(model: Any) -> bool:
    return "_orig_mod" in model._modules or model._compiled_call_impl is not None


def _learn_head(model: Any, layer: Any, batch: Batch) -> Head | None:
    """Hand the model known raw logits, and see whether a scale and a cap explain what it makes of them."""
    real_forward = layer.forward
    handed_over: list[Tensor] = []

    def known_logits(hidden: Tensor) -> Tensor:
        vocabulary_size = real_forward(hidden[:1, :1]).shape[-1]
        raw = torch.linspace(-60, 60, vocabulary_size, device=hidden.device)
        raw[:2] = torch.tensor([_TINY_LOGIT, _HUGE_LOGIT])
        if hidden.shape[:-1] == batch["input_ids"].shape:  # the chunks need a hidden state for every token
            handed_over.append(raw)
        return raw.reshape(1, 1, -1).clone()

    try:
        with torch.no_grad(), forked_rng(batch["input_ids"].device), _replaced_forward(layer, known_logits):
            logits = logits_of(model, batch).flatten().float()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError, TypeError):  # the model counts on the shape of its logits
        return None
    if len(handed_over) != 1 or logits.shape != handed_over[0].shape or not logits[0] > 0:
        return None

    scale = float(logits[0]) / _TINY_LOGIT
    highest = float(logits[1])
    is_capped = highest < scale * _HUGE_LOGIT / 2
    head = Head(scale, cap=highest if is_capped else None)
    if not torch.allclose(head.logits(handed_over[0]), logits, rtol=1e-5, atol=1e-5):
        return None
    return head


@contextmanager
def _replaced_forward(layer: Any, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
