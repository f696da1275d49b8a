"""Codex CLI's rollouts."""

import pytest

from tests.accounting.decoded import answers, texts
from tests.groups import prepared
from tests.logs.paths import paths, paths_in
from tests.reading.entries import entries
from tests.support import stock_template, write_jsonl


def item(kind, **payload):
    return {"type": "response_item", "payload": {"type": kind, **payload}}


def says(role, text):
    part_kind = "input_text" if role == "user" else "output_text"
    return item("message", role=role, content=[{"type": part_kind, "text": text}])


def event(kind, **payload):
    return {"type": "event_msg", "payload": {"type": kind, **payload}}


META = {"type": "session_meta", "payload": {"id": "s", "base_instructions": {"text": "I"}}}
ROLLOUT = [META, says("user", "Q"), event("agent_message", message="A"), says("assistant", "A")]
NEXT = [says("user", "R"), says("assistant", "B")]


def meta(thread, **keys):
    return {"type": "session_meta", "payload": META["payload"] | {"id": thread, **keys}}


def call(name):
    return item("function_call", name="sh", arguments=f'{{"cmd": "{name}"}}', call_id=name)


def output(name):
    return item("function_call_output", call_id=name, output=f"out-{name}")


def with_keys(row, **keys):
    return row | {"payload": row["payload"] | keys}


def numbered(rows, first=0):
    return [row | {"ordinal": ordinal} for ordinal, row in enumerate(rows, first)]


def compacted(message, *history):
    return {
        "type": "compacted",
        "payload": {"message": message, "replacement_history": [line["payload"] for line in history]},
    }


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        (
            [
                *ROLLOUT[:2],
                item("reasoning", summary=[{"type": "summary_text", "text": "T"}], encrypted_content="x"),
                item("custom_tool_call", name="patch", input="+ a line", call_id="1"),
                event("token_count"),
                item("custom_tool_call_output", call_id="1", output="done"),
                *ROLLOUT[2:],
            ],
            ["I Q ~T+patch(+ a line)* done A*"],
        ),
        ([*ROLLOUT, compacted("S"), *NEXT], ["I Q A*", "I Q S R B*"]),
        ([*ROLLOUT, compacted("S", says("user", "Before: S")), *NEXT], ["I Q A*", "I Before: S R B*"]),
        ([*ROLLOUT, compacted(""), *NEXT], ["I Q A*", "context_not_logged"]),
        ([*ROLLOUT, compacted("", item("compaction", encrypted_content="x")), *NEXT], ["I Q A*", "context_not_logged"]),
        ([*ROLLOUT, NEXT[0], item("web_search_call"), NEXT[1]], ["I Q A* R", "context_not_logged"]),
        (
            [*ROLLOUT, *NEXT, event("thread_rolled_back", num_turns=1), says("user", "P"), NEXT[1]],
            ["I Q A* R B*", "I Q A* P B*"],
        ),
        ([*ROLLOUT, META, *NEXT], ["I Q A* R B*"]),
        ([*ROLLOUT, meta("t"), *NEXT], ["I Q A*", "I R B*"]),
        ([{"id": "s"}, {"record_type": "state"}, *(row["payload"] for row in NEXT)], ["R B*"]),
    ],
)
def test_codex(tmp_path, rows, wanted):
    assert paths(rows, tmp_path) == wanted


def test_a_forked_rollout_trains_its_parents_turns_once(tmp_path):
    fork = {"type": "session_meta", "payload": META["payload"] | {"id": "t", "forked_from_id": "s"}}
    write_jsonl(tmp_path / "a.jsonl", ROLLOUT)
    write_jsonl(tmp_path / "b.jsonl", [fork, *ROLLOUT[1:], *NEXT])
    [tree] = entries(tmp_path)
    assert [message.content for message in tree.record.messages] == ["I", "Q", "A", "R", "B"]


def test_a_transform_adds_tools_to_a_session(tmp_path, tiny_tokenizer):
    tools = [{"name": "sh", "description": "Runs a command.", "parameters": {}}]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", ROLLOUT), "group_by": "__file__"}
    source["transform"] = lambda group: group | {"tools": tools}
    store = prepared(
        tmp_path / "store",
        [source],
        tiny_tokenizer,
        objective="sft",
        chat_template=stock_template("qwen2_5"),
        max_length=999,
    )
    [text] = texts(store)
    assert "Runs a command." in text and answers(store) == ["A"]


def test_status_events_are_named(through):
    outcome = through([*ROLLOUT, event("token_count", total=5)])
    assert {outcome.unread[key]["on"] for key in ("agent_message", "token_count")} == {"status event"}


THOUGHT = item("reasoning", summary=[{"type": "summary_text", "text": "T"}])
ANSWER = says("assistant", "A")
COMMENT = with_keys(says("assistant", "C"), phase="commentary")


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ([ANSWER, event("task_complete", last_agent_message="A")], "A*"),
        ([ANSWER, event("task_complete", error={"message": "Incomplete response"})], "A"),
        ([ANSWER, event("task_complete"), event("task_started"), event("error", message="No quota")], "A*"),
        ([ANSWER, says("user", "<turn_aborted>"), event("turn_aborted")], "A <turn_aborted>"),
        ([call("x"), output("x"), event("turn_aborted")], "sh(x)* out-x"),
        ([with_keys(ANSWER, status="incomplete")], "A"),
        ([COMMENT], "C"),
        ([THOUGHT], "~T"),
        ([COMMENT, THOUGHT, ANSWER], "~T+C\n\nA*"),
        ([COMMENT, THOUGHT, call("x"), says("developer", "D"), output("x")], "~T+C+sh(x)* out-x D"),
        ([call("x"), call("y"), output("y")], "sh(x)+sh(y)* aborted out-y"),
        ([with_keys(call("x"), namespace="mcp"), output("x")], "mcp.sh(x)* out-x"),
        ([says("user", "<user_action>"), ANSWER], "<user_action> A"),
        ([item("agent_message", author="/root/a", content=[{"type": "input_text", "text": "M"}])], "M"),
        ([{"type": "inter_agent_communication", "payload": {"author": "/root/a", "content": "M"}}], "M"),
        ([event("a_new_timer", turn_id="7"), ANSWER], "A*"),
    ],
)
def test_an_answer_is_one_turn_and_is_trained_only_if_it_ended(tmp_path, rows, wanted):
    assert paths([*ROLLOUT[:2], *rows, *NEXT], tmp_path) == [f"I Q {wanted} R B*"]


@pytest.mark.parametrize(
    "rows",
    [
        [item("agent_message", content=[{"type": "encrypted_content", "encrypted_content": "x"}])],
        [says("assistant", "C"), item("web_search_call")],
        [{"note": "A row of no type."}],
    ],
)
def test_what_the_model_saw_and_the_log_lacks_ends_the_session(tmp_path, rows):
    assert paths([*ROLLOUT, NEXT[0], *rows, NEXT[1]], tmp_path) == ["I Q A* R", "context_not_logged"]


@pytest.mark.parametrize(("metadata", "summary"), [({"compaction_output": True}, "Z"), ({}, "So far: S")])
def test_a_summary_is_not_trained_as_an_answer(tmp_path, metadata, summary):
    rows = [*ROLLOUT, event("task_complete"), says("assistant", "S") | {"metadata": metadata}, compacted(summary)]
    assert paths([*rows, *NEXT], tmp_path) == ["I Q A* S", f"I Q {summary} R B*"]


def test_a_rollout_goes_on_from_its_history_base(tmp_path):
    reverted = "0" * 36
    base = {"thread_id": reverted, "end_ordinal_exclusive": 7}
    fork = [meta("t", forked_from_id="s", history_base=base), says("user", "P"), says("assistant", "D")]
    write_jsonl(tmp_path / "a.jsonl", numbered(fork, 7))
    again = meta("s", history_base={"thread_id": "s", "end_ordinal_exclusive": 4})
    write_jsonl(tmp_path / f"rollout-s_{reverted}.jsonl", numbered([again, *NEXT], 4))
    assert paths_in(tmp_path) == ["context_not_logged"] * 2
    write_jsonl(tmp_path / "rollout-s.jsonl", numbered(ROLLOUT[:3]))
    assert paths_in(tmp_path) == ["context_not_logged"] * 2
    write_jsonl(tmp_path / "rollout-s.jsonl", numbered([*ROLLOUT, says("user", "X"), says("assistant", "Y")]))
    assert sorted(paths_in(tmp_path)) == ["I Q A* R B* P D*", "I Q A* X Y*"]


@pytest.mark.parametrize(
    ("thread", "keys", "wanted"),
    [
        ("t", {"subagent_history_start_ordinal": 6}, "I Q A R B* P D*"),
        ("00000002-0000-7", {"source": {"subagent": {"thread_spawn": {}}}}, "I Q A R B* P D*"),
        ("t", {"parent_thread_id": "s"}, "I Q A R B P D*"),
        ("t", {}, "I Q A* R B* P D*"),
    ],
)
def test_the_history_that_a_subagent_inherits_is_context(tmp_path, thread, keys, wanted):
    inherited = [META, event("task_started", turn_id="00000001-0000-7"), *ROLLOUT[1:]]
    later = [event("task_started", turn_id="00000003-0000-7"), *NEXT, says("user", "P"), says("assistant", "D")]
    assert paths(numbered([meta(thread, forked_from_id="s", **keys), *inherited, *later]), tmp_path) == [wanted]


def test_the_tags_around_an_image_are_no_second_image(tmp_path):
    image = {"type": "input_image", "image_url": "data:image/png;base64,iVBORw0KGgo="}
    opening, closing = ({"type": "input_text", "text": tag} for tag in ("<image>", "</image>"))
    rows = [META, item("message", role="user", content=[opening, image, closing]), ANSWER]
    [session] = entries(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [session.record.messages[1].content] == list(session.record.images)
