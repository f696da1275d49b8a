"""Check every file of a store against its manifest, for `raysft verify`."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raysft import files
from raysft.errors import RaysftError
from raysft.images.places import image_file
from raysft.store import score_files
from raysft.store.checks import PackLimits, fault_in
from raysft.store.manifest import MANIFEST, REJECTS, Shard, checksum, totals
from raysft.store.reader import Store, images_in
from raysft.store.writer import footer_size

_THREADS = 8


def faults(store: Store, advance: Callable[[int], None] = lambda size: None) -> Iterator[str]:
    """Yield a line for each thing that is wrong, beginning with its file. `advance` gets each checked shard's size."""
    yield from _shard_faults(store, advance)
    yield from _tokenizer_faults(store)
    yield from _image_faults(store)
    yield from _score_faults(store)
    yield from _count_faults(store)
    yield from _rejects_faults(store)


def _shard_faults(store: Store, advance: Callable[[int], None]) -> Iterator[str]:
    shards = store.manifest.shards
    with ThreadPoolExecutor(_THREADS) as pool:
        for shard, fault in zip(shards, pool.map(partial(_shard_fault, store), shards), strict=True):
            advance(shard.size)
            if fault:
                yield f"{shard.file}: {fault}"


def _shard_fault(store: Store, shard: Shard) -> str | None:
    try:
        data = files.read_bytes(files.join(store.path, shard.file))
    except FileNotFoundError:
        return "is missing"
    if len(data) != shard.size:
        return f"has {len(data):,} bytes, and the manifest says {shard.size:,}"
    if checksum(data) != shard.checksum:
        return f"has checksum {checksum(data)}, and the manifest says {shard.checksum}"
    try:
        packs = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    except (OSError, pa.ArrowException):
        return "is not a Parquet shard"
    limits = PackLimits(store.max_length, store.pack_length, store.manifest.tokenizer.vocab_size)
    return fault_in(packs, limits) or _shard_count_fault(shard, packs, footer_size(data))


def _shard_count_fault(shard: Shard, packs: pa.Table, footer: int) -> str | None:
    samples = pc.list_flatten(packs["samples"])
    targets = pc.list_flatten(pc.struct_field(samples, "targets"))
    target_lengths = pc.subtract(pc.struct_field(targets, "end"), pc.struct_field(targets, "start"))
    true_counts = {
        "footer": footer,
        "packs": packs.num_rows,
        "samples": len(samples),
        "tokens": pc.sum(pc.list_flatten(packs["run_length"]), min_count=0).as_py(),
        "trained_tokens": pc.sum(target_lengths, min_count=0).as_py(),
    }
    for name, count in true_counts.items():
        if count != getattr(shard, name):
            return f"has {name} = {count:,}, and the manifest says {getattr(shard, name):,}"
    return None


def _tokenizer_faults(store: Store) -> Iterator[str]:
    tokenizer = store.manifest.tokenizer
    for name, expected in tokenizer.files.items():
        fault = _checksum_fault(store, f"{tokenizer.folder}/{name}", expected, according_to="the manifest")
        if fault:
            yield fault


def _image_faults(store: Store) -> Iterator[str]:
    def image_fault(name: str) -> str | None:
        expected = name.partition(".")[0]
        return _checksum_fault(store, image_file(name), expected, according_to="its name")

    names: set[str] = set()
    for shard in store.manifest.shards:
        with suppress(RaysftError):  # the shard's own fault is listed
            names |= images_in(store.path, [shard])
    with ThreadPoolExecutor(_THREADS) as pool:
        yield from filter(None, pool.map(image_fault, sorted(names)))


def _checksum_fault(store: Store, file: str, expected: str, *, according_to: str) -> str | None:
    try:
        actual = checksum(files.read_bytes(files.join(store.path, file)))
    except FileNotFoundError:
        return f"{file}: is missing"
    if actual != expected:
        return f"{file}: has checksum {actual}, and {according_to} says {expected}"
    return None


def _score_faults(store: Store) -> Iterator[str]:
    for name, info in files.list_files(files.join(store.path, score_files.SCORES_FOLDER)).items():
        file = f"{score_files.SCORES_FOLDER}/{name}"
        has_checksum = file.endswith(".parquet") and score_files.SCORES_FILE.fullmatch(file)
        if has_checksum and not score_files.matches_its_name(file, files.read_bytes(info.location)):
            yield f"{file}: does not have the size and checksum in its name"


def _count_faults(store: Store) -> Iterator[str]:
    counts = store.counts
    for name, total in totals(store.manifest.shards).items():
        if counts.get(name) != total:
            yield f"{MANIFEST}: counts {counts.get(name)} {name}, and its shards add up to {total}"
    accounted = sum(counts.get(name, 0) for name in ("kept", "skipped", "rejected"))
    if counts.get("records") != accounted:
        yield f"{MANIFEST}: counts {counts.get('records')} records, and {accounted} are kept, skipped or rejected"


def _rejects_faults(store: Store) -> Iterator[str]:
    counts = store.counts
    try:
        lines = sum(1 for _ in store.rejects())
    except RaysftError:
        is_there = files.info(files.join(store.path, REJECTS))
        yield f"{REJECTS}: has a line that is not JSON" if is_there else f"{REJECTS}: is missing"
    else:
        left_out = counts.get("skipped", 0) + counts.get("rejected", 0) - counts.get("unlisted", 0)
        if lines < left_out:  # there may be more, since dropped turns have lines too
            yield f"{REJECTS}: has {lines:,} lines for {left_out:,} skipped and rejected records"
