"""Write a store's shards and tokenizer. Each is named by its content, so writing one never harms another."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from raysft import files
from raysft.store.arrays import as_numpy, content_checksum
from raysft.store.manifest import Shard, checksum, digest
from raysft.store.shards import image_names, to_parquet
from raysft.types import Side


def write_shard(store: str, packs: pa.Table, source: str, side: Side, group: int) -> Shard:
    """Write the packs as a Parquet file with `group` packs in a row group, and return its entry for the manifest."""
    data = to_parquet(packs, group)
    file_checksum = checksum(data)
    file = f"{side}/{file_checksum}.parquet"
    files.write_bytes(files.join(store, file), data)
    return replace(
        count_shard(packs, source, side),
        file=file,
        size=len(data),
        footer=footer_size(data),
        checksum=file_checksum,
        content=content_checksum(packs),
    )


def footer_size(parquet: bytes) -> int:
    """A Parquet file ends with its metadata, 4 bytes that give the metadata's length, and 4 magic bytes."""
    return int.from_bytes(parquet[-8:-4], "little") + 8


def count_shard(packs: pa.Table, source: str, side: Side) -> Shard:
    """Return the counts that a shard of these packs would have. Nothing is written, so it names no file."""
    return Shard(
        file="",
        source=source,
        side=side,
        size=0,
        footer=0,
        checksum="",
        samples=_count_elements(packs["samples"]),
        packs=len(packs),
        tokens=_count_elements(packs["input_ids"]),
        trained_tokens=_count_trained_tokens(packs),
        images=len(image_names(packs)),
    )


def _count_elements(lists: pa.ChunkedArray) -> int:
    return sum(len(chunk.flatten()) for chunk in lists.chunks)


def _count_trained_tokens(packs: pa.Table) -> int:
    count = 0
    for chunk in packs["samples"].chunks:
        targets = chunk.flatten().field("targets").flatten()
        lengths = as_numpy(targets.field("end")) - as_numpy(targets.field("start"))
        count += int(lengths.sum())
    return count


def write_tokenizer(store: str, contents: Mapping[str, bytes]) -> tuple[str, dict[str, str]]:
    """Write the tokenizer's files, unless they are there already. Return their folder, and the checksum of each."""
    checksums = {name: checksum(data) for name, data in contents.items()}
    folder = f"tokenizer-{digest(checksums)[:12]}"
    for name, data in contents.items():
        location = files.join(store, folder, name)
        if not files.info(location) or files.read_bytes(location) != data:
            files.write_bytes(location, data)
    return folder, checksums
