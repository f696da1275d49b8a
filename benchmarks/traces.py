"""Long agent traces under Qwen3's template, stored as token trees, and a message that can never fit."""

import time
from statistics import median

import orjson

from benchmarks.runs import Rows, Settings, run_raysft, run_workload, scratch_folder, template_of
from benchmarks.text import MODEL
from benchmarks.workloads import MB, generate
from raysft.formats.context import context_of
from raysft.formats.load_recipe import load_recipe
from raysft.formats.row_parser import parse_record
from raysft.packing.packs import pack_samples
from raysft.preparing.collector import without_garbage_collection
from raysft.samples.builder import SampleBuilder
from raysft.tokenizing.model_files import load_model_files

WINDOWED, UNCUT = 32_768, 1_048_576
LENGTHS = (4096, WINDOWED, UNCUT)
OVERSIZED = 20 * MB
_RUNS = 5


def _tree_flags(length: int) -> list[object]:
    return ["--layout", "tree", "--max-length", length]


def _cpu_seconds(name: str, length: int, settings: Settings) -> float:
    """From a trace's bytes to its packs, without start-up: the median of several traces, after one that warms up."""
    recipe = load_recipe(sources=["trace"], model=MODEL, chat_template=template_of(name), max_length=length)
    builder, context = SampleBuilder(load_model_files(recipe), recipe), context_of(recipe.sources[0], recipe)
    seconds = []
    for seed in range(1 + _RUNS):
        data, start = generate(name, 1, settings.work, seed).read_bytes(), time.process_time()
        with without_garbage_collection():
            [outcome] = builder.build([parse_record(orjson.loads(data), None, context)])
            pack_samples(outcome.samples, length, "tree")
        seconds.append(time.process_time() - start)
    return median(seconds[1:])


def traces(settings: Settings) -> Rows:
    """One trace of each size at each length, and then a file of long ones."""
    for name in ("calls200", "calls2000"):
        for length in LENGTHS:
            row = run_workload(name, 1, settings, flags=_tree_flags(length))
            cpu = _cpu_seconds(name, length, settings)
            yield f"{name} {length}", row | {"workload": name, "length": length, "cpu_seconds": cpu}
    row = run_workload("calls2000", settings.size // 10, settings, flags=_tree_flags(WINDOWED))
    yield "file", row | {"workload": "calls2000", "length": WINDOWED, "cpu_seconds": None}


def oversized(settings: Settings) -> Rows:
    """The whole command on two chats, of which one has an answer of 20 MB. The median of three runs."""
    chats = list(map(orjson.loads, generate("chats", 2 * OVERSIZED, settings.work).read_bytes().splitlines()))
    text = " ".join(message["content"] for chat in chats for message in chat["messages"])
    chats[1] = {"messages": [chats[0]["messages"][-2], {"role": "assistant", "content": text[:OVERSIZED]}]}
    with scratch_folder(settings) as folder:
        (file := folder / "oversized.jsonl").write_bytes(b"\n".join(map(orjson.dumps, chats[:2])))
        runs = sorted((run_raysft(file, settings) for _ in range(3)), key=lambda run: run["seconds"])
    yield "answer", runs[1] | {"bytes": OVERSIZED}
