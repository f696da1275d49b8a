"""The summed loss of a batch, with the output layer and the cross-entropy in chunks, so that no step holds all logits.

The model runs as it is, through any DDP, FSDP or peft wrapper. Only its output layer is stood in for, and what the
model does to the logits after that layer is learned by trying it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raysft.loading.collate import Batch
from raysft.loading.forward import model_inputs, target_logits, unwrapped

_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28}
"""64 MB of float32 on a CPU. A GPU needs some 2,000 rows for its matrix products to reach full speed."""
_MOST_ROWS = 4096
_TINY, _HUGE = 2.0**-12, 2.0**24


@dataclass(frozen=True)
class Head:
    """What a model does to the output layer's result: it scales it, and then may soft-cap it."""

    scale: float = 1.0
    cap: float | None = None
    compiled: bool = False

    def logits(self, raw: Tensor) -> Tensor:
        scaled = raw.to(torch.promote_types(raw.dtype, torch.float32))
        scaled = scaled if self.scale == 1 else scaled * self.scale
        return scaled if self.cap is None else torch.tanh(scaled / self.cap) * self.cap


heads: WeakKeyDictionary[torch.nn.Module, Head | None] = WeakKeyDictionary()
"""By transformers model. None where the head cannot be taken apart, or failed the check before training."""


def summed_loss(model: Any, batch: Batch) -> Tensor:
    """The cross-entropy of each target token times its weight, summed."""
    head = head_of(model, batch)
    if head is None:
        return plain_loss(model, batch)
    inner, found = unwrapped(model), []
    layer = inner.get_output_embeddings()

    def stand_in(hidden: Tensor) -> Tensor:
        index = batch["target_index"].to(hidden.device)
        index = index + hidden.shape[1] * torch.arange(len(index), device=index.device)[:, None]
        wanted = (batch[key].to(hidden.device).flatten() for key in ("target_ids", "target_weights"))
        total = _chunked_loss(layer, head, hidden.flatten(0, 1).index_select(0, index.flatten()), *wanted)
        found.append(total.detach())
        return (total - found[0]).reshape(1, 1, 1).clone()

    # DDP and FSDP hang their hooks on the model's output, so the gradient must come back through it. It does so as a
    # logit of zero, where the slope of whatever the model does to logits is the scale.
    with _standing_in(layer, stand_in):
        zero = model(**model_inputs(batch, inner.config, inner.dtype)).logits
    return found[0] + zero.sum() / head.scale


def plain_loss(model: Any, batch: Batch) -> Tensor:
    """The slow twin of `summed_loss`, which holds the logits of every target."""
    logits = target_logits(model, batch).flatten(0, 1)
    losses = functional.cross_entropy(logits.float(), batch["target_ids"].flatten(), reduction="none")
    return (losses * batch["target_weights"].flatten()).sum()


def head_of(model: Any, batch: Batch) -> Head | None:
    """The model's head, if it can be taken apart. The first call for a model costs a forward pass on the batch."""
    inner = unwrapped(model)
    layer = inner.get_output_embeddings()
    if layer is None or "forward" in vars(layer) or (layer._forward_hooks and not isinstance(layer, FSDPModule)):
        return None  # someone else expects logits from it
    if any("_orig_mod" in one._modules or one._compiled_call_impl for one in (model, getattr(model, "module", model))):
        return None  # compiled whole, it would be compiled again for each stand-in
    if inner not in heads:
        heads[inner] = _learn(getattr(model, "module", model), layer, batch)
    return heads[inner]


def _learn(model: Any, layer: Any, batch: Batch) -> Head | None:
    """Hand the model known logits, and see whether a scale and a cap explain what it makes of them."""
    inner, device, forward = unwrapped(model), batch["input_ids"].device, layer.forward
    given: list[Tensor] = []

    def stand_in(hidden: Tensor) -> Tensor:
        words = forward(hidden[:1, :1]).shape[-1]
        known = torch.linspace(-60, 60, words, device=hidden.device)
        known[:2] = torch.tensor([_TINY, _HUGE])
        if hidden.shape[:-1] == batch["input_ids"].shape:
            given.append(known)
        return known.reshape(1, 1, -1).clone()

    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices), _standing_in(layer, stand_in):
            made = model(**model_inputs(batch, inner.config, inner.dtype)).logits.flatten().float()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError, TypeError):  # it counts on the shape of its logits
        return None
    if len(given) != 1 or made.shape != given[0].shape or not made[0] > 0:
        return None
    scale, top = float(made[0]) / _TINY, float(made[1])
    head = Head(scale, top if top < scale * _HUGE / 2 else None)
    return head if torch.allclose(head.logits(given[0]), made, rtol=1e-5, atol=1e-5) else None


@contextmanager
def _standing_in(layer: Any, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward


def _chunked_loss(layer: Any, head: Head, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    most = _CHUNK_LOGITS.get(hidden.device.type, _CHUNK_LOGITS["cuda"]) // layer.weight.shape[0]
    rows = min(_MOST_ROWS, 1 << max(0, most.bit_length() - 1))
    is_linear = type(layer).forward is torch.nn.Linear.forward and type(layer.weight) is torch.nn.Parameter
    if is_linear and torch.is_grad_enabled():
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else layer.weight.dtype
        return _LinearLoss.apply(hidden.to(dtype), layer.weight, layer.bias, ids, weights, head, rows)

    def part(hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        logits = head.logits(type(layer).forward(layer, hidden))
        return (functional.cross_entropy(logits, ids, reduction="none") * weights).sum()

    # Any other layer, such as one with LoRA, computes each chunk's logits again in the backward pass.
    run = partial(checkpoint, part, use_reentrant=False) if torch.is_grad_enabled() else part
    chunks = zip(hidden.split(rows), ids.split(rows), weights.split(rows), strict=True)
    return torch.stack([run(*chunk) for chunk in chunks]).sum()


class _LinearLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand: three matrix products, where recomputing has four."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        ctx.save_for_backward(*given[:5])
        ctx.options = (*given[5:], ctx.needs_input_grad[1:3])
        total, ctx.gradients = _linear_loss(*given[:5], *ctx.options)
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        # They are scaled in place, since one is as large as the layer. So a second backward pass makes them anew.
        gradients, ctx.gradients = ctx.gradients or _linear_loss(*ctx.saved_tensors, *ctx.options)[1], None
        return *(None if one is None else one.mul_(outer[0]) for one in gradients), None, None, None, None


def _linear_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    head: Head,
    rows: int,
    trained: tuple[bool, bool],
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss, and its gradients for `hidden`, `weight` and `bias`. `trained` says which of the last two need one."""
    wide = torch.promote_types(hidden.dtype, torch.float32)
    total, of_hidden = hidden.new_zeros((), dtype=wide), torch.empty_like(hidden, dtype=wide)
    of_weight = torch.zeros_like(weight, dtype=wide) if trained[0] else None
    of_bias = torch.zeros_like(bias, dtype=wide) if bias is not None and trained[1] else None
    # Compiled, every chunk has the same shape. The spare rows of the last hold anything, and are cut off.
    rows = rows if head.compiled else min(rows, len(ids))
    ids, weights = (functional.pad(one, (0, -len(one) % rows)) for one in (ids, weights))
    raw, matrix = hidden.new_empty(rows, len(weight)), weight.to(hidden.dtype)
    entropy = _compiled_entropy() if head.compiled else _entropy
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            part = hidden[chunk]
            made = torch.mm(part, matrix.T, out=raw[: len(part)])
            if bias is not None:
                made += bias
            losses, slope = (one[: len(part)] for one in entropy(raw, ids[chunk], weights[chunk], head))
            total += losses.sum()
            of_hidden[chunk] = slope @ matrix
            if of_weight is not None and slope.is_cuda and slope.dtype != wide:
                torch.addmm(of_weight, slope.T, part, out_dtype=wide, out=of_weight)
            elif of_weight is not None:
                of_weight.addmm_(slope.T.to(wide), part.to(wide))
            if of_bias is not None:
                of_bias += slope.sum(0, dtype=wide)
    return total, [of_hidden, of_weight, of_bias]


def _entropy(raw: Tensor, ids: Tensor, weights: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """Each row's weighted cross-entropy, and its gradient for `raw`."""
    logits, ids, weights = head.logits(raw), ids[:, None], weights[:, None]
    spread = logits.logsumexp(1, keepdim=True)
    slope = (logits - spread).exp_().add_(torch.arange(raw.shape[1], device=raw.device) == ids, alpha=-1)
    slope *= weights * head.scale
    if head.cap is not None:
        slope *= 1 - (logits / head.cap) ** 2
    return (spread - head.logits(raw.gather(1, ids))) * weights, slope.to(raw.dtype)


@cache
def _compiled_entropy() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_entropy, dynamic=False)
