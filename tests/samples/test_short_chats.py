"""The builder's fast twin for short chats, against the definition."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from raysft.rendering.jinja.cutting import spaced_json
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.specials import Finder
from tests.samples.building import TOOLS, Bench, calls, plain, result, say
from tests.samples.conformance import bench_of
from tests.samples.random_chats import random_chat
from tests.samples.test_pieces import REWRITING
from tests.samples.test_tokens import SENTENCEPIECE_FORMS
from tests.support import stock_template

ASKED, ANSWERED = say("user", "Is it warm?"), say("assistant", "Very.")


def unweighted(seed):
    chat = random_chat(seed, 2)
    return replace(chat, messages=[replace(message, weight=None) for message in chat.messages], variables=None)


def served(builder, chats):
    """How many samples each chat has that the fast twin takes. Every chat must come out as the definition has it."""
    assert list(map(plain, builder.build(chats))) == list(map(plain, builder.slow_twin.build(chats)))
    return [len(outcome.samples) for outcome in builder._short_chats.build(chats) if outcome]


@pytest.mark.parametrize("limit", [100_000, 700])
def test_random_chats_come_out_as_the_definition_has_them(limit):
    builder = bench_of(Path(stock_template("qwen3")).read_text(), max_length=limit).builder
    counts = served(builder, [unweighted(seed) for seed in range(24)])
    assert 3 <= len(counts) < 24 and max(counts) > 1


@pytest.mark.parametrize("form", SENTENCEPIECE_FORMS)
def test_a_joint_draft_parts_rightly_where_the_tokenizer_adds_spaces_and_merges_across_a_target_s_edge(form):
    merges = [("▁", "a"), ("\n", "a"), ("a", "▁"), (":", "▁"), ("中", "a")]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁a:中\n", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = SENTENCEPIECE_FORMS[form]
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    files = {"tokenizer.json": tokenizer.to_str().encode()}
    bench, dice = (
        Bench("own", ModelFiles("own", files, {"default": REWRITING}, {"eos_token": "<|im_end|>"})),
        random.Random(0),
    )

    def chat():
        texts = ["a".join(dice.choices(["", "a", "é", "中", "😀", "a a"], k=3)) for _ in range(6)]
        return bench.parse({"messages": list(map(say, ["user", "assistant"] * 3, texts))})

    assert served(bench.builder, [chat() for _ in range(10)]) == [3] * 10


def test_a_chat_with_anything_to_say_of_it_is_left_to_the_builder():
    bench = bench_of(Path(stock_template("qwen3")).read_text())
    called = {"messages": [ASKED, calls("Oslo"), result("Oslo", "Hot"), ANSWERED], "tools": TOOLS}
    taken = [called, {"messages": [ASKED, ANSWERED | {"mood": "glad"}], "id": 7}]
    assert served(bench.builder, list(map(bench.parse, taken))) == [2, 1]
    left = [
        {"messages": [say("user", "<EOS>?"), ANSWERED]},
        {"messages": [ASKED, say("assistant", " "), ASKED, ANSWERED]},
        {"messages": [say("user", " "), ANSWERED, ASKED, ANSWERED]},
        {"messages": [ANSWERED, ASKED, ANSWERED]},
        {"messages": [ASKED, ANSWERED, ASKED]},
        {"messages": [ASKED, ANSWERED | {"weight": 0.5}]},
        {"messages": [ASKED | {"name": "Asker"}, ANSWERED]},
        {"messages": [ASKED, ANSWERED], "enable_thinking": False},
        json.loads(json.dumps(called).replace(called["messages"][2]["tool_call_id"], "<EOS>")),
        called | {"tools": [{"type": "function", "function": TOOLS[0]["function"] | {"description": "<EOS>"}}]},
    ]
    assert served(bench.builder, list(map(bench.parse, left))) == []


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4))
@example({"a": [[], {}, 1.5, -0.0, 1e15, 0.001, "\x7f\x1f\b\f\u2028/é"]})
@example([1e16])
@example([1e-5])
@example([1e-7])
@example([float("nan")])
@example([2**64])
def test_json_is_written_as_templates_write_it(value):
    assert spaced_json(value) == json.dumps(value, ensure_ascii=False)


@given(st.lists(st.text("ab<.", max_size=3), max_size=4), st.lists(st.text("ab<.", max_size=6), max_size=3))
def test_a_finder_sees_a_string_in_any_text(strings, texts):
    assert Finder(strings).is_in(texts) == any(string in text for string in strings if string for text in texts)
