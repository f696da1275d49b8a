"""A writer and a reader that put torch's distributed checkpoints on raysft's files, local or remote.

Each file is streamed, is checksummed as it is written, and is tried again while a server is away.
"""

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


class _ChecksummingStream(io.RawIOBase):
    """This passes writes on to a file, and keeps their checksum. Closing it, as torch does, leaves the file open."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = 0
        self.digest = xxhash.xxh3_128()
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
        size = memoryview(data).nbytes
        self._size += size
        return size

    def tell(self) -> int:
        return self._size


@dataclass(frozen=True)
class _Folder:
    """This is the file system that torch calls. It shows torch bare names, which keeps a URL's credentials off disk."""

    location: str
    checksums: dict[str, str] = field(default_factory=dict)

    def concat_path(self, folder: Any, name: str) -> str:
        return name

    @contextmanager
    def create_stream(self, name: str, mode: str) -> Iterator[Any]:
        path = files.join(self.location, name)
        if "w" not in mode:
            with io.BufferedReader(files.open_read(path)) as reader:
                yield reader
            return
        holds_tensors = name.endswith(".distcp")
        opening = files.open_stream(path) if holds_tensors else files.open_write(path)
        with opening as file:
            stream = _ChecksummingStream(file)
            try:
                yield stream
            except Exception as error:  # torch.save buries a failed write under an error of its own
                raise stream.failure or error from None
        self.checksums[name] = stream.digest.hexdigest()

    def rename(self, name: str, new_name: str) -> None:
        files.write_bytes(files.join(self.location, new_name), files.read_bytes(files.join(self.location, name)))
        self.checksums[new_name] = self.checksums.pop(name)
        self.rm_file(name)

    def mkdir(self, folder: Any) -> None:
        """Do nothing, since a folder is made with its first file."""

    def exists(self, name: str) -> bool:
        return files.info(files.join(self.location, name)) is not None

    def rm_file(self, name: str) -> None:
        files.delete(files.join(self.location, name))


class _RankResults(list[Any]):
    """torch sends this list from each rank to the first. It also carries the checksums of the rank's files."""

    checksums: dict[str, str]


class CheckpointWriter(dcp.FileSystemWriter):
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
        """Write this rank's files. One whose upload fails is written again from the tensors, so no copy is kept."""
        results = _RankResults()
        for number, items in enumerate(_split_into_files(plan.items)):
            prefix = plan.storage_data.prefix
            if number > 0:
                prefix += f"{number}_"
            file_plan = replace(plan, items=items, storage_data=replace(plan.storage_data, prefix=prefix))
            write = partial(super().write_data, file_plan, planner)
            results.extend(files.attempt("write", self.fs.location, write).wait())
        results.checksums = dict(self.fs.checksums)
        done: Future[Any] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Any, results: Any) -> None:
        super().finish(metadata, results)
        checksums = dict(self.fs.checksums)
        for rank_results in results:
            checksums |= rank_results.checksums
        self._commit(checksums)


def _split_into_files(items: list[Any]) -> Iterator[list[Any]]:
    """Split what one rank writes into files of about `_FILE_BYTES`."""
    file_items: list[Any] = []
    size = 0
    for item in items:
        if size >= _FILE_BYTES:
            yield file_items
            file_items = []
            size = 0
        file_items.append(item)
        if item.tensor_data:
            size += item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
    yield file_items


class CheckpointReader(dcp.FileSystemReader):
    def __init__(self, folder: str) -> None:
        super().__init__("")
        self.fs: Any = _Folder(folder)
        self._metadata: Any = None

    def read_metadata(self, *args: Any, **options: Any) -> Any:
        """Read the metadata only once, however many loads this reader serves."""
        if self._metadata is None:
            self._metadata = super().read_metadata(*args, **options)
        return self._metadata
