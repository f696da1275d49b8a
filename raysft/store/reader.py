"""Reading a store, with no Ray and no torch."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from raysft import files
from raysft.errors import RaysftError
from raysft.store.manifest import REJECTS, Manifest, Shard, read_manifest, totals
from raysft.store.shards import SCHEMA, from_table, image_names, with_ids_as
from raysft.store.wrong_windows import has_wrong_windows
from raysft.types import ObjectiveName, Pack, Sample, Side

if TYPE_CHECKING:
    from raysft.images.pixels import Decoder


def wrong_manifest(store: str, counts: str) -> RaysftError:
    return RaysftError(
        f"the manifest of {files.redact(store)} is damaged: it counts {counts}. "
        "Repeat the store's `raysft prepare` command, which writes it again."
    )


def read_shard(
    store: str, shard: Shard, groups: Sequence[int] | None = None, columns: Sequence[str] | None = None
) -> pa.Table:
    """The rows of a shard, or of some of its row groups. Only the footer and those groups are fetched."""
    location = files.join(store, shard.file)
    try:
        footer = files.read_bytes(location, shard.size - shard.footer, shard.footer)
        metadata = pq.read_metadata(pa.BufferReader(b"PAR1" + footer))
        if metadata.num_rows != shard.packs:
            raise wrong_manifest(store, f"{shard.packs:,} packs in {shard.file}, which has {metadata.num_rows:,}")
        if groups and max(groups) >= metadata.num_row_groups:
            raise wrong_manifest(store, f"more row groups in {shard.file} than its {metadata.num_row_groups:,}")
        with files.open_read(location) as file:
            parquet = pq.ParquetFile(file, metadata=metadata, pre_buffer=True, page_checksum_verification=True)
            packs = parquet.read_row_groups(range(metadata.num_row_groups) if groups is None else groups, columns)
        return packs if columns else with_ids_as(packs, SCHEMA.field("input_ids").type)
    except (OSError, pa.ArrowException) as error:
        raise RaysftError(
            files.redact(f"cannot read {location}: {error}. `raysft verify {store}` checks the whole store.")
        ) from None


def images_in(store: str, shards: Iterable[Shard]) -> set[str]:
    """The names of the images that these shards hold."""
    return {name for shard in shards if shard.images for name in image_names(read_shard(store, shard))}


@dataclass(frozen=True)
class Store:
    """Prepared data. Get one from `open_store` or `prepare`.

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
        folder = self.manifest.statistics.get("model", {}).get("folder")
        return str(folder if folder and os.path.isdir(folder) else self.manifest.recipe["model"])

    @property
    def model_revision(self) -> str | None:
        """The Hub's commit that the tokenizer came from."""
        return self.manifest.statistics.get("model", {}).get("revision")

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
        """No sample is longer. It is rounded up to a step of the manifest's histogram."""
        rounded_up = self.manifest.statistics.get("total", {}).get("lengths") or [self.max_length]
        return min(self.max_length, max(map(int, rounded_up)))

    @property
    def has_images(self) -> bool:
        return bool(self.manifest.images)

    def decoder(self) -> "Decoder | None":
        """What gives the pixels of its images."""
        if not self.has_images:
            return None
        from raysft.images.pixels import Decoder  # a store of text does not pay for Pillow

        tokenizer = self.manifest.tokenizer
        return Decoder(self.path, self.manifest.images["processor"], tokenizer.folder, tuple(tokenizer.files))

    def shards(self, side: Side = "train") -> list[Shard]:
        return [shard for shard in self.manifest.shards if shard.side == side]

    def pack(self, pack_id: int, side: Side = "train") -> Pack:
        row, shards = pack_id, self.shards(side)
        for shard in shards:
            if 0 <= row < shard.packs:
                group, within = divmod(row, self.manifest.group_packs)
                return from_table(read_shard(self.path, shard, [group]))[within]
            row -= shard.packs
        total = sum(shard.packs for shard in shards)
        raise RaysftError(f"there is no {side} pack {pack_id}: the store has {total}, numbered from 0.")

    def packs(self, side: Side = "train") -> Iterator[Pack]:
        """Every pack of a side, by id."""
        for shard in self.shards(side):
            yield from from_table(read_shard(self.path, shard))

    def samples(self, side: Side = "train") -> Iterator[Sample]:
        """Every sample of a side, with token trees unfolded. Groups are numbered through the store, train first."""
        groups = self.groups("train") if side == "eval" else 0
        for pack in self.packs(side):
            first = groups
            for sample in pack.samples():
                if sample.group is not None:
                    sample.group += first
                    groups = max(groups, sample.group + 1)
                yield sample

    def groups(self, side: Side = "train") -> int:
        return int(self.manifest.statistics.get("total", {}).get("groups", {}).get(side, 0))

    def samples_per_pack(self) -> float:
        """The mean on the training side. A group counts as one."""
        shards = self.shards()
        return (self.groups() or sum(one.samples for one in shards) or 1) / (sum(one.packs for one in shards) or 1)

    def rejects(self) -> Iterator[dict[str, Any]]:
        """Each skipped or rejected record and each dropped turn: `source`, `line`, `reason`, `detail` and `kind`."""
        rest = b""
        with files.open_read(files.join(self.path, REJECTS)) as file:
            while block := file.read(1 << 20):
                *lines, rest = (rest + block).split(b"\n")
                yield from map(orjson.loads, lines)

    def tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer and template by file name. Written to a folder, they load with `from_pretrained`."""
        tokenizer = self.manifest.tokenizer
        return {name: files.read_bytes(files.join(self.path, tokenizer.folder, name)) for name in tokenizer.files}


def check_counts(store: Store) -> None:
    """Raise if the manifest's shards do not add up to its count of packs. `read_shard` checks each against its file."""
    listed = totals(store.manifest.shards)["packs"]
    if store.counts.get("packs", listed) != listed:
        raise wrong_manifest(store.path, f"{store.counts['packs']:,} packs in all, and {listed:,} in its shards")


def check_windows(store: Store) -> None:
    """Raise for a store in which an earlier raysft cut a long chat wrongly."""
    try:
        is_wrong = has_wrong_windows(store.manifest, lambda shard, names: read_shard(store.path, shard, None, names))
    except RaysftError:  # a damaged shard is named when it is used, and `verify` must be able to open the store
        return
    if is_wrong:
        raise RaysftError(
            f"{files.redact(store.path)} has packs with missing or wrong tokens, which an earlier raysft wrote for a "
            "long chat of short messages. Repeat its `raysft prepare` command with --overwrite, and train again."
        )


def open_store(path: str | os.PathLike[str]) -> Store:
    """Open a finished store, local or remote.

    Example:
        store = raysft.open_store("s3://bucket/store")
    """
    location = files.locate(path)
    store = Store(location, read_manifest(location))
    check_windows(store)
    return store
