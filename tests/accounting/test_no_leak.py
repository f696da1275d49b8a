"""Evaluation and training never share a question."""

import random
from pathlib import Path

import pytest

from tests.accounting.decoded import answers, lines
from tests.support import chat, write_jsonl

WORDS = "river bread garden letter window music number mountain weather painting morning harbour".split()  # noqa: SIM905


def question(draw, words=8):
    return " ".join(draw.choices(WORDS, k=words)) + "?"


DISGUISES = [
    lambda text: chat(text, "leak", system="Be brief."),
    lambda text: chat(text + " ", "leak"),
    lambda text: chat(text.upper(), "leak"),
    lambda text: chat("\n" + text.replace(" ", "  ").replace("?", " ?"), "leak"),
    lambda text: chat("Hello!", "leak", text, "leak"),
    lambda text: chat("Name a fish of the north.", "leak", text, "leak"),
    lambda text: chat(text, "leak", "Why?", "leak"),
    lambda text: {"instruction": text, "output": "leak"},
    lambda text: {"conversations": [{"from": "human", "value": text.title()}, {"from": "gpt", "value": "leak"}]},
]


@pytest.mark.parametrize("seed", range(6))
def test_no_disguised_copy_of_an_evaluation_record_is_trained(prepared, seed):
    draw = random.Random(seed)
    held_out, others = ([question(draw) for _ in range(30)] for _ in range(2))
    rows = [disguise(draw.choice(held_out)) for disguise in DISGUISES * 3] + [chat(text, "clean") for text in others]
    write_jsonl(Path("a.jsonl"), draw.sample(rows, len(rows)))
    write_jsonl(Path("b.jsonl"), [chat(text, "held") for text in held_out])
    source = {"path": "a.jsonl", "system": draw.choice([None, "Answer well."])}
    keys = {"dedup": draw.choice([False, True, "near"]), "split_bytes": draw.choice([1024, 1 << 20]), "max_length": 256}
    store = prepared(source, eval=["b.jsonl"], **keys)
    assert answers(store) == ["clean"] * 30 and answers(store, "eval") == ["held"] * 30


def test_under_near_dedup_no_near_copy_is_trained(prepared):
    draw = random.Random(0)
    held_out = [question(draw, 60) for _ in range(10)]
    write_jsonl(Path("b.jsonl"), [chat(text, "held") for text in held_out])
    write_jsonl(
        Path("a.jsonl"), [*(chat(f"Please, {text}", "leak") for text in held_out), chat(question(draw), "clean")]
    )
    assert answers(prepared("a.jsonl", eval=["b.jsonl"], dedup="near", max_length=512)) == ["clean"]


def test_eval_fraction_puts_a_question_on_one_side(prepared):
    rows = [disguise(f"What is the thing numbered {index}?") for index in range(40) for disguise in DISGUISES[:5]]
    write_jsonl(Path("a.jsonl"), rows)
    store = prepared("a.jsonl", eval_fraction=0.3, max_length=256)
    trained, held_out = ({(line - 1) // 5 for line in lines(store, side)} for side in ("train", "eval"))
    assert trained and held_out and not trained & held_out


def test_a_greeting_is_no_question(prepared):
    write_jsonl(Path("a.jsonl"), [chat("Hi!", "Hello.", "When is high tide?", "At six.")])
    write_jsonl(Path("b.jsonl"), [chat("Hi!", "Hello.", "Where is the quay?", "North.")])
    assert lines(prepared("a.jsonl", eval=["b.jsonl"])) == [1]


@pytest.mark.parametrize(
    "trained, apart",
    [
        (["train.jsonl"], ["test.jsonl", "Validation.jsonl"]),
        (["chats_train.jsonl", "more.jsonl"], ["chats_val.jsonl"]),
        (["train/0.jsonl"], ["dev/0.jsonl"]),
        (["a.jsonl", "unit_test_answers.jsonl"], ["test-00000-of-00001.jsonl"]),
        (["test.jsonl"], []),
    ],
)
def test_a_folder_s_test_and_validation_files_are_not_trained(prepared, trained, apart):
    for name in trained + apart:
        write_jsonl(Path("set", name), [chat(f"What is in {name}?", name)])
    assert answers(prepared("set")) == sorted(trained)
    if apart:
        store = prepared("set", eval=[{"path": "set", "name": "held"}])
        assert (answers(store), answers(store, "eval")) == (sorted(trained), sorted(apart))


def test_decontamination_searches_every_turn(prepared):
    asked = question(random.Random(0), 20)
    write_jsonl(Path("bench.jsonl"), [{"question": asked}])
    write_jsonl(Path("a.jsonl"), [chat("Go.", "a", system=asked), chat("Ask me.", asked), chat("Other", "b")])
    assert lines(prepared("a.jsonl", decontaminate=["bench.jsonl"], max_length=256)) == [3]


def test_what_a_benchmark_s_items_share_marks_nothing(prepared):
    draw = random.Random(0)
    opening = "Read the statement below with care and say in one word if it is true or false. "
    items = [opening + question(draw, 9) for _ in range(30)]
    write_jsonl(Path("bench.jsonl"), [{"question": text} for text in items])
    write_jsonl(Path("a.jsonl"), [chat(items[3], "a"), chat(opening + "Bread rises.", "b")])
    assert lines(prepared("a.jsonl", decontaminate=["bench.jsonl"], max_length=256)) == [2]


def test_a_short_question_is_not_found_inside_code(prepared):
    write_jsonl(Path("bench.jsonl"), [{"question": "What is 1 + 1?"}, {"question": "Is x equal to 0?"}])
    write_jsonl(
        Path("a.jsonl"),
        [
            chat("Mend this.\n# is x equal to 0\n" + "while x < 9: x += step(x)\n" * 4, "Done."),
            chat("what is 1+1", "2"),
        ],
    )
    assert lines(prepared("a.jsonl", decontaminate=["bench.jsonl"], max_length=256)) == [1]


def test_dedup_keeps_an_evaluation_record_that_training_has_too(prepared):
    both = chat("Which river runs by the harbour?", "held")
    write_jsonl(Path("a.jsonl"), [both, chat("What grows in the garden?", "clean")])
    write_jsonl(Path("b.jsonl"), [both, chat("Who wrote the letter?", "held")])
    store = prepared("a.jsonl", eval=["b.jsonl"], dedup=True)
    assert (lines(store), lines(store, "eval")) == ([2], [1, 2])
