"""The empty think block that a server supplies when thinking is off is context, on every path."""

from pathlib import Path

import pytest

from tests.accounting.conftest import prepared, prepared_once, raysft  # noqa: F401
from tests.accounting.decoded import decoded
from tests.samples.building import TOOLS, calls, plain, say
from tests.samples.conformance import bench_of, long_chat, opens_with_empty_thought
from tests.support import CHATML, chat, stock_template, write_jsonl

EMPTY = "<think>\n\n</think>\n\n"
END = "<|im_end|>"
SWITCHED = [
    *("qwen3", "qwen3_training", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6_training", "glm4moe", "glm4_7", "glm5_1"),
    *("glm5_2", "deepseekv3_v5", "deepseekv4_1_flash", "laguna", "laguna_v4", "nemotron_3_nano", "gemma4_v10_training"),
]


def stock(name, **keys):
    return bench_of(Path(stock_template(name)).read_text(), **keys)


@pytest.mark.parametrize("name", SWITCHED)
def test_an_answer_that_does_not_reason_is_trained_from_its_first_word(name):
    bench = stock(name)
    answers = ["Nile."] if "gemma" in name else ["Nile.", EMPTY + "Nile.", "<think></think>Nile."]
    for answer in answers:
        for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            row = chat("A river?", answer, **variables)
            outcome = bench(row)
            [(_, target)] = bench.turns(outcome)
            assert target.lstrip().startswith("Nile."), (answer, variables)
            assert "outside_marks" not in outcome.notes
            assert plain(outcome) == plain(bench(row, slow=True))


def test_the_context_is_the_prompt_of_a_server_with_thinking_off():
    for name in ("qwen3", "qwen3_5_think", "nemotron_3_nano", "deepseekv4_1_flash_1017", "glm4_7"):
        bench = stock(name)
        outcome = bench(chat("q", "a"))
        [(context, target)] = bench.turns(outcome)
        [(served, same_target)] = bench.turns(bench(chat("q", "a", enable_thinking=False)))
        assert target == same_target and not outcome.notes
        assert context.replace("<think>", "").endswith(served.replace("<think>", "").partition("q")[2][-20:])


def test_reasoning_is_trained_with_its_tags_and_a_call_without_the_empty_block():
    bench = stock("qwen3")
    assert bench.targets(chat("q", "<think>\nhm\n</think>\n\na")) == [f"<think>\nhm\n</think>\n\na{END}"]
    [target] = bench.targets({"messages": [say("user", "q"), calls("Oslo")], "tools": TOOLS})
    assert target.startswith("<tool_call>")


@pytest.mark.parametrize(("name", "opening"), [("qwen3_thinking_2507", "\n</think>\n\na"), ("glm5_3", "</think>a")])
def test_a_block_that_no_server_closes_is_trained(name, opening):
    [target] = stock(name).targets(chat("q", "a"))
    assert target.startswith(opening)


@pytest.mark.parametrize("switch", ["quick", "reasoning_level == 'skip'"])
def test_the_switch_and_the_tags_are_found_whatever_their_names(switch):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}<|aside|>musing\n{{ m.reasoning_content or '' }}<|spoken|>{% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if " + switch + " %}<|aside|>musing\n<|spoken|>{% endif %}{% endif %}"
    )
    bench = bench_of(source)
    assert bench.targets(chat("q", "a")) == [f"a{END}"]
    reasoned = {"messages": [say("user", "q"), say("assistant", "a", reasoning_content="hm")]}
    assert bench.targets(reasoned) == [f"<|aside|>musing\nhm<|spoken|>a{END}"]


def test_under_a_template_that_knows_no_reasoning_the_block_is_the_data_s_text():
    assert bench_of(CHATML).targets(chat("q", EMPTY + "a")) == [f"{EMPTY}a{END}"]


def test_an_answer_that_is_only_the_block_is_empty():
    outcome = stock("qwen3")(chat("q", EMPTY, "r", "b"))
    assert [reason for reason, _ in outcome.dropped] == ["empty_turn"]


def test_a_message_that_is_trained_in_part_may_open_with_the_block():
    parts = [{"type": "text", "text": EMPTY + "Kept."}, {"type": "text", "text": " Not this.", "weight": 0}]
    assert stock("qwen3").targets(chat("q", parts)) == ["Kept."]


def test_text_in_the_model_s_own_template_keeps_the_block_as_context():
    text = f"<|im_start|>user\nq{END}\n<|im_start|>assistant\n{EMPTY}a{END}\n"
    assert stock("qwen3").targets({"text": text}) == [f"a{END}"]


@pytest.mark.parametrize("layout", ["flat", "tree"])
def test_columns_and_windows_keep_the_block_as_context(prepared, layout):  # noqa: F811
    rows = [chat(f"Question {number}?", (EMPTY if number % 2 else "") + f"Reply {number}.") for number in range(40)] + [
        long_chat(False)
    ]
    path = write_jsonl(Path("a.jsonl"), rows)
    store = prepared(str(path), chat_template=stock_template("qwen3"), layout=layout, max_length=300)
    targets = [target for _, _, trained in decoded(store) for target in trained]
    assert len(targets) == 58 and not any(map(opens_with_empty_thought, targets))
    assert sum(target.startswith("<think>\nThought") for target in targets) == 6
    notes = store.manifest.statistics["total"]["notes"]
    assert "windowed" in notes and "audit_failed" not in notes


def test_both_sides_of_a_pair_keep_the_block_as_context(prepared):  # noqa: F811
    rows = [{"prompt": f"q{number}", "chosen": "<think>\nhm\n</think>\n\na", "rejected": "b"} for number in range(3)]
    rows += [{"prompt": "r", "chosen": EMPTY + "c", "rejected": "b"}]
    path = write_jsonl(Path("a.jsonl"), rows)
    store = prepared(str(path), chat_template=stock_template("qwen3"), objective="preference", max_length=300)
    targets = {target.removesuffix(END) for _, _, trained in decoded(store) for target in trained}
    assert targets == {"<think>\nhm\n</think>\n\na", "b", "c"}


def test_an_empty_answer_whose_reasoning_is_white_space_is_empty(prepared):  # noqa: F811
    rows = [
        {"messages": [say("user", f"q{number}"), say("assistant", "a" if number % 2 else "", reasoning_content="\n")]}
        for number in range(40)
    ]
    store = prepared(str(write_jsonl(Path("a.jsonl"), rows)), chat_template=stock_template("qwen3"), max_lost=1)
    assert [trained for _, _, trained in decoded(store)] == [[f"a{END}"]] * 20
