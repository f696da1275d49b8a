"""`decontaminate`: finding the questions of a benchmark in the records."""

import json
import random
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysft.curation.leaks import Question, Questions
from raysft.errors import RaysftError
from raysft.types import Chat, Message
from tests.curation.texts import left_out, lines, sentence, slow_coverage, some_words
from tests.support import chat, write_jsonl

TEXT = st.lists(st.sampled_from(["a", "a", "a", "A,", "b"]), max_size=22).map(" ".join)


@given(st.lists(TEXT, min_size=1, max_size=5), st.lists(st.lists(TEXT, max_size=3), min_size=1, max_size=4))
def test_leaks_are_those_of_the_slow_definition(questions, turns_by_record):
    records = []
    wanted = {}
    for record, turns in enumerate(turns_by_record):
        records.append(Chat([Message("user", turn, index - 1) for index, turn in enumerate(turns)]))
        for question, text in enumerate(questions):
            coverage = slow_coverage(text, turns, questions)
            if coverage > 0.5:
                wanted[record, question] = coverage
    table = Questions([Question("b", "b", 1, text) for text in questions])
    assert {(leak.record, leak.question): leak.coverage for leak in table.leaks(records)} == wanted


DISGUISES = [
    lambda text: chat(f"Solve this, and think step by step:\n\n{text}", "done"),
    lambda text: chat(text, "done", system="You are a patient teacher of arithmetic."),
    lambda text: chat(text.upper(), "done"),
    lambda text: chat("hello", "hello", text, "done"),
    lambda text: {"instruction": re.sub("[,?’？]", "", text).replace(" ", " \n"), "output": "done"},
]


def test_every_question_is_found_in_every_disguise_and_nothing_else_is(prepared):
    dice = random.Random(0)
    questions = [f"{sentence(dice, dice.randint(1, 40))}, ann’s {sentence(dice, 2)}?" for _ in range(150)]
    questions += ["".join(some_words(dice, dice.randint(4, 40), chinese=True)) + "？" for _ in range(50)]
    write_jsonl(Path("test.jsonl"), [{"question": text} for text in questions])
    write_jsonl(Path("a.jsonl"), [hide(text) for text in questions for hide in DISGUISES] + [chat("clean", "yes")])
    innocent = [chat(text[: len(text) // 3], "done") for text in questions]
    write_jsonl(Path("b.jsonl"), [*innocent, chat(questions[0], "yes")])
    store = prepared("a.jsonl", "b.jsonl", decontaminate=["test.jsonl"], max_length=1024)
    leaks = left_out(store, "contaminated")
    disguised = [("a.jsonl", line) for line in range(1, 1001)]
    assert [(leak["source"], leak["line"]) for leak in leaks] == [*disguised, ("b.jsonl", 201)]
    assert all(leak["detail"].endswith(f"test.jsonl:{(leak['line'] + 4) // 5}.") for leak in leaks[:-1])
    assert store.manifest.statistics["curation"]["benchmarks"] == [
        {"name": "test.jsonl", "questions": 200, "found": 200, "sources": {"a.jsonl": 200, "b.jsonl": 1}}
    ]


QUESTION = "How many legs have three spiders and two ants together?"


@pytest.mark.parametrize(
    ("file", "text", "keys"),
    [
        ("q.txt", f"\n{QUESTION}\n", {}),
        ("q.csv", f"id,Question\n1,{QUESTION}\n", {}),
        ("q.jsonl", json.dumps(QUESTION), {}),
        ("q.jsonl", json.dumps({"prompt": QUESTION}), {}),
        ("q.jsonl", json.dumps({"turns": [QUESTION, "clean"]}), {}),
        ("q.jsonl", json.dumps(chat(QUESTION)), {}),
        ("q.jsonl", json.dumps({"instruction": QUESTION, "output": "36"}), {}),
        ("q.jsonl", json.dumps({"question": "clean", "item": {"stem": QUESTION}}), {"key": "item.stem"}),
    ],
)
def test_a_benchmark_may_be_questions_alone(prepared, file, text, keys):
    Path(file).write_text(text)
    write_jsonl(Path("a.jsonl"), [chat(QUESTION, "36"), chat("clean", "yes")])
    assert lines(prepared("a.jsonl", decontaminate=[{"path": file, **keys}])) == [2]


def test_a_row_without_a_question_is_an_error_and_an_edited_benchmark_is_searched_again(prepared):
    write_jsonl(Path("a.jsonl"), [chat(QUESTION, "36"), chat("clean", "yes"), chat("come clean", "no")])
    write_jsonl(Path("q.jsonl"), [{"question": QUESTION}, {"stem": "x", "id": 1}])
    with pytest.raises(RaysftError, match=r"q\.jsonl:2: .* Its keys are stem, id\. .*key: KEY"):
        prepared("a.jsonl", decontaminate="q.jsonl")
    for question, kept in ((QUESTION, [2, 3]), ("Clean!", [1, 3])):
        write_jsonl(Path("q.jsonl"), [{"question": question}])
        assert lines(prepared("a.jsonl", decontaminate="q.jsonl")) == kept
