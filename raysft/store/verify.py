"""Checking every file of a store against its manifest."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysft import files
from raysft.errors import RaysftError
from raysft.images.places import image_file
from raysft.store import scores
from raysft.store.checks import PackLimits, fault_in
from raysft.store.manifest import MANIFEST, REJECTS, Shard, checksum, totals
from raysft.store.reader import Store, images_in

_AT_ONCE = 8


def faults(store: Store, advance: Callable[[int], None] = lambda size: None) -> Iterator[str]:
    """A line for each thing that is wrong, beginning with its file. `advance` is told the size of each shard read."""
    manifest = store.manifest
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = pool.map(lambda shard: _shard_fault(store, shard), manifest.shards)
        for shard, fault in zip(manifest.shards, found, strict=True):
            advance(shard.size)
            if fault:
                yield f"{shard.file}: {fault}"
    for name, expected in manifest.tokenizer.files.items():
        file = f"{manifest.tokenizer.folder}/{name}"
        if fault := _content_fault(_read(store, file), expected):
            yield f"{file}: {fault}"
    yield from _image_faults(store)
    for name, part in files.list_files(files.join(store.path, scores.FOLDER)).items():
        is_part = name.endswith(".parquet") and scores.SCORES_FILE.fullmatch(f"{scores.FOLDER}/{name}")
        if is_part and not scores.is_sound(name, files.read_bytes(part.location)):
            yield f"{scores.FOLDER}/{name}: does not have the size and checksum in its name"
    yield from _count_faults(store)
    if fault := _rejects_fault(store):
        yield f"{REJECTS}: {fault}"


def _image_faults(store: Store) -> Iterator[str]:
    def fault_of(name: str) -> str | None:
        fault = _content_fault(_read(store, image_file(name)), name.partition(".")[0])
        return fault and f"{image_file(name)}: {fault.replace('the manifest', 'its name')}"

    names = set[str]()
    for shard in store.manifest.shards:
        with suppress(RaysftError):  # its own fault is listed
            names |= images_in(store.path, [shard])
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        yield from filter(None, pool.map(fault_of, sorted(names)))


def _read(store: Store, file: str) -> bytes | None:
    try:
        return files.read_bytes(files.join(store.path, file))
    except FileNotFoundError:
        return None


def _content_fault(data: bytes | None, expected: str, size: int | None = None) -> str | None:
    if data is None:
        return "is missing"
    if size is not None and len(data) != size:
        return f"has {len(data):,} bytes, and the manifest says {size:,}"
    if checksum(data) != expected:
        return f"has checksum {checksum(data)}, and the manifest says {expected}"
    return None


def _shard_fault(store: Store, shard: Shard) -> str | None:
    data = _read(store, shard.file)
    if (fault := _content_fault(data, shard.checksum, shard.size)) or data is None:
        return fault
    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    except (OSError, pa.ArrowException):
        return "is not a Parquet shard"
    limits = PackLimits(store.max_length, store.pack_length, store.manifest.tokenizer.vocab_size)
    if fault := fault_in(table, limits):
        return fault
    samples = pc.list_flatten(table["samples"])
    targets = pc.list_flatten(pc.struct_field(samples, "targets"))
    lengths = pc.subtract(pc.struct_field(targets, "end"), pc.struct_field(targets, "start"))
    held = {
        "footer": int.from_bytes(data[-8:-4], "little") + 8,
        "packs": table.num_rows,
        "samples": len(samples),
        "tokens": pc.sum(pc.list_flatten(table["run_length"]), min_count=0).as_py(),
        "trained_tokens": pc.sum(lengths, min_count=0).as_py(),
    }
    for name, value in held.items():
        if value != getattr(shard, name):
            return f"has {name} = {value:,}, and the manifest says {getattr(shard, name):,}"
    return None


def _count_faults(store: Store) -> Iterator[str]:
    counts = store.counts
    for name, value in totals(store.manifest.shards).items():
        if counts.get(name) != value:
            yield f"{MANIFEST}: counts {counts.get(name)} {name}, and its shards add up to {value}"
    fates = sum(counts.get(name, 0) for name in ("kept", "skipped", "rejected"))
    if counts.get("records") != fates:
        yield f"{MANIFEST}: counts {counts.get('records')} records, and {fates} are kept, skipped or rejected"


def _rejects_fault(store: Store) -> str | None:
    try:
        lines = sum(1 for _ in store.rejects())
    except FileNotFoundError:
        return "is missing"
    except orjson.JSONDecodeError:
        return "has a line that is not JSON"
    lost = store.counts.get("skipped", 0) + store.counts.get("rejected", 0) - store.counts.get("unlisted", 0)
    return f"has {lines:,} lines for {lost:,} skipped and rejected records" if lines < lost else None
