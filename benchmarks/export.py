"""`export --for` beside the `prepare` that made its store, at a size and at ten times that.

python -m benchmarks.export --megabytes 40 --workload chats
"""

import argparse
import resource
import shutil
import tempfile
from pathlib import Path

from benchmarks.processes import available_cores, run_python
from benchmarks.runs import template_of
from benchmarks.text import MODEL
from benchmarks.workloads import MB, WORKLOADS, generate
from raysft.interop.exports.trainers import TRAINERS


def cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def measure(arguments: list[object], on_ray: bool) -> dict[str, float]:
    """With Ray, the memory is that of all its processes together. Its workers' CPU time is not counted."""
    before = cpu_seconds()
    run = run_python(["-m", "raysft", *arguments, *["--address", "local"] * on_ray], len(available_cores()), True)
    return {"s": run.seconds, "CPU s": cpu_seconds() - before, "MB": max(run.peak_bytes, run.own_peak_bytes) / MB}


def print_runs(size: int, runs: dict[str, dict[str, float]], small: dict[str, dict[str, float]]) -> None:
    """Print each run beside `prepare`, and beside the same run on the smaller input if `small` has those."""
    for name, run in runs.items():
        cells = [f"{value:7.1f} {unit}" for unit, value in run.items()]
        cells.append(f"{run['s'] / runs['prepare']['s']:.2f} of prepare's time")
        if small:
            cells.append(f"{run['s'] / small[name]['s']:.1f} times the time")
            cells.append(f"{run['MB'] / small[name]['MB']:.2f} times the memory")
        print(f"{size:>6} MB  {name:<14}", *cells, sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=40, help="of the smaller input")
    parser.add_argument("--workload", choices=WORKLOADS, default="chats")
    parser.add_argument("--layout", choices=["flat", "tree"], default="flat")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--on-ray", action="store_true", help="use Ray at both sizes")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    template = template_of(given.workload)
    options = ["--model", MODEL, "--layout", given.layout, *["--chat-template", template] * bool(template)]

    small: dict[str, dict[str, float]] = {}
    for size in (given.megabytes, 10 * given.megabytes):
        data = generate(given.workload, size * MB, given.work)
        with tempfile.TemporaryDirectory(dir=given.work) as folder:
            store, to = Path(folder, "store"), Path(folder, "export")
            runs = {"prepare": measure(["prepare", data, "--out", store, *options], given.on_ray)}
            for trainer in given.trainers:
                runs[trainer] = measure(["export", store, "--for", trainer, "--to", to], given.on_ray)
                shutil.rmtree(to)
        print_runs(size, runs, small)
        small = runs


if __name__ == "__main__":
    main()
