"""Files, local or remote. A location is a plain string: an absolute path or a URL."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import pyarrow.fs as pafs

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


@dataclass(frozen=True)
class FileInfo:
    location: str
    size: int
    modified_ns: int
    is_folder: bool


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def locate(path: str | os.PathLike[str]) -> str:
    """The location of what the user typed, valid in any working directory."""
    text = os.fspath(path)
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def redact(text: str) -> str:
    """The text without the credentials of any URL in it."""
    return re.sub(r"(://)[^/@\s]+@", r"\1", text)


def join(location: str, *names: str) -> str:
    base, mark, query = location.partition("?") if is_url(location) else (location, "", "")
    return "/".join([base.rstrip("/"), *names]) + mark + query


def resolve(location: str) -> tuple[pafs.FileSystem, str]:
    return pafs.FileSystem.from_uri(location) if is_url(location) else (pafs.LocalFileSystem(), location)


def info(location: str) -> FileInfo | None:
    system, path = resolve(location)
    found = system.get_file_info(path)
    return None if found.type == pafs.FileType.NotFound else _described(location, found)


def list_files(location: str) -> dict[str, FileInfo]:
    """Every file at any depth under a folder, by its relative name. A missing folder is empty."""
    system, path = resolve(location)
    found = system.get_file_info(pafs.FileSelector(path, allow_not_found=True, recursive=True))
    named = {item.path[len(path.rstrip("/")) + 1 :]: item for item in found if item.is_file}
    return {name: _described(join(location, name), named[name]) for name in sorted(named)}


def _described(location: str, found: pafs.FileInfo) -> FileInfo:
    return FileInfo(location, found.size or 0, found.mtime_ns or 0, found.type == pafs.FileType.Directory)


def open_read(location: str) -> pa.NativeFile:
    """A seekable file that is not decompressed."""
    system, path = resolve(location)
    return system.open_input_file(path)


def read_bytes(location: str, start: int = 0, length: int | None = None) -> bytes:
    with open_read(location) as file:
        file.seek(start)
        return bytes(file.read(length))


@contextmanager
def open_write(location: str) -> Iterator[IO[bytes]]:
    """A file that appears whole, or not at all."""
    system, path = resolve(location)
    system.create_dir(os.path.dirname(path))
    partial = f"{path}.{uuid.uuid4().hex}.partial"
    try:
        with system.open_output_stream(partial, compression=None) as file:
            yield file
        system.move(partial, path)
    except BaseException:
        with suppress(OSError):
            system.delete_file(partial)
        raise


def write_bytes(location: str, data: bytes) -> None:
    with open_write(location) as file:
        file.write(data)


def delete(location: str) -> None:
    system, path = resolve(location)
    with suppress(FileNotFoundError):
        system.delete_file(path)
