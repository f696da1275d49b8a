"""These make records for the tests of export, and work out slowly what a store or an export trains."""

import json
import os
import runpy
import shlex
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tests.support import ROOT, chat

LOADERS = ROOT / "tests/interop/loaders"
_WORDS = "the quick brown fox jumps over a lazy dog while rivers run down to sea".split()  # noqa: SIM905


OWN_TEMPLATE = """\
{{- style ~ eos_token }}
{%- for message in messages %}<|turn|>{{ message.role }}<think>{{ message.content }}<|done|>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant<think>{% endif %}"""


def own_template(folder):
    """Return the recipe keys for a template that needs a variable, the model's EOS, and tokens that the model lacks."""
    file = Path(folder, "own.jinja")
    file.write_text(OWN_TEMPLATE)
    tokens = [*(f"<|spare{number}|>" for number in range(60)), "<think>", "<|turn|>", "<|done|>"]
    return {"chat_template": str(file), "add_tokens": tokens, "template_variables": {"style": "terse"}}


def words(rng, least=1, most=12):
    return " ".join(rng.choices(_WORDS, k=rng.randint(least, most))) + f" {rng.randrange(1000)}"


def random_chats(rng, count, *sizes):
    return [chat(*(words(rng, *sizes) for _ in range(rng.choice([2, 4])))) for _ in range(count)]


def random_trees(rng, count):
    """Return OpenAssistant trees, in which two branches share a trained turn."""

    def node(role, *replies):
        return {"role": role, "text": words(rng), "replies": list(replies)}

    def tree():
        shared = node("assistant", node("prompter", node("assistant"), node("assistant")))
        return {"prompt": node("prompter", shared, node("assistant"))}

    return [tree() for _ in range(count)]


def taught(sequences):
    """Count sequences of inputs, next tokens and weights by all that bears on the loss. Padding does not."""
    counts = Counter()
    for inputs, labels, weights in sequences:
        targets = [(index, labels[index], float(weight)) for index, weight in enumerate(weights) if weight]
        if targets:
            counts[tuple(inputs[: targets[-1][0] + 1]), tuple(targets)] += 1
    return counts


def taught_by(samples):
    return taught((sample.ids[:-1].tolist(), sample.ids[1:].tolist(), sample.weights()[1:]) for sample in samples)


def an_epoch(store, side="train"):
    """Return the samples of a side, each as often as its source's `repeat` says."""
    repeats = {
        source["path"]: source.get("repeat", 1) for source in store.manifest.recipe["sources"] if side == "train"
    }
    return [sample for sample in store.samples(side) for _ in range(repeats.get(sample.source, 1))]


def plain_loss(model, samples):
    """Return the weighted mean over all targets, with a pass of the model for each sample."""
    total = 0
    for sample in samples:
        ids = torch.tensor(sample.ids).long()
        losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        total = total + losses @ torch.tensor(sample.weights()[1:])
    return total / sum(sample.weights().sum() for sample in samples)


def rows_in(folder):
    tables = [pq.read_table(file) for file in sorted(folder.glob("*.parquet"))]
    tables += [pa.ipc.open_stream(file.read_bytes()).read_all() for file in sorted(folder.glob("*.arrow"))]
    return pa.concat_tables(tables).to_pylist()


def taught_in(folder, trainer):
    """Return what the files of one split train, going by each trainer's documented contract."""
    sequences = []
    for row in rows_in(folder):
        ids = row["input_ids"]
        mask = row.get("loss_mask") or [label != -100 for label in row["labels"]]
        assert all(label in (-100, token) for label, token in zip(row.get("labels", ids), ids, strict=True))
        sizes = row.get("seq_lengths", [len(ids)])
        starts = row.get("seq_start_id") or [sum(sizes[:index]) for index in range(len(sizes))]
        for start, end in pairwise([*starts, len(ids)]):
            weights = mask[start : end - 1] if trainer == "megatron" else mask[start + 1 : end]
            sequences.append((ids[start : end - 1], ids[start + 1 : end], weights))
    return taught(sequences)


def make_start_model(summary):
    """Run the command that an export's summary gives for making the model to start from. Return the model's folder."""
    for line in summary.splitlines():
        if line.startswith("  python "):
            _, *arguments = shlex.split(line)
            if not Path(arguments[-1]).exists():
                with patch("sys.argv", arguments):
                    runpy.run_path(arguments[0], run_name="__main__")
            return arguments[-1]
    return None


def assert_writes_the_samples(tokenizer, store):
    """Given a chat and nothing else, the tokenizer's template gives the ids of the chat's sample."""
    samples = list(store.samples())
    assert samples
    for sample in samples:
        record = json.loads(Path(sample.source).read_text().splitlines()[sample.line - 1])
        ids = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), return_dict=False)
        assert ids == sample.ids.tolist()


def assert_is_served_as_trained(folder, store):
    """The model in this folder writes the store's samples, has a row for each token, and stops where a turn ends."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert_writes_the_samples(tokenizer, store)
    assert AutoConfig.from_pretrained(folder).get_text_config().vocab_size >= store.manifest.tokenizer.vocab_size
    stop_ids = torch.tensor(GenerationConfig.from_pretrained(folder).eos_token_id).flatten().tolist()
    last_targets = {sample.ids[sample.weights() > 0][-1] for sample in store.samples()}
    assert last_targets <= set(stop_ids)


def run_with(trainer, script, *arguments, folder):
    """Run a script of `loaders` in `folder`, with a trainer that the Makefile has installed, and no network."""
    packages = ROOT / "out/trainers" / trainer
    if not (packages / "installed").exists():
        pytest.skip(f"{trainer} is not installed. `make test-trainers` does that")
    variables = {"PYTHONPATH": os.pathsep.join([str(packages), str(ROOT), os.environ["PYTHONPATH"]])}
    variables |= {"HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    variables |= {"DO_NOT_TRACK": "1", "AXOLOTL_DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}
    command = [sys.executable, LOADERS / script, *arguments]
    done = subprocess.run(command, env=os.environ | variables, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-6000:]
