"""Every step shows alike in the summary, `validate`, `inspect` and the report."""

import json
import random
from pathlib import Path

import pytest

from tests.curation.texts import sentence
from tests.support import chat, write_jsonl

FUNNEL = [("filtered", 2), ("no_messages", 1), ("duplicate", 1), ("contaminated", 1), ("near_duplicate", 1)]
QUESTION = "<script>How many legs have three spiders and two ants together?"


@pytest.fixture
def flags(raysft, tiny_tokenizer):
    dice = random.Random(0)
    rows = [chat(sentence(dice, 8), sentence(dice, 50), ok=True) for _ in range(24)]
    first, answer = (message["content"] for message in rows[0]["messages"])
    rows += [rows[1], chat(first, answer + " \x1b[mcopied", ok=True), chat(f"Quiz: {QUESTION}", "36", ok=True)]
    write_jsonl(Path("a.jsonl"), [*rows, chat("q", "a", ok=False), chat("q", "a"), {"messages": [], "ok": True}])
    write_jsonl(Path("test.jsonl"), [{"question": QUESTION}, {"question": "What is not in the data at all?"}])
    source = {"path": "a.jsonl", "where": "ok", "take": 20}
    recipe = {"sources": [source], "dedup": "near", "decontaminate": "test.jsonl", "model": tiny_tokenizer}
    Path("r.yaml").write_text(json.dumps(recipe))
    return ["--recipe", "r.yaml"]


def test_the_summary_and_validate_give_the_same_funnel_from_flags_or_a_recipe(raysft, flags, tiny_tokenizer):
    shown = raysft("prepare", *flags, "--out", "store").out
    losses = "".join(f" − {count} {reason}" for reason, count in FUNNEL)
    assert f"a.jsonl: 30 read{losses} − 4 not_taken = 20 kept" in shown
    assert "test.jsonl: found 1 of 2 questions (50.0%): 50.0% in a.jsonl" in shown
    arguments = ["a.jsonl", "--where", "ok", "--take", "20", "--near-dedup", "--decontaminate", "test.jsonl"]
    findings = json.loads(raysft("validate", *arguments, "--model", tiny_tokenizer, "--json").out)
    assert [(step["reason"], step["count"]) for step in findings["funnels"][0]["steps"]] == [*FUNNEL, ("not_taken", 4)]
    pairs = [
        (pair["reason"], pair["line"], pair["matches"]["source"], pair["matches"]["line"]) for pair in findings["pairs"]
    ]
    assert pairs == [("contaminated", 27, "test.jsonl", 1), ("near_duplicate", 26, "a.jsonl", 1)]
    assert "2 exact duplicates; they are left out" in raysft("validate", "--dedup", "a.jsonl").out


def test_terminals_and_the_page_show_pairs_side_by_side_as_text(raysft, flags):
    raysft("prepare", *flags, "--out", "store")
    for command in (["validate", *flags], ["inspect", *flags], ["inspect", "store"]):
        shown = raysft(*command).out
        assert "− 1 near_duplicate" in shown and "a.jsonl:27 has 100% of the question at test.jsonl:1" in shown
        assert any(line.count("<script>How many") == 2 for line in shown.splitlines()) and "\x1b" not in shown
    shown = raysft("inspect", "a.jsonl:26-28", *flags).out
    assert all(f"skipped as {reason}" in shown for reason in ("near_duplicate", "contaminated", "filtered"))
    opening = json.loads(Path("a.jsonl").read_text().splitlines()[0])["messages"][0]["content"][:20]
    assert any(line.count(opening) == 2 for line in shown.splitlines())
    write_jsonl(Path("b.jsonl"), [chat("q", "a", n=1), chat("q", "b", n=2)])
    assert "b.jsonl:1  skipped as filtered" in raysft("inspect", "b.jsonl", *flags, "--where", "n > 1").out
    page = raysft("report", "store", "--out", "-").out
    assert "skipped as not_taken" in page and "1 of 2 questions found" in page and "<mark>Quiz: </mark>" in page
    assert page.count("&lt;script&gt;How") == 2 and page.count("<script>") == 1 and "\x1b" not in page
