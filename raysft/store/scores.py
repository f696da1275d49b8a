"""What a model's pass gave for a store. It is kept beside the store, in a part for each row group of each shard.

A file's name says what it holds, and ends in its size and its checksum. So one listing shows what is done.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from raysft import files
from raysft.errors import RaysftError
from raysft.ragged import in_arrow
from raysft.store.arrays import lists
from raysft.store.manifest import Shard, checksum, digest
from raysft.store.reader import Store
from raysft.store.shards import beside
from raysft.types import Pack

FOLDER, IDENTITY, RECORDS = "scores", "identity.json", "records"
SCORES_FILE = re.compile(rf"{FOLDER}/([0-9a-f]{{16}})-[0-9a-f]{{16}}/({IDENTITY}|[\w-]+-[0-9a-f]{{32}}\.parquet)")
"""Its first group is the start of the store's fingerprint."""
_SEALED = re.compile(r"(.+)-(\d+)-([0-9a-f]{32})\.parquet")
_PART = re.compile(r"([0-9a-f]{16})-(\d+)-(bf16|fp32)-top(\d+)(-ifd)?")
_OF_TARGETS, _OF_TOP = ["logprobs"], ["rest", "top_logprobs", "top_ids"]
_OF_SAMPLES = ["loss", "alone", "mismatched"]

Part = tuple[Shard, int]
"""A shard, and one of its row groups."""


class Wanted(NamedTuple):
    """What a pass computes beyond each target's log-probability, and how."""

    top_k: int = 0
    ifd: bool = False
    precision: str | None = None
    """None where any will do."""

    def is_served_by(self, held: "Wanted") -> bool:
        return self.top_k in (0, held.top_k) and self.ifd <= held.ifd and self.precision in (None, held.precision)

    @property
    def columns(self) -> list[str]:
        return _OF_TARGETS + _OF_TOP * bool(self.top_k) + _OF_SAMPLES


@dataclass
class Scores:
    """One model's scores of a store. Parts are read from any of `folders`, and written to the first."""

    store: Store
    identity: dict[str, str]
    folders: list[str]
    wanted: Wanted
    parts: dict[tuple[str, int], str]
    """The location of each that is done, by the start of its shard's checksum and its row group."""

    def location(self, shard: Shard, group: int) -> str | None:
        return self.parts.get((shard.checksum[:16], group))

    def refresh(self) -> dict[tuple[str, int], str]:
        """List the parts that serve. One that is cut short does not."""
        self.parts = {}
        for folder in self.folders:
            found = files.list_files(folder)
            if IDENTITY in found:
                self._check_identity(folder)
            for name, file in sealed_files(found):
                part = _PART.fullmatch(name)
                if part and self.wanted.is_served_by(Wanted(int(part[4]), bool(part[5]), part[3])):
                    self.parts.setdefault((part[1], int(part[2])), file.location)
        return self.parts

    def _check_identity(self, folder: str) -> None:
        saved = read_identity(folder)
        names = {"store": "store", "tokenizer": "tokenizer", "weights": "model"}
        others = [name for key, name in names.items() if saved.get(key) != self.identity[key]]
        if others:
            raise RaysftError(
                f"the scores in {files.redact(folder)} are not of this {' and '.join(others)}. "
                "Delete that folder to have them computed again."
            )

    def write(self, part: Part, packs: Sequence[dict[str, Any]], precision: str) -> None:
        """`packs` has the arrays of each of the part's packs, by column."""
        table = pa.table(
            {
                name: lists(
                    [one[name].size for one in packs], in_arrow(np.concatenate([one[name].ravel() for one in packs]))
                )
                for name in packs[0]
            }
        )
        sink, encodings = pa.BufferOutputStream(), {f"{name}.list.element": "BYTE_STREAM_SPLIT" for name in packs[0]}
        options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        pq.write_table(table, sink, column_encoding=encodings, **options)
        name = f"{part[0].checksum[:16]}-{part[1]}-{precision}-top{self.wanted.top_k}{'-ifd' * self.wanted.ifd}"
        write_sealed(self.folders[0], name, bytes(sink.getvalue()))


def find_scores(store: Store, model: str, weights: str, wanted: Wanted, elsewhere: str | None = None) -> Scores:
    """The scores that a model has so far. New ones go beside the store; if that is read-only, to `elsewhere`."""
    identity = {"store": store.fingerprint, "tokenizer": digest(store.manifest.tokenizer.files), "weights": weights}
    name = f"{store.fingerprint[:16]}-{digest(identity)[:16]}"
    folders = [files.join(home, FOLDER, name) for home in homes(store, elsewhere)]
    scores = Scores(store, identity | {"model": model}, folders, wanted, {})
    scores.refresh()
    return scores


def homes(store: Store, elsewhere: str | None = None) -> list[str]:
    return [store.path, *filter(None, [elsewhere]), str(files.cache_folder())]


def make_writable(scores: Scores) -> None:
    """Put the first folder that can be written first."""
    for folder in scores.folders:
        try:
            files.write_bytes(files.join(folder, IDENTITY), orjson.dumps(scores.identity))
        except files.StorageError:
            if folder == scores.folders[-1]:
                raise
        else:
            scores.folders.sort(key=folder.__ne__)
            return


def read_identity(folder: str) -> dict[str, str]:
    try:
        return dict(orjson.loads(files.read_bytes(files.join(folder, IDENTITY))))
    except (ValueError, TypeError):
        return {}


def parts_of(store: Store, shards: Sequence[Shard]) -> list[Part]:
    return [(shard, at) for shard in shards for at in range(-(-shard.packs // store.manifest.group_packs))]


def write_sealed(folder: str, name: str, data: bytes) -> None:
    files.write_bytes(files.join(folder, f"{name}-{len(data)}-{checksum(data)}.parquet"), data)


def sealed_files(found: dict[str, files.FileInfo]) -> Iterator[tuple[str, files.FileInfo]]:
    """Those that have the size that their names say, by the rest of their names."""
    for name, file in found.items():
        sealed = _SEALED.fullmatch(name)
        if sealed and int(sealed[2]) == file.size:
            yield sealed[1], file


def is_sound(location: str, data: bytes) -> bool:
    return f"-{len(data)}-{checksum(data)}.parquet" in location


def read_sealed(location: str, columns: list[str] | None = None) -> pa.Table:
    try:
        data = files.read_bytes(location)
    except FileNotFoundError:
        data = b""
    if not is_sound(location, data):
        raise RaysftError(f"{files.redact(location)} is damaged or gone. Delete it, and run the command again.")
    return pq.ParquetFile(pa.BufferReader(data)).read(columns)


def with_scores(packs: pa.Table, locations: Sequence[str], wanted: Wanted) -> pa.Table:
    """The packs of some row groups, with the columns of those groups' parts beside them."""
    scored = pa.concat_tables([read_sealed(location, wanted.columns) for location in locations])
    return beside(packs, scored)


def add_scores(packs: list[Pack], table: pa.Table) -> list[Pack]:
    """Give the packs of a table the scores that it has, if any."""
    for name in set(table.column_names) & {*_OF_TARGETS, *_OF_TOP, *_OF_SAMPLES}:
        for pack, cell, logprobs in zip(packs, table[name], table["logprobs"], strict=True):
            array = cell.values.to_numpy()
            if name in _OF_SAMPLES:
                pack.sums = (pack.sums or {}) | {name: array}
            else:
                shaped = array.reshape(len(logprobs), -1) if name.startswith("top_") else array
                pack.values = (pack.values or {}) | {name: shaped}
    return packs


def worst(records: pa.Table, count: int) -> list[dict[str, Any]]:
    """The records of a table that are most likely wrong: by `ifd` where it has that, else by loss."""
    by = "ifd" if "ifd" in records.column_names else "loss"
    return list(records.take(np.argsort(-records[by].to_numpy(), kind="stable")[:count]).to_pylist())
