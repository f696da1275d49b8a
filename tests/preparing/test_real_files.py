"""Real data must give the targets that transformers alone gives, by the definition in `reference_target`."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from raysft.formats.entries import parse_split
from raysft.formats.load_recipe import load_recipe
from raysft.preparing.plan import file_units
from raysft.preparing.prepare import prepare_store
from raysft.reading.splits import read_splits
from raysft.rendering.jinja.dialect import Dialect
from raysft.store.export import stored_rows
from tests.support import SMOLLM, read_jsonl, stock_template


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


def reference_target(tokenizer, turns, token_cache=None, **options):
    """Return the ids up to the end of the last turn's target, and where that target starts.

    With `token_cache`, the text is tokenized a message at a time, and each message once.
    """
    context = tokenizer.apply_chat_template(turns[:-1], tokenize=False, add_generation_prompt=True, **options)
    whole = tokenizer.apply_chat_template(turns, tokenize=False, **options)
    if not whole.startswith(context):  # two assistant turns in a row, of which Qwen3 rewrites the first
        whole = context + whole.rpartition("<|im_start|>assistant\n")[2]
    without_thinking = tokenizer.apply_chat_template(
        turns[:-1], tokenize=False, add_generation_prompt=True, enable_thinking=False, **options
    )
    supplied = without_thinking.removeprefix(context)
    if whole.startswith(context + supplied):
        context += supplied
    end = whole.rindex("<|im_end|>") + len("<|im_end|>")
    pieces = [whole[:end]]
    if token_cache is not None:
        pieces = re.findall(r".*?<\|im_end\|>", whole[:end], re.DOTALL)
    *earlier, last = pieces
    ids = []
    for text in earlier:
        if text not in token_cache:
            token_cache[text] = tokenizer.encode(text, add_special_tokens=False)
        ids += token_cache[text]
    encoded = tokenizer(last, add_special_tokens=False)
    if token_cache is not None:
        token_cache[last] = encoded["input_ids"]
    return (*ids, *encoded["input_ids"]), len(ids) + encoded.char_to_token(len(context) - end + len(last))


def stored_targets(store):
    targets = Counter()
    for row in stored_rows(store, ["train"]):
        ids = row["input_ids"]
        labels = row["labels"]
        trained = labels != -100
        assert (labels == ids)[trained].all()
        for start, end in np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2).tolist():
            targets[row["line"], tuple(ids[:end].tolist()), start] += 1
    return targets


@pytest.mark.parametrize("name", ["en_100_tree.jsonl", "oasst1_en_validation.trees.jsonl"])
def test_real_trees_match_the_definition(shared, tokenizer, tmp_path, name):
    file = shared / "data" / name
    expected = Counter()
    token_cache = {}

    def walk(line, message, turns):
        if not message.get("deleted"):
            turns = [*turns, {"role": message["role"].replace("prompter", "user"), "content": message["text"]}]
            if message["role"] == "assistant":
                expected[line, *reference_target(tokenizer, turns, token_cache)] += 1
            for reply in message.get("replies", ()):
                walk(line, reply, turns)

    for line, tree in enumerate(read_jsonl(file), 1):
        walk(line, tree["prompt"], [])
    recipe = load_recipe(sources=[file], model=SMOLLM, out=str(tmp_path / "store"), allow=["spam"])
    assert stored_targets(prepare_store(recipe, prefer_here=True)) == expected


@pytest.mark.parametrize("name", ["zava_tooluse_valid.jsonl", "reason_tool_use_demo_50.jsonl"])
def test_real_tool_chats_train_every_turn_once_in_its_inference_context(shared, tokenizer, tmp_path, name):
    file = shared / "data" / name
    template = stock_template("qwen3")
    recipe = load_recipe(sources=[file], model=SMOLLM, out=tmp_path / "store", chat_template=template, max_length=8192)
    [unit] = file_units(recipe)
    expected = Counter()
    token_cache = {}
    options = {"chat_template": Path(template).read_text()}
    for split in read_splits(unit, recipe):
        for _, line, record in parse_split(split, unit.source, recipe):
            turns = Dialect().views(record.messages)
            for index, turn in enumerate(turns):
                if turn["role"] == "assistant":
                    ids, start = reference_target(
                        tokenizer, turns[: index + 1], token_cache, tools=record.tools, **options
                    )
                    assert turn.get("reasoning", "").strip() in tokenizer.decode(ids[start:])
                    expected[line, ids, start] += 1
                    if line == 1:  # a message at a time gives the tokens of the whole text
                        assert (ids, start) == reference_target(
                            tokenizer, turns[: index + 1], tools=record.tools, **options
                        )
    store = prepare_store(recipe, prefer_here=True)
    assert stored_targets(store) == expected
    assert list(store.rejects()) == []
