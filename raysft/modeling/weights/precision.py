"""A model with float32 weights computes in bfloat16 under autocast. This file covers what autocast misses."""

from functools import cache
from typing import Any

import torch

from raysft.modeling.anatomy import unwrapped


def with_bf16_compute(model: Any) -> Any:
    """Have the residual stream and the experts be in bfloat16 too under autocast. No weight or name changes."""
    inner = unwrapped(model)
    # The outputs of the embeddings and the norms would take the type of their weights.
    norms = [module for module in inner.modules() if type(module).__name__.endswith(("RMSNorm", "LayerNorm"))]
    for module in (inner.get_input_embeddings(), *norms):
        module.register_forward_hook(_cast_output)
    if getattr(inner.config.get_text_config(), "_experts_implementation", None) not in (None, "eager"):
        for experts in filter(is_experts, inner.modules()):
            weights = experts.named_parameters(recurse=False)
            wide_names = tuple(name for name, weight in weights if weight.dtype != torch.bfloat16)
            experts_class: Any = type(experts)
            experts.__class__ = _casting_subclass(experts_class, wide_names)
    return model


def is_experts(module: torch.nn.Module) -> bool:
    """Return whether a module holds the matrices of all a layer's experts, stacked."""
    return hasattr(module, "num_experts") and any(weight.ndim == 3 for weight in module.parameters(recurse=False))


def _cast_under_autocast(tensor: torch.Tensor) -> torch.Tensor:
    if torch.is_autocast_enabled(tensor.device.type):
        return tensor.bfloat16()
    return tensor


def _cast_output(module: torch.nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return _cast_under_autocast(output)
    return output


@cache
def _casting_subclass(experts_class: type, weight_names: tuple[str, ...]) -> type:
    """Return a subclass whose own code sees these weights cast, since `grouped_mm` computes in its weights' type."""
    return type(experts_class.__name__, (experts_class,), {name: _casting_property(name) for name in weight_names})


def _casting_property(weight_name: str) -> property:
    return property(lambda module: _cast_under_autocast(module._parameters[weight_name]))
