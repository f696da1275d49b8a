"""This module lists and reads files. A remote file is fetched by byte ranges, each of which is retried."""

import hashlib
import io
from dataclasses import dataclass
from typing import Any, cast

import pyarrow as pa
import pyarrow.fs as pafs
import xxhash

from raysft.files.failures import attempt
from raysft.files.locations import join
from raysft.files.systems import is_local, resolve_location

_MAX_READ_AHEAD_BYTES = 8 << 20


@dataclass(frozen=True)
class FileInfo:
    location: str
    size: int
    modified_ns: int
    """This changes when the file does. It is a hash where a server gives a version and no time, and 0 with neither."""
    is_folder: bool


def info(location: str) -> FileInfo | None:
    """Describe a file or a folder. Return None if there is none at this location."""

    def look_up() -> pafs.FileInfo:
        system, path = resolve_location(location)
        return system.get_file_info(path)

    entry = attempt("read", location, look_up)
    if entry.type == pafs.FileType.NotFound:
        return None
    return _describe(location, entry)


def list_files(location: str, recursive: bool = True) -> dict[str, FileInfo]:
    """Return every file under a folder, by its relative name. A missing folder counts as empty."""

    def list_entries() -> dict[str, pafs.FileInfo]:
        system, path = resolve_location(location)
        listing = system.get_file_info(pafs.FileSelector(path, allow_not_found=True, recursive=recursive))
        prefix_length = len(path.rstrip("/")) + 1
        return {entry.path[prefix_length:]: entry for entry in listing if entry.is_file}

    entries = attempt("list", location, list_entries)
    return {name: _describe(join(location, name), entries[name]) for name in sorted(entries)}


def _describe(location: str, entry: pafs.FileInfo) -> FileInfo:
    return FileInfo(location, entry.size or 0, entry.mtime_ns or 0, is_folder=entry.type == pafs.FileType.Directory)


def _open(location: str) -> pa.NativeFile:
    system, path = resolve_location(location)
    return system.open_input_file(path)


def open_read(location: str) -> pa.NativeFile:
    """Open a file for reading and seeking. Its bytes are not decompressed."""
    if is_local(location):
        return attempt("read", location, lambda: _open(location))
    return pa.PythonFile(_RemoteFile(location), mode="r")


def read_bytes(location: str, start: int = 0, length: int | None = None) -> bytes:
    """Read up to `length` bytes from `start`. With no length, read to the end of the file."""

    def read() -> bytes:
        with _open(location) as file:
            remaining = file.size() - start
            return _read_range(file, start, remaining if length is None else min(length, remaining))

    return attempt("read", location, read)


def file_checksum(location: str) -> str:
    with open_read(location) as file:
        return hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest()


def _read_range(file: pa.NativeFile, start: int, length: int) -> bytes:
    if length <= 0:
        return b""
    data: bytes = file.read_at(length, start)
    if len(data) < length:
        raise OSError(f"{len(data):,} bytes came where {length:,} were due, so it changed while it was read")
    return data


class _RemoteFile(io.RawIOBase):
    """A remote file fetches only the bytes that are asked for, unless it is read in sequence. Then it reads ahead."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._file = attempt("read", location, lambda: _open(location))
        self._size: int = attempt("read", location, self._file.size)
        self._position = 0
        self._buffer = b""
        self._buffer_start = 0
        self._sequential_bytes = 0
        """This many bytes were fetched since the last jump. The next fetch reads as many ahead."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        end = self._size
        if size is not None and size >= 0:
            end = min(end, start + size)
        if end <= start:
            return b""
        is_sequential = self._buffer_start <= start <= self._buffer_start + len(self._buffer)
        data = b""
        if is_sequential:
            data = self._buffer[start - self._buffer_start : end - self._buffer_start]
        missing = end - start - len(data)
        if missing:
            self._sequential_bytes = self._sequential_bytes + len(self._buffer) if is_sequential else 0
            self._fill_buffer(end - missing, missing)
            data += self._buffer[:missing]
        self._position = end
        return data

    def _fill_buffer(self, start: int, needed: int) -> None:
        read_ahead = min(self._sequential_bytes, _MAX_READ_AHEAD_BYTES)
        length = min(max(needed, read_ahead), self._size - start)
        self._buffer = attempt("read", self._location, lambda: _read_range(self._file, start, length))
        self._buffer_start = start

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
