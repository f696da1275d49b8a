"""The load-balancing loss of a mixture of experts, by the model's own definition, over a batch's real tokens."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from raysft.errors import RaysftError
from raysft.loading.collate import Batch
from raysft.loading.slices import unsliced
from raysft.modeling.anatomy import unwrapped
from raysft.modeling.sliced import all_tokens


def balancing_function(model: Any) -> Callable[..., torch.Tensor]:
    """Return transformers' load-balancing loss for this model's class, or raise if it has none."""
    inner = unwrapped(model)
    for model_class in type(inner).__mro__:  # FSDP gives a model a class of its own
        function = getattr(inspect.getmodule(model_class), "load_balancing_loss_func", None)
        if function:
            return function
    raise RaysftError(f"{type(inner).__name__} has no router loss. Set `train.router_loss` to 0.")


@contextmanager
def recording_routers(model: Any, batch: Batch) -> Iterator[Callable[[], torch.Tensor]]:
    """Record the routers' logits while the caller runs the model on the batch.

    The yielded function then returns the batch's part of the step's router loss. The model could compute that loss too,
    but with a packed batch's mask, and with its padding.
    """
    inner = unwrapped(model)
    decoder = getattr(inner.get_decoder(), "base_model", inner.get_decoder())
    logits_by_pass = []

    def ask_for_logits(module: Any, args: Any, options: dict[str, Any]) -> Any:
        return args, {**options, "output_router_logits": True}

    def take_logits(module: Any, args: Any, output: Any) -> Any:
        logits_by_pass.append(output.router_logits)
        return type(output)(**{key: field for key, field in output.items() if key != "router_logits"})

    with (
        decoder.register_forward_pre_hook(ask_for_logits, with_kwargs=True),
        decoder.register_forward_hook(take_logits),
    ):
        yield lambda: _router_loss(inner, batch, logits_by_pass[-1])


def _router_loss(inner: Any, batch: Batch, logits_by_layer: Sequence[torch.Tensor]) -> torch.Tensor:
    # Padding is at position 0, and so is only the first token of a sample, which a later position follows.
    is_past_first = unsliced(batch)["position_ids"] > 0
    is_real = is_past_first | torch.nn.functional.pad(is_past_first[:, 1:], (0, 1))

    whole_logits = []
    for logits in logits_by_layer:
        by_token = logits.reshape(*batch["input_ids"].shape, -1).float()
        whole_logits.append(all_tokens(by_token, batch.get("slicing")).flatten(0, 1))
    experts = whole_logits[0].shape[-1]
    experts_per_token = inner.config.get_text_config().num_experts_per_tok
    loss = balancing_function(inner)(tuple(whole_logits), experts, experts_per_token, is_real)

    batch_weight = batch.get("groups", unsliced(batch)["target_weights"].sum())
    return loss * batch_weight / batch["num_items_in_batch"]
