"""A trained model's tensors as they are saved: named as in the source, and in its dtypes where those matter.

The source is the files of the model that the run started from. transformers renames and fuses some of their tensors as
it loads them, and that is undone here. The tensors come one at a time, so a model of any size is saved in the memory
of its largest tensor.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, apply_converters, revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from raysft.modeling.anatomy import unwrapped
from raysft.modeling.weights.pretrained import Pretrained
from raysft.modeling.weights.skeleton import Skeleton

ReadTensor = Callable[[str], Tensor]
"""It returns a whole tensor of the trained model by its name, which is the one that a checkpoint has."""
NamedTensors = Iterator[tuple[str, Tensor]]


def released_tensors(skeleton: Skeleton, read: ReadTensor) -> NamedTensors:
    """Yield the tensors with any adapter merged, named and split as this model's released files have them."""
    inner = unwrapped(skeleton.model)
    read_merged = _merging_reader(skeleton.model, read)
    for names in _group_by_conversion(inner, skeleton.saved_names):
        yield from revert_weight_conversion(inner, {name: read_merged(name) for name in names}).items()


def _group_by_conversion(inner: Any, names: list[str]) -> Iterable[list[str]]:
    """Group the names of the tensors that are fused in the files. Most names stand alone."""
    # A dequantised model keeps no conversions of its own, and is saved as its class usually is.
    conversions = getattr(inner, "_weight_conversions", None) or get_model_conversion_mapping(inner, add_legacy=False)
    reversals = [step.reverse_transform() for step in reversed(conversions) if isinstance(step, WeightConverter)]
    names_by_saved_name = defaultdict(list)
    for name in names:
        saved_name = apply_converters(name, reversals)[0]
        names_by_saved_name[saved_name].append(name)
    return names_by_saved_name.values()


def _merging_reader(model: Any, read: ReadTensor) -> ReadTensor:
    """Return a function that reads by the names of the model without its adapter, and merges the adapter in."""
    inner = unwrapped(model)
    module_names = {module: name for name, module in model.named_modules()}

    @lru_cache(maxsize=1)
    def merge_layer(adapted: Any) -> dict[str, Tensor]:
        """Have peft merge a copy of the layer, and return that copy's tensors."""
        layer = copy.deepcopy(adapted)
        tensors = {name: read(f"{module_names[adapted]}.{name}").clone() for name in layer.state_dict()}
        layer.load_state_dict(tensors, assign=True)
        if hasattr(layer, "unload_and_optionally_merge_module"):
            merged = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            return merged.state_dict()
        layer.merge()
        return layer.get_base_layer().state_dict()

    def read_merged(name: str) -> Tensor:
        module = inner
        rest = name
        while "." in rest:
            child, _, rest = rest.partition(".")
            module = module.get_submodule(child)
            if type(module).__module__.startswith("peft."):
                return merge_layer(module)[rest]
        return read(f"{module_names[module]}.{rest}".removeprefix("."))

    return read_merged


class _Source:
    """The tensors in the source's files. Only their headers are read at first."""

    def __init__(self, pretrained: Pretrained) -> None:
        self.dtypes: dict[str, torch.dtype] = {}
        self._paths = {}
        for path in pretrained.weight_files():
            for name, tensor in load_state_dict(str(path), map_location="meta").items():
                self.dtypes[name] = tensor.dtype
                self._paths[name] = path

    def read(self, name: str) -> Tensor:
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)

    def read_if_equal(self, name: str, tensor: Tensor) -> Tensor | None:
        """Return the source's tensor of this name if it has the same values. One-byte dtypes are not compared."""
        if name not in self.dtypes or self.dtypes[name].itemsize == 1:
            return None
        original = self.read(name)
        return original if torch.equal(original.to(tensor.dtype), tensor) else None


def in_saved_dtypes(tensors: NamedTensors, inner: Any, pretrained: Pretrained, dtype: torch.dtype) -> NamedTensors:
    """Yield what training changed in `dtype`, or in float32 where the model keeps it so, and the rest as in the source.

    The source's tensors that transformers does not load follow, such as the layers that predict several tokens.
    """
    source = _Source(pretrained)
    has_16_bit_tensors = bool({torch.bfloat16, torch.float16} & set(source.dtypes.values()))
    float32_patterns = [pattern.replace("*", ".*") for pattern in inner._keep_in_fp32_modules_strict or ()]

    def stays_float32(name: str) -> bool:
        if has_16_bit_tensors and source.dtypes.get(name) == torch.float32:
            return True
        return any(re.search(pattern, name) for pattern in float32_patterns)

    written = set()
    for name, on_device in tensors:
        written.add(name)
        tensor = on_device.cpu()
        unchanged = source.read_if_equal(name, tensor)
        if unchanged is not None:
            yield name, unchanged
        elif not tensor.is_floating_point():
            yield name, tensor
        elif stays_float32(name):
            yield name, tensor.to(torch.float32)
        else:
            yield name, tensor.to(dtype)

    # Under other names, or quantised, a tensor that looks unused may be the old value of one that was trained.
    if written <= source.dtypes.keys() and not pretrained.quantisation:
        tied = revert_weight_conversion(inner, {name: torch.empty(0) for name in inner.all_tied_weights_keys})
        for name in sorted(source.dtypes.keys() - written - tied.keys()):
            yield name, source.read(name)
