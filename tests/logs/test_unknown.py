"""Text that a log's reader does not know is named, and no later answer is trained without it."""

import copy
import random

import pytest

from raysft.errors import Reject
from tests.logs import test_claude_code as claude
from tests.logs import test_codex as codex
from tests.logs import test_pi as pi
from tests.logs.paths import paths
from tests.reading.entries import entries
from tests.support import write_jsonl

NAME = "recalled"
TEXT = "The launch is on 3 May."


def text(words):
    return [{"type": "text", "text": words}]


CLAUDE_CODE = [
    claude.entry("0", None, "user", text("Q")),
    claude.attached("1", "0", "edited_text_file", filename="f", snippet="a line"),
    claude.entry("2", "1", "assistant", [{"type": "thinking", "thinking": "T"}], "m1"),
    claude.entry("3", "2", "assistant", text("answer-1"), "m1"),
    claude.entry("4", "3", "assistant", claude.use("x"), "m1"),
    claude.entry("5", "4", "user", [{"type": "tool_result", "tool_use_id": "x", "content": text("out")}]),
    claude.entry("6", "5", "assistant", text("answer-2"), "m2"),
    claude.entry("7", "6", "user", text("R")),
    claude.entry("8", "7", "assistant", text("answer-3"), "m3"),
]
CODEX = [
    codex.META,
    codex.says("user", "Q"),
    codex.THOUGHT,
    codex.says("assistant", "answer-1"),
    codex.call("x"),
    codex.item("function_call_output", call_id="x", output=[{"type": "input_text", "text": "out"}]),
    codex.says("assistant", "answer-2"),
    codex.says("user", "R"),
    codex.says("assistant", "answer-3"),
]
PI = pi.linked(
    pi.says("user", "Q"),
    {"type": "custom_message", "content": text("M")},
    pi.says("assistant", text("answer-1") + pi.calls("x")["message"]["content"]),
    pi.result("x"),
    pi.says("assistant", "answer-2"),
    pi.ran(),
    pi.says("assistant", "answer-3"),
)
NEW_EVENTS = {
    "claude-code": [
        {"type": NAME, "note": TEXT},
        {"type": NAME, "note": TEXT, "uuid": "new", "sessionId": "s"},
        {"type": "system", "subtype": NAME, "content": TEXT, "uuid": "new", "sessionId": "s"},
        {"type": "attachment", "attachment": {"type": NAME, "note": TEXT}, "uuid": "new", "sessionId": "s"},
    ],
    "codex": [{"type": NAME, "payload": {"note": TEXT}}, codex.item(NAME, note=TEXT), codex.event(NAME, note=TEXT)],
    "pi": [{"type": NAME, "note": TEXT, "id": "new"}, pi.says(NAME, TEXT) | {"id": "new"}],
}
LOGS = {"claude-code": CLAUDE_CODE, "codex": CODEX, "pi": PI}
LINKS = {"uuid": "parentUuid", "id": "parentId"}
PAYLOADS = ("input", "arguments", "details")
"""These hold a tool's own JSON, which may have any key."""


def places_in(value):
    """Return the objects and the lists of parts within an entry."""
    if not isinstance(value, dict | list):
        return []
    inner = value if isinstance(value, list) else [value[key] for key in value if key not in PAYLOADS]
    return [value, *(place for child in inner for place in places_in(child))]


def with_unknown_text(name, draw):
    """Return a log with the text at some place, and the first row that comes with it or after it."""
    rows = copy.deepcopy(LOGS[name])
    index = draw.randrange(1, len(rows))
    if draw.random() < 0.3:
        event = dict(draw.choice(NEW_EVENTS[name]))
        for key, parent_key in LINKS.items():
            if key in event:
                event[parent_key] = rows[index][parent_key]
                rows[index][parent_key] = event[key]
        rows.insert(index, event)
        return rows, index
    index = draw.randrange(len(rows))
    place = draw.choice(places_in(rows[index]))
    if isinstance(place, list):
        place.insert(draw.randint(0, len(place)), {"type": NAME, "note": TEXT})
    else:
        place[NAME] = draw.choice([TEXT, [TEXT], {"note": TEXT}])
    return rows, index


@pytest.mark.parametrize("name", LOGS)
def test_unknown_text_is_named_and_ends_the_training(tmp_path, name):
    draw = random.Random(name)
    logs = [with_unknown_text(name, draw) for _ in range(300)]
    file = write_jsonl(tmp_path / "a.jsonl", [{"rows": rows} for rows, _ in logs])
    for entry, (rows, index) in zip(entries(file), logs, strict=True):
        if isinstance(entry.record, Reject):
            trained = []
            reason = entry.record.reason
            detail = entry.record.detail
        else:
            answers = [message for message in entry.record.messages if message.role == "assistant"]
            trained = [message.content for message in answers if message.weight != 0]
            [(reason, detail)] = entry.record.left_out
        assert reason == "context_not_logged" and f"`{NAME}`" in detail, rows
        assert not any(answer in str(rows[index:]) for answer in trained), rows
        # The first answer takes several rows. The second is lost only to text that comes before it.
        assert "answer-2" in trained or "answer-2" in str(rows[index:]), rows


@pytest.mark.parametrize("name", LOGS)
def test_the_remedy_of_unknown_text_gives_the_whole_session_back(tmp_path, name):
    draw = random.Random(name)
    [whole] = paths(LOGS[name], tmp_path)
    logs = [{"rows": with_unknown_text(name, draw)[0]} for _ in range(50)]
    assert whole.count("*") == 3
    assert paths(logs, tmp_path, ignore_keys=[NAME]) == [whole] * len(logs)
