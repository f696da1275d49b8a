"""How much memory a worker has and has used, and what to lower when it runs out."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from raysft.errors import RaysftError
from raysft.training.spec import RunSpec


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held so far: in tensors on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def workers_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def device_memory(device: torch.device, workers_on_node: int) -> int:
    """Return the bytes that one worker can have: all of its GPU's, or its share of the host's."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total // workers_on_node)


@contextmanager
def explaining_out_of_memory(spec: RunSpec) -> Iterator[None]:
    """Turn a failure to allocate into an error that names the options that would help."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise RaysftError(_out_of_memory_message(spec)) from error
        raise


def _out_of_memory_message(spec: RunSpec) -> str:
    options = spec.options
    for_activations = []
    if options.micro_batch > 1:
        for_activations.append(f"lower --micro-batch (now {options.micro_batch})")
    if not options.gradient_checkpointing:
        for_activations.append("use --gradient-checkpointing")
    for_activations.append(f"prepare the store with a lower --max-length (now {spec.store.max_length})")

    for_weights = []
    if options.strategy == "ddp":
        for_weights.append("use --strategy fsdp on several workers")
    else:
        for_weights.append("use more --workers")
    if not options.lora_rank:
        for_weights.append("train an adapter with --lora-rank")
    return (
        f"a worker ran out of memory, with batches of {options.micro_batch * spec.store.pack_length:,} tokens. "
        f"For smaller activations, {', or '.join(for_activations)}. For smaller weights, {', or '.join(for_weights)}."
    )
