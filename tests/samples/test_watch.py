"""These test which chats take the fast path, and that no template makes it differ from transformers."""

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
from tests.samples.test_fast_path import REWRITING
from tests.samples.test_tokens import SENTENCEPIECE_FORMS
from tests.support import CHATML, chat, stock_template

ASKED = say("user", "Is it warm?")
ANSWERED = say("assistant", "Very.")


def fast_sample_counts(builder, chats):
    """Return the number of samples of each chat that takes the fast path. Check every chat against the definition."""
    counts = []
    for record in chats:
        slow_before = builder.slow_path_count
        [outcome] = builder.build([record])
        assert plain(outcome) == plain(builder.slow_twin.build([record])[0])
        if builder.slow_path_count == slow_before:
            counts.append(len(outcome.samples))
    return counts


# The watch allows these expressions, some of them with a guard. Each `{}` is a message's text.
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
# These look into the text, so most of them need the slow path.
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
    dice = random.Random(seed)
    all_steps = COPYING + LOOKING
    expression = "m.content"
    for step in [all_steps[seed % len(all_steps)], *dice.choices(COPYING, k=seed // 40)]:
        expression = step.replace("{}", f"({expression})").replace("{{:.3}}", "{:.3}")
    # Answers and probes are written as they are, or else raysft would refuse the record or the template.
    written = f"m.content if m.role == 'assistant' or 'Probe' in m.content else {expression}"
    source = CHATML.replace("{{ m.content }}", "{{ " + written + " }}")
    bench = bench_of(source)
    counts = []
    for _ in range(25):
        texts = ["".join(dice.choices(WORDS, k=dice.randint(1, 4))) for _ in range(dice.choice([2, 4]))]
        row = chat(*(text if text.strip() else "Q" for text in texts))
        counts += fast_sample_counts(bench.builder, [bench.parse(row)])
        [expected], _ = render_jinja_template([row["messages"]], chat_template=source)
        assert [bench.text(sample.ids) for sample in bench(row).samples] == [expected]
    assert counts or seed >= len(COPYING)


@pytest.mark.parametrize("form", SENTENCEPIECE_FORMS)
def test_a_chat_s_runs_part_rightly_where_the_tokenizer_adds_spaces_and_merges_across_a_target_s_edge(form):
    merges = [("▁", "a"), ("\n", "a"), ("a", "▁"), (":", "▁"), ("中", "a")]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁a:中\n", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = SENTENCEPIECE_FORMS[form]
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    files = {"tokenizer.json": tokenizer.to_str().encode()}
    bench = Bench("own", ModelFiles("own", files, {"default": REWRITING}, {"eos_token": "<|im_end|>"}))
    dice = random.Random(0)

    def draw_chat():
        texts = ["a".join(dice.choices(["", "a", "é", "中", "😀", "a a"], k=3)) for _ in range(6)]
        return bench.parse({"messages": list(map(say, ["user", "assistant"] * 3, texts))})

    assert fast_sample_counts(bench.builder, [draw_chat() for _ in range(10)]) == [3] * 10


def test_ordinary_chats_take_the_fast_path_and_the_others_are_counted():
    bench = bench_of(Path(stock_template("qwen3")).read_text())
    called = {"messages": [ASKED, calls("Oslo"), result("Oslo", "Hot"), ANSWERED], "tools": TOOLS}
    fast_rows = [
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
    assert fast_sample_counts(bench.builder, list(map(bench.parse, fast_rows))) == [2, *[1] * 9, 2, 2]
    assert fast_sample_counts(bench.builder, [bench.parse({"messages": [ANSWERED, ASKED, ANSWERED]})]) == []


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
    expected = [any(string in text for string in strings if string) for text in texts]
    assert Finder(strings).occurs_in(texts).tolist() == expected
