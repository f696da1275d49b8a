"""Tokens computed, and the time of one forward and backward pass, for padded, flat-packed and tree layouts.

python -m benchmarks.trees --trees oasst.trees.jsonl --tools tool_calls.jsonl

All three train the same targets. The flat samples train a shared turn once and leave out what follows their last
target, and the padded batches are sorted by length.
"""

import argparse
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import raysft
from raysft.loading.collate import Batch, Collator, bucket_by_length
from raysft.loading.device import to_device
from raysft.preparing.prepare import prepare_store

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def small_model() -> Any:
    """One layer, in which attention, matrices and logits have about the shares of work that a 1B Llama gives them."""
    sizes = {"hidden_size": 256, "intermediate_size": 2400, "head_dim": 64, "vocab_size": 2048}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=1, max_position_embeddings=8192, **sizes)
    return AutoModelForCausalLM.from_config(config)


def layouts(folder: str, attention: str, **recipe: Any) -> dict[str, list[Batch]]:
    flat, tree = (
        prepare_store(
            raysft.load_recipe({"model": TOKENIZER}, out=f"{folder}/{layout}", layout=layout, **recipe),
            prefer_here=True,
        )
        for layout in ("flat", "tree")
    )
    padded = Collator.for_store(flat, "padded")
    made = {"padded": [padded.pad(group) for group in bucket_by_length(list(flat.samples()), flat.max_length)]}
    for store in (flat, tree):
        made[store.layout] = list(map(Collator.for_store(store, attention), ([pack] for pack in store.packs())))
    weights = {round(sum(float(batch["target_weights"].sum()) for batch in each)) for each in made.values()}
    if len(weights) > 1:
        raise SystemExit(f"the layouts train different amounts: {weights}")
    return made


def computed(batches: list[Batch]) -> int:
    return sum(batch["input_ids"].numel() for batch in batches)


def seconds(model: Any, batches: list[Batch], most: int) -> float:
    """The time of a pass over all, scaled from that of `most` evenly spaced batches. On a CPU it is CPU time."""
    count, gpu = min(most or len(batches), len(batches)), model.device.type == "cuda"
    timed = [batches[int(at)] for at in (np.arange(count) + 0.5) * len(batches) / count]
    clock, words = time.perf_counter if gpu else time.process_time, model.config.vocab_size
    total = 0.0
    for at, batch in enumerate([timed[0], *timed]):  # the first warms up
        folded = {key: batch[key] % words for key in ("input_ids", "target_ids")}
        began = clock()
        raysft.loss(model, to_device({**batch, **folded}, model.device)).backward()
        if gpu:
            torch.cuda.synchronize()
        total += (clock() - began) * (at > 0)
    return total * computed(batches) / computed(timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trees", help="conversation trees, for SmolLM2's template at length 4096")
    parser.add_argument("--tools", help="tool-calling chats, for Qwen3's template from trl at length 8192")
    parser.add_argument("--batches", type=int, default=4, help="how many of each layout to time; 0 for all")
    parser.add_argument("--model", help="time this model, on a GPU in bf16, in place of the small one on a CPU")
    given = parser.parse_args()
    qwen3 = str(Path(find_spec("trl").origin).parent / "chat_templates" / "qwen3.jinja")
    workloads = [(given.trees, {}), (given.tools, {"chat_template": qwen3, "max_length": 8192})]
    if given.model:
        model, packed = (
            AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16, use_kernels=False).cuda(),
            "flex_attention",
        )
    else:
        torch.set_num_threads(1)
        model, packed = small_model(), "sdpa"
    lines = ["| Data | Layout | Batches | Tokens computed | Of flat | Seconds | Of flat |", "|---" * 7 + "|"]
    for path, recipe in (workload for workload in workloads if workload[0]):
        with tempfile.TemporaryDirectory() as folder:
            made, times = layouts(folder, packed, sources=[path], **recipe), {}
        for name, batches in made.items():
            model.set_attn_implementation("sdpa" if name == "padded" else packed)
            times[name] = seconds(model.train(), batches, given.batches)
        lines += [
            f"| {Path(path).name} | {name} | {len(batches):,} | {computed(batches):,} | "
            f"{computed(batches) / computed(made['flat']):.2f} | "
            f"{times[name]:,.1f} | {times[name] / times['flat']:.2f} |"
            for name, batches in made.items()
        ]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
