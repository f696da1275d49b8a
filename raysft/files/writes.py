"""This module writes and deletes files. A file appears whole, or not at all."""

import io
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from raysft.files.failures import NO_ROOM, attempt, explain_failure
from raysft.files.locations import locate
from raysft.files.systems import is_local, is_object_store, resolve_location

_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial$")
_SPOOL_MEMORY_BYTES = 64 << 20
_MAX_UNSENT_BYTES = 256 << 20


def is_partial(name: str) -> bool:
    """Return whether this is the name of a temporary file that a killed `open_write` left behind."""
    return _PARTIAL.search(name) is not None


def _partial_path(path: str) -> str:
    return f"{path}.{uuid.uuid4().hex}.partial"


@contextmanager
def open_write(location: str) -> Iterator[IO[bytes]]:
    """Open a file that appears only when the block ends without an error. Missing folders are created."""
    try:
        if is_local(location):
            with _open_local(location) as file:
                yield file
        else:
            # An upload cannot be resumed, so its bytes are kept until it has succeeded.
            with tempfile.SpooledTemporaryFile(_SPOOL_MEMORY_BYTES) as spool:
                yield spool
                _send(location, spool)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        on_full_disk = location if is_local(location) else os.path.join(tempfile.gettempdir(), "upload")
        raise explain_failure("write", on_full_disk, error) from None


def write_bytes(location: str, data: bytes) -> None:
    if is_local(location):
        with open_write(location) as file:
            file.write(data)
    else:
        _send(location, io.BytesIO(data))


@contextmanager
def _open_local(location: str) -> Iterator[IO[bytes]]:
    path = locate(location)
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device must be written to, never replaced.
        with attempt("write", location, lambda: open(path, "wb")) as device:
            yield device
        return
    path = os.path.realpath(path)
    partial = _partial_path(path)

    def open_partial() -> IO[bytes]:
        with suppress(FileExistsError):
            os.makedirs(os.path.dirname(path))
        return open(partial, "wb")

    try:
        with attempt("write", location, open_partial) as file:
            yield file
            file.flush()
            # Without this, a power cut can leave the new name on an empty file.
            os.fsync(file.fileno())
        attempt("write", location, lambda: os.replace(partial, path))
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


def _send(location: str, source: IO[bytes]) -> None:
    def upload_in_thread() -> None:
        # Closing a stream publishes it, even after Ctrl-C. Signals reach only the main thread.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_upload, location, source).result()

    attempt("write", location, upload_in_thread)


def _upload(location: str, source: IO[bytes]) -> None:
    source.seek(0)
    with open_stream(location) as file:
        shutil.copyfileobj(source, file, 16 << 20)


@contextmanager
def open_stream(location: str) -> Iterator[IO[bytes]]:
    """Open a file as `open_write` does, but send a remote file as it is written, and keep no copy.

    The caller must therefore `attempt` the whole block, and an object store may be left with a part of the file.
    """
    if is_local(location):
        with open_write(location) as file:
            yield file
        return
    system, path = resolve_location(location)
    needs_rename = not is_object_store(location)
    target = path
    if needs_rename:
        target = _partial_path(path)
        system.create_dir(posixpath.dirname(path))
    try:
        with system.open_output_stream(target, compression=None) as stream:
            yield cast(IO[bytes], _PacedStream(stream))
        if needs_rename:
            system.move(target, path)
    except Exception:
        if needs_rename:
            with suppress(Exception):
                system.delete_file(target)
        raise


class _PacedStream:
    """This stream waits for its upload now and then, since pyarrow keeps in memory all that it has not yet sent."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._unsent_bytes = 0

    def write(self, data: bytes) -> int:
        size = self._stream.write(data)
        self._unsent_bytes += size
        if self._unsent_bytes > _MAX_UNSENT_BYTES:
            self._stream.flush()
            self._unsent_bytes = 0
        return size


def move(path: str, location: str) -> None:
    """Move a local file to a remote location, or to another local one."""
    if is_local(location):
        attempt("write", location, lambda: os.makedirs(os.path.dirname(locate(location)), exist_ok=True))
        attempt("write", location, lambda: shutil.move(path, locate(location)))
        return
    with open(path, "rb") as file:
        _send(location, file)
    os.unlink(path)


def delete(location: str) -> None:
    """Delete one file, if it is there."""

    def remove() -> None:
        system, path = resolve_location(location)
        system.delete_file(path)

    with suppress(FileNotFoundError):
        attempt("delete", location, remove)


def write_files(folder: str, contents: Mapping[str, bytes]) -> None:
    """Write files, by their names, into a local folder that nothing else reads yet."""
    for name, data in contents.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)
