"""OpenHands' trajectories and its SDK's events."""

import json
from pathlib import Path

import pytest

from tests.logs.paths import paths, paths_in
from tests.reading.entries import entries
from tests.support import write_jsonl


def action(number, source, kind, calls=(), **args):
    """`calls` has a letter for each call of the response. The first is that of this action."""
    row = {"id": number, "source": source, "message": "A line for the screen", "action": kind, "args": args}
    if not calls:
        return row
    listed = [
        {"id": call, "type": "function", "function": {"name": "sh", "arguments": {"cmd": call}}}
        for call in sorted(calls)
    ]
    response = {"choices": [{"message": {"role": "assistant", "content": "T", "tool_calls": listed}}]}
    return row | {"tool_call_metadata": {"tool_call_id": calls[0], "model_response": response}}


def observation(number, kind, content, call=None):
    row = {"id": number, "source": "agent", "message": "A line", "observation": kind, "content": content, "extras": {}}
    if call:
        row["tool_call_metadata"] = {"tool_call_id": call}
    return row


TRAJECTORY = [
    observation(0, "agent_state_changed", ""),
    action(1, "user", "message", content="Q"),
    action(2, "agent", "run", "xy"),
    observation(3, "run", "out-x", "x"),
    action(4, "agent", "run", "yx"),
    observation(5, "run", "out-y", "y"),
]
FORGETS = {"forgotten_events_start_id": 2, "forgotten_events_end_id": 5}
CLOSING = action(7, "agent", "message", content="A")
SDK = [
    {"kind": "SystemPromptEvent", "source": "agent", "id": "0", "system_prompt": {"text": "I"}, "tools": []},
    {"kind": "MessageEvent", "source": "user", "id": "1", "llm_message": {"role": "user", "content": [{"text": "Q"}]}},
    {"kind": "ConversationStateUpdateEvent", "source": "environment", "id": "2", "value": "running"},
    {
        "kind": "ActionEvent",
        "source": "agent",
        "id": "3",
        "reasoning_content": "T",
        "tool_call": {"id": "x", "name": "sh", "arguments": '{"cmd": "x"}'},
    },
    {
        "kind": "ObservationEvent",
        "source": "environment",
        "id": "4",
        "tool_call_id": "x",
        "observation": {"content": [{"type": "text", "text": "out"}]},
    },
]


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ([*TRAJECTORY, CLOSING], ["Q T+sh(x)+sh(y)* out-x out-y A*"]),
        ([{"instance_id": "i", "history": [*TRAJECTORY, CLOSING]}], ["Q T+sh(x)+sh(y)* out-x out-y A*"]),
        ([{"resolved": False, "history": [*TRAJECTORY, CLOSING]}], ["undesirable"]),
        (
            [*TRAJECTORY, action(6, "agent", "condensation", summary="S", **FORGETS), CLOSING],
            ["Q T+sh(x)+sh(y)* out-x out-y", "Q S A*"],
        ),
        (
            [*TRAJECTORY, action(6, "agent", "condensation", summary_offset=1, **FORGETS), CLOSING],
            ["Q T+sh(x)+sh(y)* out-x out-y", "context_not_logged"],
        ),
        (
            [*TRAJECTORY, action(6, "agent", "condensation", summary=None, **FORGETS), CLOSING],
            ["Q T+sh(x)+sh(y)* out-x out-y", "Q A*"],
        ),
        (SDK, ["I Q ~T+sh(x)* out"]),
    ],
)
def test_openhands(tmp_path, rows, wanted):
    assert paths(rows, tmp_path) == wanted


def test_a_folder_with_a_file_for_each_event_is_one_session(tmp_path):
    for index, row in enumerate(SDK):
        write_jsonl(tmp_path / f"events/event-{index:05}-x.json", [row])
    [session] = entries(tmp_path)
    assert [message.role for message in session.record.messages] == ["system", "user", "assistant", "tool"]


def sdk(kind, number, parent=None, **fields):
    return {"kind": kind, "source": "environment", "id": number, "parent_id": parent, **fields}


def sdk_message(number, parent, role, text, **fields):
    message = {"role": role, "content": [{"type": "text", "text": text}]}
    return sdk("MessageEvent", number, parent, llm_message=message, **fields)


def sdk_call(number, call_id, **fields):
    return sdk("ActionEvent", number, tool_call={"id": call_id, "name": "sh", "arguments": {"cmd": call_id}}, **fields)


ASKED = sdk_message("q", None, "user", "Q")
ANSWERED = sdk_message("a", None, "assistant", "A")
RULE = [{"type": "text", "text": "rule"}]
COMMAND = {"exit_code": 2, "working_dir": "/w", "prefix": "<", "suffix": ">", "hostname": "box"}
COMMAND_AS_SHOWN = "<out>\n[Current working directory: /w]\n[Command finished with exit code 2]"
SESSIONS = {
    "a branch": (
        [ASKED, ANSWERED, sdk("ConversationStateUpdateEvent", "s", "a"), sdk_message("b", "q", "assistant", "B")],
        ["Q A*", "Q B*"],
    ),
    "a new root": ([ASKED, ANSWERED, sdk_message("p", "__root__", "user", "P"), ANSWERED], ["Q A*", "P A*"]),
    "a parent that is logged later": (
        [sdk_message("a", "q", "assistant", "A"), ASKED | {"parent_id": "__root__"}],
        ["Q A*"],
    ),
    "a lost parent": ([sdk_message("q", "gone", "user", "Q"), ANSWERED], ["context_not_logged"]),
    "a circle": ([ASKED | {"parent_id": "a"}, ANSWERED], ["cycle"]),
    "a condensation on one branch": (
        [
            ASKED,
            ANSWERED,
            sdk("Condensation", "c", forgotten_event_ids=["a"], summary="S", summary_offset=1),
            sdk_message("b", None, "assistant", "B"),
            sdk_message("r", "a", "user", "R"),
            sdk_message("d", None, "assistant", "D"),
        ],
        ["Q A* R D*", "Q\nS B*"],
    ),
    "extended content": ([ASKED | {"extended_content": RULE}, ANSWERED], ["Q\nrule A*"]),
    "a hook": ([ASKED, sdk("HookExecutionEvent", "h", stdout="All is well."), ANSWERED], ["Q A*"]),
    "calls of one response": (
        [ASKED, sdk_call("1", "x", llm_response_id="r"), sdk_call("2", "y", llm_response_id="r")],
        ["Q sh(x)+sh(y)*"],
    ),
    "another agent's tool": ([ASKED, sdk("ACPToolCallEvent", "t", tool_call_id="x"), ANSWERED], ["context_not_logged"]),
    "a delegate": (
        [
            action(1, "user", "message", content="Q"),
            action(2, "agent", "delegate", "x"),
            action(3, "user", "message", content="task"),
            action(4, "agent", "message", content="done"),
            observation(5, "delegate", "", "x") | {"extras": {"outputs": {"content": "report"}}},
            CLOSING,
        ],
        ["task done*", "Q T+sh(x)* report A*"],
    ),
    "a hidden command": (
        [TRAJECTORY[1], action(2, "user", "run", command="git diff", hidden=True), CLOSING],
        ["Q A*"],
    ),
    "a recall": (
        [
            TRAJECTORY[1],
            observation(2, "recall", "Added context") | {"extras": {"date": "May", "conversation_instructions": "I"}},
            CLOSING,
        ],
        [
            "Q <RUNTIME_INFORMATION>\ndate: May\n</RUNTIME_INFORMATION>\n"
            "<CONVERSATION_INSTRUCTIONS>\nI\n</CONVERSATION_INSTRUCTIONS> A*"
        ],
    ),
}


@pytest.mark.parametrize("name", SESSIONS)
def test_each_answer_has_the_context_that_the_model_had(tmp_path, name):
    rows, wanted = SESSIONS[name]
    assert paths(rows, tmp_path) == wanted


@pytest.mark.parametrize(
    ("kind", "fields", "shown"),
    [
        (
            "ObservationEvent",
            {"observation": {"kind": "TerminalObservation", "content": "out", "metadata": COMMAND}},
            COMMAND_AS_SHOWN,
        ),
        (
            "ObservationEvent",
            {"observation": {"kind": "MyObservation", "content": "out"}, "extended_content": RULE},
            "out\nrule",
        ),
        (
            "ObservationEvent",
            {"observation": {"kind": "GrepObservation", "content": "out", "pattern": "a b", "is_error": True}},
            "[An error occurred during execution.]\n\nout",
        ),
        ("UserRejectObservation", {"rejection_reason": "No."}, "Action rejected: No."),
        ("AgentErrorEvent", {"error": "No such tool."}, "No such tool."),
    ],
)
def test_a_result_is_worded_as_the_sdk_words_it(tmp_path, kind, fields, shown):
    rows = [ASKED, sdk_call("1", "x"), sdk(kind, "2", tool_call_id="x", **fields), ANSWERED]
    assert paths(rows, tmp_path) == [f"Q sh(x)* {shown} A*"]


def test_a_tool_that_words_its_own_result_is_a_gap(tmp_path):
    result = sdk("ObservationEvent", "2", tool_call_id="x", observation={"kind": "CountObservation", "count": 5})
    assert paths([ASKED, sdk_call("1", "x"), result, ANSWERED], tmp_path) == ["Q sh(x)*", "context_not_logged"]


def test_an_image_of_the_sdks_is_kept(tmp_path):
    message = {"role": "user", "content": [{"type": "image", "image_urls": ["a.png", "b.png"]}]}
    [session] = entries(write_jsonl(tmp_path / "a.jsonl", [ASKED | {"llm_message": message}, ANSWERED]))
    assert list(session.record.images.values()) == ["a.png", "b.png"]


@pytest.mark.parametrize(
    ("kind", "extras", "shown"),
    [
        ("run", {"metadata": COMMAND, "command": "ls -l"}, COMMAND_AS_SHOWN),
        ("run", {"exit_code": 0}, "out\n[Command finished with exit code 0]"),
        ("error", {}, "out\n[Error occurred in processing last action]"),
    ],
)
def test_a_result_in_a_trajectory_is_worded_as_the_model_got_it(tmp_path, kind, extras, shown):
    result = observation(3, kind, "out", "x") | {"extras": extras}
    rows = [TRAJECTORY[1], action(2, "agent", "run", "x"), result, CLOSING]
    assert paths(rows, tmp_path) == [f"Q T+sh(x)* {shown} A*"]


def test_a_response_that_was_cut_off_is_context(tmp_path):
    call = action(2, "agent", "run", "x")
    call["tool_call_metadata"]["model_response"]["choices"][0]["finish_reason"] = "length"
    assert paths([TRAJECTORY[1], call, TRAJECTORY[3], CLOSING], tmp_path) == ["Q T+sh(x) out-x A*"]


def sdk_text_message(role: str, text: str) -> dict:
    return {"kind": "MessageEvent", "source": "user", "id": text, "llm_message": {"role": role, "content": text}}


TWO_EXCHANGES = [SDK[0], *map(sdk_text_message, ["user", "assistant", "user", "user", "assistant"], "QARSB")]


@pytest.mark.parametrize("text", [None, "", '{"kind": "Mess'])
def test_no_answer_is_trained_after_an_events_file_that_is_lost(tmp_path: Path, text: str | None) -> None:
    for number, row in enumerate(TWO_EXCHANGES):
        (tmp_path / f"event-{number:05}-x.json").write_text(json.dumps(row))
    assert paths_in(tmp_path) == ["I Q A* R\nS B*"]
    lost = tmp_path / "event-00003-x.json"
    lost.unlink()
    if text is not None:
        lost.write_text(text)
    assert paths_in(tmp_path)[:2] == ["I Q A*", "context_not_logged"]


def test_two_sessions_in_one_file_are_not_joined(tmp_path: Path) -> None:
    assert paths([*TWO_EXCHANGES[:3], SDK[0], *TWO_EXCHANGES[4:]], tmp_path) == ["I Q A*", "I S B*"]
    rows = [
        action(0, "user", "message", content="Q"),
        action(1, "agent", "message", content="A"),
        action(0, "user", "message", content="R"),
        action(1, "agent", "message", content="B"),
    ]
    assert paths(rows, tmp_path) == ["Q A*", "R B*"]
