"""Claude Code's sessions."""

import json
from pathlib import Path

import pytest

from tests.logs.paths import paths, paths_in
from tests.reading.entries import entries
from tests.support import write_jsonl


def entry(uuid, parent, role, content, response=None, **keys):
    message = {"role": role, "content": content, "id": response}
    return {"type": role, "uuid": uuid, "parentUuid": parent, "sessionId": "s", "message": message, **keys}


def use(call):
    return [{"type": "tool_use", "id": call, "name": "sh", "input": {"cmd": call}}]


def result(call):
    return [{"type": "tool_result", "tool_use_id": call, "content": f"out-{call}"}]


def attached(uuid, parent, kind, text=None, **facts):
    row = {"type": "attachment", "uuid": uuid, "parentUuid": parent, "sessionId": "s"}
    row["attachment"] = {"type": kind, **facts}
    if text:
        row["rendered"] = [{"content": text}]
    return row


def stopped(row, reason):
    return row | {"message": row["message"] | {"stop_reason": reason}}


OPENING = [entry("u1", None, "user", "Q"), entry("a1", "u1", "assistant", "A")]
BOUNDARY = {"type": "system", "subtype": "compact_boundary", "uuid": "b", "parentUuid": None, "logicalParentUuid": "a1"}
SUMMARY = entry("s", "b", "user", "S", isCompactSummary=True)


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        pytest.param(
            [
                {"type": "summary", "summary": "A title", "leafUuid": "a9"},
                entry("u1", None, "user", "Q"),
                entry("a1", "u1", "assistant", [{"type": "thinking", "thinking": "T", "signature": "x"}], "m1"),
                entry("a2", "a1", "assistant", use("x"), "m1"),
                entry("a3", "a2", "assistant", use("y"), "m1"),
                entry("r2", "a3", "user", result("y")),
                entry("r1", "a2", "user", result("x")),
                {"type": "system", "subtype": "hook", "content": "Running a hook", "uuid": "h", "parentUuid": "r1"},
                entry("e", "h", "assistant", "API Error: 529", isApiErrorMessage=True),
                entry("a4", "e", "assistant", "A", "m2"),
            ],
            ["Q ~T+sh(x)+sh(y)* out-x out-y A*"],
            id="blocks, parallel calls and status",
        ),
        pytest.param(
            [
                *OPENING,
                entry("user2", "a1", "user", "u2"),
                entry("assistant2", "user2", "assistant", "a2"),
                entry("user3", "a1", "user", "u3"),
                entry("assistant3", "user3", "assistant", "a3"),
            ],
            ["Q A* u2 a2*", "Q A* u3 a3*"],
            id="a rewind",
        ),
        pytest.param(
            [*OPENING, BOUNDARY, SUMMARY, entry("a2", "s", "assistant", "B")], ["Q A*", "S B*"], id="a summary"
        ),
        pytest.param(
            [
                *OPENING,
                BOUNDARY | {"compactMetadata": {"preservedSegment": {"headUuid": "u1", "tailUuid": "a1"}}},
                SUMMARY,
                entry("u2", "s", "user", "R"),
                entry("a2", "u2", "assistant", "B"),
            ],
            ["Q A*", "S Q A R B*"],
            id="turns that a compaction keeps",
        ),
        pytest.param(
            [*OPENING, BOUNDARY, entry("u2", "b", "user", "R"), entry("a2", "u2", "assistant", "B")],
            ["Q A*", "context_not_logged"],
            id="no summary",
        ),
        pytest.param(
            [entry("u", "gone", "user", "R"), entry("a", "u", "assistant", "B")], ["context_not_logged"], id="no start"
        ),
        pytest.param(
            [
                *OPENING,
                *(row | {"sessionId": "t"} for row in OPENING),
                entry("u2", "a1", "user", "R"),
                entry("a2", "u2", "assistant", "B"),
            ],
            ["Q A* R B*"],
            id="resumed",
        ),
        pytest.param(
            [
                OPENING[0],
                entry("a1", "u1", "assistant", use("x")),
                entry("u2", "a1", "user", "R"),
                entry("a2", "u2", "assistant", "B"),
            ],
            ["Q sh(x)*", "no_result"],
            id="killed",
        ),
        pytest.param(
            [
                *OPENING,
                BOUNDARY
                | {"logicalParentUuid": "a2", "compactMetadata": {"preservedMessages": {"uuids": ["u1", "a2"]}}},
                SUMMARY,
                entry("a2", "s", "assistant", "B"),
                entry("u3", "a2", "user", "R"),
                entry("a3", "u3", "assistant", "C"),
            ],
            ["Q A*", "S Q B R C*"],
            id="a kept turn that is logged late",
        ),
        pytest.param([{"type": row["type"], "message": row["message"]} for row in OPENING], ["Q A*"], id="no ids"),
        pytest.param(OPENING[:1], ["status_only"], id="no answer"),
    ],
)
def test_claude_code(tmp_path, rows, wanted):
    assert paths(rows, tmp_path) == wanted


def then(parent):
    return [entry("u9", parent, "user", "R"), entry("a9", "u9", "assistant", "B")]


QUESTION, ANSWER = OPENING
CALL = [entry("a1", "u1", "assistant", use("x"), "m1"), entry("r1", "a1", "user", result("x"))]
INTERRUPTED = "[Request interrupted by user]"
FOR_TOOL = "[Request interrupted by user for tool use]"


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ([ANSWER, entry("i", "a1", "user", INTERRUPTED)], f"A {INTERRUPTED}"),
        ([stopped(ANSWER, "end_turn"), entry("i", "a1", "user", INTERRUPTED)], f"A* {INTERRUPTED}"),
        ([*CALL, entry("i", "r1", "user", INTERRUPTED)], f"sh(x) out-x {INTERRUPTED}"),
        ([*CALL, entry("i", "r1", "user", FOR_TOOL)], f"sh(x)* out-x {FOR_TOOL}"),
        ([ANSWER, entry("e", "a1", "assistant", "API Error", isApiErrorMessage=True)], "A"),
        ([*CALL, entry("e", "r1", "assistant", "API Error", isApiErrorMessage=True)], "sh(x)* out-x"),
        ([ANSWER | {"isAbortedMidStream": True}], "A"),
        ([stopped(ANSWER, "max_tokens")], "A"),
        ([stopped(ANSWER, "refusal")], "A"),
        ([stopped(ANSWER, "tool_use")], "A"),
        ([stopped(ANSWER, None)], "A*"),
        ([entry("a1", "u1", "assistant", [{"type": "thinking", "thinking": "T"}])], "~T"),
        ([ANSWER | {"message": ANSWER["message"] | {"model": "<synthetic>"}}], "A"),
        ([ANSWER, entry("a2", "a1", "assistant", "C", supersedesUuids=["a1"])], "C*"),
    ],
)
def test_only_an_answer_that_the_model_ended_is_trained(tmp_path, rows, wanted):
    assert paths([QUESTION, *rows, *then(rows[-1]["uuid"])], tmp_path) == [f"Q {wanted} R B*"]


@pytest.mark.parametrize(("keys", "wanted"), [({}, "B"), ({"isSidechain": True}, "B*")])
def test_the_one_answer_without_a_stop_reason_was_killed_unless_it_is_a_subagents(tmp_path, keys, wanted):
    request, answer = then("a1")
    rows = [QUESTION, stopped(ANSWER, "end_turn"), request, stopped(answer, None) | keys]
    assert paths(rows, tmp_path) == [f"Q A* R {wanted}"]


def test_a_parent_may_be_logged_after_its_child(tmp_path):
    rows = [QUESTION, *CALL, *then("r1")]
    assert paths(rows[::-1], tmp_path) == ["Q sh(x)* out-x R B*"]


def test_a_reminder_joins_its_request_or_the_last_result(tmp_path):
    rows = [
        attached("t0", None, "hook_success", "H"),
        entry("u1", "t0", "user", "Q"),
        attached("t1", "u1", "a_kind_of_tomorrow", "F"),
        entry("a1", "t1", "assistant", use("x"), "m1"),
        entry("r1", "a1", "user", result("x")),
        attached("t2", "r1", "hook_additional_context", "X"),
        entry("k", "t2", "user", "K", isMeta=True),
        entry("a2", "k", "assistant", use("y"), "m1"),
        entry("r2", "a2", "user", result("y")),
        attached("t3", "r2", "hook_cancelled", command="a hook of the user's"),
        entry("a3", "t3", "assistant", "A", "m2"),
    ]
    assert paths(rows, tmp_path) == ["H\nF\nQ sh(x)+sh(y)* out-x out-y\n\nX K A*"]


@pytest.mark.parametrize(
    ("kind", "facts", "text"),
    [
        ("file", {"filename": "f", "content": {"type": "text", "file": {"content": "a\nb", "startLine": 7}}}, "8\tb"),
        ("edited_text_file", {"filename": "f", "snippet": "a {new} line"}, "a {new} line"),
        ("nested_memory", {"path": "p", "content": {"path": "p", "content": "Be brief."}}, "p:\n\nBe brief."),
        ("hook_success", {"hookEvent": "SessionStart", "content": "On main.", "stdout": "On main."}, "On main."),
        ("task_reminder", {"content": [], "itemCount": 0}, "task tools"),
        ("queued_command", {"prompt": "Stop there.", "commandMode": "prompt"}, "Stop there."),
    ],
)
def test_an_attachment_that_is_not_rendered_gives_its_facts(tmp_path, kind, facts, text):
    [path] = paths([QUESTION, attached("t", "u1", kind, **facts), entry("a1", "t", "assistant", "A")], tmp_path)
    assert text in path and path.endswith(" A*")


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        (attached("t", "u1", "hook_success", hookEvent="PreToolUse", content="All is well."), "Q A*"),
        (attached("t", "u1", "session_context", context={}), "Q A*"),
        (attached("t", "u1", "file", filename="f", content={"type": "pdf"}), "context_not_logged"),
        ({"type": "system", "subtype": "local_command", "content": "L", "uuid": "t", "parentUuid": "u1"}, "Q L A*"),
        ({"type": "system", "subtype": "a_timer", "level": "info", "uuid": "t", "parentUuid": "u1"}, "Q A*"),
    ],
)
def test_what_stands_between_a_request_and_its_answer(tmp_path, row, wanted):
    assert paths([QUESTION, row | {"sessionId": "s"}, entry("a1", "t", "assistant", "A")], tmp_path) == [wanted]


def test_new_ids_and_labels_stop_nothing(tmp_path):
    rows = [{"type": "a-route", "provider": "custom", "sessionId": "s"}, QUESTION | {"turnOrigin": "sdk"}, ANSWER]
    assert paths(rows, tmp_path) == ["Q A*"]


def test_a_long_result_is_the_preview_that_the_model_got(tmp_path):
    change = {"type": "content-replacement", "replacements": [{"toolUseId": "x", "replacement": "P"}]}
    assert paths([QUESTION, *CALL, change, entry("a2", "r1", "assistant", "A")], tmp_path) == ["Q sh(x)* P A*"]


def test_a_snapshot_gives_the_system_prompt_and_the_tools(tmp_path):
    schema = {"description": "Runs.", "input_schema": {"type": "object"}}
    tools = [{"name": "sh", "description": "Runs.", "schema": {"name": "sh", **schema}}]
    rows = [
        QUESTION,
        attached("p1", "u1", "prompt_snapshot", systemPrompt=["I"]),
        entry("a1", "p1", "assistant", "A"),
        attached("p2", "a1", "prompt_snapshot", systemPrompt=["I"], cliPrefix="C", tools=tools),
        attached("d", "p2", "deferred_tools_record", entries=[{"name": "web", "defer_loading": True, **schema}]),
        attached("p3", "d", "prompt_snapshot", systemPrompt=["J"]),
        *then("p3"),
    ]
    assert paths(rows, tmp_path) == ["C\n\nI Q A*", "C\n\nJ Q A R B*"]
    for session in entries(tmp_path):
        assert [tool["function"]["name"] for tool in session.record.tools] == ["sh", "web"]


def test_a_forked_subagent_sees_its_parents_history(tmp_path):
    fork = [entry("c", None, "assistant", use("x"), "m1"), entry("f", "c", "user", result("x")), *then("f")]
    link = {"type": "fork-context-ref", "agentId": "g", "parentSessionId": "s", "parentLastUuid": "u1"}
    write_jsonl(tmp_path / "a.jsonl", [link, *(row | {"agentId": "g"} for row in fork)])
    assert paths_in(tmp_path) == ["context_not_logged"]
    write_jsonl(tmp_path / "b.jsonl", OPENING)
    assert sorted(paths_in(tmp_path)) == ["Q A*", "Q sh(x) out-x R B*"]


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"agentType": "Explore", "description": "Look around", "toolUseId": "x"}, "status_only"),
        ({"agentType": "Explore", "toolUseId": "x", "prompt": "Q", "completion": "A"}, "Q A*"),
    ],
)
def test_the_file_that_describes_a_subagent_is_status(tmp_path, row, wanted):
    assert paths([row], tmp_path) == [wanted]


@pytest.mark.parametrize(
    "sign", [{"type": "progress", "data": {"hookEvent": "Stop"}}, {"type": "system", "subtype": "turn_duration"}]
)
def test_an_answer_without_a_stop_reason_is_whole_if_its_turn_is_seen_to_end(tmp_path: Path, sign: dict) -> None:
    last = [entry("u2", "a1", "user", "R"), stopped(entry("a2", "u2", "assistant", "B"), None)]
    rows = [
        OPENING[0],
        stopped(OPENING[1], "end_turn"),
        *last,
        sign | {"uuid": "e", "parentUuid": "a2", "sessionId": "s"},
    ]
    assert paths(rows, tmp_path) == ["Q A* R B*"]


@pytest.mark.parametrize(("place", "wanted"), [(0, ["Q A* R B*"]), (2, ["Q A*", "orphan"]), (4, ["Q A* R B*"])])
def test_a_stream_breaks_off_at_a_row_that_cannot_be_read(tmp_path: Path, place: int, wanted: list[str]) -> None:
    turns = zip(["user", "assistant"] * 2, "QARB", strict=True)
    lines = [json.dumps({"type": role, "session_id": "s", "message": {"content": text}}) for role, text in turns]
    lines.insert(place, '{"type": "user", "mess')
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert [path for path in paths_in(tmp_path / "a.jsonl") if path != "invalid_json"] == wanted


@pytest.mark.parametrize("keys", [{}, {"instance_id": "i"}])
def test_a_path_without_messages_is_dropped_whatever_stands_beside_the_events(tmp_path: Path, keys: dict) -> None:
    orphan = entry("u", "gone", "user", "R")
    assert paths([{"history": [orphan], **keys}], tmp_path) == ["status_only"]
    assert paths([{"history": [*OPENING, orphan], **keys}], tmp_path) == ["Q A*"]
