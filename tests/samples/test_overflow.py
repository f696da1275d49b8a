import json
import re
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysft.rendering.jinja.sandbox import Jinja
from raysft.rendering.outcome import Outcome
from raysft.samples.length.overflow import add_within_limit, concatenate
from raysft.types import Sample
from tests.samples.building import TOOLS, UNSHOWN, Bench, calls, plain, result, say
from tests.support import chat, stock_template


def numbered(sizes):
    """Return a system prompt, then exchanges Q0 A0 Q1 A1 ... padded to these sizes."""
    turns = [say("system", "RULES")]
    for exchange, (asked, answered) in enumerate(sizes):
        turns += [say("user", f"Q{exchange}." + "#" * asked), say("assistant", f"A{exchange}." + "#" * answered)]
    return turns


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
def test_windows_train_each_turn_once_with_its_context_and_half_the_history_that_fits(tiny_tokenizer, template):
    limit = 260
    bench = Bench(tiny_tokenizer, chat_template=stock_template(template), max_length=limit)
    unlimited = Bench(tiny_tokenizer, chat_template=stock_template(template), train_on="last")

    def size(turns):
        return measured(json.dumps(turns))

    @cache
    def measured(turns):
        return len(unlimited({"messages": json.loads(turns)}).samples[0].ids)

    @given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from([0, 5, 20, 60, 200])), min_size=1, max_size=25))
    def check(sizes):
        turns = numbered(sizes)
        outcome = bench({"messages": turns})

        def window(start, turn):
            """With the system prompt and the first exchange."""
            return size([*turns[:3], *turns[2 * max(1, start) + 1 : 2 * turn + 3]])

        fitting = [exchange for exchange in range(len(sizes)) if window(exchange - 1, exchange) <= limit]
        assert sorted(int(re.search(r"A(\d+)\.", target)[1]) for _, target in bench.turns(outcome)) == fitting
        assert len(outcome.lost) == len(sizes) - len(fitting)
        assert len(outcome.dropped) == (len(outcome.lost) if fitting else 0)
        for sample in outcome.samples:
            text = bench.text(sample.ids)
            shown = [int(number) for number in re.findall(r"Q(\d+)\.", text)]
            assert len(sample.ids) <= limit
            assert text.startswith("<|im_start|>system\nRULES")
            assert shown[0] == 0 and shown[1:] == list(range(shown[-1] - len(shown) + 2, shown[-1] + 1))
            for _, end, _ in sample.targets:
                turn = int(re.findall(r"A(\d+)\.", bench.text(sample.ids[:end]))[-1])
                least = window(turn - 1, turn)
                actual = window(shown[1] if shown[1:] else 0, turn)
                lengths = [window(start, turn) for start in range(max(0, turn - 12), max(1, turn))]
                longest = max(length for length in lengths if length <= limit)
                assert actual >= least and 2 * (actual - least) >= longest - least

    check()


def test_a_window_among_tool_calls_keeps_the_tools_the_request_and_each_call_with_its_result(tiny_tokenizer):
    bench = Bench(tiny_tokenizer, chat_template=stock_template("qwen2_5"), max_length=1000)
    rounds = [
        turn for exchange in range(30) for turn in (calls(f"C{exchange}."), result(f"C{exchange}.", f"R{exchange}."))
    ]
    outcome = bench({"messages": [say("user", "REQUEST"), *rounds, say("assistant", "DONE")], "tools": TOOLS})
    assert len(outcome.samples) > 2
    assert [re.search(r"C\d+|DONE", target)[0] for _, target in bench.turns(outcome)] == [
        *(f"C{n}" for n in range(30)),
        "DONE",
    ]
    for context, target in bench.turns(outcome):
        assert "REQUEST" in context
        assert "The weather in a city" in context
        assert re.findall(r"C(\d+)\.", context) == re.findall(r"R(\d+)\.", context)
        assert "C0." in target or re.search(r"R\d+\.", context)


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
def test_the_work_on_a_long_chat_follows_its_length(tiny_tokenizer, template, monkeypatch):
    bench = Bench(tiny_tokenizer, chat_template=stock_template(template), max_length=200)
    rendered = []
    render = Jinja.render
    bench({"messages": numbered([(5, 5)] * 30)})
    monkeypatch.setattr(
        Jinja, "render", lambda self, turns, *rest: rendered.append(len(turns)) or render(self, turns, *rest)
    )
    work = []
    for count in (100, 1000):
        rendered.clear()
        assert len(bench.turns(bench({"messages": numbered([(5, 5)] * count)}))) == count
        work.append(sum(rendered))
    assert work[1] <= 12 * work[0]


def test_train_on_all_trains_each_message_once_across_windows(tiny_tokenizer):
    bench = Bench(tiny_tokenizer, max_length=140, train_on="all")
    trained = "".join(bench.targets({"messages": numbered([(5, 5)] * 12)}))
    assert re.findall(r"RULES|[QA]\d+", trained) == [
        "RULES",
        *(f"{role}{exchange}" for exchange in range(12) for role in "QA"),
    ]


def test_train_on_all_keeps_no_long_sample_for_the_prompt_of_a_turn_that_the_template_drops(tiny_tokenizer):
    """The dropped turn measures nothing, but its window still trains the prompt before it."""
    bench = Bench(tiny_tokenizer, max_length=60, train_on="all", allow=UNSHOWN)
    turns = [say("user", "q"), say("assistant", "a"), say("user", "#" * 100), calls("Oslo")]
    outcome = bench({"messages": turns, "tools": TOOLS})
    assert outcome.samples and all(sample.length <= 60 for sample in outcome.samples)
    assert "too_long" in [reason for reason, _ in outcome.dropped]
    assert sum(tokens for _, tokens in outcome.lost) >= 100


@pytest.mark.parametrize("overflow", ["turns", "truncate", "drop", "segment"])
def test_every_trainable_token_is_kept_or_counted_as_lost(tiny_tokenizer, overflow):
    bench = Bench(tiny_tokenizer, max_length=60, overflow=overflow)
    whole = Bench(tiny_tokenizer)

    @given(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 70)), min_size=1, max_size=4))
    def check(sizes):
        row = {"messages": numbered(sizes)}
        outcome = bench(row)
        kept = sum(sample.trained_tokens for sample in outcome.samples)
        assert kept + sum(tokens for _, tokens in outcome.lost) == whole(row).samples[0].trained_tokens
        assert all(sample.targets and sample.targets[0][0] > 0 and len(sample.ids) <= 60 for sample in outcome.samples)
        assert outcome.samples or outcome.refusal.reason == "too_long"

    check()


@pytest.mark.parametrize("overflow", ["turns", "truncate", "drop"])
def test_a_prompt_that_fills_the_length_leaves_no_sample(tiny_tokenizer, overflow):
    outcome = Bench(tiny_tokenizer, max_length=40, overflow=overflow)(chat("#" * 50, "answer"))
    assert (outcome.samples, outcome.refusal.reason) == ([], "too_long")
    assert "--max-length" in outcome.refusal.detail


def test_concat_docs_fills_windows_and_keeps_the_tail(tiny_tokenizer):
    bench = Bench(tiny_tokenizer, max_length=16, concat_docs=True)
    documents = [bench({"text": "#" * size}).samples[0] for size in (5, 30, 9)]
    windows = concatenate(documents, 16)
    assert [len(window.ids) for window in windows] == [16, 16, 16, 2]
    joined_ids = [token for document in documents for token in document.ids]
    assert [token for window in windows for token in window.ids] == joined_ids


@pytest.mark.parametrize("overflow", ["turns", "truncate", "drop", "segment"])
def test_a_sample_of_exactly_the_limit_is_kept_whole(tiny_tokenizer, overflow):
    row = chat("question", "answer")
    whole = Bench(tiny_tokenizer)(row)
    bench = Bench(tiny_tokenizer, max_length=whole.samples[0].length, overflow=overflow)
    assert plain(bench(row)) == plain(whole)


@pytest.mark.parametrize(("max_length", "kept"), [(5, [[1, 12, 13, 20, 21]]), (4, [[1, 13, 20, 21]]), (3, [])])
def test_a_cut_from_the_left_keeps_bos_and_needs_a_token_of_the_prompt(max_length, kept):
    outcome = Outcome()
    sample = Sample(np.array([1, 11, 12, 13, 20, 21], np.int32), [(4, 6, 1.0)])
    add_within_limit(sample, max_length, "left", outcome, bos_id=1)
    assert [piece.ids.tolist() for piece in outcome.samples] == kept
    assert [reason for reason, _ in outcome.dropped] == ([] if kept else ["too_long"])


def test_a_segment_of_joined_documents_has_the_line_of_the_document_that_it_starts_in():
    documents = [
        Sample(np.arange(length, dtype=np.int32), [(1, length, 1.0)], "file", line)
        for line, length in enumerate([5, 3, 4], start=1)
    ]
    assert [segment.line for segment in concatenate(documents, 4)] == [1, 1, 3]
