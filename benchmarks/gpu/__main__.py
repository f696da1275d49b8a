"""Trees through `prepare` and `train`, the GPU tests, and the speed beside TRL, on random weights of a 1B model.

python -m benchmarks.gpu [--trees oasst.trees.jsonl --tools tool_calls.jsonl --pairs dpo.jsonl --tokenizer FOLDER]

It downloads nothing. Without files it makes up data and a tokenizer, and without a GPU it takes a tiny model.
Each part has 8 minutes. One that fails, or is out of time, prints its child's output and stacks.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import orjson

from benchmarks import preferences
from benchmarks.children import run_child
from benchmarks.gpu import ours
from benchmarks.gpu.inputs import Setup, data_file, make_model, seeing_model

_BEGAN = time.monotonic()
_PART_SECONDS = 8 * 60
_DEFAULT_PARTS = ["main", "tests", "trl", "trees", "tools", "pairs", "rankings", "hybrid", "sharing", "images"]


def show(text: str) -> None:
    print(f"[{time.monotonic() - _BEGAN:3.0f} s] {text}", flush=True)


@cache
def train(setup: Setup, data: str, layout: str, *flags: str) -> ours.Run:
    run = ours.train(setup, data, layout, *flags)
    show(f"raysft train, {' '.join([data, layout, *flags])}: {run.described}")
    return run


def main_job(setup: Setup) -> None:
    """Trees in, a trained model out. Then the same steps with every sample on its own, and nothing compiled."""
    fast = train(setup, "trees", "tree")  # the part `trees` shares this run
    workers = [] if setup.gpu else ["--workers=2"]
    plain = train(setup, "trees", "tree", "--attention=padded", "--micro-batch=1", *workers)
    apart = max(abs(one / other - 1) for one, other in zip(fast.losses, plain.losses, strict=True))
    show(f"The loss goes from {fast.losses[0]:.3f} to {fast.losses[-1]:.3f}, within {apart:.2%} of the plain path's.")
    if apart > (0.02 if setup.gpu else 1e-4):
        raise RuntimeError(f"the losses are {fast.losses}, and on the plain path {plain.losses}")


def tests(setup: Setup) -> None:
    command = ["-m", "pytest", "-q", "--tb=short", "tests/gpu", *(["-n", "6"] if setup.gpu else [])]
    show(f"GPU tests: {run_child(command, setup.deadline).output.splitlines()[-1]}")


def against_trl(setup: Setup) -> None:
    run, rates = train(setup, "trees", "flat"), []
    arguments = [setup.store("trees", "flat"), setup.model, setup.step_tokens, "cuda" if setup.gpu else "cpu"]
    output = run_child(["-m", "benchmarks.gpu.trl_sft", *arguments], setup.deadline).output
    for found in map(orjson.loads, re.findall(r'\{"setting".*', output)):
        rates += [found["rate"]] if "rate" in found else []
        show(f"TRL, {found['setting']}: {found.get('error') or format(found['rate'], ',.0f') + ' tokens/s'}")
    if not rates:
        raise RuntimeError(f"TRL ran under no setting:\n{output[-3000:]}")
    show(f"Flat packs: {run.rate / max(rates):.2f} times TRL's best.")


def tree_against_flat(data: str, setup: Setup) -> None:
    flat, tree = (train(setup, data, layout) for layout in ("flat", "tree"))
    fewer, share = flat.epoch_tokens / tree.epoch_tokens, tree.rate / flat.rate
    show(
        f"An epoch of {data}: {fewer:.2f} times fewer tokens as trees, {fewer * share:.2f} times as fast: {share:.0%}."
    )


def other_attention(data: str, setup: Setup) -> None:
    """The back end that is not the default, for each layout."""
    for layout in ("flat", "tree"):
        train(setup, data, layout, "--attention", "varlen" if setup.gpu else "sdpa")


def dpo(data: str, records: int, setup: Setup) -> None:
    """On some 100,000 tokens, so that TRL's epoch is short."""
    source, out, length = data_file(setup, data), setup.folder / f"{data}-dpo", 4096 if setup.gpu else 2048
    keys = {"chat_template": "chatml", "max_length": length}
    store = preferences.preference_store(source, out, setup.model, 4 if setup.tiny else records, **keys)
    packs, micros = max(1, setup.step_tokens // length), [4, 8] if setup.gpu else [1]
    preferences.compare(store, packs, micros, setup.gpu, show, setup.deadline)


def of_module(setup: Setup, module: str, *arguments: object) -> None:
    """Another benchmark's own lines, which end in a full stop after a figure."""
    output = run_child(["-m", f"benchmarks.{module}", *arguments], setup.deadline).output
    for line in re.findall(r"^.*\d.*(?:times|as fast|of them).*\.$", output, re.MULTILINE):
        show(line)


def hybrid(setup: Setup) -> None:
    tools = data_file(setup, "tools")
    of_module(setup, "long_traces", "--tools", tools, "--tokenizer", setup.model, "--parts", "epoch", "growth")


def images(setup: Setup) -> None:
    of_module(setup, "images", "--model", seeing_model(setup), "--parts", "loading", "epoch")


PARTS: dict[str, Callable[[Setup], None]] = {
    "main": main_job,
    "tests": tests,
    "trl": against_trl,
    "trees": partial(tree_against_flat, "trees"),
    "tools": partial(tree_against_flat, "tools"),
    "pairs": partial(dpo, "pairs", 140),
    "rankings": partial(dpo, "trees", 80),
    "hybrid": hybrid,
    "sharing": lambda setup: of_module(setup, "long_traces", "--parts", "sharing"),
    "images": images,
    "varlen-trees": partial(other_attention, "trees"),
    "varlen-tools": partial(other_attention, "tools"),
}


def attempt(name: str, part: Callable[[Setup], None], setup: Setup) -> bool:
    try:
        part(replace(setup, deadline=time.monotonic() + _PART_SECONDS))
    except Exception as error:
        show(f"The part `{name}` failed with {type(error).__name__}: {error}")
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trees", type=Path, help="conversation trees")
    parser.add_argument("--tools", type=Path, help="tool-calling chats, for Qwen3's template from trl")
    parser.add_argument("--pairs", type=Path, help="preference pairs")
    parser.add_argument("--tokenizer", type=Path, help="a folder with a tokenizer that has ChatML's markers")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, even on a GPU")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=_DEFAULT_PARTS, help="default: %(default)s")
    given = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    import torch

    gpu = torch.cuda.is_available()
    show(f"{torch.cuda.get_device_name() if gpu else 'No GPU'}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder), gpu, given.tiny or not gpu, given.trees, given.tools, given.tokenizer, given.pairs)
        make_model(setup)
        passed = [attempt(name, PARTS[name], setup) for name in given.parts]
    show(f"{passed.count(False)} parts failed.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
