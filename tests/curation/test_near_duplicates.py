"""`dedup: near`, and the word hashes that it rests on."""

import random
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysft.curation.words import words_of
from tests.curation.texts import edited, jaccard, left_out, lines, sentence, slow_words, some_words
from tests.support import chat, write_jsonl

TEXTS = st.lists(st.text("abAB é\u0301ß1１.,'’-\n中文あ😀", max_size=30), max_size=6)


@given(TEXTS)
def test_words_are_those_of_the_slow_definition(texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raysft.curation.words._CHUNK_CHARACTERS", 7)
        hashed = words_of(texts)
    wanted = list(map(slow_words, texts))
    assert (hashed.starts[1:] - hashed.starts[:-1]).tolist() == list(map(len, wanted))
    flat = [word for words in wanted for word in words]
    assert (
        len(set(flat)) == len(set(hashed.hashes.tolist())) == len(set(zip(flat, hashed.hashes.tolist(), strict=True)))
    )


def as_chat(words, separator=" "):
    return chat(separator.join(words[:20]), separator.join(words[20:]))


@pytest.mark.parametrize("chinese", [False, True])
def test_planted_copies_are_found_at_similarity_09_and_kept_at_05(prepared, chinese):
    dice = random.Random(1)
    separator = "" if chinese else " "
    originals = [some_words(dice, dice.randint(60, 200), chinese) for _ in range(600)]
    copies = []
    for words, similarity in zip(originals, [0.5, 0.9] * 300, strict=True):
        copies.append(edited(dice, words, similarity, chinese))
        assert abs(jaccard(separator.join(words), separator.join(copies[-1])) - similarity) < 0.02
    for name, rows in (("a.jsonl", originals), ("b.jsonl", copies)):
        write_jsonl(Path(name), [as_chat(words, separator) for words in rows])
    drops = left_out(prepared("a.jsonl", "b.jsonl", dedup="near", max_length=2048), "near_duplicate")
    assert all(drop["source"] == "b.jsonl" and f"a.jsonl:{drop['line']}, which" in drop["detail"] for drop in drops)
    recall = sum(drop["line"] % 2 == 0 for drop in drops) / 300  # the copies at 0.9 are on the even lines
    false_removals = sum(drop["line"] % 2 == 1 for drop in drops) / 300
    print(f"recall {recall:.1%}, false removals {false_removals:.1%}")
    assert recall >= 0.95 and false_removals < 0.01
    percentages = [int(re.search(r"(\d+)%", drop["detail"])[1]) for drop in drops]
    assert abs(sum(percentages) / len(percentages) - 90) < 1.5


def test_shared_system_prompts_and_tools_do_not_make_records_alike(prepared):
    dice = random.Random(2)
    tools = [{"type": "function", "function": {"name": "look", "description": sentence(dice, 200)}}]
    rows = [chat(sentence(dice, 5), sentence(dice, 5), system="", tools=tools) for _ in range(6)]
    shared = sentence(dice, 200)
    rows = [row | {"system": shared} for row in rows] + [
        rows[0] | {"system": "another"},
        chat("👍", "!"),
        chat("?", "👎"),
    ]
    store = prepared(write_jsonl(Path("a.jsonl"), rows), dedup="near", max_length=4096, allow=["tools_dropped"])
    assert [reject["line"] for reject in store.rejects()] == [7]


def test_prompts_alone_are_compared_only_on_request(prepared):
    dice = random.Random(3)
    prompt = sentence(dice)
    write_jsonl(Path("a.jsonl"), [chat(text, sentence(dice)) for text in (prompt, prompt.upper() + "?", "other")])
    assert lines(prepared("a.jsonl", dedup="near", max_length=256)) == [1, 2, 3]
    assert lines(prepared("a.jsonl", dedup="near", near_duplicates={"by": "prompt"}, max_length=256, out="b")) == [1, 3]


def test_the_record_that_is_named_stays_and_a_chain_does_not_run_on(prepared):
    words = some_words(random.Random(4), 700)
    write_jsonl(Path("a.jsonl"), [as_chat(words[index * 16 : index * 16 + 400]) for index in range(12)])
    store = prepared("a.jsonl", dedup="near", max_length=4096)
    named = {int(re.search(r":(\d+), which", reject["detail"])[1]) for reject in store.rejects()}
    assert named <= set(lines(store)) and 1 in named and 3 <= store.counts["kept"] <= 6


def test_a_lower_threshold_finds_looser_copies(prepared):
    dice = random.Random(7)
    originals = [some_words(dice, 100) for _ in range(30)]
    write_jsonl(
        Path("a.jsonl"), [as_chat(words) for words in originals + [edited(dice, words, 0.67) for words in originals]]
    )
    for threshold, kept in ((0.5, 30), (0.8, 60)):
        keys = {"near_duplicates": {"threshold": threshold}, "max_length": 1024, "overwrite": True}
        assert prepared("a.jsonl", dedup="near", **keys).counts["kept"] == kept


def test_evaluation_keeps_its_own_copy_and_training_loses_its(prepared):
    words = some_words(random.Random(5), 80)
    write_jsonl(Path("a.jsonl"), [as_chat(words), chat("other", "one")])
    write_jsonl(Path("b.jsonl"), [as_chat(["so", *words]), as_chat(["well", *words])])
    store = prepared("a.jsonl", eval=["b.jsonl"], dedup="near", max_length=1024)
    assert (lines(store), lines(store, "eval")) == ([2], [1])


def test_any_number_of_shares_and_a_file_added_later_give_the_same_store(prepared, monkeypatch, capsys):
    dice = random.Random(6)
    originals = [some_words(dice, 60) for _ in range(60)]
    write_jsonl(Path("d/2.jsonl"), [as_chat(words) for words in originals + [[*words, "x"] for words in originals[:9]]])
    write_jsonl(Path("other.jsonl"), [chat(sentence(dice), "yes") for _ in range(30)])
    write_jsonl(Path("test.jsonl"), [{"question": " ".join(words[:20])} for words in originals[5:20:3]])
    sources = [{"path": "d", "take": 25}, "other.jsonl"]
    keys = {"dedup": "near", "decontaminate": ["test.jsonl"], "max_length": 512, "split_bytes": 2500}
    before = prepared(*sources, **keys)
    write_jsonl(Path("d/1.jsonl"), [as_chat([*words, "y"]) for words in originals[30:50]])
    capsys.readouterr()
    grown = prepared(*sources, **keys)
    assert "and kept" in capsys.readouterr().err and grown.manifest != before.manifest
    assert grown.counts["sources"]["d"]["kept"] == 25 and len(left_out(grown, "near_duplicate")) == 27
    assert prepared(*sources, **keys).manifest == grown.manifest and "up to date" in capsys.readouterr().err
    monkeypatch.setattr("raysft.preparing.searches.shares.SHARE_RECORDS", 15)
    fresh = prepared(*sources, **keys, out="fresh")
    assert fresh.manifest == grown.manifest and list(fresh.rejects()) == list(grown.rejects())
    assert sorted(file.name for file in Path("store/work").iterdir()) == sorted(
        file.name for file in Path("fresh/work").iterdir()
    )
