"""Which chats the fast way takes, and that no template can make it give other text than transformers does."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers.utils.chat_template_utils import render_jinja_template

from raysft.rendering.jinja.shapes import spaced_json
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.specials import Finder
from tests.samples.building import TOOLS, Bench, calls, plain, result, say
from tests.samples.conformance import bench_of
from tests.samples.test_fast_way import REWRITING
from tests.samples.test_tokens import SENTENCEPIECE_FORMS
from tests.support import CHATML, chat, stock_template

ASKED, ANSWERED = say("user", "Is it warm?"), say("assistant", "Very.")


def served(builder, chats):
    """How many samples each chat has that the fast way takes. Every chat must come out as the definition has it."""
    counts = []
    for one in chats:
        before = builder.by_definition
        [outcome] = builder.build([one])
        assert plain(outcome) == plain(builder.slow_twin.build([one])[0])
        counts += [len(outcome.samples)] * (builder.by_definition == before)
    return counts


COPYING = [
    "{}",
    "{} | trim",
    "{}.strip()",
    "{}.lstrip('\\n')",
    "{}.split('</think>')[-1]",
    "{}.replace('yes', 'no')",
    "'(' ~ {} ~ ')'",
    "({} if {} != 'yes' else 'no')",
    "({} if 'b' not in {} else '-')",
    "({} if {} | length > 0 else '-')",
    "[{}, '.'] | join",
    "({} if not {}.startswith('a.') else '-')",
    "({} ~ 'b').replace('ab', '-')",
]
LOOKING = [
    "{} | lower",
    "{} | upper",
    "{} | title",
    "{}[:4]",
    "{}[1:]",
    "{}[-1:]",
    "{}.rstrip('.')",
    "{}.removesuffix('.')",
    "{}.split() | join(' ')",
    "{} | length | string",
    "({} if {} | length < 5 else '-')",
    "({} if not {}.isdigit() else '-')",
    "{} | tojson",
    "{} | reverse",
    "{} | truncate(5, true, '', 0)",
    "('%.3s' % {})",
    "'{{:.3}}'.format({})",
    "{} | list | join('-')",
    "({} if {} < 'b' else '-')",
    "{} | indent(2)",
    "{} | e",
    "{}.find('a') | string",
    "[{}] | string",
    "{} | wordcount | string",
    "({} if {} not in 'yes or no' else '-')",
    "({} if {} is not lower else '-')",
    "{} | trim('a')",
    "{}.count('a') | string",
]
WORDS = ["yes", "a", "b", "A", ".", "12", " ", "\n", "</think>", "é", '"', "<", "yes or no"]


@pytest.mark.parametrize("seed", range(60))
def test_whatever_a_template_does_to_a_text_every_sample_is_transformers_rendering(seed):
    dice, expression = random.Random(seed), "m.content"
    for step in [(COPYING + LOOKING)[seed % len(COPYING + LOOKING)], *dice.choices(COPYING, k=seed // 40)]:
        expression = step.replace("{}", f"({expression})").replace("{{:.3}}", "{:.3}")
    source = CHATML.replace("{{ m.content }}", f"{{{{ m.content if m.role == 'assistant' else {expression} }}}}")
    source = source.replace(
        "m.content if m.role == 'assistant'", "m.content if m.role == 'assistant' or 'Probe' in m.content"
    )
    bench, counts = bench_of(source), []
    for _ in range(25):
        texts = ["".join(dice.choices(WORDS, k=dice.randint(1, 4))) for _ in range(dice.choice([2, 4]))]
        row = chat(*(text if text.strip() else "Q" for text in texts))
        counts += served(bench.builder, [bench.parse(row)])
        [wanted], _ = render_jinja_template([row["messages"]], chat_template=source)
        assert [bench.text(sample.ids) for sample in bench(row).samples] == [wanted]
    assert counts or seed >= len(COPYING)


@pytest.mark.parametrize("form", SENTENCEPIECE_FORMS)
def test_a_chat_s_runs_part_rightly_where_the_tokenizer_adds_spaces_and_merges_across_a_target_s_edge(form):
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


def test_ordinary_chats_take_the_fast_way_and_the_others_are_counted():
    bench = bench_of(Path(stock_template("qwen3")).read_text())
    called = {"messages": [ASKED, calls("Oslo"), result("Oslo", "Hot"), ANSWERED], "tools": TOOLS}
    taken = [
        called,
        {"messages": [ASKED, ANSWERED | {"mood": "glad"}], "id": 7},
        {"messages": [say("user", "<EOS>?"), ANSWERED]},
        {"messages": [ASKED, say("assistant", " "), ASKED, ANSWERED]},
        {"messages": [say("user", " "), ANSWERED, ASKED, ANSWERED]},
        {"messages": [ASKED, ANSWERED, ASKED]},
        {"messages": [ASKED, ANSWERED | {"weight": 0.5}]},
        {"messages": [ASKED | {"name": "Asker"}, ANSWERED]},
        {"messages": [ASKED, say("assistant", "<think>\nWell.\n</think>\n\nVery. ")]},
        {"messages": [ASKED, ANSWERED], "enable_thinking": False},
        json.loads(json.dumps(called).replace(called["messages"][2]["tool_call_id"], "<EOS>")),
        called | {"tools": [{"type": "function", "function": TOOLS[0]["function"] | {"description": "<EOS>"}}]},
    ]
    assert served(bench.builder, list(map(bench.parse, taken))) == [2, *[1] * 9, 2, 2]
    assert served(bench.builder, [bench.parse({"messages": [ANSWERED, ASKED, ANSWERED]})]) == []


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
    assert Finder(strings).is_in_each(texts).tolist() == [any(one in text for one in strings if one) for text in texts]
