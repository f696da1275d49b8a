"""A model's pass: its speed, its size, the cost of distilling from it, and whether it finds wrong records.

python -m benchmarks.scoring --tools tool_calls.jsonl --trees oasst.trees.jsonl [--parts speed teacher swapped]

Times are CPU time on one core. `teacher` and `swapped` run SmolLM2-135M-Instruct itself.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import raysft
from benchmarks.trees import TOKENIZER
from benchmarks.workloads import stock_template
from raysft.inspecting.report.survey import evenly_spaced
from raysft.loading.collate import bucket_by_length
from raysft.modeling.weights.pretrained import Pretrained
from raysft.recipe.training import TrainOptions
from raysft.scoring.packs import Scorer
from raysft.scoring.score import Pool, score
from raysft.store.scores import Wanted, worst_rows
from raysft.training.loop import Worker
from raysft.training.objectives.loss import token_loss
from raysft.training.spec import make_spec


def small_model(layers: int) -> Any:
    """The first layers of SmolLM2, with its own output layer."""
    config = AutoConfig.from_pretrained(TOKENIZER)
    config.num_hidden_layers = layers
    return AutoModelForCausalLM.from_pretrained(TOKENIZER, config=config, dtype=torch.float32, use_kernels=False)


def cpu_seconds(function: Callable[[], Any]) -> float:
    began = time.process_time()
    function()
    return time.process_time() - began


def speed(tools: str, folder: Path) -> None:
    """Each side is timed on a few evenly spaced batches, and scaled by its tokens."""
    recipe = {"chat_template": str(stock_template("qwen3")), "max_length": 8192, "layout": "tree"}
    store, model = raysft.prepare(sources=[tools], model=TOKENIZER, out=folder / "tools", **recipe), small_model(2)
    padded = raysft.Collator.for_store(store, "padded")
    batches = bucket_by_length(list(store.samples()), store.max_length)

    def by_transformers(samples: Sequence[Any]) -> None:
        """It computes logits only at the positions where some row has a target."""
        batch = padded.pad(samples)
        kept = batch["label_mask"][:, 1:].any(0).nonzero()[:, 0]
        logits = model(batch["input_ids"], batch["attention_mask"], use_cache=False, logits_to_keep=kept).logits
        torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), batch["input_ids"][:, kept + 1].flatten(), reduction="none"
        )

    def tokens(some: Sequence[Any]) -> int:
        return sum(len(samples) * samples[0].length for samples in some)

    with torch.no_grad():
        timed = evenly_spaced(batches, 6)
        theirs = sum(cpu_seconds(partial(by_transformers, one)) for one in timed) * tokens(batches) / tokens(timed)
    scorer = Scorer(store, model, raysft.checked_collator(model, raysft.Collator.for_store(store, "varlen")), Wanted())
    packs = evenly_spaced(list(store.packs()), 4)
    ours = sum(cpu_seconds(partial(scorer, [pack])) for pack in packs)
    ours *= store.counts["tokens"] / sum(len(pack.ids) for pack in packs)
    print(f"The pass: {ours:.0f} s against {theirs:.0f} s, {theirs / ours:.1f} times as fast.")


def teacher(trees: str, folder: Path) -> None:
    """SmolLM2 cut to two layers learns from the whole of it."""
    source = {"path": trees, "take": 40}
    keys = {"max_length": 512, "layout": "tree", "eval_fraction": 0.15, "max_lost": 1}
    store, student = raysft.prepare(sources=[source], model=TOKENIZER, out=folder / "trees", **keys), folder / "student"
    small_model(2).save_pretrained(student)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(student)
    options, events = (
        TrainOptions(teacher=TOKENIZER, global_batch=2, steps=16, learning_rate=1e-3, checkpoint_every=0),
        [],
    )
    spec = make_spec(store, str(folder / "run"), Pretrained(str(student)), [], options, 1, None)
    worker = Worker(spec, torch.device("cpu"), events.append)
    worker.run(0)
    before, after = (event["eval_loss"] for event in events if "evaluated" in event)
    print(f"The student's divergence on held-out trees falls from {before:.2f} to {after:.2f} in {spec.steps} steps.")

    size = sum(part.stat().st_size for part in Path(store.path).glob("scores/*/*.parquet"))
    targets = sum(
        int(pack.run_length[pack.run_weight > 0].sum()) for side in ("train", "eval") for pack in store.packs(side)
    )
    print(f"The scores take {size / targets:.0f} bytes for each of {targets:,} targets, at k = 32.")

    worker.batches.step, times = 0, {"distill": 0.0, "sft": 0.0}
    for batch in islice(worker.batches, 8):
        plain = {key: value for key, value in batch.items() if key != "scored"}
        for name, one in (("distill", batch), ("sft", plain)):
            times[name] += cpu_seconds(lambda one=one: token_loss(worker.model, one, 0.0).backward())
    print(f"A step of distill takes {times['distill'] / times['sft']:.2f} times one of sft, without the optimizer.")


def swapped(trees: str, folder: Path) -> None:
    """Each record is a prompt and one real answer. One in twenty has the answer to another prompt."""
    rows = [orjson.loads(line)["prompt"] for line in Path(trees).read_bytes().splitlines()]
    pairs = [(row["text"], reply["text"]) for row in rows for reply in row["replies"][:2]]
    pairs = [pair for pair in pairs if len("".join(pair)) < 1000][:160]
    wrong = random.Random(0).sample(range(0, len(pairs), 4), len(pairs) // 20)
    answers = dict(zip(wrong, [pairs[at][1] for at in wrong[1:] + wrong[:1]], strict=True))
    records = [{"prompt": prompt, "completion": answers.get(at, own)} for at, (prompt, own) in enumerate(pairs)]
    store = raysft.prepare(sources=[records], model=TOKENIZER, out=folder / "swapped", max_length=1024)
    table = score(store, TrainOptions(), Wanted(ifd=True), Pool())
    for name, some in (("ifd", table), ("loss", table.drop_columns("ifd"))):
        found = {row["line"] - 1 for row in worst_rows(some, len(pairs) // 10)}.intersection(wrong)
        print(
            f"By {name}, {len(found)} of {len(wrong)} swapped answers are in the worst tenth of {len(pairs)} records."
        )


def main() -> None:
    parts = {"speed": (speed, "tools"), "teacher": (teacher, "trees"), "swapped": (swapped, "trees")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", help="tool-calling chats, for Qwen3's template from trl")
    parser.add_argument("--trees", help="OpenAssistant's trees")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    torch.set_num_threads(1)
    for part, data in map(parts.get, given.parts):
        if getattr(given, data):
            with tempfile.TemporaryDirectory() as folder:
                part(getattr(given, data), Path(folder))


if __name__ == "__main__":
    main()
