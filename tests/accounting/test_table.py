"""The table of problems and reasons, and the verdicts that follow from it."""

import re
from itertools import chain
from pathlib import Path

import pytest

from raysft.accounting import table
from raysft.accounting.tally import Tally, length_to_keep
from raysft.errors import RaysftError
from tests.accounting.decoded import answers, lines
from tests.support import ROOT, chat, write_jsonl

REASONS = [*table.ASKED_FOR - set(table.HARMS), *table.UNTRAINABLE, *table.MALFORMED, *table.HARMS]


def test_every_reason_in_the_code_is_declared_once_and_is_in_the_docs():
    code = "".join(file.read_text() for file in (ROOT / "raysft").rglob("*.py") if file.name != "table.py")
    raised = set(re.findall(r'\b(?:Reject|Skip|harm)\(\s*"(\w+)"', code))
    assert len(raised) > 40 and raised - set(REASONS) == set()
    declared = [*REASONS, *table.NOTES, *table.DOUBTS]
    assert len(declared) == len(set(declared))
    assert [name for name in declared if not re.search(rf'"{name}"|\b{name}=', code)] == []
    docs = "".join(file.read_text() for file in (ROOT / "docs").glob("*.md"))
    assert [name for name in chain(REASONS, table.DOUBTS) if f"`{name}`" not in docs] == []


def test_a_source_that_loses_most_of_its_records_fails_with_the_length_that_keeps_them(prepared):
    pairs = [
        {"prompt": f"Question {index}? " + "word " * 60 * bool(index), "chosen": "a", "rejected": "b"}
        for index in range(30)
    ]
    write_jsonl(Path("a.jsonl"), pairs)
    with pytest.raises(RaysftError, match=r"loses 29 of 30 records .* too_long") as caught:
        prepared("a.jsonl", objective="preference")
    length = int(re.search(r"--max-length (\d+) would keep", str(caught.value))[1])
    assert prepared("a.jsonl", objective="preference", max_length=length).groups() == 30
    assert prepared("a.jsonl", objective="preference", max_lost=1).groups() == 1


def test_lost_tokens_fail_a_source_too_but_for_those_of_one_runaway_answer(prepared):
    rows = [chat(f"q{index}", "a" if index > 1 else "word " * 200) for index in range(10)]
    assert prepared(write_jsonl(Path("a.jsonl"), rows[1:])).counts["kept"] == 8
    with pytest.raises(RaysftError, match=r"loses [\d,]+ of [\d,]+ trainable tokens"):
        prepared(write_jsonl(Path("a.jsonl"), rows))


def test_what_the_user_asks_for_is_no_loss(prepared):
    write_jsonl(Path("a.jsonl"), [chat(f"question {index % 10}", "a", n=index) for index in range(60)])
    assert lines(prepared("a.jsonl", where="n < 1")) == [1]
    assert prepared("a.jsonl", dedup=True).counts["kept"] == 10


def test_a_doubt_stops_the_run_with_both_readings_until_it_is_settled(prepared):
    rows = [
        {"question": f"Which {index}?", "choices": ["red", "green", "blue"], "answer": 1 + index % 2}
        for index in range(4)
    ]
    write_jsonl(Path("a.jsonl"), rows)
    with pytest.raises(
        RaysftError, match=r"a\.jsonl:1: .* counts from 0, give --allow answer_index\. If it counts from 1"
    ):
        prepared("a.jsonl")
    assert not list(Path("store").rglob("*.parquet"))
    assert answers(prepared("a.jsonl", allow=["answer_index"])) == ["B", "B", "C", "C"]
    write_jsonl(Path("a.jsonl"), [*rows, rows[0] | {"answer": 0}])
    assert prepared("a.jsonl").counts["kept"] == 5
    write_jsonl(Path("a.jsonl"), [row | {"answer": "A"} for row in rows])
    assert answers(prepared("a.jsonl")) == ["A"] * 4


def test_only_a_harm_or_a_doubt_can_be_allowed(prepared):
    with pytest.raises(RaysftError, match="tools_dropped"):
        prepared("a.jsonl", allow=["too_long"])


@pytest.mark.parametrize(("trained_tokens", "length"), [(100, 1024), (900, 512), (10_000, None)])
def test_the_advised_length_is_the_least_that_keeps_99_percent(trained_tokens, length):
    tally = Tally()
    tally.lost.update({"96": 40, "512": 50, "1024": 5})
    assert length_to_keep(tally, trained_tokens) == length
