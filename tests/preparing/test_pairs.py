"""Rows with one answer each are gathered into groups, also in a file that has whole pairs or their keys."""

import pytest

import raysft
from tests.support import write_jsonl


def scored_rows(prompts, **keys):
    return [
        {"prompt": f"q{number}", "response": f"a{score}", "score": score, **keys}
        for score in (1, 2)
        for number in prompts
    ]


@pytest.mark.parametrize(
    "keys", [{"ignore_keys": ["chosen", "rejected"]}, {"field_names": {"chosen": "one", "rejected": "other"}}], ids=str
)
def test_rows_are_gathered_where_the_recipe_takes_the_meaning_of_the_sides_away(tiny_tokenizer, tmp_path, keys):
    file = write_jsonl(tmp_path / "a.jsonl", scored_rows(range(40), chosen="yes", rejected="no"))
    keys = keys | {"sources": [file], "objective": "preference", "split_bytes": 1000}
    assert raysft.prepare(model=tiny_tokenizer, out=tmp_path / "store", **keys).groups() == 40


def test_rows_are_gathered_after_many_whole_pairs(tiny_tokenizer, tmp_path):
    pairs = [{"prompt": f"p{number}", "chosen": "good", "rejected": "bad"} for number in range(100)]
    file = write_jsonl(tmp_path / "a.jsonl", [*pairs, *scored_rows(range(40)), *pairs[:1]])
    keys = {"sources": [file], "objective": "preference", "split_bytes": 1000}
    store = raysft.prepare(model=tiny_tokenizer, out=tmp_path / "store", **keys)
    assert store.groups() == store.counts["kept"] == 141
