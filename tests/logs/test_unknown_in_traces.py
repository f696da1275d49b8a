"""An unknown event, part or key at a random place in a log is in the sample, or is named and stops the later turns."""

import json
import random

import pytest

from tests.logs import test_atif as atif
from tests.logs import test_chatgpt as chatgpt
from tests.logs import test_openhands as openhands
from tests.logs import test_spans as spans
from tests.reading.entries import entries
from tests.support import write_jsonl

TEXT = "The code word is heron."
NAME = "novelty"
LAST = "The last answer."
PART = {"type": "text", "text": "Q"}
MESSAGES = [
    spans.parts("user", "Q"),
    spans.parts("assistant", {"type": "tool_call", "id": "x", "name": "sh", "arguments": {}}),
    spans.parts("tool", {"type": "tool_call_response", "id": "x", "response": "out"}),
    spans.CALLING,
    spans.RESULT,
]
LOGS = {
    "openhands": [*openhands.TRAJECTORY[1:], openhands.action(7, "agent", "message", content=LAST)],
    "openhands-sdk": [*openhands.SDK[:2], *openhands.SDK[3:], openhands.sdk_message("a", None, "assistant", LAST)],
    "chatgpt": [
        chatgpt.chain(("user", "Q", {"metadata": {}}), chatgpt.CALL, ("tool", "R"), ("assistant", LAST)),
    ],
    "atif": [
        atif.trajectory(atif.step("user", [PART]), atif.step("agent", "", "x", ["out"]), atif.step("agent", LAST)),
    ],
    "spans": [{"messages": MESSAGES}],
    "langfuse": [{"messages": MESSAGES}],
}
NOT_FOR_THE_MODEL = ("arguments", "tool_call_metadata", "author", "tools")
"""A call's arguments are the model's own. The others describe a response, a speaker or a tool."""


def holders_in(value, key=None):
    """Yield each object and list within a value, with the key that it stands under."""
    if key in NOT_FOR_THE_MODEL:
        return
    if isinstance(value, dict):
        yield key, value
        for inner_key, inner in value.items():
            yield from holders_in(inner, inner_key)
    elif isinstance(value, list):
        yield key, value
        for element in value:
            yield from holders_in(element, f"{key}[]")


def add_unknown(name, rows, draw):
    """Add an event or a part to a list, or a key to an object."""
    additions = {
        None: {"kind" if name == "openhands-sdk" else "observation": NAME, "source": "user", "content": TEXT},
        "steps": {"source": NAME, "message": TEXT},
        **{key: {"type": NAME, "content_type": NAME, "text": TEXT} for key in ("content", "parts", "message")},
    }
    if not name.startswith("openhands"):
        del additions[None]
    places = [(key, holder) for key, holder in holders_in(rows) if isinstance(holder, dict) or key in additions]
    if name in ("spans", "chatgpt"):  # these objects stand for a list of messages
        places = [(key, holder) for key, holder in places if key != "mapping" and (key, name) != ("None[]", "spans")]
    key, holder = draw.choice(places)
    if isinstance(holder, dict):
        holder[NAME] = TEXT
    else:
        holder.insert(draw.randrange(len(holder)), additions[key])


def as_logged(name, rows):
    if name == "spans":
        return [spans.span(rows[0]["messages"], spans.parts("assistant", LAST))]
    if name == "langfuse":
        return [spans.generation(rows[0], LAST)]
    return rows


def trains_the_last_answer(record):
    return any(message.content == LAST and message.weight != 0 for message in getattr(record, "messages", ()))


@pytest.mark.parametrize("name", LOGS)
def test_no_turn_is_trained_without_an_unknown_text_before_it(tmp_path, name):
    draw = random.Random(name)
    logs = [json.loads(json.dumps(LOGS[name])) for _ in range(120)]
    for rows in logs:
        add_unknown(name, rows, draw)
    file = write_jsonl(tmp_path / "a.jsonl", [{"rows": as_logged(name, rows)} for rows in logs])
    read = entries(file)
    assert [entry.line for entry in read] == list(range(1, len(logs) + 1))
    for entry, rows in zip(read, logs, strict=True):
        if trains_the_last_answer(entry.record):
            assert TEXT in repr(entry.record.messages), rows
        else:
            refusal = str(getattr(entry.record, "left_out", entry.record))
            assert "context_not_logged" in refusal and f"`{NAME}`" in refusal, rows
    assert all(trains_the_last_answer(entry.record) for entry in entries(file, ignore_keys=[NAME]))
