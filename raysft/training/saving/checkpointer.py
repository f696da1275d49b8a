"""Writing a run's checkpoints behind its training, one at a time."""

import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from raysft.cluster.capacity import free_memory
from raysft.loading.network import new_gloo_group
from raysft.store.lock import Lock
from raysft.training.reporting.memory import workers_on_this_node
from raysft.training.saving import checkpoints
from raysft.training.saving.checkpoint_files import Writer
from raysft.training.saving.checkpoints import State

_LONGEST_GAP_SECONDS = 15 * 60
_SHARE_FOR_COPIES = 0.5
"""The share of a node's free memory that its workers' copies of a checkpoint may take."""


@dataclass(frozen=True)
class _Write:
    step: int
    future: Future[Any]


class Checkpointer:
    """Every rank has one, and writes its part of each checkpoint. `report` hears of each that is whole."""

    def __init__(self, run: str, keep: int, lock: Lock | None, report: Callable[[dict[str, Any]], None]) -> None:
        self._run = run
        self._keep = keep
        self._lock = lock
        self._report = report
        self._under_way: _Write | None = None
        self._last_saved = time.monotonic()
        self._has_told_of_memory = False

    def is_overdue(self, step_seconds: float) -> bool:
        """Whether another step would leave too long a gap between two checkpoints."""
        return time.monotonic() + step_seconds - self._last_saved >= _LONGEST_GAP_SECONDS

    def save(self, state: State, model: Any, optimizer: torch.optim.Optimizer, in_background: bool) -> None:
        """Write a checkpoint, once the one before is whole. In the background, this returns when it is copied."""
        self.wait()
        self._last_saved = time.monotonic()
        step = state["data"]["step"]
        tensors = _own_part(checkpoints.trained_tensors(model, optimizer))
        writer = Writer(
            checkpoints.folder_of(self._run, step),
            begin=partial(self._begin, step),
            commit=partial(self._commit, state),
        )
        options: dict[str, Any] = {"storage_writer": writer, "no_dist": not dist.is_initialized()}
        if dist.is_initialized():
            options["process_group"] = _saving_group(dist.group.WORLD)
        # `catch_warnings` would not last as long as the thread that writes.
        warnings.filterwarnings("ignore", checkpoints.HARMLESS_WARNINGS)
        if in_background and self._has_room_for_a_copy(tensors):
            future: Any = dcp.async_save(tensors, **options)
            self._under_way = _Write(step, future)
            return
        with checkpoints.explained(self._failure(step)):
            dcp.save(tensors, **options)
        self._report({"checkpoint": step})

    def poll(self) -> None:
        """Report a write that has ended, or raise its failure."""
        if self._under_way and self._under_way.future.done():
            self.wait()

    def wait(self) -> None:
        """Return when no write is under way. Raises if the last one failed."""
        write = self._under_way
        if write is None:
            return
        self._under_way = None
        with checkpoints.explained(self._failure(write.step)):
            write.future.result()
        self._report({"checkpoint": write.step})

    def _has_room_for_a_copy(self, tensors: dict[str, torch.Tensor]) -> bool:
        """Whether every node has. One rank that waits for its write holds up all."""
        needed = workers_on_this_node() * sum(map(_local_bytes, tensors.values()))
        lacks_room = torch.tensor(int(needed > _SHARE_FOR_COPIES * free_memory()))
        if dist.is_initialized():
            dist.all_reduce(lacks_room, group=_saving_group(dist.group.WORLD))
        if not lacks_room:
            return True
        if not self._has_told_of_memory:
            self._has_told_of_memory = True
            self._report(
                {
                    "notice": f"Training waits while checkpoints are written. Writing them in the background needs "
                    f"{needed / _SHARE_FOR_COPIES / 1e9:,.1f} GB of free memory on each node."
                }
            )
        return False

    def _begin(self, step: int) -> None:
        """Delete what a damaged or unfinished checkpoint of this step left."""
        self._check_lock()
        checkpoints.delete(self._run, lambda other: other == step)

    def _commit(self, state: State, checksums: dict[str, str]) -> None:
        self._check_lock()
        checkpoints.commit(self._run, {**state, "checksums": checksums}, self._keep)

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def _failure(self, step: int) -> str:
        return f"cannot write the checkpoint {checkpoints.folder_of(self._run, step)}: {{}}."


@lru_cache(maxsize=1)
def _saving_group(world: Any) -> Any:
    """The thread that writes needs a group of its own, or its collective calls would mix with the training's."""
    return new_gloo_group(world)


def _own_part(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """This rank's shards, and an even share of the tensors that every rank holds whole.

    torch also writes each tensor only once, but every rank would first copy them all.
    """
    if not dist.is_initialized():
        return tensors
    part = {}
    bytes_of_rank = [0] * dist.get_world_size()
    for name in sorted(tensors):
        if isinstance(tensors[name], DTensor):
            part[name] = tensors[name]
            continue
        rank = bytes_of_rank.index(min(bytes_of_rank))
        bytes_of_rank[rank] += tensors[name].nbytes
        if rank == dist.get_rank():
            part[name] = tensors[name]
    return part


def _local_bytes(tensor: torch.Tensor) -> int:
    return tensor.to_local().nbytes if isinstance(tensor, DTensor) else tensor.nbytes
