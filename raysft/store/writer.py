"""Writing the parts of a store. Each is named by its content, so that writing one never harms another."""

from collections.abc import Mapping, Sequence

from raysft import storage
from raysft.store.manifest import Shard, checksum, digest
from raysft.store.shards import to_parquet
from raysft.types import Pack, Side


def write_shard(store: str, packs: Sequence[Pack], source: str, side: Side, group: int) -> Shard:
    data = to_parquet(packs, group)
    name = checksum(data)
    file = f"{side}/{name}.parquet"
    storage.write_bytes(storage.join(store, file), data)
    return Shard(
        file=file,
        source=source,
        side=side,
        size=len(data),
        footer=int.from_bytes(data[-8:-4], "little") + 8,
        checksum=name,
        samples=sum(len(pack.members) for pack in packs),
        packs=len(packs),
        tokens=sum(len(pack.ids) for pack in packs),
        trained_tokens=sum(end - start for pack in packs for one in pack.members for start, end, _ in one.targets),
    )


def write_tokenizer(store: str, files: Mapping[str, bytes]) -> tuple[str, dict[str, str]]:
    """Write the tokenizer's files, and give their folder and checksums."""
    checksums = {name: checksum(data) for name, data in files.items()}
    folder = f"tokenizer-{digest(checksums)[:12]}"
    for name, data in files.items():
        location = storage.join(store, folder, name)
        if not storage.info(location) or storage.read_bytes(location) != data:
            storage.write_bytes(location, data)
    return folder, checksums
