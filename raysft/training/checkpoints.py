"""Checkpoints that load on any number of workers, with either strategy. state.json is written last."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import orjson
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from raysft import files
from raysft.errors import RaysftError

STATE = "state.json"
_FILE = re.compile(r"step-(\d+)/(state\.json|\.metadata(?:\.tmp)?|__\d+_\d+\.distcp)(\.\w+\.partial)?")


def folder_of(run: str, step: int) -> str:
    return files.join(run, "checkpoints", f"step-{step:08d}")


def _files(run: str) -> list[tuple[int, str, str]]:
    """The step, name and location of each file that a checkpoint wrote."""
    listed = files.list_files(files.join(run, "checkpoints")).items()
    matched = ((_FILE.fullmatch(name), found) for name, found in listed)
    return [(int(match[1]), match[2] + (match[3] or ""), found.location) for match, found in matched if match]


def latest_state(run: str) -> dict[str, Any] | None:
    """The state of the newest whole checkpoint."""
    whole = [(step, location) for step, name, location in _files(run) if name == STATE]
    if not whole:
        return None
    step, location = max(whole)
    try:
        state = orjson.loads(files.read_bytes(location))
        if state["data"]["step"] == step and state.keys() >= {"model", "schedule"}:
            return dict(state)
    except (ValueError, KeyError, TypeError):
        pass
    raise RaysftError(f"{files.redact(location)} is damaged. Delete its folder to go on from the checkpoint before.")


class _KeptOpen(io.RawIOBase):
    """Torch closes what it writes to, and `files.open_write` has yet to publish it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._file.write(data)

    def tell(self) -> int:
        return self._file.tell()


@dataclass(frozen=True)
class _Folder:
    """The file system that torch's checkpoints call. Torch sees bare names: it would record a URL's credentials."""

    location: str

    def concat_path(self, folder: Any, name: str) -> str:
        return name

    @contextmanager
    def create_stream(self, name: str, mode: str) -> Iterator[Any]:
        path = files.join(self.location, name)
        with files.open_write(path) if "w" in mode else io.BufferedReader(files.open_read(path)) as file:
            yield _KeptOpen(file) if "w" in mode else file

    def rename(self, name: str, new_name: str) -> None:
        files.write_bytes(files.join(self.location, new_name), files.read_bytes(files.join(self.location, name)))
        self.rm_file(name)

    def mkdir(self, folder: Any) -> None:
        """Folders are made with their first file."""

    def exists(self, name: str) -> bool:
        return files.info(files.join(self.location, name)) is not None

    def rm_file(self, name: str) -> None:
        files.delete(files.join(self.location, name))


def _transfer(function: Any, tensors: dict[str, Any], folder: str, **ends: Any) -> None:
    for end in ends.values():
        end.fs = _Folder(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is|Detected an existing checkpoint")
        function(tensors, no_dist=not dist.is_initialized(), **ends)


def _tensors(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Everything that training changes, by name. Frozen weights are loaded from the model again."""
    kept = model.state_dict().keys()
    tensors = {f"model/{name}": buffer for name, buffer in model.named_buffers() if name in kept}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if not optimizer.state[parameter]:  # AdamW would make these at the first gradient
            step = torch.zeros((), device=parameter.device if optimizer.defaults["fused"] else "cpu")
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": step, **moments}
        tensors[f"model/{name}"] = parameter.detach()
        tensors.update({f"{key}/{name}": value for key, value in optimizer.state[parameter].items()})
    return tensors


def save(run: str, state: dict[str, Any], model: Any, optimizer: torch.optim.Optimizer, keep: int) -> None:
    """Every rank calls this, and writes its part."""
    folder = folder_of(run, state["data"]["step"])
    try:
        _transfer(
            dcp.save, _tensors(model, optimizer), folder, storage_writer=dcp.FileSystemWriter("", sync_files=False)
        )
    except dcp.CheckpointException as error:
        raise RaysftError(files.redact(f"cannot write the checkpoint {folder}: {_cause(error)}")) from None
    if not dist.is_initialized() or dist.get_rank() == 0:
        files.write_bytes(files.join(folder, STATE), orjson.dumps(state, option=orjson.OPT_INDENT_2))
        _prune(run, keep)


def load(run: str, step: int, model: Any, optimizer: torch.optim.Optimizer) -> None:
    folder = folder_of(run, step)
    try:
        _transfer(dcp.load, _tensors(model, optimizer), folder, storage_reader=dcp.FileSystemReader(""))
    except dcp.CheckpointException as error:
        raise RaysftError(
            files.redact(
                f"cannot load the checkpoint {folder}: {_cause(error)}. "
                "If it is damaged, delete that folder to go on from the checkpoint before."
            )
        ) from None


def _cause(error: Any) -> str:
    first = next(iter(error.failures.values()))[0]
    return str(first).strip().partition("\n")[0].rstrip(".") or type(first).__name__


def _prune(run: str, keep: int) -> None:
    written = _files(run)
    oldest = sorted(step for step, name, _ in written if name == STATE)[-keep:][0]
    # state.json goes first, so that a checkpoint that is half deleted is never taken for a whole one.
    for step, _, location in sorted(written, key=lambda file: file[1] != STATE):
        if step < oldest:
            files.delete(location)
    for step in {step for step, _, _ in written if step < oldest and not files.is_url(run)}:
        with suppress(OSError):
            os.rmdir(folder_of(run, step))
