"""Find, write and read a store's scores: what a model computed for its targets, such as their log-probabilities.

Each model has a folder under the store's `scores`, with one Parquet file, a part, for each row group of each shard.
Like a shard, a file is named by its checksum, and its name also says its size and what it holds, so one listing shows
which parts are finished. `raysft.scoring` writes them, and the loader and `inspect` read them.
They have nothing to do with the scores that rank a group's answers.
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
from raysft.store.arrays import list_array
from raysft.store.manifest import Shard, checksum, digest
from raysft.store.reader import Store
from raysft.store.shards import join_columns
from raysft.types import Pack

SCORES_FOLDER = "scores"
IDENTITY = "identity.json"
"""This file says which store, tokenizer and model the scores in its folder belong to."""
RECORDS_STEM = "records"
"""This is the stem of the file that has each record's loss."""

SCORES_FILE = re.compile(
    rf"{SCORES_FOLDER}/(?P<fingerprint>[0-9a-f]{{16}})-[0-9a-f]{{16}}/(?:{IDENTITY}|[\w-]+-[0-9a-f]{{32}}\.parquet)"
)
_FILE_NAME = re.compile(r"(?P<stem>.+)-(?P<size>\d+)-[0-9a-f]{32}\.parquet")
_PART_STEM = re.compile(
    r"(?P<shard>[0-9a-f]{16})-(?P<row_group>\d+)-(?P<precision>bf16|fp32)-top(?P<top_k>\d+)(?P<ifd>-ifd)?"
)

# A part has a row for each pack. These columns have a value for each trained token, or `top_k` values for each.
_TOKEN_COLUMNS = ["logprobs"]
_TOP_K_COLUMNS = ["rest", "top_logprobs", "top_ids"]
# These have sums over whole samples.
_SAMPLE_COLUMNS = ["loss", "alone", "mismatched"]

PackScores = dict[str, Any]
"""This maps the name of each column to one pack's numpy array."""


class ScorePart(NamedTuple):
    shard: Shard
    row_group: int


class Wanted(NamedTuple):
    """This says what is computed beyond each trained token's log-probability, and in which precision."""

    top_k: int = 0
    ifd: bool = False
    """Whether to compute each sample's loss without its prompt too, for its instruction-following difficulty."""
    precision: str | None = None
    """It is None if any precision will do."""

    def is_served_by(self, stored: "Wanted") -> bool:
        """Return whether a part that was computed with `stored` holds all that is wanted."""
        if self.top_k and self.top_k != stored.top_k:
            return False
        if self.ifd and not stored.ifd:
            return False
        return self.precision is None or self.precision == stored.precision

    @property
    def columns(self) -> list[str]:
        if self.top_k:
            return _TOKEN_COLUMNS + _TOP_K_COLUMNS + _SAMPLE_COLUMNS
        return _TOKEN_COLUMNS + _SAMPLE_COLUMNS


@dataclass
class Scores:
    """These are one model's scores of a store. Parts are read from any of `folders`, and written to the first."""

    store: Store
    identity: dict[str, str]
    folders: list[str]
    wanted: Wanted
    parts: dict[tuple[str, int], str]
    """The location of each finished part, by the start of its shard's checksum and its row group."""

    def location(self, shard: Shard, row_group: int) -> str | None:
        """Return the file with the scores of this row group, or None if it is not scored yet."""
        return self.parts.get((shard.checksum[:16], row_group))

    def is_finished(self, part: ScorePart) -> bool:
        return self.location(part.shard, part.row_group) is not None

    def refresh(self) -> dict[tuple[str, int], str]:
        """List the folders again for the parts that hold what is wanted, and return `parts`."""
        self.parts = {}
        for folder in self.folders:
            listing = files.list_files(folder)
            if IDENTITY in listing:
                self._check_identity(folder)
            for stem, file in complete_score_files(listing):
                match = _PART_STEM.fullmatch(stem)
                if not match:
                    continue
                stored = Wanted(top_k=int(match["top_k"]), ifd=bool(match["ifd"]), precision=match["precision"])
                if self.wanted.is_served_by(stored):
                    self.parts.setdefault((match["shard"], int(match["row_group"])), file.location)
        return self.parts

    def _check_identity(self, folder: str) -> None:
        saved = read_identity(folder)
        words = {"store": "store", "tokenizer": "tokenizer", "weights": "model"}
        differing = [word for key, word in words.items() if saved.get(key) != self.identity[key]]
        if differing:
            raise RaysftError(
                f"the scores in {files.redact(folder)} are not of this {' and '.join(differing)}. "
                "Delete that folder to have them computed again."
            )

    def make_writable(self) -> None:
        """Write the identity in the first folder that allows it, and move that folder to the front."""
        for folder in self.folders:
            try:
                files.write_bytes(files.join(folder, IDENTITY), orjson.dumps(self.identity))
            except files.StorageError:
                if folder == self.folders[-1]:
                    raise
            else:
                self.folders.remove(folder)
                self.folders.insert(0, folder)
                return

    def write(self, part: ScorePart, packs: Sequence[PackScores], precision: str) -> None:
        stem = f"{part.shard.checksum[:16]}-{part.row_group}-{precision}-top{self.wanted.top_k}"
        if self.wanted.ifd:
            stem += "-ifd"
        write_score_file(self.folders[0], stem, _part_to_parquet(packs))


def _part_to_parquet(packs: Sequence[PackScores]) -> bytes:
    columns = {}
    for name in packs[0]:
        arrays = [pack[name].ravel() for pack in packs]
        columns[name] = list_array([len(array) for array in arrays], in_arrow(np.concatenate(arrays)))
    buffer = pa.BufferOutputStream()
    pq.write_table(
        pa.table(columns),
        buffer,
        column_encoding={f"{name}.list.element": "BYTE_STREAM_SPLIT" for name in columns},
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,
    )
    return bytes(buffer.getvalue())


def find_scores(store: Store, model: str, weights: str, wanted: Wanted, elsewhere: str | None = None) -> Scores:
    """Return the scores that a model has so far. `weights` identifies the model, and `model` only names it."""
    identity = {"store": store.fingerprint, "tokenizer": digest(store.manifest.tokenizer.files), "weights": weights}
    name = f"{store.fingerprint[:16]}-{digest(identity)[:16]}"
    folders = [files.join(home, SCORES_FOLDER, name) for home in score_locations(store, elsewhere)]
    scores = Scores(store, identity | {"model": model}, folders, wanted, parts={})
    scores.refresh()
    return scores


def score_locations(store: Store, elsewhere: str | None = None) -> list[str]:
    """Return the places that may have a `scores` folder. New scores go to the first that can be written."""
    cache = str(files.cache_folder())
    if elsewhere:
        return [store.path, elsewhere, cache]
    return [store.path, cache]


def read_identity(folder: str) -> dict[str, str]:
    """Return the folder's identity, which is empty if its file is damaged."""
    try:
        return dict(orjson.loads(files.read_bytes(files.join(folder, IDENTITY))))
    except (ValueError, TypeError):
        return {}


def parts_of_shards(store: Store, shards: Sequence[Shard]) -> list[ScorePart]:
    parts: list[ScorePart] = []
    for shard in shards:
        row_groups = -(-shard.packs // store.manifest.group_packs)
        parts.extend(ScorePart(shard, row_group) for row_group in range(row_groups))
    return parts


def _name_suffix(data: bytes) -> str:
    return f"-{len(data)}-{checksum(data)}.parquet"


def write_score_file(folder: str, stem: str, data: bytes) -> None:
    files.write_bytes(files.join(folder, stem + _name_suffix(data)), data)


def matches_its_name(location: str, data: bytes) -> bool:
    """Return whether a file's data has the size and the checksum that its name says."""
    return _name_suffix(data) in location  # a URL's query may follow the name


def complete_score_files(listing: dict[str, files.FileInfo]) -> Iterator[tuple[str, files.FileInfo]]:
    """Yield each listed file that has the size that its name says, with its stem. A truncated file is left out."""
    for name, file in listing.items():
        match = _FILE_NAME.fullmatch(name)
        if match and int(match["size"]) == file.size:
            yield match["stem"], file


def read_score_file(location: str, columns: list[str] | None = None) -> pa.Table:
    """Read a part or the table of records. Raise if it is missing, or does not match its name."""
    try:
        data = files.read_bytes(location)
    except FileNotFoundError:
        data = b""
    if not matches_its_name(location, data):
        raise RaysftError(f"{files.redact(location)} is damaged or gone. Delete it, and run the command again.")
    return pq.ParquetFile(pa.BufferReader(data)).read(columns)


def with_score_columns(packs: pa.Table, locations: Sequence[str], wanted: Wanted) -> pa.Table:
    """Return the packs of some row groups with their scores as more columns. `locations` has each row group's part."""
    scores = pa.concat_tables([read_score_file(location, wanted.columns) for location in locations])
    return join_columns(packs, scores)


def add_scores(packs: list[Pack], table: pa.Table) -> list[Pack]:
    """Copy any scores in `table` to the `values` and `sums` of the packs that were made from it, and return them."""
    for name in (*_TOKEN_COLUMNS, *_TOP_K_COLUMNS, *_SAMPLE_COLUMNS):
        if name not in table.column_names:
            continue
        for pack, cell, logprobs in zip(packs, table[name], table["logprobs"], strict=True):
            array = cell.values.to_numpy()
            if name.startswith("top_"):
                array = array.reshape(len(logprobs), -1)
            if name in _SAMPLE_COLUMNS:
                pack.sums = (pack.sums or {}) | {name: array}
            else:
                pack.values = (pack.values or {}) | {name: array}
    return packs


def worst_rows(records: pa.Table, count: int) -> list[dict[str, Any]]:
    """Return the records that are most likely wrong: by `ifd` if the table has that column, and otherwise by loss."""
    column = "ifd" if "ifd" in records.column_names else "loss"
    highest_first = np.argsort(-records[column].to_numpy(), kind="stable")
    return list(records.take(highest_first[:count]).to_pylist())
