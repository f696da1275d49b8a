"""Open a store, and read its packs, samples and rejects. This needs neither Ray nor torch."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, cast

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from raysft import files
from raysft.errors import RaysftError
from raysft.store.manifest import REJECTS, Manifest, Shard, checksum, read_manifest, totals
from raysft.store.older.wrong_windows import refuse_wrong_windows
from raysft.store.shards import from_table, image_names, with_nullable_ids
from raysft.types import ObjectiveName, Pack, Sample, Side

if TYPE_CHECKING:
    from raysft.images.pixels import Decoder

_REJECTS_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Store:
    """A store is prepared data. Get one from `open_store` or `prepare`.

    Example:
        store = raysft.open_store("store")
        print(store.counts["packs"], next(store.samples()).labels())
    """

    path: str
    manifest: Manifest = field(repr=False)

    @property
    def counts(self) -> dict[str, Any]:
        return self.manifest.counts

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @property
    def model(self) -> str:
        """The model that it was prepared for: a Hub name, or a folder that is valid from any working directory."""
        folder = self._statistics("model").get("folder")
        if folder and os.path.isdir(folder):
            return str(folder)
        return str(self.manifest.recipe["model"])

    @property
    def model_revision(self) -> str | None:
        """The Hub's commit that the tokenizer came from."""
        return self._statistics("model").get("revision")

    @property
    def layout(self) -> str:
        return str(self.manifest.recipe["layout"])

    @property
    def max_length(self) -> int:
        return int(self.manifest.recipe["max_length"])

    @property
    def pack_length(self) -> int:
        return int(self.manifest.recipe.get("pack_length") or self.max_length)

    @property
    def objective(self) -> ObjectiveName:
        return cast(ObjectiveName, self.manifest.recipe.get("objective", "sft"))

    @property
    def longest(self) -> int:
        """The length of the longest sample, rounded up to a step of the manifest's histogram."""
        histogram = self._statistics("total").get("lengths")
        if not histogram:
            return self.max_length
        return min(self.max_length, max(map(int, histogram)))

    @property
    def has_images(self) -> bool:
        return bool(self.manifest.images)

    def decoder(self) -> "Decoder | None":
        """Return what turns the store's images into pixels, or None if it has no images."""
        if not self.has_images:
            return None
        from raysft.images.pixels import Decoder  # a store of text does not pay for Pillow

        tokenizer = self.manifest.tokenizer
        return Decoder(self.path, self.manifest.images["processor"], tokenizer.folder, tuple(tokenizer.files))

    def shards(self, side: Side = "train") -> list[Shard]:
        return [shard for shard in self.manifest.shards if shard.side == side]

    def pack(self, pack_id: int, side: Side = "train") -> Pack:
        """Return one pack. Only its row group is read."""
        return next(self.packs_by_id([pack_id], side))

    def packs_by_id(self, pack_ids: Iterable[int], side: Side = "train") -> Iterator[Pack]:
        """Yield these packs. A row group is read once for all consecutive ids that lie in it."""
        places = (self._place_of(pack_id, side) for pack_id in pack_ids)
        for (shard, row_group), places_in_group in groupby(places, lambda place: place[:2]):
            packs = from_table(read_shard(self.path, shard, [row_group]))
            yield from (packs[row] for _, _, row in places_in_group)

    def _place_of(self, pack_id: int, side: Side) -> tuple[Shard, int, int]:
        """Return a pack's shard, its row group, and its row in that."""
        first_id = 0
        for shard in self.shards(side):
            if first_id <= pack_id < first_id + shard.packs:
                return shard, *divmod(pack_id - first_id, self.manifest.group_packs)
            first_id += shard.packs
        total = totals(self.shards(side))["packs"]
        raise RaysftError(f"there is no {side} pack {pack_id}: the store has {total}, numbered from 0.")

    def packs(self, side: Side = "train") -> Iterator[Pack]:
        """Yield every pack of a side, in the order of their ids."""
        for shard in self.shards(side):
            yield from from_table(read_shard(self.path, shard))

    def samples(self, side: Side = "train") -> Iterator[Sample]:
        """Yield every sample of a side, with token trees unfolded. Groups are numbered across packs, train first."""
        next_group = self.groups("train") if side == "eval" else 0
        for pack in self.packs(side):
            first_group = next_group
            for sample in pack.samples():
                if sample.group is not None:
                    sample.group += first_group
                    next_group = max(next_group, sample.group + 1)
                yield sample

    def groups(self, side: Side = "train") -> int:
        """Return the number of groups on a side."""
        return int(self._statistics("total").get("groups", {}).get(side, 0))

    def samples_per_pack(self) -> float:
        """Return the mean number of samples in a training pack. A group counts as one sample."""
        size = totals(self.shards())
        samples = self.groups() or size["samples"]
        return max(samples, 1) / max(size["packs"], 1)

    def rejects(self) -> Iterator[dict[str, Any]]:
        """Yield each skipped or rejected record and each dropped turn: `source`, `line`, `reason`, `detail`, `kind`."""
        partial_line = b""
        try:
            with files.open_read(files.join(self.path, REJECTS)) as file:
                while block := file.read(_REJECTS_BLOCK_BYTES):
                    *lines, partial_line = (partial_line + block).split(b"\n")
                    yield from map(orjson.loads, lines)
        except (FileNotFoundError, orjson.JSONDecodeError):
            raise self._damaged(REJECTS) from None

    def tokenizer_files(self) -> dict[str, bytes]:
        """Return the tokenizer and template by file name. Written to a folder, they load with `from_pretrained`."""
        tokenizer = self.manifest.tokenizer
        contents = {}
        for name, expected in tokenizer.files.items():
            with suppress(FileNotFoundError):
                contents[name] = files.read_bytes(files.join(self.path, tokenizer.folder, name))
            if name not in contents or checksum(contents[name]) != expected:
                raise self._damaged(f"{tokenizer.folder}/{name}")
        return contents

    def _damaged(self, file: str) -> RaysftError:
        return RaysftError(
            f"{file} in {files.redact(self.path)} is missing or has been changed. "
            "Restore it, or repeat the store's `raysft prepare` command with --overwrite."
        )

    def _statistics(self, section: str) -> dict[str, Any]:
        return self.manifest.statistics.get(section, {})


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open a finished store, local or remote.

    Example:
        store = raysft.open_store("s3://bucket/store")
    """
    location = files.locate(path)
    manifest = read_manifest(location)
    refuse_wrong_windows(location, manifest, read_shard)
    return Store(location, manifest)


def read_shard(
    store: str, shard: Shard, row_groups: Sequence[int] | None = None, columns: Sequence[str] | None = None
) -> pa.Table:
    """Read a shard, or only some of its row groups. Nothing is fetched but the footer and those row groups."""
    location = files.join(store, shard.file)
    try:
        footer = files.read_bytes(location, shard.size - shard.footer, shard.footer)
        metadata = pq.read_metadata(pa.BufferReader(b"PAR1" + footer))  # a Parquet file begins with these bytes
        if metadata.num_rows != shard.packs:
            raise wrong_manifest(store, f"{shard.packs:,} packs in {shard.file}, which has {metadata.num_rows:,}")
        if row_groups is None:
            row_groups = range(metadata.num_row_groups)
        elif row_groups and max(row_groups) >= metadata.num_row_groups:
            raise wrong_manifest(store, f"more row groups in {shard.file} than its {metadata.num_row_groups:,}")
        with files.open_read(location) as file:
            parquet = pq.ParquetFile(file, metadata=metadata, pre_buffer=True, page_checksum_verification=True)
            packs = parquet.read_row_groups(row_groups, columns)
        return packs if columns else with_nullable_ids(packs)
    except (OSError, pa.ArrowException) as error:
        raise RaysftError(
            files.redact(f"cannot read {location}: {error}. `raysft verify {store}` checks the whole store.")
        ) from None


def images_in(store: str, shards: Iterable[Shard]) -> set[str]:
    """Return the names of the images that these shards hold."""
    names: set[str] = set()
    for shard in shards:
        if shard.images:
            names |= image_names(read_shard(store, shard))
    return names


def check_counts(store: Store) -> None:
    """Raise if the manifest's shards do not add up to its count of packs. `read_shard` checks each against its file."""
    shard_packs = totals(store.manifest.shards)["packs"]
    if store.counts.get("packs", shard_packs) != shard_packs:
        raise wrong_manifest(store.path, f"{store.counts['packs']:,} packs in all, and {shard_packs:,} in its shards")


def wrong_manifest(store: str, counts: str) -> RaysftError:
    """Return the error for a manifest with wrong counts. `counts` completes the words "it counts"."""
    return RaysftError(
        f"the manifest of {files.redact(store)} is damaged: it counts {counts}. "
        "Repeat the store's `raysft prepare` command, which writes it again."
    )
