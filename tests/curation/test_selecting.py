"""`where`, `transform`, `take`, `repeat`, `system`, `name` and a source's own options."""

import json
from collections import Counter
from pathlib import Path

import pytest

from raysft.curation.where import Where
from raysft.errors import RaysftError, Reject, UsageError
from raysft.loading.plan import Plan
from raysft.types import Entry
from tests.curation.texts import lines
from tests.support import CHATML, chat, write_jsonl, write_tokenizer

ROW = {"score": 4, "meta": {"lang": "en", "values": [1]}, "I-all": 2, "text": "5", **chat("Hello there", "hi")}


@pytest.fixture
def data(prepared):
    rows = [
        chat(f"question {number}", f"answer {number}", score=number % 5, meta={"lang": "en"}) for number in range(1, 41)
    ]
    return write_jsonl(Path("a.jsonl"), rows)


@pytest.mark.parametrize(
    ("text", "fate"),
    [
        ("score >= 4 and meta.lang in ('en', 'de')", "kept"),
        ("1 < score < 4", "filtered"),
        ("meta.values == [1] and meta['lang'].upper() == 'EN' and row['I-all'] == 2", "kept"),
        ("any(m.role == 'user' and matches('^Hel', m.content) for m in messages)", "kept"),
        ("len(messages[-1].content) > 2", "filtered"),
        ("absent > 1 or absent.deeper == 1 or 'x' in absent or score == 4", "kept"),
        ("absent is None and not meta.absent", "kept"),
        ("len(absent) > 0", "filtered"),
        ("text > 4", "kept"),
        ("meta.lang > 4", "where_error"),
        ("float(text) > 4", "kept"),
        ("meta.__class__", "filtered"),
        ("text.__class__", "where_error"),  # a key, never an attribute
    ],
)
def test_where_has_python_s_meaning_and_a_missing_key_is_none(text, fate):
    (result,) = Where(text)([Entry("a", 1, ROW)])
    assert (result.reason if isinstance(result, Reject) else "kept") == fate


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("score = 4", "is not an expression"),
        ("open('a.jsonl')", "cannot call `open`"),
        ("messages.pop()", "cannot call `messages.pop`"),
        ("max(messages, key=lambda m: 1)", "cannot use `lambda"),
        ("~(score > 3)", "cannot use `~"),
        ("score >= 0 or scroe > 1", "`scroe`, which no row has. Did you mean `score`"),
        ("meta.language == 'en'", "Did you mean `meta.lang`"),
        ("meta.lang == en", "`en`, which no row has.* needs quotes"),
    ],
)
def test_a_wrong_where_is_an_error(prepared, data, text, message):
    with pytest.raises(UsageError, match=message):
        prepared(data, where=text)


def test_a_key_of_one_late_row_is_no_error(prepared):
    write_jsonl(Path("a.jsonl"), [chat("q", "a")] * 200 + [chat("q", "a", rare=1)])
    store = prepared("a.jsonl", where="rare == 1", split_bytes=12_000)
    assert lines(store) == [201] and store.counts["skipped"] == store.counts["unlisted"] == 200
    assert list(store.rejects()) == [] and store.manifest.statistics["total"]["formats"].get("messages") > 32


EDITS = """
def tidy(row):
    if row["score"] == 0:
        return None
    if row["messages"][0]["content"] == "question 7":
        raise KeyError("seven")
    return [row, {"prompt": "extra", "completion": "yes", "score": 4}] if row["score"] == 1 else row
"""


@pytest.mark.parametrize("name", ["edits.py:tidy", "my_edits:tidy"])
def test_a_transform_drops_adds_and_rejects_rows_before_where(prepared, data, name):
    Path(name.partition(":")[0].removesuffix(".py") + ".py").write_text(EDITS)
    store = prepared(data, transform=name, where="score == 4")
    assert lines(store) == [line for line in range(1, 41) if line % 5 in (1, 4)]
    (reject,) = store.rejects()
    assert (reject["line"], reject["reason"]) == (7, "transform_error")
    assert f"{name} raised KeyError on line 6: 'seven'" in reject["detail"]
    with pytest.raises(RaysftError, match=r"(?s)--max-rejects.*transform_error"):
        prepared(data, transform=name, max_rejects=0.01, out="other")


def test_a_changed_transform_or_a_value_that_it_uses_redoes_the_store(prepared, data):
    Path("edits.py").write_text(EDITS)
    first = prepared(data, transform="edits.py:tidy")
    Path("edits.py").write_text(EDITS + "# a comment\n")
    commented = prepared(data, transform="edits.py:tidy")
    assert commented.shards() == first.shards() and commented.fingerprint == first.fingerprint
    Path("edits.py").write_text(EDITS.replace("== 0", "== 3"))
    assert 5 in lines(prepared(data, transform="edits.py:tidy"))

    def only(score):
        return lambda row: row if row["score"] == score else None

    assert [lines(prepared(data, transform=only(score)))[0] for score in (2, 3)] == [2, 3]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("none.py:tidy", "no such file"),
        ("edits.py:other", "names no function"),
        ("broken.py:tidy", "ZeroDivisionError on line 1"),
        ("no_such_module:tidy", "cannot be imported"),
        ("edits.py", "should name a function"),
        (lambda row: "text", "gave a str"),
        (lambda row: {"x": object()}, "not JSON"),
    ],
)
def test_a_wrong_transform_is_explained(prepared, data, transform, message):
    Path("edits.py").write_text(EDITS)
    Path("broken.py").write_text("1 / 0")
    with pytest.raises(RaysftError, match=message):
        prepared(data, transform=transform)


def test_a_transform_that_drops_rows_at_random_fails_a_run_that_searches(prepared, data):
    calls = []

    def every_third(row):
        calls.append(1)
        return row if len(calls) % 3 else None

    with pytest.raises(RaysftError, match="gave other rows when it ran a second time"):
        prepared(data, transform=every_third, take=5)


def test_a_transform_keeps_numbers_as_they_are_written(prepared):
    Path("a.jsonl").write_text('{"prompt": "Which version?", "completion": 3.10, "id": 123456789012345678901234567890}')
    stores = prepared("a.jsonl"), prepared("a.jsonl", transform=lambda row: row, out="b")
    assert stores[0].shards() == stores[1].shards()


def test_a_store_with_unlisted_records_verifies(raysft, prepared, data):
    prepared(data, take=5, where="score > 0")
    assert raysft("verify", "store").status == 0


def test_a_key_that_where_reads_is_not_reported_as_unread(raysft, data):
    findings = json.loads(raysft("validate", data, "--where", "score > 0", "--json").out)
    assert [unread["key"] for unread in findings["unread"]] == ["meta"]


def test_take_is_exact_seeded_and_nested_whatever_the_splits(prepared, data, capsys):
    ten = lines(prepared(data, take=10))
    assert len(ten) == 10 and ten != list(range(1, 11))
    assert lines(prepared(data, take=0.25, split_bytes=300, out="b")) == ten
    assert set(ten) < set(lines(prepared(data, take=11)))
    assert lines(prepared(data, take=10, seed=1, out="c")) != ten
    assert len(lines(prepared(data, take=7, where="score == 1"))) == 7
    assert len(lines(prepared(data, take=9, where="score == 1"))) == 8
    assert "asks for 9 records, and only 8 reach it" in capsys.readouterr().err
    write_jsonl(Path("same/1.jsonl"), [chat("q", "a")] * 3)
    write_jsonl(Path("same/2.jsonl"), [chat("q", "a")] * 3)
    assert prepared("same", take=3).counts["kept"] == 3
    for wrong in (0, -1, "many", True):
        with pytest.raises(UsageError, match="should be a number of records"):
            prepared(data, take=wrong)
    with pytest.raises(UsageError, match="a share is at most 1"):
        prepared(data, take=1.5)


def test_repeat_shows_each_pack_so_often_in_an_epoch_and_a_resumed_run_sees_a_change(prepared, data):
    sources = [{"path": data, "name": "thrice", "repeat": 3}, {"path": data, "name": "once"}]
    store = prepared(*sources)
    plan = Plan(store, 4)
    packs = store.counts["sources"]["thrice"]["packs"]
    seen = Counter(pack for step in range(plan.steps_per_epoch) for pack in plan.packs(step))
    assert [seen[pack] for pack in range(store.counts["packs"])] == [3] * packs + [1] * (store.counts["packs"] - packs)
    assert Plan(store, 4, weights={"once": 1}).epoch_packs == store.counts["packs"]
    again = prepared(sources[0] | {"repeat": 2}, sources[1])
    assert again.shards() == store.shards() and "repeat" in Plan(again, 4).changes(plan.state(0))[0]


def test_a_source_has_its_own_system_prompt_masks_and_template_variables(raysft, prepared, tmp_path):
    model = write_tokenizer(tmp_path / "model", "{{ mood }}" + CHATML)
    write_jsonl(Path("a.jsonl"), [chat("q1", "a1", "q2", "a2"), chat("q", "a", system="its own")])
    options = {"name": "own", "system": "Be brief.", "train_on": "last", "template_variables": {"mood": "calm"}}
    recipe = {"model": model, "template_variables": {"mood": "plain"}, "max_length": 256}
    recipe["sources"] = ["a.jsonl", {"path": "a.jsonl", **options}]
    store = prepared(*recipe.pop("sources"), **recipe)
    plain, changed = (raysft("inspect", "store", "--pack", pack) for pack in (0, store.counts["packs"] - 1))
    assert "plain⟪" in plain.out and "Be brief." not in plain.out and "⟦a1" in plain.out
    assert changed.out.count("Be brief.") == changed.out.count("its own") == 1 and changed.out.count("calm⟪") == 2
    assert "⟦a1" not in changed.out and "⟦a2" in changed.out
    Path("r.yaml").write_text(json.dumps(recipe | {"sources": [{"path": "a.jsonl", **options}]}))
    shown = raysft("inspect", "--recipe", "r.yaml", "--line", 1).out
    assert "calm⟪" in shown and "Be brief." in shown and "⟦a1" not in shown


def test_the_chat_template_may_be_another_model_s(raysft, data, tiny_tokenizer, tmp_path, monkeypatch):
    other = write_tokenizer(tmp_path / "other", "borrowed" + CHATML)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"org/chat-1.5": other}[name])
    for name in (other, "org/chat-1.5"):
        assert "│ borrowed" in raysft("inspect", data, "--model", tiny_tokenizer, "--chat-template", name).out
    bare = write_tokenizer(tmp_path / "bare", None)
    assert "has no chat template" in raysft("inspect", data, "--model", tiny_tokenizer, "--chat-template", bare).err


def test_lists_frames_and_datasets_are_named_and_weighted_sources(prepared):
    import datasets
    import pandas as pd

    rows = [{"prompt": f"q{number}", "completion": "a", "score": number} for number in range(1, 9)]
    kinds = {"list": rows, "frame": pd.DataFrame(rows), "hf": datasets.Dataset.from_list(rows)}
    sources = [
        {"dataset": dataset, "name": name, "weight": 2, "where": "score > 2", "take": 4}
        for name, dataset in kinds.items()
    ]
    store = prepared(*sources, split_bytes=100)
    assert [(source.name, source.weight) for source in store.manifest.sources] == [(name, 2) for name in kinds]

    def samples_of(name):
        return sorted((sample.line, sample.ids.tolist()) for sample in store.samples() if sample.source == name)

    samples = samples_of("list")
    assert samples == samples_of("frame") == samples_of("hf")
    assert len(samples) == 4 and all(line > 2 for line, _ in samples)
    with pytest.raises(UsageError, match="give one split"):
        prepared({"dataset": datasets.DatasetDict(train=kinds["hf"])})
