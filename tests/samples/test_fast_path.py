"""The fast path gives the definition's samples, with work and memory that grow only as a chat's length does."""

import random
import tracemalloc
from pathlib import Path

import pytest
from xxhash import xxh3_64_hexdigest

from raysft.formats.load_recipe import load_recipe
from raysft.packing.packs import pack_samples
from raysft.preparing import sharding
from raysft.preparing.prepare import prepare_store
from raysft.rendering.jinja.sandbox import Jinja
from raysft.rendering.jinja.trials import Trials
from raysft.samples import branches
from raysft.samples.length.laid_out import LaidOutWindows
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.tokenizing.tokenizer import Draft
from tests.samples.building import TOOLS, Bench, calls, plain, result, say
from tests.samples.conformance import CHATS, bench_of, long_chat
from tests.samples.random_chats import random_chat
from tests.support import CHATML, chat, stock_template, write_jsonl

QWEN3 = stock_template("qwen3")


def stock_bench(name, **options):
    return bench_of(Path(stock_template(name)).read_text(), **options)


def spy_on(monkeypatch, owner, name, summarize=lambda *arguments: 1):
    """Return a list that gets a summary of the arguments of each later call of `owner.name`."""
    summaries = []
    original = getattr(owner, name)

    def spy(*arguments):
        summaries.append(summarize(*arguments))
        return original(*arguments)

    monkeypatch.setattr(owner, name, spy)
    return summaries


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "glm4moe", "deepseekv3_v6"])
def test_the_fast_path_equals_the_definition_on_random_chats_and_trees(name, monkeypatch):
    whole_branches = spy_on(monkeypatch, branches, "assemble", lambda batch, _: len(batch.escaped))
    windows = spy_on(monkeypatch, LaidOutWindows, "build")
    whole = stock_bench(name).builder
    narrow = stock_bench(name, max_length=1800).builder
    for builder, turns, count in ((whole, 2, 20), (whole, 17, 3), (narrow, 9, 8), (narrow, 20, 3)):
        chats = [random_chat(f"{name} {turns} {seed}", turns) for seed in range(count)]
        for fast, slow in zip(builder.build(chats), builder.slow_twin.build(chats), strict=True):
            assert plain(fast) == plain(slow)
    assert sum(whole_branches) >= 4
    assert len(windows) >= 4


RELEASED = {
    "qwen3": "6b80fe649a5fc043",
    "qwen2_5": "d5dbe30f8e974eae",
    "glm4moe": "3a89fbefa495be2b",
    "qwen3_5_think": "e1400366fa48c041",
}
"""Digests of the samples. A change to one is a change to what users train, and needs a new revision of the store."""


@pytest.mark.parametrize("name", RELEASED)
def test_chats_that_fit_give_the_released_samples(name):
    bench = stock_bench(name)
    digests = []
    rows = [{"messages": messages, "tools": TOOLS if "tool" in kind else None} for kind, messages in CHATS.items()]
    for row in [*rows, long_chat(False), long_chat(True)]:
        samples = [(sample.ids.tobytes(), sample.targets) for sample in bench(row).samples]
        digests.append(xxh3_64_hexdigest(repr(samples).encode()))
    assert xxh3_64_hexdigest("".join(digests).encode()) == RELEASED[name]


# This template writes a turn in another way when it is the last, so each turn needs a sample of its own.
REWRITING = CHATML.replace("{{ m.content }}", "{{ 'Now: ' if loop.last and m.role == 'assistant' }}{{ m.content }}")
REACTING = {
    "to a later system message": "{{ messages | selectattr('role', 'eq', 'system') | list | length }}" + REWRITING,
    "to the number of messages": "{{ 'Long. ' if messages | length > 24 }}" + REWRITING,
    "to a word": "{% for one in messages if 'word' in one.content %}Word. {% endfor %}" + REWRITING,
    "to a long text": "{% for one in messages if one.content | length > 500 %}Long. {% endfor %}" + REWRITING,
    "by numbering": REWRITING.replace("{{ m.role }}", "{{ m.role }} {{ loop.index if m.role == 'user' }}"),
}


@pytest.mark.parametrize("how", REACTING)
def test_a_template_that_reacts_to_other_messages_still_gives_the_definition(how):
    messages = chat(*(f"Text {number}." for number in range(44)))["messages"]
    messages[18:22] = [say("user", "A word" + "s" * 600), say("system", "Rule."), say("assistant", "A", weight=0)]
    messages[21:21] = [say("user", "Q"), say("assistant", "B", weight=0)] * 2
    for bench in (bench_of(REACTING[how]), bench_of(REACTING[how], max_length=1100)):
        for row in ({"messages": messages}, chat("Q", "A"), chat("A word", "A"), chat("Q" * 600, "A")):
            fast = bench(row)
            assert plain(fast) == plain(bench(row, slow=True))
            assert fast.samples


def test_a_template_that_reacts_to_some_lengths_alone_still_gives_the_definition():
    bench = bench_of("{{ 'Mind. ' if 70 < messages | length < 100 }}" + CHATML)
    row = chat(*(f"Text {number}." for number in range(110)))
    fast = bench(row)
    assert plain(fast) == plain(bench(row, slow=True))
    assert len(fast.samples) == 3


def test_the_trials_of_a_trace_follow_its_kinds_of_rounds_and_not_their_pairs(monkeypatch):
    dice = random.Random(0)
    messages = [say("user", "Go.")]
    for number in range(150):
        cities = [f"C{number}{letter}" for letter in "abc"[: dice.randint(1, 3)]]
        thought = {"reasoning_content": "Well."} if dice.random() < 0.5 else {}
        messages.append(calls(*cities, content=dice.choice(["", "So."]), **thought))
        messages += [result(city, "Hot") for city in cities]
    bench = stock_bench("qwen3", max_length=1_000_000)
    trials = spy_on(monkeypatch, Trials, "_check_trial")
    assert bench({"messages": [*messages, say("assistant", "Done.")], "tools": TOOLS}).samples
    assert 50 < len(trials) < 150
    assert not bench.builder.slow_path_count


def trace(call_count):
    """Return an agent's trace: one request, this many calls with their results, and an answer."""
    messages = [say("user", "Go.")]
    for number in range(call_count):
        messages += [calls(f"C{number}"), result(f"C{number}", f"It is {number} degrees.")]
    return {"messages": [*messages, say("assistant", "Done.")], "tools": TOOLS}


@pytest.mark.parametrize("length", [3000, 1_000_000])
def test_the_messages_rendered_for_a_trace_follow_its_length(tiny_tokenizer, monkeypatch, length):
    bench = Bench(tiny_tokenizer, chat_template=QWEN3, max_length=length)
    bench(trace(20))
    rendered = spy_on(monkeypatch, Jinja, "render", lambda _, messages, *rest: len(messages))
    work = []
    for count in (40, 400):
        rendered.clear()
        assert sum(len(sample.targets) for sample in bench(trace(count)).samples) == count + 1
        work.append(sum(rendered))
    assert work[1] < 12 * work[0]


def test_the_samples_of_a_trace_are_never_all_in_memory(tiny_tokenizer):
    bench = Bench(tiny_tokenizer, chat_template=QWEN3, max_length=1_000_000)
    bench(trace(20))
    tracemalloc.start()
    samples = bench(trace(300)).samples
    [pack] = pack_samples(samples, 1_000_000, "tree")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(4 * sample.length for sample in samples) / 3
    assert len(pack.members) == 301


def test_the_windows_of_a_trace_are_trees_that_fit_a_pack_and_repeat_little(tiny_tokenizer):
    def stored_tokens(length, capacity):
        bench = Bench(tiny_tokenizer, chat_template=QWEN3, max_length=length, pack_length=capacity)
        samples = bench(trace(200)).samples
        assert max(sample.length for sample in samples) <= length
        packs = pack_samples(samples, capacity, "tree")
        assert max(len(pack.ids) for pack in packs) <= capacity
        return sum(len(pack.ids) for pack in packs)

    uncut = stored_tokens(100_000, 100_000)
    assert uncut < stored_tokens(8000, 16_000) < stored_tokens(8000, 8000) < 2.2 * uncut


def test_flat_and_tree_stores_of_a_trace_hold_the_same_samples_and_flat_shards_stay_small(
    tiny_tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr(sharding, "_SHARD_TOKENS", 20_000)
    keys = {"model": tiny_tokenizer, "chat_template": QWEN3, "max_length": 3000, "pack_length": 4000}
    keys["sources"] = [str(write_jsonl(tmp_path / "trace.jsonl", [trace(60)]))]
    recipes = [load_recipe(**keys, layout=layout, out=tmp_path / layout) for layout in ("flat", "tree")]
    flat, tree = (prepare_store(recipe, prefer_here=True) for recipe in recipes)
    flat_samples = sorted((sample.ids.tolist(), sample.targets) for sample in flat.samples("train"))
    tree_samples = sorted((sample.ids.tolist(), sample.targets) for sample in tree.samples("train"))
    assert flat_samples == tree_samples
    assert len(flat_samples) == 61
    assert max(shard.tokens for shard in flat.manifest.shards) < 23_000 < flat.counts["tokens"] / 4


@pytest.mark.parametrize("exchanges", [0, 1, 10])
def test_a_message_that_can_never_fit_is_not_tokenized_whole(tiny_tokenizer, monkeypatch, exchanges):
    bench = Bench(tiny_tokenizer, max_length=500)
    characters = spy_on(
        monkeypatch, HuggingFaceTokenizer, "encode_columns", lambda _, drafts: sum(map(len, drafts.texts))
    )
    outcome = bench(chat(*"qa" * exchanges, "Say it all.", "a lazy dog " * 200_000, *"qb" * exchanges))
    assert [target[0] for _, target in bench.turns(outcome)] == ["a"] * exchanges + ["b"] * (exchanges - 1)
    (needed, lost), *after = outcome.lost
    assert len(after) == min(1, exchanges)  # the next turn would lack the exchange before it
    assert sum(characters) < 1_000_000
    [whole] = bench.builder.tokenizer.encode([Draft("a lazy dog " * 2000, [])])
    assert needed == pytest.approx(100 * whole.length, rel=0.02)
    assert lost == pytest.approx(needed, rel=0.02)


@pytest.mark.parametrize("name, turns, seed", [("phi4_mini", 2, 7), ("phi3_training", 5, 2)])
def test_the_dropped_turns_of_a_tree_are_listed_in_the_definition_s_order(name, turns, seed):
    builder = stock_bench(name).builder
    tree = random_chat(f"{name}{turns}{seed}", turns)
    [fast] = builder.build([tree])
    [slow] = builder.slow_twin.build([tree])
    assert plain(fast) == plain(slow)
    assert len(fast.dropped) > 1
