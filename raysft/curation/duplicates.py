"""Hashes of records, and finding the exact duplicates among them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

import numpy as np
import orjson
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from raysft.curation.identity import chat_hashes, record_hash
from raysft.curation.questions import HeldOut
from raysft.errors import Reject, Skip
from raysft.formats.columns.chats import Batch
from raysft.formats.scored.rows import TemplateKeys
from raysft.ragged import interleaved
from raysft.reading.decode import to_json
from raysft.types import Record

KEY = np.dtype(
    [
        ("high", "<u8"),
        ("low", "<u8"),
        ("line", "<i8"),
        ("file", "<i4"),
        ("at", "<i4"),
        ("split", "<i4"),
        ("held", "?"),
    ]
)
"""A record's hash, where it is, and whether it is held out. `split` is filled in when keys are read."""

Drops = Mapping[int, tuple[str, str]]
"""Reason and detail for each record to leave out, by its number among the split's well-formed records."""


@dataclass
class Hashes:
    """The hashes and places of one split's well-formed records, in order."""

    hashes: list[bytes] = field(default_factory=list)
    held: list[bool] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)

    def add(self, batch: Batch, is_held_out: HeldOut, template_keys: TemplateKeys | None) -> None:
        """The keys that only the chat template reads join the hash. No chat in columns has any."""
        entries = [entry for entry in batch.entries if not isinstance(entry.record, Reject)]
        records = cast(list[Record], [entry.record for entry in entries])
        hashes = list(map(record_hash, records))
        for at, keys in template_keys(records).items() if template_keys else ():
            hashes[at] = xxh3_128_digest(hashes[at] + to_json(keys))
        chats = batch.chats
        in_columns = batch.in_columns[batch.are_sound()]
        self.hashes += interleaved(in_columns, chat_hashes(chats) if len(chats) else [], hashes)
        self.held += interleaved(in_columns, is_held_out.of_chats(chats).tolist(), list(map(is_held_out, records)))
        self.lines += interleaved(in_columns, chats.lines.tolist(), [entry.line for entry in entries])
        self.sources += interleaved(in_columns, chats.sources.tolist(), [entry.source for entry in entries])

    def to_bytes(self) -> bytes:
        """A line of JSON with the files' names, then a KEY for each record."""
        files = {name: number for number, name in enumerate(dict.fromkeys(self.sources))}
        rows = np.zeros(len(self.lines), KEY)
        rows["high"], rows["low"] = np.frombuffer(b"".join(self.hashes), "<u8").reshape(-1, 2).T
        rows["held"], rows["line"], rows["at"] = self.held, self.lines, range(len(rows))
        rows["file"] = [files[name] for name in self.sources]
        return orjson.dumps(list(files)) + b"\n" + rows.tobytes()


def without_drops(batch: Batch, first: int, drops: Drops) -> Batch:
    """The batch with a Skip for each record that a search has listed. `first` is the number of its first sound one."""
    places = np.flatnonzero(batch.are_sound()).tolist()
    return batch.refusing({place: Skip(*drops[at]) for at, place in enumerate(places, first) if at in drops})


def files_of(keys: bytes) -> list[str]:
    return list(orjson.loads(keys[: keys.index(b"\n")]))


def rows_of(splits: Iterable[tuple[int, bytes]]) -> NDArray:
    """The keys of these numbered splits, end to end."""
    data, numbers, sizes = bytearray(), [], []
    for number, keys in splits:
        packed = memoryview(keys)[keys.index(b"\n") + 1 :]
        data += packed
        numbers.append(number)
        sizes.append(len(packed) // KEY.itemsize)
    rows = np.frombuffer(data, KEY)
    rows["split"] = np.repeat(np.array(numbers, np.int32), sizes)
    return rows


class Overlap:
    """The duplicates among some records, which are all those with some share of the hashes."""

    def __init__(self, rows: NDArray, files: Callable[[int], list[str]]) -> None:
        """`files` goes by a split's number. Of equal records, the first in `rows` is the original."""
        self._rows, self._files = rows, cache(files)
        self.duplicates = self._duplicates(rows["held"])
        """Rows of later copies, and of the record that each repeats."""

    def _duplicates(self, is_held_out: NDArray) -> tuple[NDArray, NDArray]:
        high = self._rows["high"]
        ordered = np.sort(high)
        suspects = np.flatnonzero(np.isin(high, ordered[1:][ordered[1:] == ordered[:-1]]))
        # A record on both sides is a matter for the search for shared questions: evaluation keeps its copy.
        whole = np.stack([high[suspects], self._rows["low"][suspects], is_held_out[suspects]], axis=1)
        _, first, group = np.unique(whole, axis=0, return_index=True, return_inverse=True)
        originals = suspects[first[group.reshape(-1)]]
        return suspects[suspects != originals], originals[suspects != originals]

    def cases(self, rows: Sequence[NDArray]) -> Iterator[tuple[int, int, tuple[str, int], tuple[str, int]]]:
        """For each pair of rows: the first's split and number in it, then the file and line of each."""
        for one, other in zip(self._rows[rows[0]], self._rows[rows[1]], strict=True):
            yield int(one["split"]), int(one["at"]), self._place(one), self._place(other)

    def _place(self, key: Any) -> tuple[str, int]:
        return self._files(int(key["split"]))[key["file"]], int(key["line"])
