"""No damage to a log gives an internal error, or loses a record from the account."""

import random

import pytest

from tests.formats.test_broken_records import broken, check
from tests.logs.test_chatgpt import export
from tests.logs.test_claude_code import BOUNDARY, OPENING, SUMMARY, entry, result, use
from tests.logs.test_codex import NEXT, ROLLOUT, compacted, event
from tests.logs.test_openhands import CLOSING, FORGETS, SDK, TRAJECTORY, action
from tests.logs.test_pi import SESSION
from tests.logs.test_requests import request
from tests.logs.test_spans import parts, span
from tests.logs.test_unknown import CLAUDE_CODE, CODEX
from tests.reading.entries import entries
from tests.support import chat, write_jsonl

LOGS = {
    "claude-code": [
        *OPENING,
        entry("a2", "a1", "assistant", use("x"), "m"),
        entry("r", "a2", "user", result("x")),
        BOUNDARY | {"compactMetadata": {"preservedMessages": {"uuids": ["u1"]}}},
        SUMMARY,
    ],
    "codex": [*ROLLOUT, event("thread_rolled_back", num_turns=1), compacted("S", NEXT[0]), *NEXT],
    "pi": SESSION,
    "claude-code-in-full": CLAUDE_CODE,
    "codex-in-full": CODEX,
    "openhands": [*TRAJECTORY[:4], action(6, "agent", "condensation", summary="S", **FORGETS), CLOSING],
    "openhands-sdk": SDK,
    "chatgpt": [
        export(("u", "root", "user", "Q"), ("c", "u", "assistant", "{}", {"recipient": "f"}), ("o", "c", "tool", "R"))
    ],
    "spans": [{"resourceSpans": [{"scopeSpans": [{"spans": [span([parts("user", "Q")], parts("assistant", "A"))]}]}]}],
    "langfuse": [
        {"observations": [{"type": "GENERATION", "input": chat("Q"), "output": {"role": "assistant", "content": "A"}}]}
    ],
    "message-rows": [
        {"id": index + 1, "parent_id": index or None, "turn": index, **message}
        for index, message in enumerate(chat("Q", "A")["messages"])
    ],
    "requests": [request("Q", "A"), request("Q", "A", "R", "B")],
}


@pytest.mark.parametrize("name", LOGS)
def test_a_damaged_log_is_kept_skipped_or_rejected(tmp_path, name):
    draw = random.Random(name)
    rows = [{"rows": broken(LOGS[name], draw)} for _ in range(200)]
    parsed_entries = entries(write_jsonl(tmp_path / "a.jsonl", rows))
    assert {parsed.line for parsed in parsed_entries} == set(range(1, len(rows) + 1))
    for parsed in parsed_entries:
        check(parsed.record)
