"""Writing a run's checkpoints, one at a time and in the background.

Training waits only while the tensors are copied to host memory, and a thread then writes the copy. If a node has no
room for that copy, training waits for the whole write.
"""

import time
import warnings
from concurrent.futures import Future
from contextlib import AbstractContextManager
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
from raysft.training.reporting.events import ReportEvent
from raysft.training.reporting.memory import workers_on_this_node
from raysft.training.saving import checkpoints
from raysft.training.saving.checkpoint_files import CheckpointWriter
from raysft.training.saving.checkpoints import State

_LONGEST_GAP_SECONDS = 15 * 60
_SHARE_FOR_COPIES = 0.5
"""The workers' copies of a checkpoint may take this share of their node's free memory."""


@dataclass(frozen=True)
class _BackgroundWrite:
    step: int
    future: Future[Any]


class Checkpointer:
    """Every rank has a checkpointer, which writes its part of each checkpoint and reports each that is whole."""

    def __init__(self, run: str, keep: int, lock: Lock | None, report: ReportEvent) -> None:
        self._run = run
        self._keep = keep
        self._lock = lock
        self._report = report
        self._background_write: _BackgroundWrite | None = None
        self._last_saved = time.monotonic()
        self._has_reported_low_memory = False

    def is_overdue(self, step_seconds: float) -> bool:
        """Return whether another step would leave too long a gap between two checkpoints."""
        return time.monotonic() + step_seconds - self._last_saved >= _LONGEST_GAP_SECONDS

    def save(self, state: State, model: Any, optimizer: torch.optim.Optimizer, *, in_background: bool) -> None:
        """Write a checkpoint, once the one before is whole. In the background, this returns when it is copied."""
        self.wait()
        self._last_saved = time.monotonic()
        step = checkpoints.steps_done(state)
        tensors = _tensors_of_this_rank(checkpoints.trained_tensors(model, optimizer))
        writer = CheckpointWriter(
            checkpoints.checkpoint_folder(self._run, step),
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
            self._background_write = _BackgroundWrite(step, future)
            return
        with self._explaining_failure(step):
            dcp.save(tensors, **options)
        self._report({"checkpoint": step})

    def poll(self) -> None:
        """Report a write that has ended, or raise its failure."""
        if self._background_write and self._background_write.future.done():
            self.wait()

    def wait(self) -> None:
        """Return when no write is under way. Raises if the last one failed."""
        write = self._background_write
        if write is None:
            return
        self._background_write = None
        with self._explaining_failure(write.step):
            write.future.result()
        self._report({"checkpoint": write.step})

    def _has_room_for_a_copy(self, tensors: dict[str, torch.Tensor]) -> bool:
        """Return whether every node has room, since one rank that waits for its write holds up all."""
        needed = workers_on_this_node() * sum(map(_local_bytes, tensors.values()))
        ranks_without_room = torch.tensor(int(needed > _SHARE_FOR_COPIES * free_memory()))
        if dist.is_initialized():
            dist.all_reduce(ranks_without_room, group=_saving_group(dist.group.WORLD))
        if ranks_without_room == 0:
            return True
        if not self._has_reported_low_memory:
            self._has_reported_low_memory = True
            notice = (
                "Training waits while checkpoints are written. Writing them in the background needs "
                f"{needed / _SHARE_FOR_COPIES / 1e9:,.1f} GB of free memory on each node."
            )
            self._report({"notice": notice})
        return False

    def _begin(self, step: int) -> None:
        """Delete what a damaged or unfinished checkpoint of this step left."""
        self._check_lock()
        checkpoints.delete_checkpoints(self._run, lambda other: other == step)

    def _commit(self, state: State, checksums: dict[str, str]) -> None:
        self._check_lock()
        checkpoints.commit_checkpoint(self._run, {**state, "checksums": checksums}, self._keep)

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def _explaining_failure(self, step: int) -> AbstractContextManager[None]:
        folder = checkpoints.checkpoint_folder(self._run, step)
        return checkpoints.explaining_failure(lambda cause: f"cannot write the checkpoint {folder}: {cause}.")


@lru_cache(maxsize=1)
def _saving_group(world: Any) -> Any:
    """Return a process group for the thread that writes, whose collective calls must not mix with the training's."""
    return new_gloo_group(world)


def _tensors_of_this_rank(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return this rank's shards, and an even share of the tensors that every rank holds whole.

    torch also writes each tensor only once, but every rank would first copy them all.
    """
    if not dist.is_initialized():
        return tensors
    to_write: dict[str, torch.Tensor] = {}
    bytes_by_rank = [0] * dist.get_world_size()
    for name in sorted(tensors):
        tensor = tensors[name]
        if isinstance(tensor, DTensor):
            to_write[name] = tensor
            continue
        least_loaded_rank = bytes_by_rank.index(min(bytes_by_rank))
        bytes_by_rank[least_loaded_rank] += tensor.nbytes
        if least_loaded_rank == dist.get_rank():
            to_write[name] = tensor
    return to_write


def _local_bytes(tensor: torch.Tensor) -> int:
    return tensor.to_local().nbytes if isinstance(tensor, DTensor) else tensor.nbytes
