"""torch's distributed checkpoints on raysft's files: streamed, tried again while a server is away, and checksummed."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any

import torch.distributed.checkpoint as dcp
import xxhash
from torch.futures import Future

from raysft import files

_FILE_BYTES = 1 << 30
"""torch keeps its host copy of every tensor of a file, in pinned memory, until that file is written."""


class _Summing(io.RawIOBase):
    """Passes writes on to a file, and keeps their checksum. Closing it, as torch does, leaves the file open."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size, self.digest = file, 0, xxhash.xxh3_128()
        self.failure: Exception | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        try:
            self._file.write(data)
        except Exception as error:
            self.failure = self.failure or error
            raise
        self.digest.update(data)
        self._size += (size := memoryview(data).nbytes)
        return size

    def tell(self) -> int:
        return self._size


@dataclass(frozen=True)
class _Folder:
    """The file system that torch's checkpoints call. Torch sees bare names: it would record a URL's credentials."""

    location: str
    checksums: dict[str, str] = field(default_factory=dict)

    def concat_path(self, folder: Any, name: str) -> str:
        return name

    @contextmanager
    def create_stream(self, name: str, mode: str) -> Iterator[Any]:
        path = files.join(self.location, name)
        if "w" not in mode:
            with io.BufferedReader(files.open_read(path)) as reading:
                yield reading
            return
        with files.open_stream(path) if name.endswith(".distcp") else files.open_write(path) as file:
            summing = _Summing(file)
            try:
                yield summing
            except Exception as error:  # torch.save buries a failed write under an error of its own
                raise summing.failure or error from None
        self.checksums[name] = summing.digest.hexdigest()

    def rename(self, name: str, new_name: str) -> None:
        files.write_bytes(files.join(self.location, new_name), files.read_bytes(files.join(self.location, name)))
        self.checksums[new_name] = self.checksums.pop(name)
        self.rm_file(name)

    def mkdir(self, folder: Any) -> None:
        """Folders are made with their first file."""

    def exists(self, name: str) -> bool:
        return files.info(files.join(self.location, name)) is not None

    def rm_file(self, name: str) -> None:
        files.delete(files.join(self.location, name))


class _Results(list[Any]):
    """What torch sends from each rank to the first, with the checksums of the files that the rank wrote."""

    checksums: dict[str, str]


class Writer(dcp.FileSystemWriter):
    """The first rank calls `begin` before any rank writes, and `commit` with every file's checksum after all have.

    Both run where the writing does, which may be in the background, and every rank hears of their failure.
    """

    def __init__(self, folder: str, begin: Callable[[], None], commit: Callable[[dict[str, str]], None]) -> None:
        super().__init__("", sync_files=False)
        self.fs: Any = _Folder(folder)
        self._begin = begin
        self._commit = commit

    def prepare_global_plan(self, plans: Any) -> Any:
        self._begin()
        return super().prepare_global_plan(plans)

    def write_data(self, plan: Any, planner: Any) -> Any:
        """A file whose upload fails is written again from the tensors, so no copy of it is kept."""
        results = _Results()
        for at, items in enumerate(_in_files(plan.items)):
            place = replace(plan.storage_data, prefix=plan.storage_data.prefix + (f"{at}_" if at else ""))
            write = partial(super().write_data, replace(plan, items=items, storage_data=place), planner)
            results.extend(files.attempt("write", self.fs.location, write).wait())
        results.checksums = dict(self.fs.checksums)
        done: Future[Any] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Any, results: Any) -> None:
        super().finish(metadata, results)
        checksums = dict(self.fs.checksums)
        for of_rank in results:
            checksums |= of_rank.checksums
        self._commit(checksums)


def _in_files(items: list[Any]) -> Iterator[list[Any]]:
    """What one rank writes, cut into files of about `_FILE_BYTES`."""
    together: list[Any] = []
    size = 0
    for item in items:
        if size >= _FILE_BYTES:
            yield together
            together, size = [], 0
        together.append(item)
        if item.tensor_data:
            size += item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
    yield together


class Reader(dcp.FileSystemReader):
    def __init__(self, folder: str) -> None:
        super().__init__("")
        self.fs: Any = _Folder(folder)
        self._metadata: Any = None

    def read_metadata(self, *args: Any, **options: Any) -> Any:
        """Once, however many loads this serves."""
        if self._metadata is None:
            self._metadata = super().read_metadata(*args, **options)
        return self._metadata
