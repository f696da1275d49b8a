"""`raysft prepare` beside its peers, on the same cores, files and tokenizer. It needs Linux and an idle machine."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks import parts, results
from benchmarks.many_shards import many_shards
from benchmarks.plot import plot
from benchmarks.processes import ROOT, available_cores
from benchmarks.real import real
from benchmarks.runs import PEERS, Rows, Settings
from benchmarks.sentencepiece import sentencepiece
from benchmarks.tables import markdown
from benchmarks.traces import oversized, traces
from benchmarks.workloads import AGAINST_TRL, COMPARED, MB
from raysft.console import say

PARTS: dict[str, Callable[[Settings], Rows]] = {
    "check": parts.check,
    "speed": parts.speed,
    "small": parts.small,
    "growth": parts.growth,
    "turns": parts.turns,
    "traces": traces,
    "oversized": oversized,
    "sentencepiece": sentencepiece,
    "scaling": parts.scaling,
    "real": real,
    "shards": many_shards,
}
_EPILOG = """parts:
  check          raysft and each peer train the same tokens on 1 MB of each workload, or the run stops
  speed          raysft on SIZE of each workload, and each peer on a slice
  small          a 1 MB file, the median of three runs
  growth         time, peak memory and spilling at half of SIZE and at five times SIZE
  turns          chats of 2,000 turns against chats of 200
  traces         agent traces of 200 and of 2,000 tool calls, as token trees
  oversized      a 20 MB message that cannot fit
  sentencepiece  a fifth of SIZE under a SentencePiece tokenizer, beside --baseline
  scaling        the steady rate on 1, 2, 4, ... cores
  real           the files of --real, cold, beside generated text
  shards         the driver's work for a simulated store

examples:
  python -m benchmarks.prepare --real oasst.trees.jsonl       everything; needs 20 GB of disk
  python -m benchmarks.prepare --parts check speed --workloads chats --peers trl
  python -m benchmarks.prepare --parts speed --peers          raysft again, against the peers' saved rates
  python -m benchmarks.prepare --parts                        only print and plot what is saved
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.prepare",
        description=__doc__,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--parts", nargs="*", choices=PARTS, default=list(PARTS), metavar="PART", help="listed below; default: all")
    add(
        "--workloads",
        nargs="+",
        choices=[*COMPARED, *AGAINST_TRL],
        default=COMPARED,
        metavar="NAME",
        help="of %(choices)s",
    )
    add("--english", nargs="+", type=Path, default=[], metavar="FILE", help="JSON whose prose fills the Hub's shapes")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), metavar="NAME", help="of %(choices)s")
    add("--size", type=float, default=1000, help="MB of each workload; default: %(default)s")
    add("--peer-seconds", type=float, default=15, metavar="S", help="the rough work in a slice; default: %(default)s")
    add("--rounds", type=int, default=3, metavar="N", help="of the part `speed`; default: %(default)s")
    add("--cores", type=int, default=len(available_cores()), metavar="N", help="default: all")
    add("--shards", type=int, default=100_000, metavar="N", help="in the simulated store; default: %(default)s")
    add("--real", nargs="+", type=Path, default=[], metavar="FILE", help="real chats or trees, without tools")
    add("--baseline", type=Path, metavar="FOLDER", help="a checkout of another version of raysft")
    add("--work", type=Path, default=ROOT / "out/benchmark", metavar="FOLDER", help="default: out/benchmark")
    add("--results", type=Path, metavar="FILE", help="the JSON file to merge into; default: results.json in --work")
    add("--plot", type=Path, metavar="FILE", help="a PNG or SVG file; default: speed.png in --work")
    return parser


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    if not 1 <= given.cores <= len(available_cores()):
        parser.error(f"--cores must be from 1 to {len(available_cores())} here")
    if min(given.size, given.peer_seconds, given.rounds, given.shards) <= 0:
        parser.error("--size, --peer-seconds, --rounds and --shards must be positive")
    if missing := [path for path in (*given.real, *given.english) if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    if set(given.workloads) & set(AGAINST_TRL) and set(given.peers) - {"trl"}:
        parser.error("only TRL is run on the Hub's shapes. Give --peers trl")
    if given.baseline and not (given.baseline / "raysft").is_dir():
        parser.error(f"--baseline: {given.baseline} is not a checkout of raysft")
    if given.plot and given.plot.suffix not in (".png", ".svg"):
        parser.error("--plot must end in .png or .svg")
    work, size, files = given.work.resolve(), int(given.size * MB), [path.resolve() for path in given.real]
    settings = Settings(work, size, given.cores, given.workloads, given.peers, given.peer_seconds, files, given.shards)
    settings = replace(settings, baseline=given.baseline and given.baseline.resolve(), rounds=given.rounds)
    settings = replace(settings, english=given.english)
    work.mkdir(parents=True, exist_ok=True)
    saved, machine = given.results or work / "results.json", results.machine(given.cores)
    results.load(saved)  # a file that cannot be merged into fails now, and not after the first run
    for part in (part for part in PARTS if part in given.parts):
        start = time.perf_counter()
        for name, row in PARTS[part](settings):
            results.record(saved, part, name, row, machine)
        say(f"{part} took {time.perf_counter() - start:.0f} s")
    merged = results.load(saved)
    print(markdown(merged))
    if "speed" in merged:
        plot(merged, picture := given.plot or work / "speed.png")
        say(f"Wrote {picture}")


if __name__ == "__main__":
    main()
