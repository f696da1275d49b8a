"""This file reads a model's weight files a tensor at a time: whole, or only the rows that one rank holds.

A key names a tensor in the files, and a name names one in the model. They differ where transformers renames a tensor as
it loads, or makes it from several with a converter, as when it stacks the matrices of experts. Such a tensor is made by
transformers' own conversion, in a scratch copy of the model on the meta device.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as conversions
from transformers.modeling_utils import load_state_dict

ALL_ROWS = slice(None)


@dataclass
class _Origin:
    """The stored tensors that one tensor of the model is made from."""

    converter: Any = None
    """It is None where a stored tensor is the model's as it is, under the same name or another."""
    keys_by_pattern: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The keys that match each of the converter's patterns. Without a converter, they are under None."""

    def stored_keys(self, of_each_pattern: slice = ALL_ROWS) -> list[str]:
        return [key for keys in self.keys_by_pattern.values() for key in keys[of_each_pattern]]


class WeightFiles:
    """It gives the tensors that `from_pretrained` would put in the model, under the model's own names.

    `model` is on the meta device, and `settings` is the `LoadStateDictConfig` that transformers made for it.
    """

    def __init__(self, model: Any, paths: list[str], settings: Any) -> None:
        self._settings = settings
        self._scratch_model = copy.deepcopy(model)
        self._path_of: dict[str, str] = {}
        self._stored_shapes: dict[str, Tensor] = {}
        """A tensor on the meta device for each key."""
        for path in paths:
            in_file = load_state_dict(path, map_location="meta")
            self._stored_shapes |= in_file
            self._path_of |= dict.fromkeys(in_file, path)
        self.report = self._convert(model, self._stored_shapes, "meta")
        """This is transformers' account of the tensors that are missing, or have another shape."""
        self._model_shapes = {name: tensor.detach() for name, tensor in model.state_dict().items()}
        """A tensor with the right shape and type for each name."""
        self._origins = self._find_origins()

    def __contains__(self, name: str) -> bool:
        return name in self._origins

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Return some rows of a tensor of the model, on the CPU."""
        origin = self._origins[name]
        shaped = self._model_shapes[name]
        if rows != ALL_ROWS and not len(shaped[rows]):
            return torch.empty_like(shaped[rows], device="cpu")
        if origin.converter is None:
            return self._stored(origin.keys_by_pattern[None][-1], rows).to(shaped.dtype)
        if _has_keys_for_each_row(origin, len(shaped)):
            return self._converted(name, origin.stored_keys(rows), shaped[rows])
        return self._converted(name, origin.stored_keys(), shaped)[rows]

    def _stored(self, key: str, rows: slice = ALL_ROWS) -> Tensor:
        """Read a stored tensor. Its file is mapped anew, since a mapping keeps every page that was read resident."""
        path = self._path_of[key]
        index = ... if rows == ALL_ROWS else rows  # a scalar takes no slice
        if not path.endswith(".safetensors"):
            return load_state_dict(path)[key][index].clone()
        with safe_open(path, "pt") as file:
            return file.get_slice(key)[index].clone()

    def _converted(self, name: str, keys: list[str], shaped: Tensor) -> Tensor:
        """Return the tensor that transformers makes from these stored ones. It must have the shape of `shaped`."""
        self._set_in_scratch(name, shaped)
        report = self._convert(self._scratch_model, {key: self._stored(key) for key in keys}, "cpu")
        converted = self._scratch_model.get_parameter_or_buffer(name).detach()
        for loaded_name in self._model_shapes.keys() - report.missing_keys:  # so that the scratch model holds no memory
            self._set_in_scratch(loaded_name, self._model_shapes[loaded_name])
        if converted.is_meta:
            raise ValueError(f"its {name} cannot be made from {keys[0]}: {list(report.conversion_errors.values())}")
        return converted

    def _set_in_scratch(self, name: str, tensor: Tensor) -> None:
        module_name, _, attribute = name.rpartition(".")
        module = self._scratch_model.get_submodule(module_name)
        if attribute in module._parameters:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        setattr(module, attribute, tensor)

    def _convert(self, model: Any, stored: dict[str, Tensor], device: str) -> Any:
        """Have transformers load stored tensors into a model, and return its report."""
        settings = replace(self._settings, device_map={"": device})
        return conversions.convert_and_load_state_dict_in_model(model, stored, settings)[0]

    def _find_origins(self) -> dict[str, _Origin]:
        """Return the origin of each tensor of the model that the files provide."""
        transforms = self._settings.weight_mapping or []
        renamings = [transform for transform in transforms if isinstance(transform, conversions.WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, conversions.WeightConverter)]
        converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix = self._scratch_model.base_model_prefix

        origins: dict[str, _Origin] = {}
        for key in sorted(self._stored_shapes, key=conversions.dot_natural_key):
            name, pattern = conversions.rename_source_key(key, renamings, converters, prefix, self._model_shapes)
            if name not in self._model_shapes and key in self._model_shapes:
                name = key
                pattern = None
            if name in self._model_shapes:
                origin = origins.setdefault(name, _Origin(converter_of.get(pattern)))
                origin.keys_by_pattern[pattern].append(key)

        # A converter may make several tensors, as when it cuts a fused matrix in three. A dry run shows which.
        for origin in list(origins.values()):
            if origin.converter and len(origin.converter.target_patterns) > 1:
                stored = {key: self._stored_shapes[key] for key in origin.stored_keys()}
                missing = self._convert(self._scratch_model, stored, "meta").missing_keys
                origins |= dict.fromkeys(self._model_shapes.keys() - missing, origin)
        return origins


def _has_keys_for_each_row(origin: _Origin, rows: int) -> bool:
    """Return whether each row of a tensor is made from stored tensors of its own, as each expert's matrices are."""
    is_stacked = False
    for operation in origin.converter.operations:
        stacks_rows = isinstance(operation, conversions.MergeModulelist) and operation.dim == 0
        joins_within_rows = isinstance(operation, conversions.Concatenate) and operation.dim > 0
        dequantises = hasattr(operation, "hf_quantizer")
        if stacks_rows:
            is_stacked = True
        elif not joins_within_rows and not dequantises:
            return False
    return is_stacked and all(len(keys) == rows for keys in origin.keys_by_pattern.values())
