"""Times one peer on a list of jobs: `python -m benchmarks.peers PEER JOBS.json SECONDS.json`."""

import sys
import tempfile
import time
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import orjson

from benchmarks.peers import PeerInput


def main(peer: str, jobs: str, answer: str) -> None:
    module = import_module(f"benchmarks.peers.{peer}")
    seconds = []
    with getattr(module, "session", nullcontext)():
        for job in (PeerInput(**keys) for keys in orjson.loads(Path(jobs).read_bytes())):
            with tempfile.TemporaryDirectory(dir=Path(jobs).parent) as scratch:
                start = time.perf_counter()
                packs = module.prepare(job, scratch)
                seconds.append(time.perf_counter() - start)
                if job.keep:
                    module.keep(packs, job.keep)
    Path(answer).write_bytes(orjson.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
