"""No answer without its context, no bad answer, and no template twice."""

import json
import re
from pathlib import Path

import pytest

from raysft.errors import RaysftError
from tests.accounting.decoded import answers, decoded, lines, texts
from tests.support import CHATML, chat, stock_template, write_jsonl

ORDINARY = [chat(f"plain {index}", "fine") for index in range(9)]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]


def reasons(store):
    return [reject["reason"] for reject in store.rejects()]


@pytest.mark.parametrize("layout", ["flat", "tree"])
def test_every_window_has_the_system_prompt_the_first_request_and_the_exchange_before(prepared, layout):
    record = chat(*(text for index in range(40) for text in (f"ask {index}.", f"tell {index}.")))
    write_jsonl(Path("a.jsonl"), [record])
    samples = decoded(prepared("a.jsonl", system="Be brief.", max_length=128, layout=layout))
    told = [(whole, int(re.search(r"\d+", target)[0])) for _, whole, trained in samples for target in trained]
    assert len(samples) > 5 and sorted(index for _, index in told) == list(range(40))
    for whole, index in told:
        assert all(
            text in whole for text in ("Be brief.", "ask 0.", f"ask {max(0, index - 1)}.", f"tell {max(0, index - 1)}.")
        )


def test_a_turn_whose_context_does_not_fit_is_too_long(prepared):
    write_jsonl(Path("a.jsonl"), [chat("first", "one", "long " * 60, "two", "And why?", "three"), *ORDINARY])
    store = prepared("a.jsonl")
    assert set(answers(store)) == {"one", "fine"} and set(reasons(store)) == {"too_long"}


def test_a_shortened_group_keeps_the_first_request_and_the_last_exchange(prepared):
    history = chat(*(text for index in range(30) for text in (f"ask {index}.", f"tell {index}.")), "last?")["messages"]
    write_jsonl(Path("a.jsonl"), [{"prompt": history, "chosen": "yes", "rejected": "no"}])
    both = texts(prepared("a.jsonl", objective="preference", max_length=160))
    assert len(both) == 2 and all(text in whole for whole in both for text in ("ask 0.", "ask 29.", "tell 29."))


def test_an_answer_about_tools_that_the_template_drops_is_left_out_unless_allowed(prepared):
    write_jsonl(Path("a.jsonl"), [chat("Book a flight.", "I can only tell the tide.", tools=TOOLS), *ORDINARY])
    store = prepared("a.jsonl")
    assert set(answers(store)) == {"fine"} and reasons(store) == ["tools_dropped"]
    assert 1 in lines(prepared("a.jsonl", allow=["tools_dropped"]))
    assert 1 in lines(prepared("a.jsonl", chat_template=stock_template("qwen2_5"), max_length=1024))


def test_a_system_prompt_that_the_template_drops_is_a_harm(prepared):
    Path("deaf.jinja").write_text(CHATML.replace("for m in messages", "for m in messages if m.role != 'system'"))
    write_jsonl(Path("a.jsonl"), [chat("Hello?", "Arr!", system="Be a pirate."), *ORDINARY])
    store = prepared("a.jsonl", chat_template="deaf.jinja")
    assert set(answers(store)) == {"fine"} and reasons(store) == ["system_dropped"]


@pytest.mark.parametrize(
    "key, bad, good", [("reward", 0, 1), *((key, False, True) for key in ("success", "resolved", "correct"))]
)
def test_an_answer_that_the_data_calls_bad_is_left_out(prepared, key, bad, good):
    write_jsonl(
        Path("a.jsonl"),
        [chat(f"q{index}", "wrong" if index else "right", **{key: bad if index else good}) for index in range(9)],
    )
    assert answers(prepared("a.jsonl", allow=["bad_rating"])) == ["right"]
    assert len(answers(prepared("a.jsonl", allow=["undesirable"]))) == 9


def test_graded_scores_are_all_trained_with_a_note_whose_where_works(raysft, prepared, tiny_tokenizer):
    write_jsonl(Path("a.jsonl"), [chat(f"q{index}", "a", score=index / 2) for index in range(1, 10)])
    done = raysft("prepare", "a.jsonl", "--model", tiny_tokenizer, "--out", "first")
    where = re.search(r'grades 9 answers from 0.5 to 4.5.*--where "(.*?)"', " ".join((done.out + done.err).split()))[1]
    assert "9 = 9 kept" in done.out.replace(" read", "") and lines(prepared("a.jsonl", where=where)) == [5, 6, 7, 8, 9]


def test_a_reply_that_reviewers_marked_as_spam_is_left_out(prepared):
    replies = [
        {"role": "assistant", "text": text, "review_result": passed, "labels": {"spam": {"value": spam, "count": 3}}}
        for text, passed, spam in [("Buy pills", False, 1.0), ("At six", True, 0.0)]
    ]
    write_jsonl(
        Path("a.jsonl"), [{"message_tree_id": "t", "prompt": {"role": "prompter", "text": "When?", "replies": replies}}]
    )
    assert answers(prepared("a.jsonl")) == ["At six"]
    assert answers(prepared("a.jsonl", allow=["spam"])) == ["At six", "Buy pills"]


def test_the_export_of_a_preference_store_trains_only_its_best_answers(raysft, prepared):
    write_jsonl(Path("a.jsonl"), [{"prompt": f"q{index}", "chosen": "good", "rejected": "poor"} for index in range(3)])
    prepared("a.jsonl", objective="preference")
    assert raysft("export", "store", "--to", "out.jsonl").status == 0
    assert answers(prepared("out.jsonl", out="again")) == ["good"] * 3


def test_text_in_the_model_s_own_template_gives_the_sample_of_its_messages(prepared):
    write_jsonl(Path("chat.jsonl"), [chat("When?", "At six.", "Why?", "The tide.")])
    [(wanted, text, _)] = decoded(prepared("chat.jsonl"))
    write_jsonl(Path("text.jsonl"), [{"text": text}])
    [sample] = prepared("text.jsonl", out="second").samples()
    assert sample.targets == wanted.targets and sample.ids.tolist() == wanted.ids[: wanted.targets[-1][1]].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "<s>[INST] When? [/INST] At six. </s>",
        "<start_of_turn>user\nWhen?<end_of_turn>\n<start_of_turn>model\nAt six.<end_of_turn>\n",
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nWhen?<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nAt six.<|eot_id|>",
    ],
)
def test_text_in_another_template_is_read_back_into_messages(prepared, text):
    write_jsonl(Path("chat.jsonl"), [chat("When?", "At six.")])
    write_jsonl(Path("text.jsonl"), [{"text": text}])
    read_back, wanted = (decoded(prepared(f"{name}.jsonl", out=name)) for name in ("text", "chat"))
    assert [sample[1:] for sample in read_back] == [sample[1:] for sample in wanted]


def gemma_text(answer):
    turns = [("developer", "Be brief."), ("user", "When?"), ("model", answer)]
    return {"text": "".join(f"<start_of_turn>{role}\n{text}<end_of_turn>\n" for role, text in turns)}


def test_a_rendered_developer_turn_is_the_system_prompt(prepared):
    write_jsonl(Path("chat.jsonl"), [chat("When?", "At six.") | {"system": "Be brief."}])
    write_jsonl(Path("text.jsonl"), [gemma_text("At six.")])
    read_back, wanted = (decoded(prepared(f"{name}.jsonl", out=name)) for name in ("text", "chat"))
    assert [sample[1:] for sample in read_back] == [sample[1:] for sample in wanted]


def test_a_result_within_a_rendered_answer_is_not_trained_as_the_answer(prepared):
    call = "<start_function_call>call:tide{}<end_function_call>"
    result = "<start_function_response>response:tide{hour:6}<end_function_response>"
    write_jsonl(Path("a.jsonl"), [gemma_text(f"{call}{result}At six.")])
    with pytest.raises(RaysftError, match="rendered already"):
        prepared("a.jsonl")


def test_rendered_text_that_cannot_be_read_back_is_refused(prepared):
    Path("a.jsonl").write_text(json.dumps({"text": "<|im_start|>narrator\nOnce<|im_end|>\n<|im_start|>oracle\nupon"}))
    with pytest.raises(RaysftError, match="rendered already"):
        prepared("a.jsonl")


@pytest.mark.parametrize("reason", ["length", "MAX_TOKENS"])
def test_an_answer_that_its_own_row_calls_cut_off_is_not_trained(prepared, reason):
    inner = chat("q", "The Ama", "r", "b")
    inner["messages"][1]["finish_reason"] = reason
    rows = [
        {"prompt": "q", "completion": "The Ama", "finish_reason": reason},
        chat("q", "a", "r", "The Ama", finish_reason=reason),
        inner,
        chat("q", "c", finish_reason="stop"),
        chat("q", "d", stop_reason="user_left"),
    ]
    store = prepared(write_jsonl(Path("a.jsonl"), rows), max_lost=1)
    assert answers(store) == ["a", "b", "c", "d"]
    assert [reject["reason"] for reject in store.rejects()] == ["cut_off"] * 3
    assert answers(prepared("a.jsonl", ignore_keys=["finish_reason"])).count("The Ama") == 3
