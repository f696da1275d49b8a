"""What the records of a source share makes none of them a duplicate or a leak of another."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from raysft.curation.shared_text import FEWEST_SHARERS, RUN_WORDS, RunCounter, SharedText, shared_runs
from raysft.curation.words import words_of
from tests.curation.texts import left_out, lines, sentence
from tests.support import chat, write_jsonl

NEAR = {"dedup": "near", "max_length": 4096, "max_lost": 1, "overwrite": True}
SUMMARIZE = "Summarize the document."


def removed(store, reason="near_duplicate"):
    return sorted(refusal["line"] for refusal in left_out(store, reason))


def with_a_word_changed(dice, text):
    words = text.split()
    words[dice.randrange(RUN_WORDS, len(words) - RUN_WORDS)] = sentence(dice, 1)
    return " ".join(words)


def test_shared_words_are_those_of_the_slow_definition():
    dice = random.Random(0)
    texts = [" ".join(dice.choices("ab", k=dice.randint(0, 20))) for _ in range(120)]
    records = list(zip(texts[::2], texts[1::2], strict=True))
    counter = RunCounter()
    counter.add(records)
    counter.add(records[:9])

    def runs_in(text):
        words = text.split()
        return [tuple(words[start : start + RUN_WORDS]) for start in range(len(words) - RUN_WORDS + 1)]

    counted = [*{prompt for prompt, _ in records}, *(answer for _, answer in set(records))]
    counts = Counter(run for text in counted for run in set(runs_in(text)))
    wanted = []
    for text in texts:
        run_counts = [counts[run] for run in runs_in(text)]
        for position in range(len(text.split())):
            of_runs_with_word = run_counts[max(0, position - RUN_WORDS + 1) : position + 1]
            wanted.append(max((count for count in of_runs_with_word if count >= FEWEST_SHARERS), default=0))
    shared = SharedText(shared_runs([[counter.counts()]]))
    assert shared.sharers(words_of(texts)).tolist() == wanted
    assert 0.1 < np.mean(np.array(wanted) > 0) < 0.9


@pytest.mark.parametrize("split_bytes", [1024, 1 << 20])
def test_inputs_stay_and_their_copies_go_under_several_instructions(prepared, split_bytes):
    dice = random.Random(1)
    instructions = [sentence(dice, 150) for _ in range(5)]
    inputs = [sentence(dice, words) for words in (1, 2, 4, 9, 12)]
    rows = [chat(f"{instruction} {text}", "yes") for instruction in instructions for text in inputs]
    long_input = sentence(dice, 120)
    rows.append(chat(f"{instructions[0]} {long_input}", "yes"))
    copies = [
        chat(f"{instructions[0]} {with_a_word_changed(dice, long_input)}", "yes"),
        chat(f"{instructions[3]}\n{inputs[2].upper()}!", "Yes."),
    ]
    write_jsonl(Path("a.jsonl"), rows + copies)
    write_jsonl(
        Path("b.jsonl"), [chat(f"{instructions[1]}: {inputs[3]}", "yes"), chat(f"{instructions[1]} new", "yes")]
    )
    store = prepared("a.jsonl", "b.jsonl", split_bytes=split_bytes, **NEAR)
    places = [(refusal["source"], refusal["line"]) for refusal in store.rejects()]
    assert places == [("a.jsonl", 27), ("a.jsonl", 28), ("b.jsonl", 1)]


def test_a_stock_answer_a_shared_passage_or_plain_text_makes_no_duplicates(prepared):
    dice = random.Random(2)
    answer, passage, instruction = (sentence(dice, 150) for _ in range(3))
    rows = [chat(sentence(dice, 4), answer) for _ in range(5)]
    rows += [chat(f"{passage} {sentence(dice, 4)}", answer) for _ in range(5)]
    write_jsonl(Path("b.jsonl"), [{"text": f"{instruction} {sentence(dice, 4)} yes"} for _ in range(5)])
    assert prepared(write_jsonl(Path("a.jsonl"), rows), "b.jsonl", **NEAR).counts["kept"] == 15


def test_many_edited_copies_of_one_record_are_no_instruction(prepared):
    dice = random.Random(3)
    prompt, answer, text = (sentence(dice, 200) for _ in range(3))
    rows = [chat(with_a_word_changed(dice, prompt), with_a_word_changed(dice, answer)) for _ in range(20)]
    write_jsonl(Path("b.jsonl"), [{"text": with_a_word_changed(dice, text)} for _ in range(20)])
    store = prepared(write_jsonl(Path("a.jsonl"), rows), "b.jsonl", **NEAR)
    assert lines(store) == [1, 1]


def test_an_instruction_is_no_leak_and_a_near_copy_of_an_input_is(prepared):
    dice = random.Random(4)
    instruction = sentence(dice, 200)
    held_input = sentence(dice, 100)
    question = sentence(dice, 100)
    held_out = [chat(f"{instruction} {text}", "held") for text in (held_input, sentence(dice, 4))]
    held_out.append(chat(question, "held"))
    rows = [chat(f"{instruction} {sentence(dice, 4)}", "clean") for _ in range(8)]
    rows.append(chat(f"{instruction} {with_a_word_changed(dice, held_input)}", "leak"))
    rows += [chat(f"{word}, {question}", "leak") for word in ("So", "Well", "Please", "Now", "Quick")]
    write_jsonl(Path("b.jsonl"), held_out)
    assert lines(prepared(write_jsonl(Path("a.jsonl"), rows), eval=["b.jsonl"], **NEAR)) == list(range(1, 9))


def documents(dice, count):
    return [chat(SUMMARIZE, "Fine.", system=sentence(dice, 12)) for _ in range(count)]


@pytest.mark.parametrize("dedup", [False, True, "near"])
def test_a_document_in_every_system_prompt_is_split_by_document(prepared, capsys, dedup):
    rows = documents(random.Random(5), 20)
    again = [row | {"messages": chat(SUMMARIZE, "Another answer.")["messages"]} for row in rows]
    write_jsonl(Path("a.jsonl"), rows + again)
    keys = {"eval_fraction": 0.3, "dedup": dedup, "max_length": 256, "split_bytes": 1024}
    store = prepared("a.jsonl", **keys)
    trained, held_out = ({line % 20 for line in lines(store, side)} for side in ("train", "eval"))
    assert len(trained) > len(held_out) > 1 and not trained & held_out and store.counts["kept"] == 40
    capsys.readouterr()
    assert prepared("a.jsonl", **keys).manifest == store.manifest
    assert capsys.readouterr().err == "The store is up to date.\n"


@pytest.mark.parametrize("key, reason", [("eval", "eval_prompt"), ("decontaminate", "contaminated")])
def test_only_the_held_out_documents_leak(prepared, key, reason):
    rows = documents(random.Random(6), 15)
    write_jsonl(Path("b.jsonl"), rows[:6])
    store = prepared(write_jsonl(Path("a.jsonl"), rows[4:]), max_length=256, **{key: ["b.jsonl"]})
    assert removed(store, reason) == [1, 2]


def test_one_document_with_many_questions_is_split_by_question(prepared):
    dice = random.Random(7)
    document = sentence(dice, 150)
    write_jsonl(Path("a.jsonl"), [chat(sentence(dice, 5), "Yes.", system=document) for _ in range(20)])
    store = prepared("a.jsonl", eval_fraction=0.3, **NEAR)
    assert lines(store, "eval") and store.counts["kept"] == 20


@pytest.mark.parametrize("personas", [2, 8])
def test_a_question_under_stock_personas_stays_on_one_side(prepared, personas):
    dice = random.Random(8)
    systems = [sentence(dice) for _ in range(personas)]
    questions = [sentence(dice) for _ in range(12)]
    write_jsonl(Path("a.jsonl"), [chat(question, "A", system=system) for question in questions for system in systems])
    store = prepared("a.jsonl", eval_fraction=0.4, max_length=256)
    trained, held_out = ({(line - 1) // personas for line in lines(store, side)} for side in ("train", "eval"))
    assert trained and held_out and not trained & held_out


def test_a_popular_question_leaks_though_each_system_prompt_has_another_date(prepared):
    dice = random.Random(9)
    questions = ["How do I reset my password?"] * 8 + [sentence(dice) for _ in range(30)]
    write_jsonl(Path("a.jsonl"), [chat(text, "A", system=f"It is day {day}.") for day, text in enumerate(questions)])
    write_jsonl(Path("b.jsonl"), [chat(questions[0], "A", system="It is day 99.")])
    assert removed(prepared("a.jsonl", eval=["b.jsonl"], max_length=256), "eval_prompt") == list(range(1, 9))


STAMPS = ["2025-03-{:02}T10:00:00Z", "Monday, March {}, 2025", "9:{:02} AM", "0779876f-dd1f-4a36-b011-3856f46a79{:02}"]


@pytest.mark.parametrize("stamp", STAMPS)
def test_a_date_or_an_id_in_each_system_prompt_is_no_document(prepared, stamp):
    dice = random.Random(10)
    questions = [sentence(dice) for _ in range(4)]
    systems = [f"You are helpful. Request: {stamp.format(number + 1)}." for number in range(24)]
    rows = [chat(questions[number // 6], sentence(dice), system=system) for number, system in enumerate(systems)]
    write_jsonl(Path("a.jsonl"), rows)
    write_jsonl(Path("b.jsonl"), [chat(questions[0], "A")])
    assert removed(prepared("a.jsonl", eval=["b.jsonl"], max_length=256), "eval_prompt") == list(range(1, 7))
    write_jsonl(Path("c.jsonl"), [chat(questions[0], "A"), chat("Another question?", "B")])
    store = prepared("c.jsonl", decontaminate=["a.jsonl"], max_length=256, out="searched")
    assert removed(store, "contaminated") == [1]


def test_a_document_is_held_out_under_any_date_and_a_calendar_is_a_document(prepared):
    dice = random.Random(11)
    texts = [sentence(dice, 12) for _ in range(8)]
    texts += [", ".join(f"{hour}:{minute}0" for hour in range(9, 15)) for minute in range(3)]
    write_jsonl(Path("a.jsonl"), [chat(SUMMARIZE, "A", system=f"Date: 2025-03-01. {text}") for text in texts])
    held_out = [f"Date: 2025-04-02. {texts[0]}", f"Date: 2025-03-01. {texts[8]}"]
    write_jsonl(Path("b.jsonl"), [chat(SUMMARIZE, "B", system=system) for system in held_out])
    assert removed(prepared("a.jsonl", eval=["b.jsonl"], max_length=256), "eval_prompt") == [1, 9]
