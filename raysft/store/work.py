"""The store's `work` folder: what lets `prepare` skip the splits that are finished. Readers never need it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson

from raysft import storage
from raysft.store.manifest import Shard
from raysft.store.tally import Tally

FOLDER = "work"
INDEX = f"{FOLDER}/index.json"
"""The splits of each unit of input. It is there from a run's start, and marks the folder as raysft's."""
WORK_FILE = re.compile(rf"{FOLDER}/[0-9a-f]{{32}}\.(receipt|rejects|keys|drops|overlap)")
_THREADS = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


def work_file(name: str, kind: str) -> str:
    return f"{FOLDER}/{name}.{kind}"


def read_json(store: str, file: str) -> Any:
    """None for a file that is missing or damaged: its work is then done again."""
    try:
        return orjson.loads(storage.read_bytes(storage.join(store, file)))
    except (FileNotFoundError, orjson.JSONDecodeError):
        return None


def write_json(store: str, file: str, value: Any) -> None:
    storage.write_bytes(storage.join(store, file), orjson.dumps(value))


def for_each(store: str, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map`, for a function that makes a small request to the store. On a remote one, many are under way at once."""
    if not storage.is_url(store):
        yield from map(function, items)
        return
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(items), 8 * _THREADS):
            yield from pool.map(function, items[start : start + 8 * _THREADS])


@dataclass(frozen=True)
class Receipt:
    """Written last by a split's task, so a split that has one is finished."""

    name: str
    shards: list[Shard]
    tally: Tally

    @property
    def rejects(self) -> str | None:
        return work_file(self.name, "rejects") if self.tally.reasons else None


def write_receipt(store: str, receipt: Receipt, rejects: Iterable[dict[str, Any]]) -> None:
    if receipt.rejects:
        storage.write_bytes(storage.join(store, receipt.rejects), reject_lines(rejects))
    write_json(store, work_file(receipt.name, "receipt"), {"shards": receipt.shards, "tally": receipt.tally.to_json()})


def reject_lines(rejects: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE) for line in rejects)


def read_receipt(store: str, name: str, size_of: Callable[[str], int | None]) -> Receipt | None:
    """The receipt, if it and the files that it names are there. `size_of` looks up a file of the store."""
    data = read_json(store, work_file(name, "receipt"))
    if data is None:
        return None
    receipt = Receipt(name, [Shard(**shard) for shard in data["shards"]], Tally.from_json(data["tally"]))
    whole = all(size_of(shard.file) == shard.size for shard in receipt.shards)
    return receipt if whole and (receipt.rejects is None or size_of(receipt.rejects)) else None
