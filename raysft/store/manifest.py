"""The manifest says what a store holds. It is written last, so a store that has one is complete.

The fields of these dataclasses are the keys of `manifest.json`, in order. The checksums that name a store's files are
defined here too.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import orjson
import xxhash

from raysft import files
from raysft.errors import RaysftError
from raysft.store.older.formats import FORMAT_VERSION, TEXT_FORMAT_VERSION, upgrade_manifest
from raysft.types import Side

MANIFEST = "manifest.json"
REJECTS = "rejects.jsonl"

_Dataclass = TypeVar("_Dataclass")


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest(value: Any) -> str:
    """Return the checksum of a JSON value. The order of its keys does not matter."""
    return checksum(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))


@dataclass(frozen=True, slots=True)
class Shard:
    file: str
    """The path of its Parquet file, relative to the store."""
    source: str
    """The name of the source that all its packs come from."""
    side: Side
    size: int
    footer: int
    """The number of bytes at the file's end that hold the Parquet metadata."""
    checksum: str
    """The checksum of the file's bytes."""
    samples: int
    packs: int
    tokens: int
    trained_tokens: int
    content: str = field(default="", compare=False)
    """The checksum of its packs, which does not depend on how Parquet encodes them."""
    images: int = 0
    """The number of distinct images in it."""


@dataclass(frozen=True, slots=True)
class SourceInfo:
    name: str
    weight: float | None = None
    shuffle: bool = True


@dataclass(frozen=True, slots=True)
class TokenizerInfo:
    folder: str
    """The folder, relative to the store, that `AutoTokenizer.from_pretrained` loads, chat template included."""
    files: dict[str, str]
    """The checksum of each file in that folder."""
    vocab_size: int
    pad_id: int
    stop_ids: list[int]
    """The tokens that end a turn."""
    added_ids: list[int]
    """The tokens of `add_tokens`, for which the model has no trained rows."""


@dataclass(frozen=True)
class Manifest:
    fingerprint: str
    """It identifies the packs, tokenizer, template and options. The sources' weights are not part of it."""
    recipe: dict[str, Any]
    tokenizer: TokenizerInfo
    sources: list[SourceInfo]
    """The training sources, and then the evaluation sources."""
    shards: list[Shard]
    """They are in the order of the input. A pack's id is its index among the packs of its side, in this order."""
    group_packs: int
    """The number of packs in each row group of a shard. The last row group may have fewer."""
    counts: dict[str, Any]
    weighted: bool = False
    """Whether any trained token has a weight other than 1."""
    fields: list[str] = field(default_factory=list)
    """The names of the numbers that samples carry."""
    statistics: dict[str, Any] = field(default_factory=dict)
    """Reasons, notes and histograms, for the summary and the report."""
    options: dict[str, Any] = field(default_factory=dict)
    """Everything that decides the shards, apart from the input. A later `prepare` compares its options with these."""
    revision: int = 1
    """The revision of raysft's rules that turned the input into samples."""
    images: dict[str, Any] = field(default_factory=dict)
    """It is empty in a store without images. Otherwise `processor` has the text of each of the processor's files."""
    format_version: int = TEXT_FORMAT_VERSION


def totals(shards: Iterable[Shard]) -> dict[str, int]:
    """Add up the shards' `samples`, `packs`, `tokens` and `trained_tokens`."""
    shards = list(shards)
    return {
        "samples": sum(shard.samples for shard in shards),
        "packs": sum(shard.packs for shard in shards),
        "tokens": sum(shard.tokens for shard in shards),
        "trained_tokens": sum(shard.trained_tokens for shard in shards),
    }


def write_manifest(store: str, manifest: Manifest) -> None:
    files.write_bytes(files.join(store, MANIFEST), orjson.dumps(manifest, option=orjson.OPT_INDENT_2) + b"\n")


def read_manifest(store: str) -> Manifest:
    """Read the manifest of a store of this or any earlier format, and return it in today's form."""
    location = files.join(store, MANIFEST)
    shown = files.redact(location)
    if files.info(location) is None:
        raise RaysftError(f"{shown} does not exist, so this is not a finished store. Run `raysft prepare` to make one.")
    try:
        data = orjson.loads(files.read_bytes(location))
        if data["format_version"] > FORMAT_VERSION:
            raise RaysftError(
                f"{shown} has format version {data['format_version']}, and this raysft reads up to {FORMAT_VERSION}. "
                "Upgrade raysft."
            )
        upgrade_manifest(data)
        data["tokenizer"] = from_known_keys(TokenizerInfo, data["tokenizer"])
        data["sources"] = [from_known_keys(SourceInfo, source) for source in data["sources"]]
        data["shards"] = [from_known_keys(Shard, shard) for shard in data["shards"]]
        return from_known_keys(Manifest, data)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RaysftError(
            f"{shown} is not a raysft manifest ({error}). Name another folder, or move that file away."
        ) from None


def from_known_keys(cls: type[_Dataclass], data: dict[str, Any]) -> _Dataclass:
    """Make a dataclass from a JSON object, ignoring any keys that a later raysft has added."""
    known = cls.__dataclass_fields__  # type: ignore[attr-defined]
    return cls(**{key: value for key, value in data.items() if key in known})
