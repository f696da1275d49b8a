"""The time and memory of `group_by`, on some rows and on ten times as many.

python -m benchmarks.group_by --rows 200000

Each row is one message. A chat's eight rows lie far apart, in different files, so nothing can be given out before all
is read. `gather` reads the splits and parses them in one process, and is timed by its CPU.
`prepare` is the whole command on Ray, and is timed by the clock.
"""

import argparse
import os
import tempfile
from pathlib import Path

import orjson

from benchmarks.processes import available_cores, run_python
from benchmarks.text import MODEL
from raysft.formats.entries import parse_split
from raysft.formats.load_recipe import load_recipe
from raysft.preparing.plan import file_units
from raysft.reading.splits import read_splits
from raysft.store.reader import open_store

_TURNS = 8
_TEXT = "The ferry leaves from the north quay, and takes about an hour when the sea is calm. " * 3


def write_rows(folder: Path, rows: int) -> None:
    """A file for each turn of the chats."""
    folder.mkdir()
    for turn in range(_TURNS):
        role = "assistant" if turn % 2 else "user"
        with (folder / f"part-{turn}.jsonl").open("wb") as file:
            for chat in range(rows // _TURNS):
                row = {"ticket": f"t{chat}", "role": role, "content": f"{_TEXT}{chat}.{turn}"}
                file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))


def gather(folder: str, rows: int) -> None:
    recipe = load_recipe(sources=[folder], group_by="ticket")
    splits = (split for unit in file_units(recipe) for split in read_splits(unit, recipe))
    entries = (entry for split in splits for entry in parse_split(split, recipe.sources[0], recipe))
    chats = sum(len(getattr(entry.record, "messages", ())) == _TURNS for entry in entries)
    if chats != rows // _TURNS:
        raise SystemExit(f"{chats:,} chats are whole, of {rows // _TURNS:,}")


def measure(stage: str, folder: Path, rows: int) -> tuple[float, int]:
    """Seconds, and the peak memory of all processes."""
    if stage == "gather":
        before = os.times()
        done = run_python(["-m", "benchmarks.group_by", "--rows", rows, "--gather", folder], 1)
        after = os.times()
        seconds = after.children_user + after.children_system - before.children_user - before.children_system
        return seconds, done.own_peak_bytes
    store = folder.with_suffix(".store")
    command = ["prepare", folder, "--group-by", "ticket", "--model", MODEL, "--out", store, "--address", "local"]
    done = run_python(["-m", "raysft", *command], len(available_cores()), watch_memory=True)
    if open_store(str(store)).counts["samples"] != rows // _TURNS:
        raise SystemExit("the store does not have a sample for each chat")
    return done.seconds, done.peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000, help="of the smaller source")
    parser.add_argument("--stages", nargs="+", choices=["gather", "prepare"], default=["gather", "prepare"])
    parser.add_argument("--gather", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.gather:
        gather(given.gather, given.rows)
        return
    with tempfile.TemporaryDirectory() as work:
        folders = {rows: Path(work) / str(rows) for rows in (given.rows, 10 * given.rows)}
        for rows, folder in folders.items():
            write_rows(folder, rows)
        for stage in given.stages:
            small, large = results = [measure(stage, folder, rows) for rows, folder in folders.items()]
            for rows, (seconds, memory) in zip(folders, results, strict=True):
                print(f"{stage:8} {rows:>10,} rows {seconds:7.1f} s {memory / 1e6:7,.0f} MB")
            print(f"{stage:8} {large[0] / small[0]:.1f} times the time, {large[1] / small[1]:.2f} times the memory")


if __name__ == "__main__":
    main()
