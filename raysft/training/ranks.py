"""Sharing numbers and objects between the ranks of a run. A process that has no process group is the only rank."""

import pickle
import struct
from typing import TypeVar

import torch
import torch.distributed as dist

Shared = TypeVar("Shared")

_SIZE = struct.Struct("<Q")
_FIRST_CAPACITY = 1 << 14
"""These bytes hold a step of some 400 samples."""


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def gather_rows(numbers: list[float], device: torch.device) -> torch.Tensor:
    """Return a table on the CPU with a row for each rank. Every rank calls this, with equally many numbers."""
    return _all_gather(torch.tensor(numbers, dtype=torch.float64, device=device))


def _all_gather(row: torch.Tensor) -> torch.Tensor:
    if not dist.is_initialized():
        return row[None].cpu()
    rows = [torch.empty_like(row) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, row)
    return torch.stack(rows).cpu()


class ObjectGather:
    """This gathers an object from every rank in one collective call, where torch's `all_gather_object` takes two.

    The ranks send equally many bytes, of which the first say how many count. If an object does not fit, every rank sees
    that, makes more room for all later calls, and sends again. That happens a few times in a run.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._capacity = _FIRST_CAPACITY

    def __call__(self, own: Shared) -> list[Shared]:
        if not dist.is_initialized():
            return [own]
        pickled = pickle.dumps(own)
        message = _SIZE.pack(len(pickled)) + pickled
        while True:
            rows = self._gather_bytes(message[: self._capacity].ljust(self._capacity))
            needed = _SIZE.size + max(_SIZE.unpack_from(row)[0] for row in rows)
            if needed <= self._capacity:
                return [pickle.loads(row[_SIZE.size :]) for row in rows]  # pickle ignores what follows its end
            self._capacity = needed + needed // 2

    def _gather_bytes(self, message: bytes) -> list[memoryview]:
        row = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(self._device)
        return [gathered.data for gathered in _all_gather(row).numpy()]
