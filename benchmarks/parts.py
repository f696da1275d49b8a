"""The parts of the benchmark that run on generated workloads."""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from statistics import median

from benchmarks.agreement import Disagreement, compare, exported, trained, unpacked
from benchmarks.peers import load_tokenizer
from benchmarks.runs import (
    PEERS,
    Row,
    Rows,
    Settings,
    run_peer,
    run_workload,
    scratch_folder,
    steady_rate,
    workload_job,
)
from benchmarks.workloads import MB, WORKLOADS

TINY = 200_000
"""A run of this many bytes is all start-up, and still gives every worker a row."""


def check(settings: Settings) -> Rows:
    """Stop unless raysft and each peer train the same tokens in the same contexts."""
    size = min(settings.size, MB)
    (newline,) = load_tokenizer().encode("\n", add_special_tokens=False)
    with scratch_folder(settings) as folder:
        ours = {}
        for name in settings.workloads:
            run_workload(name, size, settings, export=folder / f"{name}.jsonl")
            ours[name] = trained(exported(folder / f"{name}.jsonl"))
        jobs = {name: workload_job(name, size, settings, folder) for name in settings.workloads}
        jobs = {name: replace(job, keep=str(folder / f"{name}.parquet")) for name, job in jobs.items()}
        for key in (key for key in settings.peers if key != "floor"):
            peer = PEERS[key]
            run_peer(peer.module, list(jobs.values()), settings)
            for name in jobs:
                try:
                    theirs = trained(unpacked(folder / f"{name}.parquet"), newline if peer.marks_newline else None)
                    compare(ours[name], theirs)
                except Disagreement as error:
                    raise SystemExit(f"raysft and {peer.title} train different tokens on {name}: {error}.") from None
                yield name, {"turns": ours[name].turns.total(), "tokens": ours[name].tokens, key: theirs.tokens}


def speed(settings: Settings) -> Rows:
    """raysft's whole command on each workload, and each peer's steady rate on a slice of it.

    They take turns, since a machine's speed drifts. Each figure is that of the median round.
    """
    rounds: dict[tuple[str, str], list[Row]] = {}
    for _ in range(settings.rounds):
        for name, tool, row in _speed_round(settings):
            rounds.setdefault((name, tool), []).append(row)
            rows = rounds[name, tool]
            middle = sorted(rows, key=itemgetter("seconds"))[len(rows) // 2] | {
                "runs": [one["seconds"] for one in rows]
            }
            yield name, middle if tool == "raysft" else {tool: middle}


def _speed_round(settings: Settings) -> Iterator[tuple[str, str, Row]]:
    for name in settings.workloads:
        yield name, "raysft", run_workload(name, settings.size, settings)
    for key in settings.peers:
        peer, raw = PEERS[key], key == "floor"
        wanted = peer.guess * settings.cores * settings.peer_seconds
        costs = {name: 1 if raw else WORKLOADS[name].cost for name in settings.workloads}
        sizes = {name: min(settings.size, int(wanted / cost)) for name, cost in costs.items()}
        with scratch_folder(settings) as folder:
            # The first job pays for imports and Ray's start. Each tiny one measures what any job costs besides its
            # bytes: worker pools, the trainer. They have seeds of their own, so that no text is seen twice.
            jobs = [workload_job("chats", TINY * settings.cores, settings, folder, seed=2)]
            for name, size in sizes.items():
                jobs.append(workload_job(name, TINY, settings, folder, seed=1, raw=raw))
                jobs.append(workload_job(name, size, settings, folder, raw=raw))
            seconds = run_peer(peer.module, jobs, settings)
        for (name, size), tiny, whole in zip(sizes.items(), seconds[1::2], seconds[2::2], strict=True):
            rate = steady_rate((TINY, size), (tiny, whole))
            yield name, key, {"bytes": size, "seconds": whole, "tiny_seconds": tiny, "rate": rate}


def small(settings: Settings) -> Rows:
    runs = [run_workload("chats", MB, settings)["seconds"] for _ in range(3)]
    yield "chats", {"bytes": MB, "seconds": median(runs), "runs": runs}


def growth(settings: Settings) -> Rows:
    """Time and memory at half the size, and at ten times that."""
    for name, size in (("small", settings.size // 2), ("large", settings.size * 5)):
        yield name, run_workload("chats", size, settings, watch_memory=True)


def _steady(name: str, size: int, settings: Settings) -> Row:
    sizes = (size // 4, size)
    runs = [run_workload(name, one, settings, on_ray=True) for one in sizes]
    seconds = [run["seconds"] for run in runs]
    return {"sizes": sizes, "runs": seconds, "records": runs[1]["records"], "rate": steady_rate(sizes, seconds)}


def turns(settings: Settings) -> Rows:
    """The steady time for one chat, from files of equal size."""
    for name in ("turns200", "turns2000"):
        row = _steady(name, settings.size * 2 // 5, settings)
        yield name, row | {"chat_seconds": row["rate"] and row["sizes"][1] / row["records"] / row["rate"]}


def scaling(settings: Settings) -> Rows:
    """The steady rate on 1, 2, 4, ... cores, with the same bytes for each core."""
    for cores in sorted({settings.cores, *(1 << power for power in range(settings.cores.bit_length()))}):
        yield (
            str(cores),
            {"cores": cores, **_steady("chats", cores * settings.size // 4, replace(settings, cores=cores))},
        )
