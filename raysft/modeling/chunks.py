"""This file runs the output layer and the loss on a chunk of targets at a time, so that few logits are held at once.

`head.py` calls these functions in place of the model's output layer. They all take these arguments:

- `layer` is the output layer, and `head` is what the model does to that layer's result.
- `hidden`, of shape (targets, features), is the hidden state that predicts each target.
- `ids` and `loss_weights`, of shape (targets,), are each target's token and loss weight.

A loss is a sum. A caller that also wants its parts passes a list as `parts`, and gets tensors appended to it. End to
end, they are each target's weighted loss. They have no gradient.

Raw logits are what the layer gives, before the head. A plain linear layer takes the fast path, on which the gradients
are worked out by hand.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raysft.modeling.teacher import Teacher, divergence_and_gradient, token_losses

_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28}
"""The logits in a chunk: 64 MB of float32 on a CPU. A GPU needs some 2,000 rows to multiply at full speed."""
_MOST_ROWS = 4096


@dataclass(frozen=True)
class Head:
    """What a model does to its raw logits: it scales them, and then may soft-cap them."""

    scale: float = 1.0
    cap: float | None = None
    compiled: bool = False
    """Whether the loss of a chunk is computed by compiled code."""

    def logits(self, raw: Tensor) -> Tensor:
        """Return the model's logits, in float32 or wider."""
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap is not None:
            logits = torch.tanh(logits / self.cap) * self.cap
        return logits


def chunked_loss(
    layer: Any,
    head: Head,
    hidden: Tensor,
    ids: Tensor,
    loss_weights: Tensor,
    teacher: Teacher | None = None,
    parts: list[Tensor] | None = None,
) -> Tensor:
    """Return the weighted sum of the targets' losses."""
    if not _takes_fast_path(layer):
        return sum_of_parts(_losses_of_any_layer(layer, head, hidden, ids, teacher) * loss_weights, parts)
    hidden = _in_compute_type(hidden, layer)
    return _LinearLoss.apply(hidden, layer.weight, layer.bias, ids, loss_weights, head, _rows_of(layer), teacher, parts)


def sum_of_parts(losses: Tensor, parts: list[Tensor] | None) -> Tensor:
    """Return the sum of some losses, and append them to `parts`."""
    if parts is not None:
        parts.append(losses.detach())
    return losses.sum()


def chunked_logprobs(layer: Any, head: Head, hidden: Tensor, ids: Tensor, loss_weights: Tensor) -> Tensor:
    """Return the log-probability of each target. The loss weights are not applied."""
    if not _takes_fast_path(layer):
        return -_losses_of_any_layer(layer, head, hidden, ids)
    return _LinearLogprobs.apply(_in_compute_type(hidden, layer), layer.weight, layer.bias, ids, head, layer)


def chunked_descriptions(
    layer: Any,
    head: Head,
    hidden: Tensor,
    ids: Tensor,
    loss_weights: Tensor,
    describe: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Return `describe(logits, ids)`, which has a row for each target. The loss weights are not applied."""
    rows = _rows_of(layer)
    descriptions = []
    for chunk_hidden, chunk_ids in zip(hidden.split(rows), ids.split(rows), strict=True):
        descriptions.append(describe(_logits(layer, head, chunk_hidden), chunk_ids))
    return torch.cat(descriptions)


def chunk_rows(device: torch.device, vocabulary_size: int) -> int:
    """Return how many targets a chunk has. It is a power of two."""
    fitting = _CHUNK_LOGITS.get(device.type, _CHUNK_LOGITS["cuda"]) // vocabulary_size
    power_of_two = 1 << max(0, fitting.bit_length() - 1)
    return min(_MOST_ROWS, power_of_two)


def _rows_of(layer: Any) -> int:
    return chunk_rows(layer.weight.device, layer.weight.shape[0])


def _logits(layer: Any, head: Head, hidden: Tensor) -> Tensor:
    # This calls the class's method, since `head.py` has replaced that of the instance.
    return head.logits(type(layer).forward(layer, hidden))


def _takes_fast_path(layer: Any) -> bool:
    is_plain_linear = type(layer).forward is torch.nn.Linear.forward and type(layer.weight) is torch.nn.Parameter
    return is_plain_linear and torch.is_grad_enabled()


def _in_compute_type(hidden: Tensor, layer: Any) -> Tensor:
    device_type = hidden.device.type
    if torch.is_autocast_enabled(device_type):
        return hidden.to(torch.get_autocast_dtype(device_type))
    return hidden.to(layer.weight.dtype)


def _losses_of_any_layer(layer: Any, head: Head, hidden: Tensor, ids: Tensor, teacher: Teacher | None = None) -> Tensor:
    """Return each target's loss, through a layer such as one with LoRA. The backward pass computes the logits again."""

    def chunk_losses(chunk_hidden: Tensor, chunk: slice) -> Tensor:
        chunk_teacher = None if teacher is None else teacher.select(chunk)
        return token_losses(_logits(layer, head, chunk_hidden), ids[chunk], chunk_teacher)

    rows = _rows_of(layer)
    losses = []
    for number, chunk_hidden in enumerate(hidden.split(rows)):
        chunk = slice(number * rows, (number + 1) * rows)
        if torch.is_grad_enabled():
            losses.append(checkpoint(chunk_losses, chunk_hidden, chunk, use_reentrant=False))
        else:
            losses.append(chunk_losses(chunk_hidden, chunk))
    return torch.cat(losses)


class _Options(NamedTuple):
    """What `_linear_loss` takes beside its tensors."""

    head: Head
    rows: int
    """The number of targets in a chunk."""
    teacher: Teacher | None
    trains_weight: bool
    trains_bias: bool


class _Gradients(NamedTuple):
    """The gradients of a loss. Those of a frozen or missing parameter are None."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None


class _LinearLoss(torch.autograd.Function):
    """The forward pass takes each chunk's gradients while its logits are at hand.

    That makes three matrix products, where computing the logits again in the backward pass would make four.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, bias, ids, loss_weights, head, rows, teacher, parts = inputs
        _, trains_weight, trains_bias = ctx.needs_input_grad[:3]
        ctx.save_for_backward(hidden, weight, bias, ids, loss_weights)
        ctx.options = _Options(head, rows, teacher, trains_weight, trains_bias)
        loss, ctx.gradients = _linear_loss(hidden, weight, bias, ids, loss_weights, ctx.options, parts)
        return loss

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        # They are scaled in place, since one is as large as the layer. So a second backward pass makes them anew.
        gradients = ctx.gradients
        ctx.gradients = None
        if gradients is None:
            hidden, weight, bias, ids, loss_weights = ctx.saved_tensors
            _, gradients = _linear_loss(hidden, weight, bias, ids, loss_weights, ctx.options)
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(output_gradients[0])
        return *gradients, None, None, None, None, None, None


class _LinearLogprobs(torch.autograd.Function):
    """The backward pass is that of a loss whose loss weights are the negated gradient of the log-probabilities.

    So the layer's gradient is summed into one matrix, chunk by chunk.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, bias, ids, head, layer = inputs
        _, trains_weight, trains_bias = ctx.needs_input_grad[:3]
        ctx.save_for_backward(hidden, weight, bias, ids)
        ctx.options = _Options(head, _rows_of(layer), None, trains_weight, trains_bias)
        return -_losses_of_any_layer(layer, head, hidden, ids)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, ids = ctx.saved_tensors
        _, gradients = _linear_loss(hidden, weight, bias, ids, -output_gradients[0], ctx.options)
        return *gradients, None, None, None


def _linear_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    loss_weights: Tensor,
    options: _Options,
    parts: list[Tensor] | None = None,
) -> tuple[Tensor, _Gradients]:
    """Return the summed loss and its gradients. `weight` is the layer's matrix, of shape (vocabulary, features)."""
    head = options.head
    sum_type = torch.promote_types(hidden.dtype, torch.float32)
    loss = hidden.new_zeros((), dtype=sum_type)
    hidden_gradient = torch.empty_like(hidden, dtype=sum_type)
    weight_gradient = None
    if options.trains_weight:
        weight_gradient = torch.zeros_like(weight, dtype=sum_type)
    bias_gradient = None
    if bias is not None and options.trains_bias:
        bias_gradient = torch.zeros_like(bias, dtype=sum_type)

    # Compiled code gets the same shape in every chunk. The spare rows of the last hold anything, and are cut off.
    rows = options.rows if head.compiled else min(options.rows, len(ids))
    spare_rows = -len(ids) % rows
    ids = functional.pad(ids, (0, spare_rows))
    loss_weights = functional.pad(loss_weights, (0, spare_rows))
    teacher = options.teacher
    if teacher is not None:
        teacher = teacher.padded(len(ids))
    raw = hidden.new_empty(rows, len(weight))  # (rows, vocabulary): the raw logits of each chunk in turn
    matrix = weight.to(hidden.dtype)

    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            chunk_hidden = hidden[chunk]
            filled = len(chunk_hidden)
            filled_raw = torch.mm(chunk_hidden, matrix.T, out=raw[:filled])
            if bias is not None:
                filled_raw += bias

            chunk_teacher = None if teacher is None else teacher.select(chunk)
            losses, raw_gradient = _losses_and_gradient(raw, ids[chunk], loss_weights[chunk], head, chunk_teacher)
            raw_gradient = raw_gradient[:filled]
            loss += sum_of_parts(losses[:filled, 0], parts)
            hidden_gradient[chunk] = raw_gradient @ matrix
            if weight_gradient is not None:
                _add_product(weight_gradient, raw_gradient.T, chunk_hidden)
            if bias_gradient is not None:
                bias_gradient += raw_gradient.sum(0, dtype=sum_type)
    return loss, _Gradients(hidden_gradient, weight_gradient, bias_gradient)


def _add_product(accumulator: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a matrix product in place. A GPU can multiply in a narrow type and still sum in the accumulator's."""
    sum_type = accumulator.dtype
    if left.is_cuda and left.dtype != sum_type:
        torch.addmm(accumulator, left, right, out_dtype=sum_type, out=accumulator)
    else:
        accumulator.addmm_(left.to(sum_type), right.to(sum_type))


def _losses_and_gradient(
    raw: Tensor, ids: Tensor, loss_weights: Tensor, head: Head, teacher: Teacher | None
) -> tuple[Tensor, Tensor]:
    """Return a chunk's weighted losses, of shape (rows, 1), and the gradient of their sum for the raw logits."""
    function: Any = _cross_entropy_and_gradient if teacher is None else divergence_and_gradient
    if head.compiled:
        function = _compiled(function)
    if teacher is None:
        return function(raw, ids, loss_weights, head)
    return function(raw, ids, loss_weights, head, teacher)


def _cross_entropy_and_gradient(raw: Tensor, ids: Tensor, loss_weights: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """The gradient for the logits is the softmax, less 1 at the target. It is built in place, in one array."""
    logits = head.logits(raw)  # (rows, vocabulary)
    ids = ids[:, None]
    loss_weights = loss_weights[:, None]
    if head.compiled:  # All of this is fused. Uncompiled, it would pass over the logits twice as often.
        log_normalizer = logits.logsumexp(1, keepdim=True)
        gradient = (logits - log_normalizer).exp_()
        gradient = gradient.add_(torch.arange(raw.shape[1], device=raw.device) == ids, alpha=-1)
        gradient *= loss_weights * head.scale
    else:
        highest = logits.amax(1, keepdim=True)
        gradient = (logits - highest).exp_()
        normalizer = gradient.sum(1, keepdim=True)
        log_normalizer = highest + normalizer.log()
        gradient.scatter_(1, ids, gradient.gather(1, ids) - normalizer)
        gradient *= loss_weights * head.scale / normalizer
    if head.cap is not None:
        gradient *= 1 - (logits / head.cap) ** 2  # the derivative of tanh
    losses = log_normalizer - head.logits(raw.gather(1, ids))
    return losses * loss_weights, gradient.to(raw.dtype)


@cache
def _compiled(function: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(function, dynamic=False)
