"""How the searches across splits refer to records: keys tell them of each record, and drops are their answer.

A record's number counts the well-formed records before it in its split. Its key holds that number, its hash, its file
and line, and whether it is held out. A split's keys are one work file. Its drops are the records to leave out.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import orjson
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from raysft.curation.identity import chat_hashes, record_hash
from raysft.curation.questions import HeldOut
from raysft.errors import Reject, Skip
from raysft.formats.columns.chats import RecordBatch
from raysft.formats.scored.groups import TemplateKeys
from raysft.ragged import interleaved
from raysft.reading.decode import to_json
from raysft.types import Omission, Record

KEY = np.dtype(
    [
        ("high", "<u8"),  # the two halves of the record's hash
        ("low", "<u8"),
        ("line", "<i8"),
        ("file", "<i4"),  # an index into the split's file names
        ("number", "<i4"),
        ("split", "<i4"),  # 0 on disk, and filled in by `decode_keys`
        ("held_out", "?"),
    ]
)

Drops = Mapping[int, Omission]
"""Why each of a split's dropped records is left out, by the record's number."""


@dataclass
class SplitKeys:
    """The keys of one split while they are collected. Each list is indexed by the record's number."""

    hashes: list[bytes] = field(default_factory=list)
    held_out: list[bool] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    files: list[str] = field(default_factory=list)

    def add(self, batch: RecordBatch, is_held_out: HeldOut, template_keys: TemplateKeys | None) -> None:
        """Add the well-formed records of the split's next batch."""
        entries = [entry for entry in batch.entries if not isinstance(entry.record, Reject)]
        records = cast(list[Record], [entry.record for entry in entries])
        entry_hashes = list(map(record_hash, records))
        if template_keys:
            # Metadata that the chat template reads makes another sample, so it joins the hash. Columns have none.
            for index, metadata in template_keys(records).items():
                entry_hashes[index] = xxh3_128_digest(entry_hashes[index] + to_json(metadata))

        chats = batch.chats
        column_hashes = chat_hashes(chats) if len(chats) else []
        in_columns = batch.in_columns[batch.are_sound()]
        self.hashes += interleaved(in_columns, column_hashes, entry_hashes)
        self.held_out += interleaved(in_columns, is_held_out.of_chats(chats).tolist(), list(map(is_held_out, records)))
        self.lines += interleaved(in_columns, chats.lines.tolist(), [entry.line for entry in entries])
        self.files += interleaved(in_columns, chats.sources.tolist(), [entry.source for entry in entries])

    def to_bytes(self) -> bytes:
        """Return the keys file: a line of JSON with the file names, and then a `KEY` for each record."""
        file_indices = {name: index for index, name in enumerate(dict.fromkeys(self.files))}
        halves = np.frombuffer(b"".join(self.hashes), "<u8").reshape(-1, 2)
        keys = np.zeros(len(self.lines), KEY)
        keys["high"] = halves[:, 0]
        keys["low"] = halves[:, 1]
        keys["line"] = self.lines
        keys["file"] = [file_indices[name] for name in self.files]
        keys["number"] = np.arange(len(keys))
        keys["held_out"] = self.held_out
        return orjson.dumps(list(file_indices)) + b"\n" + keys.tobytes()


def decode_file_names(keys_file: bytes) -> list[str]:
    return list(orjson.loads(keys_file[: keys_file.index(b"\n")]))


def decode_keys(keys_files: Iterable[tuple[int, bytes]]) -> NDArray:
    """Return the keys of several splits end to end, given each split's index and keys file."""
    data = bytearray()
    splits = []
    counts = []
    for split, keys_file in keys_files:
        rows = memoryview(keys_file)[keys_file.index(b"\n") + 1 :]
        data += rows
        splits.append(split)
        counts.append(len(rows) // KEY.itemsize)
    keys = np.frombuffer(data, KEY)
    keys["split"] = np.repeat(np.array(splits, np.int32), counts)
    return keys


def without_drops(batch: RecordBatch, first: int, drops: Drops) -> RecordBatch:
    """Put a Skip in place of each dropped record. `first` is the number of the batch's first well-formed record."""
    positions = np.flatnonzero(batch.are_sound()).tolist()
    skips = {position: Skip(*drops[number]) for number, position in enumerate(positions, first) if number in drops}
    return batch.refusing(skips)
