"""Name, list, write and read the files that hold scores.

Each model's weights have a folder under `scores`, with one Parquet file, a part, for each row group of each shard. A
part is named after its shard's key, and after nothing else of the store, so it serves every mix that has that shard.
Its name also says what it holds, its size and its checksum, so one listing shows which parts are finished.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from raysft import files
from raysft.errors import RaysftError
from raysft.store.manifest import checksum, digest
from raysft.store.older.score_folders import (
    OLDER_FOLDER_NAME,
    OLDER_KEYS,
    OLDER_RECORDS_STEM,
    is_older,
    older_keys,
    was_made_for,
)
from raysft.store.reader import Store

SCORES_FOLDER = "scores"
IDENTITY = "identity.json"
"""This file says which weights the scores in its folder belong to, and by which name the model was last given."""
UNNAMED_MODEL = "the model"
"""This stands for the name of a model that was given as an object in memory."""

SCORES_FILE = re.compile(
    rf"{SCORES_FOLDER}/(?:[0-9a-f]{{32}}|{OLDER_FOLDER_NAME})/(?:{IDENTITY}|[\w-]+-[0-9a-f]{{32}}\.parquet)"
)
_FILE_NAME = re.compile(r"(?P<stem>.+)-(?P<size>\d+)-[0-9a-f]{32}\.parquet")
_PART_STEM = re.compile(
    r"(?P<key>[0-9a-f]{16})-(?P<row_group>\d+)-(?P<precision>bf16|fp32)-top(?P<top_k>\d+)(?P<ifd>-ifd)?"
)


class PartName(NamedTuple):
    """This is what the name of a part's file says of it."""

    key: str
    row_group: int
    precision: str
    top_k: int
    ifd: bool

    @classmethod
    def parse(cls, name: str) -> "PartName | None":
        """Read a file's name or its stem. Return None for a file that is not a part."""
        match = _PART_STEM.match(name)
        if not match:
            return None
        return cls(match["key"], int(match["row_group"]), match["precision"], int(match["top_k"]), bool(match["ifd"]))

    @property
    def stem(self) -> str:
        stem = f"{self.key}-{self.row_group}-{self.precision}-top{self.top_k}"
        if self.ifd:
            stem += "-ifd"
        return stem


def shard_keys(store: Store) -> dict[str, str]:
    """Return each shard's key, by its checksum. The key covers all that decides the shard's scores, but the model."""
    manifest = store.manifest
    settings = [
        manifest.group_packs,  # it decides which packs a part has
        manifest.tokenizer.vocab_size,  # the top k are chosen among these tokens
        store.objective,  # this and the layout decide KTO's mismatched samples
        store.layout,
    ]
    processor = digest(manifest.images)  # it makes the pixels
    keys = {}
    for shard in manifest.shards:
        content = shard.content or shard.checksum  # the first manifests have only the checksum of the file
        keys[shard.checksum] = digest([content, settings, processor if shard.images else None])[:16]
    return keys


def records_stem(store: Store) -> str:
    """Return the stem of the store's table of records. It changes with the shards' order, since pack ids do."""
    keys = shard_keys(store)
    return "records-" + digest([(shard.side, keys[shard.checksum]) for shard in store.manifest.shards])[:16]


@dataclass(frozen=True)
class ScoreFolder:
    """This is one listing of a model's folder."""

    location: str
    identity: dict[str, Any]
    """It is empty if its file is missing or damaged."""
    listing: dict[str, files.FileInfo]

    def complete_files(self) -> Iterator[tuple[str, files.FileInfo]]:
        """Yield each file that has the size that its name says, with its stem. A truncated file is left out."""
        for name, file in self.listing.items():
            match = _FILE_NAME.fullmatch(name)
            if match and int(match["size"]) == file.size:
                yield match["stem"], file

    def keys_of(self, store: Store) -> dict[str, str]:
        """Return the key that each of the store's shards has in this folder, by the shard's checksum."""
        keys = shard_keys(store)
        if not is_older(self.identity):
            return keys
        renamed = older_keys(self.identity, store.manifest, keys)
        return {shard: renamed[key] for shard, key in keys.items() if key in renamed}

    def tables_of(self, store: Store) -> list[files.FileInfo]:
        """Return the folder's tables of records that belong to the store as it is now."""
        wanted_stem = records_stem(store)
        if is_older(self.identity) and was_made_for(self.identity, store.manifest):
            has_every_shard = self.keys_of(store).keys() == shard_keys(store).keys()
            if has_every_shard:
                wanted_stem = OLDER_RECORDS_STEM
        return [file for stem, file in self.complete_files() if stem == wanted_stem]


def folder_of(home: str, weights: str) -> str:
    """Return the folder in `home` to which the scores of these weights are written."""
    return files.join(home, SCORES_FOLDER, weights)


def list_score_folders(home: str) -> list[ScoreFolder]:
    """Return the folder of each model that has scores in `home`, which is a store or any other folder."""
    listings: dict[str, dict[str, files.FileInfo]] = defaultdict(dict)
    for path, file in files.list_files(files.join(home, SCORES_FOLDER)).items():
        if SCORES_FILE.fullmatch(f"{SCORES_FOLDER}/{path}"):
            folder_name, _, file_name = path.partition("/")
            listings[folder_name][file_name] = file
    folders = []
    for folder_name, listing in listings.items():
        location = files.join(home, SCORES_FOLDER, folder_name)
        folders.append(ScoreFolder(location, read_identity(location), listing))
    return folders


def read_identity(folder: str) -> dict[str, Any]:
    """Return the folder's identity, which is empty if its file is missing or damaged."""
    try:
        return dict(orjson.loads(files.read_bytes(files.join(folder, IDENTITY))))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def write_identity(folder: str, identity: dict[str, Any]) -> None:
    files.write_bytes(files.join(folder, IDENTITY), orjson.dumps(identity))


def record_older_keys(store: Store) -> None:
    """Keep the scores that an earlier release gave this store in use. Call this before its manifest is replaced."""
    for folder in list_score_folders(store.path):
        if is_older(folder.identity) and OLDER_KEYS not in folder.identity:
            renamed = older_keys(folder.identity, store.manifest, shard_keys(store))
            if renamed:
                write_identity(folder.location, folder.identity | {OLDER_KEYS: renamed})


def _name_suffix(data: bytes) -> str:
    return f"-{len(data)}-{checksum(data)}.parquet"


def write_score_file(folder: str, stem: str, data: bytes) -> None:
    files.write_bytes(files.join(folder, stem + _name_suffix(data)), data)


def matches_its_name(location: str, data: bytes) -> bool:
    """Return whether a file's data has the size and the checksum that its name says."""
    return _name_suffix(data) in location  # a URL's query may follow the name


def read_score_file(location: str, columns: list[str] | None = None) -> pa.Table:
    """Read a part or the table of records. Raise if it is missing, or does not match its name."""
    try:
        data = files.read_bytes(location)
    except FileNotFoundError:
        data = b""
    if not matches_its_name(location, data):
        raise RaysftError(f"{files.redact(location)} is damaged or gone. Delete it, and run the command again.")
    return pq.ParquetFile(pa.BufferReader(data)).read(columns)
