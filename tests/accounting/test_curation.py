"""Curation removes only what it should."""

import random
from pathlib import Path

import pytest

from raysft.errors import RaysftError
from tests.accounting.decoded import decoded, lines
from tests.accounting.test_no_leak import question
from tests.support import CHATML, chat, write_jsonl


@pytest.mark.parametrize(
    "where, kept", [("score != 0", [2, 3]), ("score > 9", [3]), ("score in [0, 2]", [1, 2]), ("ok", [2])]
)
def test_where_reads_a_table_s_text_as_the_number_or_flag_that_it_spells(prepared, where, kept):
    Path("a.csv").write_text("question,answer,score,ok\nq1,a,0,false\nq2,a,2,True\nq3,a,10.0,0\n")
    assert lines(prepared("a.csv", where=where)) == kept


@pytest.mark.parametrize("where", ["len(a) > 1 or b > 1", "b > 1 or len(a) > 1"])
def test_or_does_not_depend_on_the_order(prepared, where):
    write_jsonl(Path("a.jsonl"), [chat("q", "a", **keys) for keys in ({"a": "xy"}, {"b": 2}, {"a": "", "b": 0}, {})])
    assert lines(prepared("a.jsonl", where=where)) == [1, 2]


def test_where_hides_no_error_behind_a_missing_key_and_takes_long_rows(prepared):
    write_jsonl(
        Path("a.jsonl"), [chat("q", "a", n=1, b=1), chat("q", "a", n=0), chat("q", "a", n=1, t="word " * 30_000)]
    )
    store = prepared("a.jsonl", where="b == 5 or 1 / n > 0", max_rejects=1, ignore_keys=["t"])
    assert [(reject["line"], reject["reason"]) for reject in store.rejects()] == [(2, "where_error")]
    assert lines(prepared("a.jsonl", where="len([w for w in t.split() if w]) > 20000")) == [3]


def test_near_duplicates_differ_in_no_sign_operator_or_number(prepared):
    passage = question(random.Random(0), 80)
    sums = ["7 * 3", "-7 * 3", "7 + 3", "7 * 4", "7*3"]
    write_jsonl(Path("a.jsonl"), [chat(f"{passage} What is {expression}?", "Work it out.") for expression in sums])
    assert lines(prepared("a.jsonl", dedup="near", max_length=1024)) == [1, 2, 3, 4]


def test_pairs_on_other_questions_behind_one_passage_are_no_near_duplicates(prepared):
    passage = question(random.Random(0), 150)
    pairs = [
        {"prompt": f"{passage} {ask}", "chosen": "Yes.", "rejected": "No."} for ask in ("Is it wet?", "Is it far?")
    ]
    write_jsonl(Path("a.jsonl"), pairs)
    assert lines(prepared("a.jsonl", objective="preference", dedup="near", max_length=2048)) == [1, 2]


def test_a_weight_beside_repeat_is_refused(prepared):
    with pytest.raises(RaysftError, match="repeat"):
        prepared({"path": "a.jsonl", "weight": 1, "repeat": 2})


def test_scored_rows_are_gathered_after_the_transform(prepared):
    for score, name in enumerate("ab"):
        write_jsonl(Path(f"set/{name}.jsonl"), [{"p": f"q{index}", "r": name, "s": score} for index in range(40)])
    Path("mapping.py").write_text("def row(r):\n    return {'prompt': r['p'], 'response': r['r'], 'score': r['s']}\n")
    store = prepared({"path": "set", "transform": "mapping.py:row"}, objective="preference", split_bytes=1024)
    assert store.groups() == 40 and store.counts["samples"] == 80


def test_scored_rows_that_differ_in_what_the_template_reads_are_other_groups(prepared):
    Path("t.jinja").write_text("{{ style }}\n" + CHATML)
    rows = [
        {"prompt": "q", "response": f"{style} {index}", "score": index, "style": style}
        for style in "AB"
        for index in (1, 2)
    ]
    write_jsonl(Path("a.jsonl"), rows)
    store = prepared("a.jsonl", objective="preference", chat_template="t.jinja")
    assert store.groups() == 2 and all(whole[0] == trained[0][0] for _, whole, trained in decoded(store))


def test_chats_that_differ_only_in_a_turn_s_weight_are_no_duplicates(prepared):
    rows = [chat("q", "a", "r", "b") for _ in range(3)]
    rows[1]["messages"][1]["weight"] = 0
    write_jsonl(Path("a.jsonl"), rows)
    assert lines(prepared("a.jsonl", dedup=True)) == [1, 2]
