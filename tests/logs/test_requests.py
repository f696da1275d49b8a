"""Requests that share a session's id."""

import re
from pathlib import Path

from tests.logs.paths import paths
from tests.support import chat


def request(*texts, system=None, session="s"):
    *messages, answer = chat(*texts)["messages"]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return {"session_id": session, "request": {"messages": messages}, "response": {"choices": [{"message": answer}]}}


def test_requests_that_repeat_their_history_train_each_turn_once(tmp_path, through):
    rows = [
        request("Q", "A", "R", "B"),
        request("Q", "A", session="other"),
        request("Q", "A"),
        request("Q", "A", "R", "C"),
        request("Q", "A", "R", "C", "P", "D", system="I"),
    ]
    assert paths(rows, tmp_path) == ["Q A* R B*", "Q A* R C*", "I Q A R C P D*", "Q A*"]
    for train_on in ("assistant", "last"):
        assert sorted(re.findall(r"\b[A-D]\b", " ".join(through(rows, train_on=train_on).trained))) == list("AABCD")
    assert len(paths(rows, tmp_path, ignore_keys=["session_id"])) == 5


def test_an_answer_that_its_request_refuses_is_not_trained_as_history(tmp_path):
    rows = [request("Q", "A") | {"label": False}, request("Q", "A", "R", "B")]
    assert paths(rows, tmp_path) == ["undesirable", "Q A R B*"]


def test_a_tree_of_message_rows_may_open_with_a_greeting(tmp_path: Path) -> None:
    rows = [
        {"id": 1, "parent_id": None, "role": "assistant", "content": "H"},
        {"id": 2, "parent_id": 1, "role": "user", "content": "Q"},
        {"id": 3, "parent_id": 2, "role": "assistant", "content": "A"},
    ]
    assert paths(rows, tmp_path) == ["H* Q A*"]
