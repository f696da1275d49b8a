"""Checkpoints that load on any number of workers, with either strategy.

state.json is written last, and holds the checksum of every other file.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import orjson
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from raysft import files
from raysft.console import counted, say
from raysft.errors import RaysftError
from raysft.files import file_checksum
from raysft.training.saving.checkpoint_files import Reader

STATE = "state.json"
State = dict[str, Any]
_FILE = re.compile(r"step-(\d+)/(state\.json|\.metadata(?:\.tmp)?|__[\d_]+\.distcp)(\.\w+\.partial)?")
_AT_ONCE = 8
HARMLESS_WARNINGS = "torch.distributed is|Detected an existing checkpoint"


def folder_of(run: str, step: int) -> str:
    return files.join(run, "checkpoints", f"step-{step:08d}")


def _files(run: str) -> list[tuple[int, str, str]]:
    """The step, name and location of each file that a checkpoint wrote."""
    listed = files.list_files(files.join(run, "checkpoints")).items()
    matched = ((_FILE.fullmatch(name), found) for name, found in listed)
    return [(int(match[1]), match[2] + (match[3] or ""), found.location) for match, found in matched if match]


def saved_steps(run: str) -> list[int]:
    """The steps of the checkpoints that were written to their end, newest first."""
    return sorted((step for step, name, _ in _files(run) if name == STATE), reverse=True)


def read_state(run: str, step: int) -> State | None:
    """None where the checkpoint's state.json is damaged."""
    with suppress(ValueError, KeyError, TypeError):
        state = orjson.loads(files.read_bytes(files.join(folder_of(run, step), STATE)))
        if state["data"]["step"] == step and state.keys() >= {"model", "schedule"}:
            return dict(state)
    return None


def latest_state(run: str) -> State | None:
    """The newest state that can be read. The checkpoint's tensors are not checked."""
    return next(filter(None, (read_state(run, step) for step in saved_steps(run))), None)


def damage(run: str, step: int) -> str | None:
    """What is wrong with a checkpoint, found by reading all of it. Those of raysft 0.1.0 have no checksums."""
    if (state := read_state(run, step)) is None:
        return f"{STATE} cannot be read"

    def fault(name: str) -> str | None:
        try:
            same = file_checksum(files.join(folder_of(run, step), name)) == state["checksums"][name]
        except FileNotFoundError:
            return f"{name} is missing"
        return None if same else f"{name} does not have its checksum"

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return next(filter(None, pool.map(fault, state.get("checksums", ()))), None)


def sound_state(run: str) -> State | None:
    """The state of the newest checkpoint that is not damaged, with a notice of each that is. None if there are none."""
    steps = saved_steps(run)
    for step in steps:
        if (fault := damage(run, step)) is None:
            return read_state(run, step)
        say(f"Warning: the checkpoint after {counted(step, 'step')} is damaged, and is passed over: {fault}.")
    if steps:
        raise RaysftError(
            f"every checkpoint in {files.redact(files.join(run, 'checkpoints'))} is damaged. "
            "Restore one, or delete that folder to train from the start."
        )
    return None


def trained_tensors(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Everything that training changes, by name, and not copied. Frozen weights are loaded from the model again."""
    kept = model.state_dict().keys()
    tensors = {f"model/{name}": buffer for name, buffer in model.named_buffers() if name in kept}
    tensors |= {f"model/{name}": one.detach() for name, one in model.named_parameters() if one.requires_grad}
    states: Any = get_optimizer_state_dict(model, optimizer)["state"]
    return tensors | {f"{key}/{name}": value for name, state in states.items() for key, value in state.items()}


def commit(run: str, state: State, keep: int) -> None:
    """Mark a checkpoint whose tensors are written as whole. Only then are those before the newest `keep` deleted."""
    step = state["data"]["step"]
    files.write_bytes(files.join(folder_of(run, step), STATE), orjson.dumps(state, option=orjson.OPT_INDENT_2))
    oldest = [other for other in saved_steps(run) if other <= step][:keep][-1]
    delete(run, lambda other: other < oldest)


def load(run: str, step: int, model: Any, optimizer: torch.optim.Optimizer) -> None:
    """Set the trained weights and the optimizer to a checkpoint's."""
    saved, tensors = Saved(run, step), trained_tensors(model, optimizer)
    for name, parameter in model.named_parameters():
        if f"step/{name}" not in saved.held:  # it has had no gradient
            for key in optimizer.state.pop(parameter, ()):
                del tensors[f"{key}/{name}"]
    saved.load(tensors)


class Saved:
    """A checkpoint that is open for reading. `held` has the shape and type of each of its tensors, by name."""

    def __init__(self, run: str, step: int) -> None:
        folder = folder_of(run, step)
        self._reader = Reader(folder)
        self._failure = (
            f"cannot load the checkpoint {folder}: {{}}. If it is damaged, delete that folder to use the one before."
        )
        try:
            self.held: dict[str, Any] = self._reader.read_metadata().state_dict_metadata
        except RaysftError:
            raise
        except Exception as error:  # unpickling damaged bytes raises any kind
            raise RaysftError(files.redact(self._failure.replace("{}", _cause(error)))) from None

    def load(self, tensors: dict[str, Any]) -> None:
        """Fill these tensors, whole or sharded."""
        with explained(self._failure), warnings.catch_warnings():
            warnings.filterwarnings("ignore", HARMLESS_WARNINGS)
            dcp.load(tensors, storage_reader=self._reader, no_dist=not dist.is_initialized())


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turn a failure to save or load, on any rank, into this message. `{}` in it stands for the cause."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause = _cause(next(iter(error.failures.values()))[0])
        raise RaysftError(files.redact(failure.replace("{}", cause))) from None


def _cause(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def delete(run: str, chosen: Callable[[int], bool]) -> None:
    """Delete the checkpoints of the chosen steps."""
    written = [file for file in _files(run) if chosen(file[0])]
    # state.json goes first, so that a checkpoint that is half deleted is never taken for a whole one.
    for _, _, location in sorted(written, key=lambda file: file[1] != STATE):
        files.delete(location)
    for step in {step for step, _, _ in written if not files.is_url(run)}:
        with suppress(OSError):
            os.rmdir(folder_of(run, step))
