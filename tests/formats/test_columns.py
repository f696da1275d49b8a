"""The parser of columns against `parse_record`: the same records, hashes and counts, whatever is done to a row."""

import random

import pyarrow as pa
import pytest

from raysft.curation.identity import chat_hashes, record_hash
from raysft.curation.steps import steps_of
from raysft.formats.columns.chats import NO_CHATS
from raysft.formats.columns.reader import ColumnReader
from raysft.formats.entries import parse_batches
from raysft.formats.load_recipe import load_recipe
from raysft.formats.seen import Seen
from raysft.formats.sessions.logs import LOG_KEYS
from raysft.ragged import flags_of
from raysft.reading.decode import to_json
from raysft.reading.excerpts import Excerpt
from raysft.reading.spellings import RECORD_KEYS, SCORE_KEYS
from raysft.reading.splits import make_split
from raysft.types import Entry
from tests.formats.seeds import CALL, SCHEMA
from tests.formats.test_broken_records import JUNK, broken
from tests.samples.building import say
from tests.support import chat

ASK = say("user", "q")
GOOD = say("assistant", "a")
BAD = say("assistant", "b")
CALLS = [
    say("assistant", "", tool_calls=[CALL]),
    say("tool", "r", tool_call_id="1", name="f"),
    say("assistant", None, tool_calls=[CALL, CALL | {"id": "2"}], reasoning_content="hm"),
    say("tool", "r", tool_call_id="1"),
    say("tool", "s", tool_call_id="2"),
]
NO_IDS = [
    say("assistant", "", tool_calls=[{"name": "f", "arguments": {"a": 1.50}}, {"name": "g", "arguments": {}}]),
    say("tool", "r", name="f"),
    say("tool", "s", name="g"),
]
CALL_TURNS = [("human", "q"), ("function_call", '{"name": "f", "arguments": {}}'), ("observation", "r"), ("gpt", "a")]
TOOL = {"name": "f", "parameters": SCHEMA}
STRICT_TOOL = {"name": "f", "parameters": SCHEMA | {"required": ["a"]}}
ROWS = {
    "messages": chat("q", "a", "r", "b", id=7, source="a set", prompt="q"),
    "with details": {"messages": [ASK | {"name": "N", "mood": "glad"}, GOOD | {"weight": 0.5, "reasoning": "hm"}]},
    "sharegpt": {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "system": "s"},
    "calls": {"messages": [ASK, *CALLS, GOOD], "tools": [{"type": "function", "function": TOOL}]},
    "calls with no ids": {"messages": [ASK, *NO_IDS, GOOD], "tools": to_json([TOOL, {"name": "g"}]).decode()},
    "calls in ShareGPT": {"conversations": [{"from": role, "value": text} for role, text in CALL_TURNS], "tools": "[]"},
    "required arguments": {"messages": [ASK, *NO_IDS, GOOD], "tools": [STRICT_TOOL, {"name": "g"}]},
    "reasoning between tags": chat("q", "<think>\nhm\n</think>\n\na", "r", "It writes `<think>`.", tools=[TOOL]),
    "with an EOS": {"prompt": "q", "completion": "a <|endoftext|>"},
    "alpaca": {"instruction": "q", "input": "i", "output": "a", "text": "q i a", "score": 4},
    "question": {"Question": "q", "solution": "a", "answer": "4", "system_prompt": "s"},
    "completion": {"prompt": "q", "completion": "a"},
    "completion of messages": {"prompt": [ASK, BAD, ASK], "completion": [GOOD]},
    "pair of chats": {"prompt": "q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]}
    | {"score_chosen": 2, "score_rejected": 1.5},
    "pair of texts": {"system": "s", "question": "q", "chosen": "a", "rejected": "b"},
    "pair after a prompt": {"prompt": "q", "chosen": "a", "rejected": "b"},
    "pair of messages": {"prompt": [ASK, BAD, ASK], "chosen": [GOOD], "rejected": [BAD], "id": "x"},
}
KEYS = [
    *RECORD_KEYS,
    *SCORE_KEYS,
    *sorted(LOG_KEYS),
    *["A", "B", "id", "result", "refusal", "data", "reject", "response_a", "response_b", "winner", "Messages"],
    *["parent_id", "objects", "notes", "finish_reason", "finish_reason"],
    *["chosen_score", "rejected_score", "use_for_loss", "tool_use_id", "model", 'quo"te', "responses", "scores"],
]
TEXTS = ["q", "a", "q a", "<image>", "a</s>", "<|im_start|>user\nq", "\n\nHuman: q\n\nAssistant: a", '[{"role": "user"']
TEXTS += ["<think>\nhm", "[THINK]hm", "a\n<think>\nhm", '<tool_call>{"name": "h", "arguments": {}}</tool_call>']
TEXTS += ["a long text " * 20, "a.png", "q ->", "a END", "<image1>", "length"]
VALUES = [*JUNK[:-1], *TEXTS, [ASK], [GOOD], GOOD, {"stop_reason": "end_turn"}, False, 1, "user", "system"]
OPTIONS = [
    {},
    {"ignore_keys": ["id", "system", "weight", "label", "history", "mood", "tools"]},
    {"field_names": {"source": "system", "mood": "weight"}, "role_names": {"user": "assistant", "x": "user"}},
    {"dynamic_chunk_fn_call": False, "limits": {"depth": 3}},
]


def changed(row, draw):
    """With a key more, at the top or in a message; with its messages shuffled; or broken."""
    row = draw.choice([row] * 3 + [broken(row, draw)])
    way = draw.random()
    if not isinstance(row, dict):
        return row
    lists = [key for key, value in row.items() if value and isinstance(value, list) and isinstance(value[0], dict)]
    if way < 0.4 or not lists:
        return row | {draw.choice([*row, *draw.sample(KEYS, 6)]): draw.choice(VALUES)}
    key = draw.choice(lists)
    if way < 0.5:
        return row | {key: draw.choices(row[key], k=draw.randint(1, 6))}
    index = draw.randrange(len(row[key]))
    message = row[key][index] if isinstance(row[key][index], dict) else {}
    # A copy of a side that differs from it by a null is a copy to the typed decoder, and metadata to the other.
    values = [value for value in VALUES if value is not None or not {"chosen", "messages"} <= row.keys()]
    message = message | {draw.choice([*message, *draw.sample(KEYS, 3)]): draw.choice(values)}
    return row | {key: [*row[key][:index], message, *row[key][index + 1 :]]}


def parsed(excerpt, recipe):
    """All that parsing gives, and how many of the records were in columns."""
    seen = Seen()
    batches = list(parse_batches(make_split(0, [excerpt], 0), recipe.sources[0], recipe, seen=seen))
    described = []
    for batch in batches:
        if len(batch.chats):
            assert chat_hashes(batch.chats) == list(map(record_hash, batch.chats.chats()))
        for entry in batch.all_entries():
            holders = [entry.record, *getattr(entry.record, "messages", ())]
            described.append((repr(entry), [getattr(holder, "unread", None) for holder in holders]))
    return (described, +seen.keys, seen.formats), sum(len(batch.chats) for batch in batches)


def assert_agree(excerpt, recipe, monkeypatch):
    fast, taken = parsed(excerpt, recipe)
    with monkeypatch.context() as patch:
        patch.setattr(ColumnReader, "read", lambda self, rows: (NO_CHATS, flags_of([False] * len(rows))))
        patch.setattr("raysft.formats.chat.calls.tools._is_usual_call", lambda call: False)
        patch.setattr("raysft.formats.chat.calls.tools._is_usual_tool", lambda tool: False)
        slow, _ = parsed(excerpt, recipe)
    assert fast == slow, excerpt.data
    return taken


def lines_of(rows):
    return Excerpt("a", "lines", b"\n".join(map(to_json, rows)), 1)


def objectives_of(name):
    return ["sft", "preference", "binary"] if "pair" in name else ["sft"]


@pytest.mark.parametrize("name", ROWS)
def test_a_usual_row_is_read_in_columns_from_json_and_from_arrow(name, monkeypatch):
    batch = pa.RecordBatch.from_pylist([ROWS[name]] * 3)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    for objective in objectives_of(name):
        recipe = load_recipe(sources=["a"], objective=objective)
        assert assert_agree(lines_of([ROWS[name]] * 3), recipe, monkeypatch) == 3
        assert assert_agree(Excerpt("a", "arrow", sink.getvalue().to_pybytes(), 1), recipe, monkeypatch) == 3


@pytest.mark.parametrize("name", ROWS)
def test_whatever_is_done_to_a_row_both_parsers_agree(name, monkeypatch, rounds=250):
    draw = random.Random(name)
    taken = 0
    recipes = [
        load_recipe(sources=["a"], objective=objective, **options)
        for objective in objectives_of(name)
        for options in [*OPTIONS, {}, {}]
    ]
    for _ in range(rounds):
        odd = changed(ROWS[name], draw)
        rows = [odd, changed(odd, draw), *[ROWS[name]] * 3, changed(ROWS[name], draw)]
        taken += assert_agree(lines_of(draw.sample(rows, len(rows))), draw.choice(recipes), monkeypatch)
    assert taken > rounds


@pytest.mark.parametrize("options", [{}, {"allow": ["unclosed_reasoning", "undeclared_tool", "missing_argument"]}])
@pytest.mark.parametrize(
    "harmful",
    [
        [say("assistant", " <think>hm"), ASK],
        [say("assistant", "[THINK]hm"), ASK],
        [say("assistant", '<tool_call>{"name": "h", "arguments": {}}</tool_call>'), ASK],
        [say("assistant", "", tool_calls=[{"name": "h", "arguments": {"a": 1}}]), say("tool", "r")],
        [say("assistant", "", tool_calls=[{"name": "f", "arguments": {"b": 1}}]), say("tool", "r")],
    ],
)
def test_a_harmful_answer_is_left_to_the_parser_of_one_row(harmful, options, monkeypatch):
    sound = {"messages": [ASK, *NO_IDS, GOOD], "tools": [STRICT_TOOL, {"name": "g"}]}
    rows = [sound, sound | {"messages": [ASK, *harmful, GOOD]}, sound]
    assert assert_agree(lines_of(rows), load_recipe(sources=["a"], **options), monkeypatch) == 2


@pytest.mark.parametrize("depth", [300, 900, 1500])
def test_a_row_whose_metadata_nests_deep_does_not_take_its_batch_with_it(depth):
    deep = to_json(chat("q", "a", more=0)).replace(b"0", b"[" * depth + b"]" * depth)
    excerpt = Excerpt("a", "lines", b"\n".join([to_json(chat("q", "a", more=1)), deep]), 1)
    batches = parse_batches(make_split(0, [excerpt], 0), load_recipe(sources=["a"]).sources[0], load_recipe())
    first, second = (entry.record for batch in batches for entry in batch.all_entries())
    assert first.unread == {"more": 1} and getattr(second, "reason", "too_deep") == "too_deep"


def test_rows_with_new_keys_are_read_in_columns_once_those_have_been_seen(monkeypatch):
    rows = [chat(f"q{index}", "a", **({f"key{index // 300}": index} if index % 2 else {})) for index in range(1500)]
    assert assert_agree(lines_of(rows), load_recipe(sources=["a"]), monkeypatch) > 900


@pytest.mark.parametrize("name", ROWS)
def test_a_system_prompt_is_added_to_columns_as_it_is_to_objects(name):
    bare = {key: value for key, value in ROWS[name].items() if not key.startswith("system")}
    rows = [bare, bare | {"system": "their own"}, bare]
    for objective in objectives_of(name):
        recipe = load_recipe(sources=["a"], objective=objective)
        (step,) = steps_of(recipe.sources[0].model_copy(update={"system": "Be brief."}), recipe)
        (batch,) = parse_batches(make_split(0, [lines_of(rows)], 0), recipe.sources[0], recipe)
        fast = step.on_columns(batch.chats).chats()
        slow = step.apply([Entry("a", 1, record) for record in batch.chats.chats()])
        assert [record.messages[0].content for record in fast] == ["Be brief.", "their own", "Be brief."]
        assert fast == slow
        assert [[message.unread for message in chat.messages] for chat in fast] == [
            [message.unread for message in chat.messages] for chat in slow
        ]
        assert chat_hashes(step.on_columns(batch.chats)) == list(map(record_hash, slow))


@pytest.mark.parametrize("format_name", ["messages", "sharegpt"])
@pytest.mark.parametrize("key", ["messages", "interactions", "conversations", "conversation"])
def test_both_parsers_find_the_messages_of_a_named_format_under_the_same_keys(format_name, key, monkeypatch):
    recipe = load_recipe(sources=["a"], format=format_name)
    assert assert_agree(lines_of([{key: [ASK, GOOD]}]), recipe, monkeypatch) == 1
