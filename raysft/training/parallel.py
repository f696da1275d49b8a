"""Spreading a model over the workers: sharded with FSDP, or whole on each with DDP."""

import ctypes
import inspect
import platform
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from raysft.modeling.anatomy import blocks, unwrapped
from raysft.modeling.weights.precision import with_bf16_compute
from raysft.modeling.weights.skeleton import Skeleton
from raysft.training.spec import RunSpec

_M_MMAP_THRESHOLD = -3
"""The option of glibc's `mallopt` that sets the size from which an allocation bypasses the heap."""


def is_sharded(spec: RunSpec) -> bool:
    return spec.options.strategy == "fsdp" and dist.is_initialized()


def load_onto_device(spec: RunSpec, skeleton: Skeleton, device: torch.device, bf16: bool) -> Any:
    """Read the weights onto the device, and return the model. A sharded worker reads only its part of each block."""
    if is_sharded(spec):
        _shard(skeleton.model, device, bf16)
        return skeleton.filled(device)
    model = skeleton.filled(device)
    return with_bf16_compute(model) if bf16 else model


def _shard(model: Any, device: torch.device, bf16: bool) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if device.type == "cpu":
        _return_freed_memory()
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy()
    if bf16:
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for block in reversed(blocks(unwrapped(model))):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    # The root is resharded too, so that after an evaluation it shows the parameters that the optimizer holds.
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def _return_freed_memory() -> None:
    """Have glibc give each freed tensor back. On a CPU its heap would keep most blocks that FSDP has gathered."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def replicate(spec: RunSpec, model: Any) -> Any:
    """Return the module to call in training, which averages gradients over the ranks. FSDP's model already does."""
    if is_sharded(spec) or not dist.is_initialized() or dist.get_world_size() == 1:
        return model
    no_buffer_sync: dict[str, Any] = {"broadcast_buffers": False}
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:  # its name in newer torch
        no_buffer_sync = {"forward_sync_buffers": False}
    return DistributedDataParallel(
        model,
        find_unused_parameters=True,  # an expert that no token chose has no gradient
        gradient_as_bucket_view=True,
        **no_buffer_sync,
    )
