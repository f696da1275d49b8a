"""Groups in `inspect`, `validate`, `export` and `convert messages`."""

import json
from itertools import product
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.formats.test_answers import ASK, CALL, NO, YES, rated_rows, said
from tests.groups import scored
from tests.inspecting.test_inspect import END
from tests.support import read_jsonl, stock_template, write_jsonl

RANKED = {"prompt": "Q", "responses": ["poor", "the best ┃ one", "fair"], "scores": [1, 9, 4.5]}
SHORTER = {"prompt": "R", "chosen": "a", "rejected": "much longer"}


def cells(text):
    return [[cell.strip() for cell in line.split("┃")[1:]] for line in text.splitlines() if line.startswith("┃")]


def test_answers_stand_side_by_side_with_their_scores(raysft, prepared, tiny_tokenizer):
    source = write_jsonl(Path("a.jsonl"), [RANKED])
    prepared(source, objective="preference")
    flags = "--objective", "preference"
    for arguments in ([source, "--model", tiny_tokenizer, *flags], ["store"], ["store", "--line", 1]):
        shown = raysft("inspect", *arguments).out
        titles, texts = cells(shown)
        assert [title.split(",")[0] for title in titles] == ["── score 9", "── score 4.5", "── score 1"]
        assert texts == [f"⟦{text}{END}⟧↵" for text in ("the best \\u2503 one", "fair", "poor")]
        assert shown.count("│ Q") == 1
    assert "assistant, score 4.5:" in raysft("inspect", source, *flags).out


def test_a_group_of_gathered_rows_is_shown_whole_at_its_first_line(raysft, tiny_tokenizer):
    rows = rated_rows(5)
    write_jsonl(Path("in/a.jsonl"), rows[:2])
    write_jsonl(Path("in/b.jsonl"), rows[2:])
    flags = "--objective", "preference", "--model", tiny_tokenizer
    shown = raysft("inspect", "in", "--line", "a.jsonl:1", *flags).out
    assert len(cells(shown)[0]) == 3 and rows[0]["prompt"] in shown
    later = next(line for line, row in enumerate(rows[2:], 1) if row["prompt"] == rows[0]["prompt"])
    assert "or a group, give its first line" in raysft("inspect", "in", "--line", f"b.jsonl:{later}", *flags).err


def test_validate_says_how_often_the_better_answer_is_the_longer(raysft, tiny_tokenizer):
    pair = SHORTER | {"prompt": "S", "chosen": "much longer", "rejected": "a"}
    flags = write_jsonl(Path("a.jsonl"), [SHORTER, pair, pair, pair]), "--model", tiny_tokenizer, "--objective"
    assert (
        "8 answers in 4 pairs; the better answer is the longer in 75%" in raysft("validate", *flags, "preference").out
    )
    assert "8 answers: 4 good and 4 bad" in raysft("validate", *flags, "binary").out
    findings = json.loads(raysft("validate", *flags, "preference", "--json", "--pack-length", 5000).out)
    assert findings["groups"] == {"train": 4, "answers": 8, "pairs": 4, "longer": 3} and findings["pack_length"] == 5000


def test_export_numbers_groups_through_the_store_in_any_order(raysft, prepared):
    keys = {"objective": "preference", "eval_fraction": 0.2, "split_bytes": 2000}
    prepared(write_jsonl(Path("a.jsonl"), rated_rows()), **keys)
    raysft("export", "store", "--side", "all", "--to", "all.parquet")
    raysft("export", "store", "--steps", 3, "--to", "steps.jsonl")
    rows = pq.read_table("all.parquet").to_pylist()
    groups = {row["line"]: row["group"] for row in rows}
    assert sorted(groups.values()) == list(range(30))
    assert sorted((row["group"], row["score"]) for row in rows) == list(product(range(30), range(3)))
    assert {groups[row["line"]] == row["group"] for row in read_jsonl("steps.jsonl")} == {True}


@pytest.mark.parametrize(
    "objective, to", [("preference", "b.jsonl"), ("preference", "b.parquet"), ("binary", "b.parquet")]
)
def test_converted_groups_prepare_to_the_same_answers(raysft, prepared, objective, to):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    rows = [
        SHORTER,
        {
            "prompt": [said("system", "S"), ASK],
            "chosen": [CALL, said("tool", "7"), YES],
            "rejected": [NO],
            "tools": tools,
        },
        {"chosen": [ASK, YES, said("user", "one"), YES], "rejected": [ASK, YES, said("user", "two"), NO]},
        RANKED if objective == "preference" else {"prompt": "T", "completion": "bad", "label": False},
    ]
    keys = {"objective": objective, "max_length": 2000, "chat_template": stock_template("qwen3")}
    source = write_jsonl(Path("a.jsonl"), rows)
    assert raysft("convert", "messages", source, "--objective", objective, "--to", to).status == 0
    wanted = scored(prepared(source, **keys), whole=True)
    assert len(wanted) >= 4 and sorted(scored(prepared(to, out="again", **keys), whole=True)) == sorted(wanted)
