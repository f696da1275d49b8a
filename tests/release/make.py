"""Writes the files that pin a release. Run it with that release's raysft first on the path:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python -P tests/release/make.py tests/release/format-3

What it wrote is never written again: a later release gets a folder of its own.
"""

import inspect
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import click

import raysft
from raysft.cli.main import cli

TREE = {"sources": ["trees.jsonl:2", "chats.jsonl"], "eval": ["held.jsonl"], "layout": "tree", "dedup": True}
STEERLM = {"chat_template": "steerlm", "eval_fraction": 0.3, "max_length": 200}
RECIPES = {
    "flat": {"sources": ["chats.jsonl"]},
    "tree": {**TREE, "shared_turns": "per_path"},
    "steerlm": {"sources": ["trees.jsonl", "chats.jsonl"], **STEERLM},
}
COMMON = {"model": "model", "max_length": 96, "split_bytes": 2500, "date": "2026-01-01", "steerlm": {"system": "Rate."}}
TRAINING = {"global_batch": 2, "steps": 4, "learning_rate": 0.01, "checkpoint_every": 2, "eval_every": 0}
PREFERENCES = {"sources": ["pairs.jsonl"], "objective": "preference", "pack_length": 192}
RECIPES_2 = {
    "flat": RECIPES["flat"],
    "tree": PREFERENCES,
    "near": {"sources": ["chats.jsonl"], "dedup": "near"},
}
RECIPES_3 = {
    "flat": RECIPES["flat"],
    "tree": {"sources": ["questions.jsonl"], "layout": "tree", "max_length": 64, "split_bytes": 1 << 20},
}
RECIPES_OF = {"format-1": RECIPES, "format-2": RECIPES_2, "format-3": RECIPES_3}
"""In each release, the store `tree` is the one that is trained on."""
TRAINING_OF = {"format-1": TRAINING, "format-2": TRAINING, "format-3": {**TRAINING, "teacher": "teacher", "top_k": 4}}
SCORING = ["score", "tree", "--model", "teacher", "--top-k", "4", "--ifd"]
WORDS = "the quick brown fox jumps over a lazy dog while rivers run down to the sea".split()  # noqa: SIM905


def interface():
    """The public names with their arguments, the commands with their flags, and the recipe's keys."""

    def arguments(function):
        given = inspect.signature(function).parameters.values()
        return [[one.name, one.kind.name, None if one.default is one.empty else repr(one.default)] for one in given]

    def flags(command, name):
        yield name, sorted(flag for option in command.params for flag in option.opts)
        for inner in command.list_commands(None) if isinstance(command, click.Group) else ():
            yield from flags(command.get_command(None, inner), f"{name} {inner}")

    names = {name: getattr(raysft, name) for name in raysft.__all__ if name not in ("RaysftError", "Recipe")}
    if inspect.ismodule(names["pipeline"]):
        names["pipeline"] = __import__("raysft.pipeline.lazy", fromlist=["pipeline"]).pipeline
    for name in ("Store", "Batches", "Collator"):
        members = inspect.getmembers(names[name], callable)
        own = vars(names[name])
        names |= {f"{name}.{key}": member for key, member in members if key in own and not key.startswith("_")}
    schema = raysft.Recipe.model_json_schema()
    blocks = [schema, *schema["$defs"].values()]
    return {
        "names": {name: arguments(function) for name, function in names.items()},
        "commands": dict(flags(cli, "raysft")),
        "recipe_keys": sorted({key for block in blocks for key in block["properties"]}),
    }


def order(store):
    """What the first steps give each of two ranks."""
    loaders = [raysft.Batches(store, 4, micro_batch=2, steps=9, rank=rank, world_size=2) for rank in (0, 1)]
    return [[[batch["pack_ids"], int(batch["input_ids"].sum())] for batch in loader] for loader in loaders]


def dataset_source():
    import ray.data

    return ray.data.from_items([json.loads(line) for line in Path("chats.jsonl").read_text().splitlines()[:-1]])


def write_inputs():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from tests.support import chat, write_jsonl, write_tokenizer

    def said(at, words):
        return " ".join(WORDS[(at * 5 + word * (1 + at % 3)) % len(WORDS)] for word in range(words))

    def message(role, at, *replies):
        labels = {"quality": {"value": at % 5 / 4}}
        return {"role": role, "text": said(at, 3 + at % 4), "lang": "en", "labels": labels, "replies": list(replies)}

    chats = [
        chat(said(at, 2 + at % 5), said(at + 1, 3 + at % 7), *["Why?", said(at, 4)] * (at % 3)) for at in range(24)
    ]
    chats[3]["messages"][1]["weight"] = 0.5
    write_jsonl(Path("chats.jsonl"), [*chats, chats[0], chat("unanswered"), {"messages": 3}])
    answers = [[message("assistant", at + 1), message("assistant", at + 2, message("prompter", at))] for at in range(8)]
    write_jsonl(Path("trees.jsonl"), [{"prompt": message("prompter", at, *answers[at])} for at in range(8)])
    write_jsonl(Path("held.jsonl"), [chat(said(5, 2), "another answer"), chat("Thank you", "very much")])
    pairs = [{"prompt": said(at, 4), "chosen": said(at + 1, 3), "rejected": said(at + 2, 5)} for at in range(14)]
    write_jsonl(Path("pairs.jsonl"), pairs)
    write_tokenizer(Path("model"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=512, tie_word_embeddings=True, **sizes)).save_pretrained("model")


def write_image_inputs():
    """Questions on images, and a model and a teacher that see."""
    from tests.images import families
    from tests.support import chat, write_jsonl

    rows = []
    for number in range(20):
        image = f"{number % 5}.png"
        families.picture(number % 5).save(image)
        question = f"<image>What is {WORDS[number % len(WORDS)]}?"
        rows.append(chat(question, " ".join(WORDS[number % 7 :][: 2 + number % 3]), images=[image]))
    write_jsonl(Path("questions.jsonl"), rows)
    family = families.FAMILIES["InternVL"]
    narrow = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {key: settings | narrow for key, settings in family.config.items()}
    config["text_config"]["head_dim"] = 8
    shutil.rmtree("model")
    for seed, name in enumerate(["model", "teacher"]):
        families.release(family._replace(config=config), name, seed)


def naming_the_folder():
    of_runs = [*Path("finished").rglob("*.json"), *Path("stopped").rglob("*.json")]
    return [*of_runs, *Path().glob("*/manifest.json"), *Path().glob("*/scores/*/*.json")]


def main(out):
    import ray

    os.chdir(folder := tempfile.mkdtemp())
    write_inputs()
    release = os.path.basename(out)
    if release == "format-3":
        write_image_inputs()
    ray.init(address="local", include_dashboard=False)
    recipes = RECIPES_OF[release]
    if release == "format-1":
        recipes = {**recipes, "dataset": {"sources": [dataset_source()]}}
    stores = {name: raysft.prepare({**COMMON, **recipe}, out=name) for name, recipe in recipes.items()}
    if release == "format-3":
        cli.main([*SCORING, "--to", "records.parquet"], standalone_mode=False)
    raysft.train("tree", out="finished", workers=2, strategy="fsdp", **TRAINING_OF[release])
    shutil.copytree("finished/checkpoints/step-00000002", "stopped/checkpoints/step-00000002")
    if Path("finished/reference").exists():
        shutil.copytree("finished/reference", "stopped/reference")
    for name in ("ray", "tensorboard", "checkpoints/step-00000002"):
        shutil.rmtree(Path("finished", name))
    for file in naming_the_folder():
        file.write_text(file.read_text().replace(folder, "FOLDER"))
    pinned = {
        "interface": interface(),
        "batch_keys": sorted(next(iter(raysft.Batches("flat", 1)))),
        "stores": {name: {"fingerprint": one.fingerprint, "order": order(one)} for name, one in stores.items()},
    }
    Path("pinned.json").write_text(json.dumps(pinned))
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns(".reader-*"))


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
