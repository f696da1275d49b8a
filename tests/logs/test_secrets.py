"""Secrets in logs."""

import json

import pytest

from tests.logs.test_chatgpt import export
from tests.logs.test_codex import ROLLOUT, item
from tests.logs.test_requests import request
from tests.reading.entries import entries
from tests.support import chat

SECRETS = [
    "-".join(["sk", "ant", "api03", "k7" * 20]),
    "sk" + "-" + "Zq4" * 16,
    "gh" + "p_" + "Zq4" * 12,
    "AK" + "IA" + "Z7" * 8,
    "hf" + "_" + "Zq" * 17,
    "-" * 5 + "BEGIN OPENSSH PRIVATE" + " KEY" + "-" * 5 + "\n" + "Zq4" * 23,
]


@pytest.mark.parametrize("secret", SECRETS, ids=range(len(SECRETS)))
def test_a_log_with_a_secret_is_left_out_by_its_line_and_never_quoted(through, secret):
    broken = item("function_call", name="sh", call_id="1", arguments=f"key:\n{secret}")
    for rows, line in [
        ([*ROLLOUT, broken], 5),
        ([request("Q", secret)], 1),
        ([export(("u", "root", "user", secret))], 1),
    ]:
        outcome = through(rows)
        assert outcome.reasons == ["secret"] and not outcome.texts and secret[:12] not in outcome.messages
        assert outcome.problems[0][0] == line or f"a.jsonl:{line} holds" in outcome.messages
    assert secret in through([request("Q", secret)], allow=("secret",)).trained[0]


def test_a_line_that_is_no_json_is_not_quoted_if_it_has_a_secret(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(chat("Q", "A")) + f'\n{{"key": "{SECRETS[1]}\n')
    assert SECRETS[1][-12:] not in entries(tmp_path / "a.jsonl")[1].record.detail


def test_a_span_that_is_cut_short_is_not_quoted_if_it_has_a_secret(through):
    named = {"gen_ai.input.messages": f'[{{"content": "{SECRETS[2]}', "gen_ai.output.messages": "[]"}
    outcome = through([{"span_id": "1", "attributes": named}])
    assert outcome.reasons == ["invalid_json"] and SECRETS[2][:12] not in outcome.messages


def test_words_that_only_end_like_a_prefix_are_no_secret(through):
    assert not through([request("Q", "task-" + "a" * 30 + " and sk-learn")]).problems
