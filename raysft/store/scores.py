"""Find, write and read a store's scores: what a model computed for its targets, such as their log-probabilities.

`raysft.scoring` writes them, and the loader and `inspect` read them. score_files.py describes their files.
They have nothing to do with the scores that rank a group's answers.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raysft import files
from raysft.errors import RaysftError
from raysft.ragged import in_arrow
from raysft.store.arrays import list_array
from raysft.store.manifest import Shard, digest
from raysft.store.reader import Store
from raysft.store.score_files import (
    PartName,
    ScoreFolder,
    folder_of,
    list_score_folders,
    read_score_file,
    shard_keys,
    write_identity,
    write_score_file,
)
from raysft.store.shards import join_columns
from raysft.types import Pack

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

    def is_served_by(self, stored: PartName) -> bool:
        """Return whether a stored part holds all that is wanted."""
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
    """These are one model's scores of a store. Parts are read from any of `homes`, and written to the first."""

    store: Store
    model: str
    """The model's name, which is only for messages."""
    weights: str
    """The digest that identifies the model."""
    stamp: str | None
    """A hash of the sizes and times of the model's files, if it is a folder on this machine."""
    homes: list[str]
    """The places that may have a `scores` folder."""
    wanted: Wanted
    parts: dict[tuple[str, int], str] = field(default_factory=dict)
    """The location of each finished part, by its shard's checksum and its row group."""

    @property
    def folder(self) -> str:
        """The folder that new files go to."""
        return folder_of(self.homes[0], self.weights)

    def location(self, shard: Shard, row_group: int) -> str | None:
        """Return the file with the scores of this row group, or None if it is not scored yet."""
        return self.parts.get((shard.checksum, row_group))

    def is_finished(self, part: ScorePart) -> bool:
        return self.location(part.shard, part.row_group) is not None

    def unfinished(self) -> list[ScorePart]:
        """Return every part of the store that is not scored yet."""
        parts = parts_of_shards(self.store, self.store.manifest.shards)
        return without_repeats([part for part in parts if not self.is_finished(part)])

    def refresh(self) -> dict[tuple[str, int], str]:
        """List the folders again for the store's parts that hold what is wanted, and return `parts`."""
        self.parts = {}
        for home in self.homes:
            for folder in list_score_folders(home):
                if self._is_of_this_model(folder, home):
                    self.parts = self._parts_in(folder) | self.parts
        return self.parts

    def _is_of_this_model(self, folder: ScoreFolder, home: str) -> bool:
        saved_weights = folder.identity.get("weights")
        if folder.location != folder_of(home, self.weights):
            return saved_weights == self.weights
        if saved_weights not in (None, self.weights):
            raise RaysftError(
                f"the scores in {files.redact(folder.location)} are not of this model. "
                "Move that folder away to have them computed again."
            )
        return True

    def _parts_in(self, folder: ScoreFolder) -> dict[tuple[str, int], str]:
        locations: dict[tuple[str, int], str] = {}
        for stem, file in folder.complete_files():
            name = PartName.parse(stem)
            if name and self.wanted.is_served_by(name):
                locations.setdefault((name.key, name.row_group), file.location)
        keys = folder.keys_of(self.store)
        parts = {}
        for shard, row_group in parts_of_shards(self.store, self.store.manifest.shards):
            location = locations.get((keys.get(shard.checksum, ""), row_group))
            if location:
                parts[shard.checksum, row_group] = location
        return parts

    def has_model_of(self, identity: dict[str, Any]) -> bool:
        """Return whether a saved identity is of this model under this name, whose files have not changed since."""
        if identity.get("weights") != self.weights or identity.get("model") != self.model:
            return False
        return self.stamp is None or identity.get("stamp") == self.stamp

    def make_writable(self) -> None:
        """Write the identity in the first home that allows it, and move that home to the front."""
        identity = {"weights": self.weights, "model": self.model, "stamp": self.stamp}
        for home in self.homes:
            try:
                write_identity(folder_of(home, self.weights), identity)
            except files.StorageError:
                if home == self.homes[-1]:
                    raise
            else:
                self.homes.remove(home)
                self.homes.insert(0, home)
                return

    @cached_property
    def _keys(self) -> dict[str, str]:
        return shard_keys(self.store)

    def write(self, part: ScorePart, packs: Sequence[PackScores], precision: str) -> None:
        name = PartName(self._keys[part.shard.checksum], part.row_group, precision, self.wanted.top_k, self.wanted.ifd)
        write_score_file(self.folder, name.stem, _part_to_parquet(packs))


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
    scores = Scores(store, model, weights, model_stamp(model), score_homes(store, elsewhere), wanted)
    scores.refresh()
    return scores


def model_stamp(model: str) -> str | None:
    """Return a hash that shows, without reading a folder's weights, that they have not changed. A Hub name has none."""
    if not (os.path.isabs(model) and os.path.isdir(model)):
        return None
    facts = []
    for path in sorted(Path(model).iterdir()):
        if path.is_file() and (
            path.name == "config.json" or path.name.endswith((".safetensors", ".bin", ".index.json"))
        ):
            stat = path.stat()
            facts.append([ascii(str(path.resolve())), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    return digest(facts)


def score_homes(store: Store, elsewhere: str | None = None) -> list[str]:
    """Return the places that may have a `scores` folder. New scores go to the first that can be written."""
    cache = str(files.cache_folder())
    if elsewhere:
        return [store.path, elsewhere, cache]
    return [store.path, cache]


class RecordsFile(NamedTuple):
    """This is a table of records that `raysft score` saved, with the identity of its folder."""

    file: files.FileInfo
    identity: dict[str, Any]


def records_files(store: Store, homes: list[str]) -> list[RecordsFile]:
    """Return each model's table of records for the store as it is now, newest first."""
    tables = []
    for home in homes:
        for folder in list_score_folders(home):
            if folder.identity:
                tables += [RecordsFile(file, folder.identity) for file in folder.tables_of(store)]
    return sorted(tables, key=lambda table: table.file.modified_ns, reverse=True)


def parts_of_shards(store: Store, shards: Sequence[Shard]) -> list[ScorePart]:
    parts: list[ScorePart] = []
    for shard in shards:
        row_groups = -(-shard.packs // store.manifest.group_packs)
        parts.extend(ScorePart(shard, row_group) for row_group in range(row_groups))
    return parts


def without_repeats(parts: Sequence[ScorePart]) -> list[ScorePart]:
    """Keep the first of the parts that are the same, as where two sources name one file."""
    first_parts: dict[tuple[str, int], ScorePart] = {}
    for part in parts:
        first_parts.setdefault((part.shard.checksum, part.row_group), part)
    return list(first_parts.values())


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
