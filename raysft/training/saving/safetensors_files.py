"""Writing a model's safetensors files from a stream of tensors. The library's own writer holds a whole file in memory.

A file's header comes first, and is known last. So its tensors first gather in a temporary file, the spool.
"""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import orjson
import torch
from safetensors.torch import _TYPES

FILE_BYTES = 5_000_000_000
_COPY_BYTES = 1 << 24
_DTYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


@dataclass(frozen=True)
class _SpooledTensor:
    name: str
    dtype: torch.dtype
    shape: list[int]
    start: int
    """Where its bytes begin in the spool."""
    size: int


def write_safetensors(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """Write model.safetensors, or numbered files of at most `FILE_BYTES` with their index."""
    tensors_by_file: list[list[_SpooledTensor]] = []
    waiting: list[_SpooledTensor] = []
    with tempfile.TemporaryFile(dir=folder) as spool:

        def finish_file() -> None:
            _write_file(folder / str(len(tensors_by_file)), waiting, spool)
            tensors_by_file.append(waiting.copy())
            waiting.clear()
            spool.seek(0)

        for name, tensor in tensors:
            if waiting and spool.tell() + tensor.nbytes > FILE_BYTES:
                finish_file()
            shape = list(tensor.shape)
            waiting.append(_SpooledTensor(name, tensor.dtype, shape, start=spool.tell(), size=tensor.nbytes))
            spool.write(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        finish_file()
    _name_files(folder, tensors_by_file)


def _write_file(path: Path, tensors: list[_SpooledTensor], spool: IO[bytes]) -> None:
    tensors = sorted(tensors, key=lambda tensor: (-tensor.dtype.itemsize, tensor.name))  # so that each is aligned
    header = _encode_header(tensors)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            spool.seek(tensor.start)
            for copied in range(0, tensor.size, _COPY_BYTES):
                file.write(spool.read(min(_COPY_BYTES, tensor.size - copied)))


def _encode_header(tensors: list[_SpooledTensor]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        header[tensor.name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.size],
        }
        offset += tensor.size
    encoded = orjson.dumps(header)
    return encoded + b" " * (-len(encoded) % 8)


def _name_files(folder: Path, tensors_by_file: list[list[_SpooledTensor]]) -> None:
    """Rename the files 0, 1 and so on, now that their number is known. Several get an index."""
    file_count = len(tensors_by_file)
    if file_count == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map = {}
    total_size = 0
    for number, tensors in enumerate(tensors_by_file):
        file_name = f"model-{number + 1:05d}-of-{file_count:05d}.safetensors"
        (folder / str(number)).rename(folder / file_name)
        for tensor in tensors:
            weight_map[tensor.name] = file_name
            total_size += tensor.size
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_bytes(orjson.dumps(index, option=orjson.OPT_INDENT_2))
