"""Work files record what is finished, so that `prepare` and `export` can skip it when they are run again.

Every work file is sealed: it ends with a checksum of its name and its data. A file that is truncated, changed, copied
from another or written in another format has no valid seal, so its work is done again and it is never misread.
`prepare` keeps its work files in the store's `work` folder, which readers never need.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import orjson

from raysft import files
from raysft.accounting.tally import Tally
from raysft.errors import RaysftError
from raysft.store.manifest import Shard, checksum, from_known_keys

WORK_FOLDER = "work"
INDEX = f"{WORK_FOLDER}/index.json"
"""This file lists the splits of each unit of input. It is there from a run's start, and marks a folder as raysft's."""
WORK_FILE = re.compile(
    rf"{WORK_FOLDER}/[0-9a-f]{{32}}\."
    "(receipt|rejects|keys|openings|asked|runs|signatures|questions|leaks|drops|overlap|images)"
)
_SEAL_BYTES = 33
_THREADS = 32
_QUEUED_REQUESTS = 8 * _THREADS

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")


def work_file(name: str, kind: str) -> str:
    """Return the path of a work file of `prepare`, relative to the store."""
    return f"{WORK_FOLDER}/{name}.{kind}"


class Folder(Protocol):
    """The tasks of a run leave files for each other in a folder. It is in memory for a run that writes nothing."""

    @property
    def location(self) -> str:
        """The folder's path or URL, which is empty if it is in memory."""

    def read(self, file: str, start: int = 0, length: int | None = None) -> bytes:
        """Return the file's bytes or a range of them, or raise FileNotFoundError."""

    def write(self, file: str, data: bytes) -> None: ...

    def size(self, file: str) -> int | None:
        """Return the file's size, or None if it is missing."""

    def sizes(self) -> dict[str, int]:
        """Return the size of every file, by its path within the folder."""


@dataclass(frozen=True)
class StorageFolder:
    """This is a `Folder` on a disk or in an object store."""

    location: str

    def read(self, file: str, start: int = 0, length: int | None = None) -> bytes:
        return files.read_bytes(files.join(self.location, file), start, length)

    def write(self, file: str, data: bytes) -> None:
        files.write_bytes(files.join(self.location, file), data)

    def size(self, file: str) -> int | None:
        info = files.info(files.join(self.location, file))
        return info.size if info else None

    def sizes(self) -> dict[str, int]:
        return {name: info.size for name, info in files.list_files(self.location).items()}


class MemoryFolder:
    location = ""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}

    def read(self, file: str, start: int = 0, length: int | None = None) -> bytes:
        if file not in self._files:
            raise FileNotFoundError(file)
        if length is None:
            return self._files[file][start:]
        return self._files[file][start : start + length]

    def write(self, file: str, data: bytes) -> None:
        self._files[file] = data

    def size(self, file: str) -> int | None:
        if file not in self._files:
            return None
        return len(self._files[file])

    def sizes(self) -> dict[str, int]:
        return {name: len(data) for name, data in self._files.items()}


class DamagedWorkFile(RaysftError):
    """A work file that was taken for finished is missing, or has no valid seal. The argument is its name."""

    def __str__(self) -> str:
        return f"{self.args[0]} in the store was damaged while this run needed it. Run the same command again."


def _seal(file: str, data: bytes) -> bytes:
    name_and_data = f"{file} {checksum(data)}"
    return b"\n" + checksum(name_and_data.encode()).encode()


def write_sealed(folder: Folder, file: str, data: bytes) -> None:
    folder.write(file, data + _seal(file, data))


def read_sealed(folder: Folder, file: str) -> bytes:
    """Return a work file's data without its seal, or raise DamagedWorkFile."""
    try:
        sealed = folder.read(file)
    except FileNotFoundError:
        raise DamagedWorkFile(file) from None
    data = sealed[:-_SEAL_BYTES]
    if sealed[-_SEAL_BYTES:] != _seal(file, data):
        raise DamagedWorkFile(file)
    return data


def write_json(folder: Folder, file: str, value: Any) -> None:
    """Write a JSON value as a sealed work file."""
    write_sealed(folder, file, orjson.dumps(value))


def read_json(folder: Folder, file: str) -> Any:
    """Return the JSON value in a work file, or None if the file is missing or damaged."""
    try:
        return orjson.loads(read_sealed(folder, file))
    except DamagedWorkFile:
        return None


def delete_damaged(folder: Folder) -> None:
    """Read every work file of a store, and delete those that are damaged, so that their work is done again."""

    def delete_if_damaged(file: str) -> None:
        try:
            read_sealed(folder, file)
        except DamagedWorkFile:
            files.delete(files.join(folder.location, file))

    work_files = [file for file in folder.sizes() if WORK_FILE.fullmatch(file)]
    for _ in for_each(folder.location, delete_if_damaged, work_files):
        pass


def for_each(store: str, function: Callable[[_Input], _Output], items: Sequence[_Input]) -> Iterator[_Output]:
    """Map a function that makes a small request to `store`, in order. If it is remote, many are under way at once."""
    if not files.is_url(store):
        yield from map(function, items)
        return
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(items), _QUEUED_REQUESTS):
            yield from pool.map(function, items[start : start + _QUEUED_REQUESTS])


@dataclass(frozen=True)
class Receipt:
    """A split's task writes its receipt last, so a split that has one is finished. The driver adds the receipts up."""

    name: str
    shards: list[Shard]
    tally: Tally

    @property
    def rejects_file(self) -> str | None:
        """The work file with the split's lines of `rejects.jsonl`, or None if it has no such lines."""
        return work_file(self.name, "rejects") if self.tally.lists_any else None


def write_receipt(folder: Folder, receipt: Receipt, rejects: Iterable[dict[str, Any]]) -> None:
    """Write the split's rejects, and then its receipt."""
    if receipt.rejects_file:
        lines = (orjson.dumps(reject, option=orjson.OPT_APPEND_NEWLINE) for reject in rejects)
        write_sealed(folder, receipt.rejects_file, b"".join(lines))
    write_json(folder, work_file(receipt.name, "receipt"), {"shards": receipt.shards, "tally": receipt.tally.to_json()})


def read_receipt(folder: Folder, name: str, size_of: Callable[[str], int | None]) -> Receipt | None:
    """Return the receipt, or None if it or a file that it names is missing. `size_of` looks up a file of the folder."""
    file = work_file(name, "receipt")
    if not size_of(file):
        return None
    data = read_json(folder, file)
    if data is None:
        return None
    receipt = Receipt(name, _parse_shards(data), Tally.from_json(data["tally"]))
    if any(size_of(shard.file) != shard.size for shard in receipt.shards):
        return None
    if receipt.rejects_file and not size_of(receipt.rejects_file):
        return None
    return receipt


def shards_in_receipt(folder: Folder, file: str) -> list[Shard]:
    """Return the shards that a receipt's file lists, whether they exist or not. A damaged receipt lists none."""
    data = read_json(folder, file)
    return _parse_shards(data) if data else []


def _parse_shards(receipt: dict[str, Any]) -> list[Shard]:
    return [from_known_keys(Shard, shard) for shard in receipt["shards"]]
