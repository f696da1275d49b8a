"""Finding, checking, loading and deleting a run's checkpoints. They load on any number of workers, with DDP or FSDP.

A checkpoint is a folder of torch's distributed checkpoint files, which `checkpointer.py` writes, and a state.json. That
is written last, and holds the run's settings and the checksum of every other file. A checkpoint is sound if all its
files match their checksums.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import orjson
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from raysft import files
from raysft.console import counted, say
from raysft.errors import RaysftError
from raysft.files import file_checksum
from raysft.training.saving.checkpoint_files import CheckpointReader

State = dict[str, Any]
"""The contents of a state.json. `RunSpec.state` makes most of it."""
HARMLESS_WARNINGS = "torch.distributed is|Detected an existing checkpoint"
_STATE_FILE = "state.json"
_CHECKPOINT_FILE = re.compile(
    r"step-(?P<step>\d+)/(?P<name>(state\.json|\.metadata(\.tmp)?|__[\d_]+\.distcp)(\.\w+\.partial)?)"
)
_CHECKSUM_THREADS = 8


class _File(NamedTuple):
    step: int
    name: str
    location: str


def checkpoint_folder(run: str, step: int) -> str:
    return files.join(run, "checkpoints", f"step-{step:08d}")


def steps_done(state: State | None) -> int:
    """Return the number of steps that a checkpoint has done, or 0 where there is none."""
    if not state:
        return 0
    return int(state["data"]["step"])


def _checkpoint_files(run: str) -> list[_File]:
    """Return the files that checkpoints wrote, and none that a user has put beside them."""
    written = []
    for path, info in files.list_files(files.join(run, "checkpoints")).items():
        match = _CHECKPOINT_FILE.fullmatch(path)
        if match:
            written.append(_File(step=int(match["step"]), name=match["name"], location=info.location))
    return written


def saved_steps(run: str) -> list[int]:
    """Return the steps of the checkpoints that were written to their end, newest first."""
    return sorted((file.step for file in _checkpoint_files(run) if file.name == _STATE_FILE), reverse=True)


def read_state(run: str, step: int) -> State | None:
    """Return a checkpoint's state, or None if its state.json is damaged."""
    with suppress(ValueError, KeyError, TypeError):
        state = orjson.loads(files.read_bytes(files.join(checkpoint_folder(run, step), _STATE_FILE)))
        if state["data"]["step"] == step and state.keys() >= {"model", "schedule"}:
            return dict(state)
    return None


def latest_state(run: str) -> State | None:
    """Return the newest state that can be read. The checkpoint's tensors are not checked."""
    for step in saved_steps(run):
        state = read_state(run, step)
        if state:
            return state
    return None


def sound_state(run: str) -> State | None:
    """Return the state of the newest sound checkpoint, or None if the run has no checkpoints.

    It warns of each damaged one that it passes over, and raises if all are damaged.
    """
    steps = saved_steps(run)
    if not steps:
        return None
    for step in steps:
        damage = find_damage(run, step)
        if damage is None:
            return read_state(run, step)
        say(f"Warning: the checkpoint after {counted(step, 'step')} is damaged, and is passed over: {damage}.")
    raise RaysftError(
        f"every checkpoint in {files.redact(files.join(run, 'checkpoints'))} is damaged. "
        "Restore one, or delete that folder to train from the start."
    )


def find_damage(run: str, step: int) -> str | None:
    """Read all of a checkpoint, and return what is wrong with it, if anything."""
    state = read_state(run, step)
    if state is None:
        return f"{_STATE_FILE} cannot be read"
    checksums = state.get("checksums", {})  # the checkpoints of raysft 0.1.0 have none

    def damage_of(name: str) -> str | None:
        try:
            checksum = file_checksum(files.join(checkpoint_folder(run, step), name))
        except FileNotFoundError:
            return f"{name} is missing"
        if checksum != checksums[name]:
            return f"{name} does not have its checksum"
        return None

    with ThreadPoolExecutor(_CHECKSUM_THREADS) as pool:
        return next(filter(None, pool.map(damage_of, checksums)), None)


def trained_tensors(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return all that training changes, by name, and not copied. Frozen weights are loaded from the model again.

    A name is `model/PARAMETER`, or for the optimizer's state such as `exp_avg/PARAMETER`.
    """
    persistent = model.state_dict().keys()
    tensors = {f"model/{name}": buffer for name, buffer in model.named_buffers() if name in persistent}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            tensors[f"model/{name}"] = parameter.detach()
    optimizer_states: Any = get_optimizer_state_dict(model, optimizer)["state"]
    for name, optimizer_state in optimizer_states.items():
        for key, tensor in optimizer_state.items():
            tensors[f"{key}/{name}"] = tensor
    return tensors


def load_checkpoint(run: str, step: int, model: Any, optimizer: torch.optim.Optimizer) -> None:
    """Set the trained weights and the optimizer to a checkpoint's."""
    checkpoint = OpenCheckpoint(run, step)
    tensors = trained_tensors(model, optimizer)
    for name, parameter in model.named_parameters():
        if not checkpoint.has(f"step/{name}"):  # it has had no gradient, and so has no state in the optimizer
            for key in optimizer.state.pop(parameter, ()):
                del tensors[f"{key}/{name}"]
    checkpoint.load(tensors)


class OpenCheckpoint:
    """A checkpoint whose metadata has been read, and from which tensors can be loaded by name."""

    def __init__(self, run: str, step: int) -> None:
        self._folder = checkpoint_folder(run, step)
        self._reader = CheckpointReader(self._folder)
        try:
            self._tensor_metadata = self._reader.read_metadata().state_dict_metadata
        except RaysftError:
            raise
        except Exception as error:  # unpickling damaged bytes raises any kind
            raise RaysftError(files.redact(self._failure_message(_cause(error)))) from None

    def has(self, name: str) -> bool:
        return name in self._tensor_metadata

    def load(self, tensors: dict[str, Any]) -> None:
        """Fill these tensors, which may be whole or sharded."""
        with explaining_failure(self._failure_message), warnings.catch_warnings():
            warnings.filterwarnings("ignore", HARMLESS_WARNINGS)
            dcp.load(tensors, storage_reader=self._reader, no_dist=not dist.is_initialized())

    def _failure_message(self, cause: str) -> str:
        return (
            f"cannot load the checkpoint {self._folder}: {cause}. "
            "If it is damaged, delete that folder to use the one before."
        )


@contextmanager
def explaining_failure(message_for: Callable[[str], str]) -> Iterator[None]:
    """Turn a failure to save or load, on any rank, into an error with the message for its cause."""
    try:
        yield
    except dcp.CheckpointException as error:
        first_failure, _traceback = next(iter(error.failures.values()))
        raise RaysftError(files.redact(message_for(_cause(first_failure)))) from None


def _cause(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def commit_checkpoint(run: str, state: State, keep: int) -> None:
    """Mark a checkpoint whose tensors are written as whole. Only then are those before the newest `keep` deleted."""
    step = steps_done(state)
    state_file = files.join(checkpoint_folder(run, step), _STATE_FILE)
    files.write_bytes(state_file, orjson.dumps(state, option=orjson.OPT_INDENT_2))
    newest_first = [other for other in saved_steps(run) if other <= step]
    oldest_kept = min(newest_first[:keep])
    delete_checkpoints(run, lambda other: other < oldest_kept)


def delete_checkpoints(run: str, is_chosen: Callable[[int], bool]) -> None:
    """Delete the checkpoints of the chosen steps."""
    chosen = [file for file in _checkpoint_files(run) if is_chosen(file.step)]
    # state.json goes first, so that a checkpoint that is half deleted is never taken for a whole one.
    for file in sorted(chosen, key=lambda file: file.name != _STATE_FILE):
        files.delete(file.location)
    if not files.is_url(run):
        for step in {file.step for file in chosen}:
            with suppress(OSError):
                os.rmdir(checkpoint_folder(run, step))
