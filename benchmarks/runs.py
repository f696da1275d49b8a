"""One timed run of raysft, or of a peer."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from benchmarks.peers import MAX_LENGTH, PeerInput
from benchmarks.peers.rows import as_messages, flatten, write_rows
from benchmarks.processes import run_python
from benchmarks.text import MODEL
from benchmarks.workloads import HUB_SHAPES, WORKLOADS, generate, stock_template
from raysft.console import say
from raysft.store.reader import open_store

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
"""What a part of the benchmark measures: named rows, or more figures for a row that it gave before."""


@dataclass(frozen=True)
class Peer:
    title: str
    module: str
    guess: float
    """Bytes of plain chats a second on each core. It only sizes the slice."""
    marks_newline: bool = False
    """Whether it also trains the newline after each end-of-turn token, as TRL's training templates do."""


PEERS = {
    "trl": Peer("TRL", "trl_trainer", 0.7e6, marks_newline=True),
    "ray": Peer("Ray Data map_batches", "ray_map", 1.1e6, marks_newline=True),
    "datasets": Peer("datasets.map", "datasets_map", 2e6),
    "floor": Peer("floor", "floor", 15e6),
}
# The peers have a process on each core, so more threads would only compete. Nor should they wait for a network.
PEER_VARIABLES = {
    "TOKENIZERS_PARALLELISM": "false",
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True)
class Settings:
    work: Path
    size: int
    cores: int
    workloads: Sequence[str]
    peers: Sequence[str]
    peer_seconds: float
    real: Sequence[Path]
    shards: int
    baseline: Path | None = None
    """A checkout of another version of raysft."""
    rounds: int = 1
    english: Sequence[Path] = ()
    """Files whose prose fills the Hub's shapes."""


@contextmanager
def scratch_folder(settings: Settings) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=settings.work) as folder:
        yield Path(folder)


def template_of(name: str) -> str | None:
    template = WORKLOADS[name].template
    return str(stock_template(template)) if template else None


def _settle(path: Path) -> None:
    """Finish pending writes and read the input once, so that no run waits for the disk on another's account."""
    os.sync()
    for name in PeerInput(str(path), 1).files():
        with open(name, "rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def run_raysft(
    path: Path,
    settings: Settings,
    template: str | None = None,
    watch_memory: bool = False,
    export: Path | None = None,
    on_ray: bool = False,
    flags: Sequence[object] = (),
    model: str = MODEL,
    root: Path | None = None,
) -> Row:
    """The whole `raysft prepare` command, with default settings but for `flags`, into a new store.

    `on_ray` even if it is small. `root` is the checkout whose raysft is run, where that is not this one.
    """
    say(f"raysft prepare {path.name}, cores: {settings.cores}")
    _settle(path)
    with scratch_folder(settings) as folder:
        command = ["-m", "raysft", "prepare", path, "--model", model, "--out", folder / "store", *flags]
        command += ["--address", "local"] * on_ray + ["--chat-template", template] * bool(template)
        measured = run_python(command, settings.cores, watch_memory, root=root)
        store = open_store(folder / "store")
        if export:
            run_python(["-m", "raysft", "export", folder / "store", "--to", export], settings.cores)
    counts, room = store.counts, store.counts["packs"] * store.manifest.recipe["max_length"]
    row = {name: counts[name] for name in ("records", "kept", "tokens", "trained_tokens")}
    row |= {"seconds": measured.seconds, "fill": counts["tokens"] / room}
    row |= {
        "own_peak_bytes": measured.own_peak_bytes,
        "flat_tokens": store.manifest.statistics["total"]["counts"]["flat_tokens"],
    }
    return row | ({"peak_bytes": measured.peak_bytes, "spills": measured.spills} if watch_memory else {})


def _input_of(name: str, size: int, settings: Settings, seed: int = 0) -> Path:
    return generate(name, size, settings.work, seed, settings.english if name in HUB_SHAPES else ())


def run_workload(name: str, size: int, settings: Settings, **options: Any) -> Row:
    own_flags = [part for key, value in WORKLOADS[name].keys.items() for part in (f"--{key.replace('_', '-')}", value)]
    options["flags"] = options.get("flags", own_flags)
    row = run_raysft(_input_of(name, size, settings), settings, template_of(name), **options)
    if row["kept"] != row["records"]:
        raise SystemExit(f"raysft kept {row['kept']:,} of {row['records']:,} records of {name}, so its time is void.")
    return {"bytes": size, **row}


def steady_rate(sizes: Sequence[float], seconds: Sequence[float]) -> float | None:
    """Bytes a second between a small run and a large one, in which the start-up cancels. None if noise swamps it."""
    more = seconds[1] - seconds[0]
    return (sizes[1] - sizes[0]) / more if more > 0.1 * seconds[0] and sizes[1] > sizes[0] else None


def workload_job(name: str, size: int, settings: Settings, folder: Path, seed: int = 0, raw: bool = False) -> PeerInput:
    """A slice of a workload for a peer, flattened into `folder` where the peers need that."""
    path = _input_of(name, size, settings, seed)
    flattened = WORKLOADS[name].flatten and not raw
    if flattened:
        path = write_rows(flatten(path), folder / path.name)
    elif name in HUB_SHAPES:
        path = write_rows(as_messages(path), folder / f"{path.stem}.jsonl")
    max_length = WORKLOADS[name].keys.get("max_length", MAX_LENGTH)
    return PeerInput(str(path), settings.cores, template_of(name), flattened, max_length=max_length)


def run_peer(module: str, jobs: Sequence[PeerInput], settings: Settings) -> list[float]:
    """The seconds that each job takes, one after another in a new process."""
    say(f"{module}, jobs: {len(jobs)}, cores: {settings.cores}")
    with scratch_folder(settings) as folder:
        (folder / "jobs.json").write_bytes(orjson.dumps(jobs))
        arguments = ["-m", "benchmarks.peers", module, folder / "jobs.json", folder / "seconds.json"]
        run_python(arguments, settings.cores, variables=PEER_VARIABLES)
        return list(orjson.loads((folder / "seconds.json").read_bytes()))
