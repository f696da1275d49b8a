"""What one process must do for a store of very many shards, done by raysft's own functions.

One real split is prepared. The input files, shards and keys are hard links to its own, and so take no room.
"""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import orjson

from benchmarks.processes import run_python
from benchmarks.runs import Row, Rows, Settings, scratch_folder
from benchmarks.text import MODEL
from benchmarks.workloads import MB, generate
from raysft import files
from raysft.cluster.connecting import connect
from raysft.cluster.ray_data import OnRay
from raysft.console import say
from raysft.curation.keys import KEY
from raysft.formats.load_recipe import load_recipe
from raysft.loading.plan import Plan
from raysft.preparing.account import Account
from raysft.preparing.plan import file_units, make_job
from raysft.preparing.searches.duplicates import find_copies, parts_for, send_keys
from raysft.preparing.searches.shares import IndexedSplit, Shares
from raysft.preparing.storing.commit import make_manifest
from raysft.store.cleanup import delete_unused
from raysft.store.manifest import MANIFEST, read_manifest, write_manifest
from raysft.store.reader import open_store
from raysft.store.work import Receipt, StorageFolder, read_receipt, read_sealed, work_file, write_receipt, write_sealed

_SPLIT = 15 * MB
_LINKS = 30_000
"""Fewer than file systems allow for one file."""
_MOST_TASKS = 500


def _link(source: Path, targets: Sequence[Path]) -> None:
    targets[0].parent.mkdir(parents=True, exist_ok=True)
    for at, target in enumerate(targets):
        if at % _LINKS:
            os.link(targets[at - at % _LINKS], target)
        else:
            shutil.copy(source, target)


def _simulate(split: Path, folder: Path, shards: int) -> None:
    seed, store, names = folder / "seed", folder / "store", [f"{at:032x}" for at in range(shards)]
    (file,) = seed.glob("work/*.receipt")
    receipt = read_receipt(StorageFolder(str(seed)), file.stem, lambda name: (seed / name).stat().st_size)
    assert receipt
    (shard,) = receipt.shards
    _link(split, [folder / "input" / f"{at:06}.jsonl" for at in range(shards)])
    _link(seed / shard.file, [store / f"train/{name}.parquet" for name in names])
    _link(file.with_suffix(".keys"), [store / work_file(name, "keys") for name in names])
    # A work file's checksum covers its name, so the keys that the first task reads cannot be links.
    keys = read_sealed(StorageFolder(str(seed)), work_file(file.stem, "keys"))
    parts = parts_for(shards * file.with_suffix(".keys").stat().st_size)
    for name in names[: shards // parts]:
        write_sealed(StorageFolder(str(store)), work_file(name, "keys"), keys)
    for name in names:
        copy = replace(shard, file=f"train/{name}.parquet", checksum=name, source=str(folder / "input"))
        write_receipt(StorageFolder(str(store)), Receipt(name, [copy], receipt.tally), [])


def _steps(folder: Path) -> Iterator[tuple[str, Row]]:
    """Yields as each step ends. The first, which has no name, is not reported."""
    store, seed = str(folder / "store"), read_manifest(str(folder / "seed"))
    recipe = load_recipe(sources=[str(folder / "input")], model=MODEL, out=store)
    job = replace(make_job(recipe, []), folder=StorageFolder(store))
    yield "", {}
    units = file_units(recipe)
    names = [job.unit_name(unit) for unit in units]
    count = {"shards": len(names)}
    yield "list the input and plan the work", count
    sizes = {name: found.size for name, found in files.list_files(store).items()}
    yield "list the store", count
    found = (read_receipt(job.folder, Path(name).stem, sizes.get) for name in sizes if name.endswith(".receipt"))
    receipts = [receipt for receipt in found if receipt]
    yield "read the receipts, as a second run does", {"shards": len(receipts)}
    account = Account(job, [(recipe.sources[0].name, receipt) for receipt in receipts], seed.counts, True, set())
    manifest = make_manifest(account, seed.tokenizer)
    write_manifest(store, manifest)
    yield "make and write the manifest", count | {"written": Path(store, MANIFEST).stat().st_size}
    delete_unused(store, manifest, None, {name for name in sizes if name.startswith("work/")}, force=False)
    yield "look for leftover files", count
    opened = open_store(store)
    yield "open the store", {"shards": len(opened.shards())}
    Plan(opened, global_batch=256).packs(0)
    yield "plan the first batch", count
    parts = parts_for(sum(size for name, size in sizes.items() if name.endswith(".keys")))
    splits = [IndexedSplit(name, "", 0, 0) for name in sorted(receipt.name for receipt in receipts)]
    sent = send_keys(Shares.evenly(job, splits, parts), 0)
    # A part is as large as one task's share. The splits are copies, so their hashes are made distinct.
    rows = np.fromfile(Path(store, sent.file), KEY, count=sent.offsets[-1] // KEY.itemsize)
    rows["high"] += rows["split"].astype(np.uint64)
    find_copies(rows)
    yield "count duplicates: one of its pairs of tasks", count | {"tasks": parts}
    with connect("local"):
        OnRay(can_grow=False).map(lambda *_: None, None, units[:8], "tasks")
        yield "", {}
        OnRay(can_grow=False).map(lambda *_: None, None, units[:_MOST_TASKS], "tasks")
        yield "send out empty tasks through Ray Data", {"shards": len(units[:_MOST_TASKS])}


def _measure(folder: Path) -> None:
    rows, start, used = {}, time.perf_counter(), time.process_time()
    for name, row in _steps(folder):
        spent = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - used}
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if name:
            rows[name] = row | spent | {"peak_bytes": int(kilobytes) * 1024}
        start, used = time.perf_counter(), time.process_time()
    (folder / "rows.json").write_bytes(orjson.dumps(rows))


def many_shards(settings: Settings) -> Rows:
    say(f"Simulating a store of {settings.shards:,} shards")
    split = generate("chats", _SPLIT, settings.work)
    with scratch_folder(settings) as folder:
        run_python(["-m", "raysft", "prepare", split, "--model", MODEL, "--out", folder / "seed"], settings.cores)
        _simulate(split, folder, settings.shards)
        os.sync()
        run_python(["-m", "benchmarks.many_shards", folder], settings.cores)
        yield from orjson.loads((folder / "rows.json").read_bytes()).items()


if __name__ == "__main__":
    _measure(Path(sys.argv[1]))
