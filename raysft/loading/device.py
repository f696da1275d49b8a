"""The loader copies batches to a device while that device is busy with earlier ones."""

from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves

from raysft.loading.collate import Batch


def to_device(batch: Batch, device: torch.device, pinned: bool = False) -> Batch:
    """Return the batch with its tensors on a device. With `pinned`, the copies may still be under way."""
    moved: Batch = {}
    for key, content in batch.items():
        if isinstance(content, torch.Tensor):
            source = content.pin_memory() if pinned else content
            moved[key] = source.to(device, non_blocking=pinned)
        elif isinstance(content, dict):
            moved[key] = to_device(content, device, pinned=pinned)
        else:
            moved[key] = content
    return moved


def start_copy(batches: list[Batch], stream: "torch.cuda.Stream") -> Callable[[], list[Batch]]:
    """Start to copy batches to a GPU, from pinned memory and on a side stream.

    Return a function that gives the copied batches. The thread that will use them must be the one that calls it.
    """
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        moved = [to_device(batch, stream.device, pinned=True) for batch in batches]
        copy_done = stream.record_event()

    def finish_copy() -> list[Batch]:
        compute_stream = torch.cuda.current_stream(stream.device)
        compute_stream.wait_event(copy_done)
        for batch in moved:
            for leaf in tree_leaves(batch):
                if isinstance(leaf, torch.Tensor):
                    # Otherwise the side stream could reuse this memory while it is being read.
                    leaf.record_stream(compute_stream)
        return moved

    return finish_copy
