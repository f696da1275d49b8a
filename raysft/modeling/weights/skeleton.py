"""A skeleton is a model whose weights are still in its files, with parameters on the meta device in their place.

Training adds an adapter to it and shards it first, and only then reads each weight to where it will be used. So no
worker ever holds a whole sharded model.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from raysft.modeling.weights.weight_files import ALL_ROWS, WeightFiles


@dataclass(frozen=True)
class Skeleton:
    """Each parameter of `model` that is on the meta device is yet to be read from `files`."""

    model: Any
    files: WeightFiles
    unread: dict[str, str]
    """This maps each such parameter's name in `model` to its name in `files`. An adapter's wrappers lengthen names."""
    saved_names: list[str]
    """The names of the tensors of the model without any adapter. Tensors that are tied to others are left out."""

    def read_now(self, module: torch.nn.Module) -> None:
        """Read one module's weights whole, to the CPU."""
        of_module = set(module.parameters())
        for name, parameter in self.model.named_parameters():
            if parameter in of_module and parameter.is_meta:
                _swap_in(parameter, self.files.read(self.unread[name]))

    def filled(self, device: torch.device | str, homes: Mapping[Any, torch.device] | None = None) -> Any:
        """Read all the weights, and return the model on a device. `homes` names other devices for some of its modules.

        Of a weight that FSDP has sharded, only this rank's rows are read.
        """
        device_of = {}
        for module, home in (homes or {}).items():
            for tensor in (*module.parameters(), *module.buffers()):
                device_of[tensor] = home

        unread = {name: parameter for name, parameter in self.model.named_parameters() if parameter.is_meta}
        for parameter in unread.values():
            _swap_in(parameter, torch.empty_like(parameter, device=device_of.get(parameter, device)))
        self.model._apply(lambda tensor: tensor.to(device_of.get(tensor, device)))  # FSDP takes up the new tensors here
        for name in unread:
            local_part, rows = _local_rows(self.model.get_parameter(name).detach())
            local_part.copy_(self.files.read(self.unread[name], rows))
        return self.model


def _swap_in(parameter: Tensor, tensor: Tensor) -> None:
    """Give a parameter the storage and the device of a tensor, in place, so that tied weights stay tied."""
    torch.utils.swap_tensors(parameter, Parameter(tensor, requires_grad=parameter.requires_grad))


def _local_rows(tensor: Tensor) -> tuple[Tensor, slice]:
    """Return this rank's part of a tensor, and which rows of the whole tensor that is."""
    if not isinstance(tensor, DTensor):
        return tensor, ALL_ROWS
    mesh = tensor.device_mesh
    local_part = tensor.to_local()
    start = mesh.get_local_rank() * math.ceil(len(tensor) / mesh.size())
    return local_part, slice(start, start + len(local_part))


@contextmanager
def seeming_loaded(model: Any) -> Iterator[None]:
    """In this context the unread weights seem to be on the CPU, and take no memory there.

    peft makes an adapter on the device of the weight that it adapts, and on the meta device it would have no values.
    """
    unread = [parameter for parameter in model.parameters() if parameter.is_meta]
    for parameter in unread:
        _swap_in(parameter, torch.zeros((), dtype=parameter.dtype).expand(parameter.shape))
    yield
    for parameter in unread:
        _swap_in(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))


def add_token_embeddings(model: Any, ids: list[int]) -> None:
    """Give a model embeddings for new tokens. Each starts near the mean, so that the predictions hardly change."""
    rows_before = model.get_input_embeddings().weight.shape[0]
    if max(ids) >= rows_before:
        model.resize_token_embeddings(max(ids) + 1, mean_resizing=False)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if layer is None:  # a classifier has no output embeddings
                continue
            trained_rows = layer.weight[: min(rows_before, *ids)].float()
            noise = torch.randn(len(ids), trained_rows.shape[1]).to(trained_rows.device) * trained_rows.std(0) * 0.1
            layer.weight[ids] = (trained_rows.mean(0) + noise).to(layer.weight.dtype)
