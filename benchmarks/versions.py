"""The CPU time and the peak memory of `prepare` in one process, beside those of another checkout of raysft, in turns.

python -m benchmarks.versions FOLDER [--english FILE...] [--workloads chats medium] [--size 30] [--rounds 3]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import orjson

from benchmarks.text import MODEL
from benchmarks.workloads import HUB_SHAPES, MB, WORKLOADS, generate, stock_template

_TIMED = """
import json, re, sys, time, raysft, raysft.cluster.choosing
raysft.cluster.choosing.SMALL_BYTES = float("inf")  # with Ray, the work would be in other processes
for keys in json.loads(sys.argv[1]):  # the first run pays for imports and the tokenizer
    start = time.process_time()
    raysft.prepare(**keys)
seconds = time.process_time() - start
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float


def cost(root: Path, name: str, size: int, work: Path, english: Sequence[Path]) -> Cost:
    workload = WORKLOADS[name]
    keys = {"model": MODEL, "chat_template": workload.template and str(stock_template(workload.template))}
    sources = generate(name, MB // 10, work, 1, english), generate(name, size, work, 0, english)
    with tempfile.TemporaryDirectory() as out:
        runs = [keys | workload.keys | {"sources": [str(one)], "out": f"{out}/{at}"} for at, one in enumerate(sources)]
        command = [sys.executable, "-c", _TIMED, orjson.dumps(runs).decode()]
        done = subprocess.run(command, cwd=root, env=os.environ | {"PYTHONPATH": str(root)}, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    seconds, kilobytes = map(float, done.stdout.split())
    return Cost(seconds, kilobytes / 1024)


def _best(costs: Sequence[Cost]) -> Cost:
    return Cost(min(one.seconds for one in costs), min(one.peak_megabytes for one in costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path, help="a checkout of another version")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=HUB_SHAPES)
    parser.add_argument(
        "--english",
        nargs="+",
        type=Path,
        default=[],
        help="JSON or JSON Lines files whose prose fills the Hub's shapes",
    )
    parser.add_argument("--size", type=float, default=60, help="in MB of JSON lines")
    parser.add_argument("--rounds", type=int, default=3, help="each version gets its best")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "raysft-benchmarks"))
    given = parser.parse_args()
    roots = Path(__file__).resolve().parent.parent, given.baseline.resolve()
    print("| Workload | Seconds | Baseline | Times as fast | Peak, MB | Baseline |\n|---|---|---|---|---|---|")
    gains = {}
    for name in given.workloads:
        english = given.english if name in HUB_SHAPES else []
        rounds = [
            [cost(root, name, int(given.size * MB), given.work.resolve(), english) for root in roots]
            for _ in range(given.rounds)
        ]
        ours, theirs = map(_best, zip(*rounds, strict=True))
        gains[name] = theirs.seconds / ours.seconds
        times = f"{ours.seconds:.2f} | {theirs.seconds:.2f} | {gains[name]:.2f}"
        print(f"| {WORKLOADS[name].title} | {times} | {ours.peak_megabytes:.0f} | {theirs.peak_megabytes:.0f} |")
    if gains.keys() >= set(HUB_SHAPES):
        print(f"\nThe geometric mean of the Hub's shapes is {geometric_mean(map(gains.__getitem__, HUB_SHAPES)):.2f}.")


if __name__ == "__main__":
    main()
