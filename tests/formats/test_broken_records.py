"""Whatever is done to a record, it is kept, skipped or rejected, and what is kept is well formed."""

import copy
import random

import orjson
import pytest

from raysft.errors import Reject
from raysft.formats.entries import parse_split
from raysft.formats.registry import FORMATS
from raysft.reading.excerpts import Excerpt
from raysft.reading.forest import cut_forest
from raysft.reading.spellings import Spellings
from raysft.reading.splits import make_split
from raysft.recipe.load import load_recipe
from raysft.types import Chat, Document

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
PARTS = [
    {"type": "reasoning", "value": "r"},
    {"type": "text", "text": "t"},
    {"type": "tool_call", "value": '{"name": "f"}'},
]
TURNS = [
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "r"}, "q"]},
    {"role": "assistant", "content": PARTS, "tool_calls": [CALL], "weight": 1},
    {"role": "tool", "content": [{"type": "text", "text": "r"}], "tool_call_id": "1"},
    {"role": "assistant", "content": "a"},
]
PAIR = [{"from": "human", "value": "q", "label": "x:1"}, {"from": "gpt", "value": "a", "label": "x:2"}]
LEAF = {"text": "a", "role": "assistant", "lang": "en", "rank": 0, "deleted": False, "labels": {"humor": {"value": 1}}}
ROOT = {"text": "q", "role": "prompter", "labels": {"name": ["humor"], "value": [0.5]}, "replies": [LEAF, LEAF]}
SEEDS = {
    "messages": {"messages": TURNS, "tools": [{"name": "f", "parameters": {}}], "only_last": False, "system": "s"},
    "sharegpt": {"conversations": PAIR, "mask": "User", "type": "VALUE_TO_TEXT", "chat_template_kwargs": {"a": 1}},
    "openassistant": {"message_tree_id": "t", "prompt": ROOT},
    "openassistant-table": {"message_id": "m", "parent_id": None, **LEAF},
    "alpaca": {"instruction": "q", "input": "i", "output": "a", "history": [["q", "a"]], "label": True},
    "prompt-completion": {"prompt": TURNS[:3], "completion": TURNS[3:]},
    "completion": {"prompt": "q", "completion": "a"},
    "tokens": {"prompt": [1, 2], "completion": [3]},
    "preference": {"prompt": "q", "chosen": PAIR, "rejected": "Human: q\n\nAssistant: b", "input": {"messages": PAIR}},
    "text": {"text": "t"},
    "verdict": {"text": "t", "reward": 0.5, "I-sample": 1, "I-all": 4, "other": 2},
    "open-llama": {
        "dataset": "sharegpt_90K",
        "conversations": PAIR,
        "instruction": "Human: q Assistant:",
        "output": "a",
    },
}
JUNK = [
    None,
    True,
    0,
    -1,
    1e308,
    2**63,
    "",
    " ",
    "x",
    "[",
    "[1]",
    '{"',
    "{}",
    "nan",
    "assistant",
    "function_call",
    "tool",
]
JUNK += [[], [None], [[]], ["x"], [{}], [1], {}, {"x": []}, {"type": {}}, {"name": ["x"]}, "belle_multiturn_chat_0.8M"]


def broken(seed, draw):
    top = [orjson.loads(orjson.dumps(seed))]
    for _ in range(draw.randint(1, 3)):
        slots, pending = [], [top]
        while pending:
            holder = pending.pop()
            for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
                slots.append((holder, key))
                pending += [holder[key]] if isinstance(holder[key], dict | list) else []
        holder, key = draw.choice(slots)
        if holder is not top and draw.random() < 0.25:
            del holder[key]
        elif draw.random() < 0.15:
            holder[key] = orjson.dumps(holder[key]).decode()
        else:
            holder[key] = copy.deepcopy(draw.choice(JUNK))
    return top[0]


def check(record):
    if isinstance(record, Reject):
        assert record.reason.isidentifier() and record.detail.encode()
    elif isinstance(record, Chat):
        assert [one.parent for one in record.messages].count(-1) == 1
        for at, one in enumerate(record.messages):
            assert one.parent < at and one.role in ("system", "user", "assistant", "tool")
            assert isinstance(one.content, str) and isinstance(one.reasoning, str | None) and (one.weight or 0) >= 0
            assert all(isinstance(call["function"]["arguments"], dict) for call in one.tool_calls or ())
    elif isinstance(record, Document):
        assert record.passages and all(isinstance(span.text, str) for one in record.passages for span in one.spans)
    else:
        assert all(type(token) is int for token in record.prompt + record.completion)


OPTIONS = [
    {},
    {"chat_template": "steerlm"},
    {"preset": "open-llama", "openassistant": {"languages": ["en"], "max_rank": 0}},
]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("named", [False, True])
def test_a_broken_record_is_kept_skipped_or_rejected(name, named, count=500):
    draw = random.Random(name)
    for options in OPTIONS:
        recipe = load_recipe(sources=["a"], format=name if named else None, **options)
        excerpts = [Excerpt("a", "lines", orjson.dumps(broken(SEEDS[name], draw)), line) for line in range(count)]
        if name == "openassistant-table":
            excerpts = [
                tree
                for excerpt in excerpts[:200]
                for tree, _ in cut_forest([excerpt], Spellings({}), 99, recipe.limits)
            ]
        found = list(parse_split(make_split(0, excerpts, 0), recipe.sources[0], recipe))
        assert [entry.line for entry in found] == list(range(len(excerpts)))
        for entry in found:
            check(entry.record)
        assert any(isinstance(entry.record, Reject) for entry in found)


def test_the_fast_path_of_plain_chats_agrees_with_parsing_each_record_alone():
    draw, recipe = random.Random(1), load_recipe(sources=["a"], format="messages")
    plain = {"id": 1, "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}
    rows = [plain, plain | {"label": False}, plain | {"system": "s"}, *(broken(plain, draw) for _ in range(300))]
    lines = list(map(orjson.dumps, rows))
    together = [Excerpt("a", "lines", b"\n".join(lines), 0)]
    alone = [Excerpt("a", "lines", data, line) for line, data in enumerate(lines)]
    first, second = (
        parse_split(make_split(0, excerpts, 0), recipe.sources[0], recipe) for excerpts in (together, alone)
    )
    assert list(map(repr, first)) == list(map(repr, second))
