"""How much memory a worker has used, and what to lower when it runs out."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from raysft.errors import RaysftError
from raysft.training.spec import RunSpec

_M_MMAP_THRESHOLD = -3


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held so far: in tensors on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def workers_on_this_node() -> int:
    """Those that share its host memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def device_memory(device: torch.device, sharing: int) -> int:
    """The bytes that one worker can have: its GPU's, or its part of a host that so many workers share."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total // sharing)


def return_freed_memory() -> None:
    """Have glibc give each freed tensor back. On a CPU its heap would keep most blocks that FSDP has gathered."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


@contextmanager
def explaining_out_of_memory(spec: RunSpec) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        options = spec.options
        for_batch = [
            *[f"lower --micro-batch (now {options.micro_batch})"] * (options.micro_batch > 1),
            *["use --gradient-checkpointing"] * (not options.gradient_checkpointing),
            f"prepare the store with a lower --max-length (now {spec.store.max_length})",
        ]
        for_weights = [
            "use --strategy fsdp on several workers" if options.strategy == "ddp" else "use more --workers",
            *["train an adapter with --lora-rank"] * (not options.lora_rank),
        ]
        raise RaysftError(
            f"a worker ran out of memory, with batches of {options.micro_batch * spec.store.pack_length:,} tokens. "
            f"For smaller activations, {', or '.join(for_batch)}. For smaller weights, {', or '.join(for_weights)}."
        ) from error
