"""pi's sessions."""

from pathlib import Path

import pytest

from tests.logs.paths import paths, paths_in
from tests.reading.entries import entries
from tests.support import write_jsonl

HEADER = {"type": "session", "version": 3, "id": "s", "cwd": "/my work"}


def says(role, text, **keys):
    content = [{"type": "text", "text": text}] if isinstance(text, str) else text
    return {"type": "message", "message": {"role": role, "content": content, **keys}}


def calls(name, **keys):
    return says("assistant", [{"type": "toolCall", "id": name, "name": "sh", "arguments": {"cmd": name}}], **keys)


def result(name):
    return says("toolResult", f"out-{name}", toolCallId=name, toolName="sh", details={"diff": "not for the model"})


def ran(**keys):
    return {"type": "message", "message": {"role": "bashExecution", "command": "ls", "output": "a", **keys}}


def linked(*rows):
    """A session whose entries have the ids "1", "2" and so on. Each follows the last, unless it names a parent."""
    ids = [None, *map(str, range(1, len(rows) + 1))]
    return [HEADER, *({"id": ids[index + 1], "parentId": ids[index]} | row for index, row in enumerate(rows))]


def summary(opening, text):
    return f"{opening}:\n\n<summary>\n{text}\n</summary>"


OPENING = [says("user", "Q"), says("assistant", "A", stopReason="stop")]
NEXT = [says("user", "R"), says("assistant", "B", stopReason="stop")]
LAST = [says("user", "P"), says("assistant", "C", stopReason="stop")]
COMPACTED = summary("The conversation history before this point was compacted into the following summary", "S")
CAME_BACK = summary("The following is a summary of a branch that this conversation came back from", "S")
TOOL = {"name": "sh", "description": "Runs.", "parameters": {"type": "object"}}
SESSION = linked(
    says("system", "I", sections={"cwd": "W"}, toolsAdded=[TOOL]),
    *OPENING,
    ran(),
    calls("x"),
    result("x"),
    {"type": "context_edit", "targetId": "6", "replacement": {"content": "short"}},
    {"type": "compaction", "summary": "S", "firstKeptEntryId": "4"},
    *NEXT,
)


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ([calls("x", stopReason="toolUse"), result("x")], "Q sh(x)* out-x"),
        ([calls("x", stopReason="toolUse")], "Q sh(x)* No result provided"),
        ([says("assistant", [{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "A"}])], "Q ~T+A*"),
        ([says("assistant", [{"type": "thinking", "thinking": "T"}], stopReason="stop")], "Q ~T"),
        ([says("assistant", "A", stopReason="length")], "Q A"),
        ([says("assistant", "A", stopReason="aborted", timestamp=1_790_000_000_000)], "Q"),
        ([says("assistant", "A", stopReason="aborted", timestamp=1_760_000_000_000)], "Q A"),
        ([says("assistant", [], stopReason="error", errorMessage="Too many requests")], "Q"),
        ([ran(exitCode=2)], "Q Ran `ls`\n```\na\n```\n\nCommand exited with code 2"),
        ([ran(excludeFromContext=True)], "Q"),
        ([{"type": "custom_message", "customType": "a note", "content": "M", "display": False}], "Q M"),
        ([says("hookMessage", "M", customType="a note")], "Q M"),
        ([{"type": "custom", "data": "the state of an extension"}, {"type": "model_change", "modelId": "m"}], "Q"),
    ],
)
def test_the_context_is_what_pi_sends(tmp_path, rows, wanted):
    rows = [OPENING[0], *rows, *NEXT]
    assert paths(linked(*rows), tmp_path) == paths([HEADER, *rows], tmp_path) == [f"{wanted} R B*"]


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"type": "label", "parentId": "2"}, ["Q A* R B*", "Q A* P C*"]),
        ({"type": "branch_summary", "parentId": "2", "summary": "S"}, ["Q A* R B*", f"Q A* {CAME_BACK} P C*"]),
        ({"type": "label", "parentId": "gone"}, ["Q A* R B*", "context_not_logged"]),
        ({"type": "compaction", "summary": "S", "firstKeptEntryId": "3"}, ["Q A* R B*", f"{COMPACTED} R B P C*"]),
        ({"type": "compaction", "summary": "S", "firstKeptEntryId": "5"}, ["Q A* R B*", f"{COMPACTED} P C*"]),
        ({"type": "compaction", "summary": "S", "firstKeptEntryId": "gone"}, ["Q A* R B*", "context_not_logged"]),
        ({"type": "context_edit", "targetId": "3", "replacement": {"content": "E"}}, ["Q A* R B*", "Q A* E B P C*"]),
        ({"type": "context_edit", "targetId": "4", "replacement": None}, ["Q A* R B*", "Q A* R P C*"]),
        (says("system", "I"), ["Q A* R B*", "I Q A R B P C*"]),
    ],
)
def test_an_entry_that_changes_the_history(tmp_path, row, wanted):
    assert paths(linked(*OPENING, *NEXT, row, *LAST), tmp_path) == wanted


def test_a_compaction_of_the_first_version_keeps_entries_by_their_place(tmp_path):
    rows = [HEADER, *OPENING, *NEXT, {"type": "compaction", "summary": "S", "firstKeptEntryIndex": 3}, *LAST]
    assert paths(rows, tmp_path) == ["Q A* R B*", f"{COMPACTED} R B P C*"]


def test_system_messages_give_the_prompt_and_the_tools(tmp_path):
    first = says("system", "I", sections={"a": "X", "b": "Y"}, toolsAdded=[TOOL])
    change = says("system", "", sections={"a": None}, toolsAdded=[TOOL | {"name": "web"}], toolsRemoved=[TOOL])
    assert paths(linked(first, *OPENING, change, *NEXT), tmp_path) == ["I\n\nX\n\nY Q A*", "I\n\nY Q A R B*"]
    before, after = entries(tmp_path)
    assert [tool["function"]["name"] for tool in before.record.tools] == ["sh"]
    assert [tool["function"]["name"] for tool in after.record.tools] == ["web"]


def test_a_fork_trains_its_parents_turns_once(tmp_path):
    fork = HEADER | {"id": "t", "parentSession": "/my_work/2026-01-01T00-00-00-000Z_s.jsonl"}
    write_jsonl(tmp_path / "a.jsonl", linked(*OPENING))
    write_jsonl(tmp_path / "b.jsonl", [fork, *linked(*OPENING, *NEXT)[1:]])
    write_jsonl(tmp_path / "c.jsonl", [HEADER | {"id": "u"}, *linked(*LAST)[1:]])
    assert paths_in(tmp_path) == ["Q A* R B*", "P C*"]


def test_the_placeholder_for_encrypted_reasoning_is_not_trained(tmp_path: Path) -> None:
    parts = [{"type": "thinking", "thinking": "[Reasoning redacted]", "redacted": True}, {"type": "text", "text": "A"}]
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": parts}]
    rows = [{"type": "session", "id": "s", "cwd": "/"}, *({"type": "message", "message": turn} for turn in turns)]
    assert paths(rows, tmp_path) == ["Q A*"]
