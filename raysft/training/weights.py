"""A trained model's tensors as they are saved: under the source's names, and in its types where those matter."""

import re
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion

from raysft.training.pretrained import Pretrained


def released_form(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors as a checkpoint of this model names and splits them, without those that are tied to others."""
    held = model.state_dict(keep_vars=True)
    tied = {name for name, other in model.all_tied_weights_keys.items() if held.get(name) is held.get(other)}
    return dict(revert_weight_conversion(model, {name: one for name, one in tensors.items() if name not in tied}))


def saved_tensors(model: Any, pretrained: Pretrained, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """What training changed is in `dtype`, or in float32 where the model keeps it so. The rest is the source's own.

    So are the tensors that transformers does not load, such as the layers that predict several tokens.
    """
    tensors = released_form(model, {name: one.cpu() for name, one in model.state_dict().items()})
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(file, "pt")) for file in pretrained.weight_files()]
        source = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
        types = {name: file.get_slice(name).get_dtype() for name, file in source.items()}
        wide = {name for name, kind in types.items() if kind == "F32"} if {"BF16", "F16"} & {*types.values()} else set()
        strict = re.compile("|".join(model._keep_in_fp32_modules_strict or ()).replace("*", ".*") or "(?!)")
        for name, tensor in tensors.items():
            own = source[name].get_tensor(name) if name in source else None
            if own is not None and own.dtype.itemsize > 1 and torch.equal(own.to(tensor.dtype), tensor):
                tensors[name] = own
                continue
            kind = torch.float32 if name in wide or strict.search(name) else dtype
            tensors[name] = tensor.to(kind if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()
        # Under other names, or quantised, a tensor that looks unused may be the old value of one that was trained.
        if tensors.keys() <= source.keys() and not pretrained.quantisation:
            tied = revert_weight_conversion(model, {name: torch.empty(0) for name in model.all_tied_weights_keys})
            tensors |= {name: source[name].get_tensor(name) for name in source.keys() - tensors.keys() - tied.keys()}
    return tensors
