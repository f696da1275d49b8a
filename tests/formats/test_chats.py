import json

import pytest

from raysft.errors import Skip
from raysft.types import Tokens
from tests.reading.entries import entries, formats, parsed, records, turns
from tests.support import chat, write_jsonl

PAIR = [("user", "Hi"), ("assistant", "Hello")]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": 2}}}


def said(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def reply(**keys):
    return {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", **keys}]}


def trained(record):
    answers = [message for message in record.messages if message.role == "assistant" and message.weight != 0]
    return [message.content for message in answers[-1 if record.only_last else 0 :]]


@pytest.mark.parametrize(
    "row",
    [
        chat("Hi", "Hello"),
        said(*PAIR),
        {"interactions": said(*PAIR, keys=("role", "text"))},
        {"Messages": said(("USER", "Hi"), (" Assistant", "Hello"), keys=("Role", "Content"))},
        {"messages": {"role": ["user", "assistant"], "content": ["Hi", "Hello"]}},
        {"messages": json.dumps(said(*PAIR)), "tools": "", "chosen": None},
        {"conversations": said(("human", "Hi"), ("gpt", "Hello"), keys=("from", "value"))},
        {"conversations": said(("User", "Hi"), ("bard", "Hello"), keys=("from", "value")), "system": ""},
        {"conversations": ["Hi", "Hello"]},
        reply(content=[{"type": "text", "text": "Hel"}, {"type": "text", "value": "lo"}]),
        reply(content="Hello", tool_calls=None, name=None),
        {"instruction": "Hi", "input": "", "output": "Hello", "history": [], "text": "### rendered"},
        {"instruction": "Hi", "response": "Hello</s>"},
        {"instruction": "Hi", "output": "Hello", "prompt": "### Hi ### Hello"},
        {"prompt": "Hi", "completion": "Hello", "question": "its source"},
        {"question": "Hi", "answer": "Hello"},
        {"prompt": "Hi", "completion": "Hello<|endoftext|>\n"},
        {"prompt": said(PAIR[0]), "completion": said(PAIR[1])},
        {"prompt": said(PAIR[0]), "completion": "Hello"},
        {"text": "Hi", "role": "prompter", "replies": [{"text": "Hello", "role": "assistant"}]},
    ],
)
def test_every_spelling_of_a_chat_is_the_same_chat(tmp_path, row):
    record = parsed(tmp_path, row)
    assert turns(record) == PAIR
    assert [message.parent for message in record.messages] == [-1, 0]
    assert record.tools is None


def test_a_recipe_maps_other_names_and_the_refusal_says_how(tmp_path):
    row = {"dialog": said(("Customer", "Hi"), ("agent", "Hello"), keys=("who", "said"))}
    fields = {"dialog": "messages", "who": "role", "said": "content"}
    assert "field_names" in parsed(tmp_path, row).detail
    assert "role_names: {Customer: user}" in parsed(tmp_path, row, field_names=fields).detail
    assert (
        turns(parsed(tmp_path, row, field_names=fields, role_names={"customer": "user", "agent": "assistant"})) == PAIR
    )


def test_a_mapped_name_wins_over_the_key_that_is_there(tmp_path):
    row = {"prompt": "Hi", "completion": "draft", "edited": "Hello"}
    assert turns(parsed(tmp_path, row, field_names={"edited": "completion"})) == PAIR


@pytest.mark.parametrize(
    "row",
    [
        reply(tool_calls=[{"type": "function", "function": {"name": "add", "arguments": '{"b": 1, "a": 2}'}}]),
        reply(content=None, function_call={"name": "add", "arguments": '{"b": 1, "a": 2}'}),
        reply(content=[{"type": "tool_call", "value": json.dumps(CALL["function"])}]),
        reply(content=[{"type": "tool_use", "name": "add", "input": {"b": 1, "a": 2}}]),
        {
            "conversations": said(
                ("human", "Hi"), ("function_call", json.dumps(CALL["function"])), keys=("from", "value")
            )
        },
    ],
)
def test_every_spelling_of_a_call_is_parsed_once_and_keeps_its_key_order(tmp_path, row):
    message = parsed(tmp_path, row).messages[1]
    assert (message.role, message.content, json.dumps(message.tool_calls)) == ("assistant", "", json.dumps([CALL]))


def test_parallel_calls_results_and_schemas_are_kept(tmp_path):
    call = json.dumps(CALL["function"])
    pairs = ("human", "Hi"), ("gpt", "On it."), ("function_call", f"[{call}, {call}]"), ("observation", {"sum": "三"})
    record = parsed(tmp_path, {"conversations": said(*pairs, keys=("from", "value")), "tools": '[{"name": "add"}]'})
    assert turns(record) == [("user", "Hi"), ("assistant", "On it."), ("tool", '{"sum": "三"}')]
    assert record.messages[1].tool_calls == [CALL, CALL]
    assert record.tools == [{"type": "function", "function": {"name": "add"}}]


def test_a_legacy_function_result_is_a_tool_message(tmp_path):
    row = {"messages": [{"role": "function", "name": "add", "content": "3"}], "functions": [{"name": "add"}]}
    (message,) = parsed(tmp_path, row).messages
    assert (message.role, message.extra) == ("tool", {"name": "add"})


@pytest.mark.parametrize(
    "row",
    [
        reply(content="Hello", reasoning_content="Hm."),
        reply(content="Hello", thinking="Hm."),
        reply(content=[{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Hello"}]),
    ],
)
def test_reasoning_is_kept_apart_from_content(tmp_path, row):
    message = parsed(tmp_path, row).messages[1]
    assert (message.content, message.reasoning) == ("Hello", "Hm.")


@pytest.mark.parametrize(
    ("keys", "weight"), [({}, None), ({"weight": 0}, 0), ({"loss_weight": 0.5}, 0.5), ({"loss": False}, 0)]
)
def test_a_message_keeps_its_weight(tmp_path, keys, weight):
    assert parsed(tmp_path, reply(content="Hello", **keys)).messages[1].weight == weight


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (reply(content=[{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {}}]), "unsupported_media"),
        (reply(content=[{"type": "input_audio", "input_audio": {}}]), "unsupported_media"),
        (chat(["Is ", {"type": "image"}, " a cat?"], "Yes."), "missing_image"),
        (reply(content=[{"type": "hologram"}]), "unknown_part"),
        (reply(content="a", weight=-1), "wrong_type"),
        (reply(content=None), "missing_field"),
        (reply(tool_calls=[{"function": {"arguments": "{}"}}]), "invalid_tool_call"),
        (chat("a", "b", tools=[{"description": "nameless"}]), "invalid_tool"),
        ({"messages": said(("asistant", "a"))}, "unknown_role"),
        ({"messages": []}, "no_messages"),
        ({"prompt": [1, 2], "completion": [3, "4"]}, "wrong_type"),
        ({"title": "a"}, "unknown_format"),
    ],
)
def test_a_malformed_record_is_rejected_by_name(tmp_path, row, reason):
    refusal = parsed(tmp_path, row)
    assert (refusal.reason, isinstance(refusal, Skip)) == (reason, False)


def test_alpaca_keeps_input_system_and_history(tmp_path):
    row = {"instruction": "Add", "input": "1 1", "output": 2, "system": "Be brief", "history": [["Hi", "Hello"]]}
    record = parsed(tmp_path, row)
    assert turns(record) == [("system", "Be brief"), *PAIR, ("user", "Add\n\n1 1"), ("assistant", "2")]
    assert [message.parent for message in record.messages] == [-1, 0, 1, 2, 3]


def test_closing_html_is_not_taken_for_eos(tmp_path):
    assert trained(parsed(tmp_path, {"prompt": "Strike it", "completion": "<s>it</s>"})) == ["<s>it</s>"]


@pytest.mark.parametrize("size", [None, 64])
def test_a_record_that_lacks_a_field_does_not_fall_back_on_its_rendered_text(tmp_path, size):
    whole = {"instruction": "Hi", "output": "Hello", "text": "Hi Hello"}
    path = write_jsonl(tmp_path / "a.jsonl", [whole, whole, whole | {"output": None}, chat("Hi", "Hello")])
    first, _, lacking, other = records(path, split_bytes=size)
    assert (lacking, other) == ("missing_field", first)
    assert formats(path, split_bytes=size) == {"alpaca"}
    assert records(path, format="text")[0].prompt == "Hi Hello"


def test_token_ids_are_detected(tmp_path):
    assert parsed(tmp_path, {"prompt": [5, 6], "completion": [7, 8]}) == Tokens([5, 6], [7, 8])
    assert parsed(tmp_path, {"prompt_ids": [5], "completion_ids": [7]}) == Tokens([5], [7])


GOOD, BAD = (chat("Hi", "Hello", "Why?", answer)["messages"] for answer in ("good", "bad"))
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant:"


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": GOOD, "rejected": BAD},
        {"prompt": "Hi", "chosen": GOOD, "rejected": BAD, "messages": BAD},
        {"prompt": GOOD[:3], "chosen": GOOD[3:], "rejected": BAD[3:]},
        {"prompt": GOOD[:3], "chosen": GOOD, "rejected": BAD},
        {"messages": BAD, "chosen": "good", "rejected": "bad"},
        {
            "conversations": GOOD[:3],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {"instruction": "Why?", "history": [["Hi", "Hello"]], "output": "bad", "chosen": "good", "rejected": "bad"},
        {"chosen": TRANSCRIPT + " good", "rejected": TRANSCRIPT + " bad"},
        {"prompt": TRANSCRIPT, "chosen": "good", "rejected": "bad"},
        {"input": {"messages": GOOD[:3]}, "preferred_output": GOOD[3:], "non_preferred_output": BAD[3:]},
        {"messages": GOOD, "label": True},
        {"prompt": GOOD[:3], "completion": GOOD[3:], "label": True},
    ],
)
def test_preference_data_trains_the_chosen_answer_alone(tmp_path, row):
    record = parsed(tmp_path, row)
    assert [content for _, content in turns(record)] == ["Hi", "Hello", "Why?", "good"]
    assert trained(record) == ["good"]


@pytest.mark.parametrize(
    "rating", [{"label": False}, {"label": "FALSE"}, {"Label": 0}, {"kto_tag": False}, {"chosen": False}]
)
@pytest.mark.parametrize("row", [{"messages": BAD}, {"prompt": "Hi", "completion": "bad"}])
def test_an_undesirable_answer_is_skipped_even_under_a_format_flag(tmp_path, row, rating):
    for name in (None, "messages" if "messages" in row else "completion"):
        refusal = parsed(tmp_path, row | rating, format=name)
        assert (type(refusal), refusal.reason) == (Skip, "undesirable")


def test_an_answer_that_is_both_chosen_and_rejected_is_not_trained(tmp_path):
    assert parsed(tmp_path, {"prompt": "Hi", "chosen": "same", "rejected": "same"}).reason == "no_preference"


def test_a_chat_of_5000_turns_is_read_and_one_past_the_limit_is_not(tmp_path):
    assert len(parsed(tmp_path, chat(*["a"] * 5000)).messages) == 5000
    assert parsed(tmp_path, chat(*["a"] * 20_001)).reason == "too_deep"


REAL = {
    "c4_demo.jsonl": ("text", 300, 0),
    "codegen-instruct.json": ("alpaca", 4535, 0),
    "drone_training.jsonl": ("messages", 103, 0),
    "dummy_conversation.json": ("sharegpt", 500, 0),
    "en_100_tree.jsonl": ("openassistant", 100, 0),
    "glaive_toolcall_en_demo.json": ("sharegpt", 300, 0),
    "kto_en_demo.json": ("messages", 300, 150),
    "nemo_dummy-sft.jsonl": ("sharegpt", 30, 0),
    "oaast_sft_zh.json": ("alpaca", 689, 0),
    "oasst1_en_validation.jsonl": ("openassistant-table", 191, 3),
    "oasst1_en_validation.trees.jsonl": ("openassistant", 188, 0),
    "reason_tool_use_demo_50.jsonl": ("messages", 50, 0),
    "t0_dream_baseline.jsonl": ("prompt-completion", 200, 0),
    "toy_chat_fine_tuning.jsonl": ("messages", 5, 0),
    "v1_sft_demo.jsonl": ("messages", 500, 0),
    "zava_tooluse_valid.jsonl": ("messages", 55, 0),
}


@pytest.mark.parametrize("name", REAL)
def test_real_files_need_no_format_flag(shared, name):
    parsed = entries(shared / "data" / name)
    refused = sum(isinstance(entry.record, Exception) for entry in parsed)
    assert (*formats(shared / "data" / name), len(parsed), refused) == REAL[name]
