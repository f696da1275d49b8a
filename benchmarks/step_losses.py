"""What the losses of sources and records add to a training step.

python -m benchmarks.step_losses

The first table times whole steps of a very small model on short chats, with and without those losses, in alternating
pairs. It counts CPU time, with that of the thread that collates.

A GPU's step has far more samples, and its CPU is no faster. So the second table times only the CPU's work for such a
step: making the index, which is done ahead in the collating thread, and adding up, which the step waits for.
"""

import argparse
import pickle
import random
import tempfile
import time
from collections.abc import Callable
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import orjson
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import raysft
from raysft.loading.collate import Batch, Collator
from raysft.loading.fetches import read_groups
from raysft.loading.loss_index import index_packed
from raysft.loading.plan import Plan
from raysft.loading.shares import tables_read_alone
from raysft.modeling.weights.pretrained import Pretrained
from raysft.preparing.prepare import prepare_store
from raysft.recipe.training import TrainOptions
from raysft.store.reader import Store
from raysft.training.loop import Worker
from raysft.training.reporting.step_losses import StepLosses
from raysft.training.spec import make_spec

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "river", "runs", "down", "to", "a", "grey", "sea", "while", "birds", "fly", "over", "old", "hills"]


class WorkerWithout(Worker):
    """This worker makes no index, keeps no target's loss, and describes no source or record."""

    def start(self, first_step: int) -> None:
        self.batches.indexes_losses = False
        self._step_losses = SimpleNamespace(describe=lambda *arguments: {})
        super().start(first_step)

    def train_step(self, batches: list[Batch], began: float) -> None:
        batches[0]["loss_index"] = SimpleNamespace(add_up=lambda losses: None)
        super().train_step(batches, began)

    def _objective(self, batch: Batch, baseline: Any, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        parts.append(torch.empty(0))
        return super()._objective(batch, baseline, None)


def write_model(folder: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def short_chats(folder: str, model: str, records: int, **recipe: Any) -> Store:
    """Return a store of three sources. Each record has a short question and two short answers."""
    dice = random.Random(0)

    def text() -> str:
        return " ".join(dice.choices(WORDS, k=dice.randint(4, 16)))

    sources = [f"{folder}-{number}.jsonl" for number in range(3)]
    for source in sources:
        with open(source, "wb") as file:
            for _ in range(records // len(sources)):
                answers = [{"response": text(), "score": score} for score in (1, 0)]
                file.write(orjson.dumps({"prompt": text(), "completions": answers}) + b"\n")
    return prepare_store(raysft.load_recipe(model=model, sources=sources, out=folder, **recipe), prefer_here=True)


def step_timer(worker_class: type[Worker], store: Store, run: str, steps: int, **settings: Any) -> Callable[[], float]:
    """Return a function that trains the next step, and returns its CPU time."""
    options = TrainOptions(steps=steps, eval_every=0, checkpoint_every=0, **settings)
    spec = make_spec(store, run, Pretrained(store.model), [], options, 1, None)
    worker = worker_class(spec, torch.device("cpu"), lambda event: None)
    worker.start(0)
    batches_by_step = worker.batches.by_step()
    return lambda: cpu_seconds(lambda: worker.train_step(next(batches_by_step), time.perf_counter()))


def cpu_seconds(function: Callable[[], Any]) -> float:
    began = time.process_time()
    function()
    return time.process_time() - began


def whole_steps_row(name: str, store: Store, folder: str, pairs: int, **settings: Any) -> str:
    steps = pairs + 4  # the first warms up, and the last are only collated
    timers = {
        "without": step_timer(WorkerWithout, store, f"{folder}/without", steps, **settings),
        "with": step_timer(Worker, store, f"{folder}/with", steps, **settings),
    }
    ratios = []
    plain_seconds = []
    for pair in range(pairs + 1):
        seconds = {kind: timers[kind]() for kind in sorted(timers, reverse=pair % 2 == 1)}
        ratios.append(seconds["with"] / seconds["without"])
        plain_seconds.append(seconds["without"])
    low, middle, high = np.quantile(ratios[1:], [0.25, 0.5, 0.75])
    return f"| {name} | {median(plain_seconds) * 1e3:.0f} | {middle:.3f} | {low:.3f} to {high:.3f} |"


def large_step_row(store: Store, packs: int, workers: int) -> str:
    plan = Plan(store, packs * workers)
    collator = Collator.for_store(store, "varlen", packs)
    tables = []
    for rank in range(workers):
        tables += tables_read_alone(plan, range(1), read_groups, rank=rank, world_size=workers, scores=None)
    batches = [collator(table) for table in tables]
    indexes = [index_packed(table, [batch]) for table, batch in zip(tables, batches, strict=True)]
    parts = [np.random.default_rng(0).exponential(3, batch["target_ids"].numel()) for batch in batches]
    from_others = [pickle.dumps(index.add_up(part)) for index, part in zip(indexes[1:], parts[1:], strict=True)]
    step_losses = StepLosses(plan)
    pack_ids = plan.packs(0)

    def add_up() -> None:
        own = pickle.dumps(indexes[0].add_up(parts[0]))
        step_losses.describe([pickle.loads(message) for message in (own, *from_others)], pack_ids)

    indexing = median(cpu_seconds(lambda: index_packed(tables[0], batches[:1])) for _ in range(15))
    adding = median(cpu_seconds(add_up) for _ in range(15))
    samples = len(indexes[0].add_up(parts[0]).tokens)
    return f"| {workers} | {batches[0]['tokens']:,} | {samples:,} | {indexing * 1e3:.1f} | {adding * 1e3:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=60, help="how many pairs of steps to time")
    pairs = parser.parse_args().pairs
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(f"{folder}/model")
        lines = ["| Loss | Step without, ms | With, as a ratio | Middle half of the pairs |", "|---" * 4 + "|"]
        chats = short_chats(f"{folder}/chats", model, 1200, max_length=512)
        lines.append(whole_steps_row("sft, 2 packs", chats, folder, pairs, global_batch=2))
        lines.append(whole_steps_row("sft, the default 8 packs", chats, folder, pairs))
        groups = short_chats(f"{folder}/groups", model, 1200, max_length=512, objective="preference", layout="tree")
        lines.append(whole_steps_row("simpo on trees, 2 packs", groups, folder, pairs, global_batch=2, loss="simpo"))

        lines += ["", "| Workers | Tokens of each | Samples of each | Index, ms | Adding up, ms |", "|---" * 5 + "|"]
        large = short_chats(f"{folder}/large", model, 45_000, max_length=4096, layout="tree")
        lines += [large_step_row(large, packs=32, workers=workers) for workers in (1, 8)]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
