"""What a start and a checkpoint cost `raysft train`, beside another checkout of raysft, in turns.

python -m benchmarks.restarts FOLDER [--parts start checkpoint] [--rounds 3]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import orjson
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import raysft
from benchmarks.processes import ROOT
from benchmarks.text import MODEL

_STEPS_BETWEEN_CHECKPOINTS = 60


@dataclass(frozen=True)
class Timed:
    """A command's run. Each time is in seconds after its start."""

    step_ends: list[float]
    step_seconds: list[float]
    saved: float
    ended: float


def make_store(folder: Path, width: int) -> str:
    """The example chats, for a two-layer Llama of this width with random weights."""
    model = folder / f"model-{width}"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(model)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)).save_pretrained(model)
    sources = [str(ROOT / "examples/chats.jsonl")]
    return raysft.prepare(sources=sources, model=str(model), max_length=256, out=folder / f"store-{width}").path


def train(root: Path, store: str, flags: str, scheme: str = "") -> Timed:
    """Run the command of the checkout at `root`, with a Ray of its own."""
    paths = [root, ROOT / "benchmarks/slow_storage"] if scheme else [root]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "raysft", "train", store, "--out", scheme + run, *flags.split()]
        command += ["--address", "local", "--device", "cpu", "--log-every", "1"]
        began = time.monotonic()
        with subprocess.Popen(
            command, cwd=root, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            lines = [(time.monotonic() - began, line) for line in process.stdout or ()]
        ended = time.monotonic() - began
        if process.returncode:
            raise SystemExit("".join(line for _, line in lines))
        events = [orjson.loads(line) for line in Path(run, "metrics.jsonl").read_bytes().splitlines()]
    return Timed(
        step_ends=[when for when, line in lines if re.match(r"step \d", line)],
        step_seconds=[event["seconds"] for event in events if "step" in event],
        saved=next(when for when, line in lines if line.startswith("saving:")),
        ended=ended,
    )


def compare(what: str, ours: list[float], theirs: list[float]) -> None:
    print(f"{what}: {median(ours):.2f} s against {median(theirs):.2f} s, or {median(ours) / median(theirs):.2f} of it")


def start(baseline: Path, folder: Path, rounds: int) -> None:
    store = make_store(folder, 32)
    for workers in (1, 2):
        flags = f"--workers {workers} --steps 2 --global-batch 2"
        ours, theirs = [], []
        for _ in range(rounds):
            ours.append(train(ROOT, store, flags))
            theirs.append(train(baseline, store, flags))
        compare(
            f"--workers {workers}, from the command to the end of the first step",
            [run.step_ends[0] for run in ours],
            [run.step_ends[0] for run in theirs],
        )
        compare(
            f"--workers {workers}, from the saved model to the command's end",
            [run.ended - run.saved for run in ours],
            [run.ended - run.saved for run in theirs],
        )


def checkpoint(baseline: Path, folder: Path, rounds: int) -> None:
    """One checkpoint in the middle of a run, on storage that takes 25 MB a second."""
    store = make_store(folder, 384)
    every = _STEPS_BETWEEN_CHECKPOINTS
    flags = f"--workers 1 --global-batch 1 --steps {2 * every} --checkpoint-every {every}"

    def between_steps(run: Timed) -> float:
        return run.step_ends[-1] - run.step_ends[0] - sum(run.step_seconds[1:])

    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(train(ROOT, store, flags, "slow://"))
        theirs.append(train(baseline, store, flags, "slow://"))
    compare("all time between steps", list(map(between_steps, ours)), list(map(between_steps, theirs)))
    compare(
        "a step after the checkpoint began, against one before",
        [fmean(run.step_seconds[every:]) for run in ours],
        [fmean(run.step_seconds[1:every]) for run in ours],
    )


PARTS = {"start": start, "checkpoint": checkpoint}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path, help="a checkout of another version")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="each version gets its median")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in given.parts:
            PARTS[name](given.baseline.resolve(), Path(folder), given.rounds)


if __name__ == "__main__":
    main()
