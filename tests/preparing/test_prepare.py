"""These test `prepare` in one process. test_on_ray.py shows that a cluster gives the same store."""

import datetime
import json
import os
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from raysft import RaysftError, open_store
from raysft.cli.main import main
from raysft.formats.load_recipe import load_recipe
from raysft.preparing import plan, tasks
from raysft.preparing.prepare import prepare_store
from raysft.store.summary import store_summary
from raysft.tokenizing.engine import Engine
from tests.samples.building import TOOLS, calls, node, say
from tests.support import chat, read_jsonl, stock_template, write_jsonl


def chats(count, topic="q"):
    return [chat(f"{topic} {number}", f"answer {number} " * (1 + number % 5)) for number in range(count)]


def exported_lines(store):
    to = f"{store.path}.jsonl"
    main(["export", store.path, "--to", to])
    return Path(to).read_text().splitlines()


@pytest.fixture
def prepare(tiny_tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    defaults = {"model": tiny_tokenizer, "out": "store", "sources": ["data"], "max_length": 128}
    return lambda **keys: prepare_store(load_recipe(defaults | keys), prefer_here=True)


@pytest.fixture
def tokenized(monkeypatch):
    """Return a list to which the file of each split is added when it is tokenized."""
    names = []
    process_split = tasks.process_split

    def record_and_process(job, source, split, drops, sink):
        names.append(split.excerpts[0].name)
        return process_split(job, source, split, drops, sink)

    monkeypatch.setattr(tasks, "process_split", record_and_process)
    return names


def lines(store, side="train"):
    return sorted((sample.source, sample.line) for sample in store.samples(side))


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_every_record_is_kept_skipped_or_rejected_with_its_line(prepare):
    rows = [json.dumps(row) for row in chats(40)]
    rows[6] = '{"messages": ['
    rows[20] = json.dumps(chat("no reply"))
    rows[33] = json.dumps(chat("q", "#" * 500))
    Path("data").mkdir()
    Path("data/a.jsonl").write_text("\n".join(rows))
    store = prepare(split_bytes=700)
    assert len(store.shards()) > 4
    assert [store.counts[fate] for fate in ("records", "kept", "skipped", "rejected")] == [40, 37, 2, 1]
    assert [(reject["source"], reject["line"], reject["kind"]) for reject in store.rejects()] == [
        ("data/a.jsonl", 7, "rejected"),
        ("data/a.jsonl", 21, "skipped"),
        ("data/a.jsonl", 34, "skipped"),
    ]
    assert lines(store) == [("data/a.jsonl", line) for line in range(1, 41) if line not in (7, 21, 34)]
    exported = list(map(json.loads, exported_lines(store)))
    assert store.counts["tokens"] == sum(len(row["input_ids"]) for row in exported)
    assert store.counts["trained_tokens"] == sum(label != -100 for row in exported for label in row["labels"])
    assert set(exported[0]) == {"input_ids", "labels", "source", "line"}
    assert sum(pq.read_table(f"store/{shard.file}").num_rows for shard in store.shards()) == store.counts["packs"]


def test_the_summary_names_the_length_that_would_keep_the_lost_tokens(prepare):
    write_jsonl(Path("data/a.jsonl"), [*chats(5), chat("q", "#" * 300)])
    text = store_summary(prepare().manifest)
    length = int(text.split("; --max-length ")[1].split()[0])
    assert 300 < length < 340
    assert prepare(out="longer", max_length=length).counts["kept"] == 6


def test_too_many_rejects_fail_the_run_with_the_reasons_and_no_manifest(prepare, tokenized):
    write_jsonl(Path("data/a.jsonl"), [*chats(8), {"messages": 3}, {"messages": 4}])
    with pytest.raises(RaysftError, match=r"(?s)2 of 10 records.*data/a.jsonl:9"):
        prepare()
    assert not Path("store/manifest.json").exists()
    assert [row["line"] for row in read_jsonl("store/rejects.jsonl")] == [9, 10]
    assert prepare(max_rejects=0.2).counts["kept"] == 8
    assert len(tokenized) == 1


def test_a_source_with_nothing_kept_fails_with_the_remedy(prepare):
    write_jsonl(Path("data/a.jsonl"), chats(3))
    write_jsonl(Path("calls.jsonl"), [{"messages": [say("user", "q"), calls("Oslo")], "tools": TOOLS}])
    with pytest.raises(RaysftError, match=r"(?s)nothing of calls.jsonl.*--chat-template"):
        prepare(sources=["data", "calls.jsonl"])


def test_no_tree_and_no_prompt_is_on_both_sides(prepare):
    trees = [
        node("prompter", f"q {number % 30}", node("assistant", f"a{number}"), node("assistant", f"b{number}"))
        for number in range(60)
    ]
    write_jsonl(Path("data/a.jsonl"), trees)
    write_jsonl(Path("data/b.jsonl"), chats(30))
    store = prepare(eval_fraction=0.3)
    train, held_out = ({(line - 1) % 30 for _, line in lines(store, side)} for side in ("train", "eval"))
    assert train.isdisjoint(held_out)
    assert 3 <= len(held_out) <= 16
    assert lines(prepare(eval_fraction=0.3, seed=1, out="other"), "eval") != lines(store, "eval")


def test_training_records_with_an_evaluation_prompt_are_removed_by_default(prepare):
    write_jsonl(Path("data/a.jsonl"), chats(10))
    write_jsonl(Path("held.jsonl"), [chat("q 3", "another answer"), chat("new", "one")])
    store = prepare(eval=["held.jsonl"])
    [reject] = store.rejects()
    assert (reject["line"], reject["reason"], "held.jsonl:1" in reject["detail"]) == (4, "eval_prompt", True)
    assert lines(store, "eval") == [("held.jsonl", 1), ("held.jsonl", 2)]
    kept = prepare(eval=["held.jsonl"], keep_eval_prompts=True, out="other")
    assert (len(lines(kept)), kept.counts["eval_prompts"]) == (10, 1)


@pytest.mark.parametrize("part_records", [1_000_000, 7])
def test_duplicates_across_files_and_formats_are_counted_and_removed_on_request(prepare, monkeypatch, part_records):
    monkeypatch.setattr("raysft.preparing.searches.duplicates.PART_RECORDS", part_records)
    write_jsonl(Path("data/a.jsonl"), [*chats(20), chats(20)[0]])
    turns = [{"from": "human", "value": "q 5"}, {"from": "gpt", "value": "answer 5 "}]
    write_jsonl(
        Path("data/b.jsonl"), [{"conversations": turns}, {"conversations": [turns[0], {**turns[1], "value": "x"}]}]
    )
    counted = prepare(split_bytes=500)
    assert (counted.counts["duplicates"], counted.counts["kept"]) == (2, 23)
    removed = prepare(split_bytes=500, dedup=True, out="other")
    assert [(reject["source"], reject["line"], reject["detail"]) for reject in removed.rejects()] == [
        ("data/a.jsonl", 21, "it repeats data/a.jsonl:1."),
        ("data/b.jsonl", 1, "it repeats data/a.jsonl:6."),
    ]


def test_a_second_run_tokenizes_only_what_changed_and_equals_a_fresh_one(prepare, tokenized):
    write_jsonl(Path("data/a.jsonl"), chats(20))
    write_jsonl(Path("data/c.jsonl"), chats(20, "c"))
    first = prepare()
    tokenized.clear()
    os.utime("data/a.jsonl", (1, 1))
    assert prepare().manifest == first.manifest
    assert prepare(sources=["data:3"]).fingerprint == first.fingerprint
    write_jsonl(Path("data/b.jsonl"), chats(20, "b"))
    grown = prepare()
    assert tokenized == ["data/b.jsonl"]
    assert grown.fingerprint != first.fingerprint
    Path("data/c.jsonl").unlink()
    prepare()
    prepare(out="fresh")
    assert files_of("store") == files_of("fresh")


def test_an_added_file_redoes_the_splits_that_it_makes_duplicates_in(prepare, tokenized):
    write_jsonl(Path("data/b.jsonl"), chats(5, "b"))
    write_jsonl(Path("data/c.jsonl"), chats(5, "c"))
    prepare(dedup=True)
    tokenized.clear()
    write_jsonl(Path("data/a.jsonl"), chats(1, "c"))
    again = prepare(dedup=True)
    assert tokenized == ["data/a.jsonl", "data/c.jsonl"]
    assert again.manifest == prepare(dedup=True, out="fresh").manifest


def test_a_run_that_died_keeps_its_finished_splits(prepare, tokenized, monkeypatch):
    for name in "abc":
        write_jsonl(Path(f"data/{name}.jsonl"), chats(5, name))
    write_receipt = tasks.write_receipt

    def die_in_the_third_split(*arguments):
        if len(tokenized) >= 3:
            raise ZeroDivisionError
        write_receipt(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(tasks, "write_receipt", die_in_the_third_split)
        with pytest.raises(ZeroDivisionError):
            prepare()
    with pytest.raises(RaysftError, match="not a finished store"):
        open_store("store")
    tokenized.clear()
    prepare()
    assert tokenized == ["data/c.jsonl"]
    prepare(out="fresh")
    assert files_of("store") == files_of("fresh")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"max_length": 256}, "max_length 128, not 256"),
        ({"chat_template": "plain"}, "another chat template"),
        ({"add_tokens": ["<new>"]}, "another tokenizer"),
    ],
)
def test_other_options_are_refused_by_name_unless_overwriting(prepare, keys, named):
    write_jsonl(Path("data/a.jsonl"), chats(5))
    prepare()
    before = files_of("store")
    with pytest.raises(RaysftError, match=f"{named}.*--overwrite"):
        prepare(**keys)
    assert files_of("store") == before
    prepare(**keys, overwrite=True)
    prepare(**keys, out="fresh")
    assert files_of("store") == files_of("fresh")


def test_the_old_store_stays_readable_when_overwriting_fails(prepare):
    write_jsonl(Path("data/a.jsonl"), [*chats(5), chat("no reply")])
    old = prepare()
    before = lines(old), list(old.rejects()), old.tokenizer_files()
    with pytest.raises(RaysftError, match="nothing of data"):
        prepare(max_length=4, chat_template="plain", overwrite=True)
    now = open_store("store")
    assert (lines(now), list(now.rejects()), now.tokenizer_files()) == before


def test_overwrite_mends_a_damaged_shard(prepare):
    write_jsonl(Path("data/a.jsonl"), chats(5))
    shard = Path("store") / prepare().shards()[0].file
    sound = shard.read_bytes()
    shard.write_bytes(bytes(len(sound)))
    prepare(overwrite=True)
    assert shard.read_bytes() == sound


def test_nothing_that_raysft_did_not_write_is_deleted_or_replaced(prepare):
    write_jsonl(Path("data/a.jsonl"), chats(5))
    user_files = {
        name: write_jsonl(Path("store") / name, [name]) for name in ("notes.txt", f"train/{'a' * 32}.parquet", "work/x")
    }
    prepare()
    prepare(max_length=200, overwrite=True)
    assert all(read_jsonl(path) == [name] for name, path in user_files.items())
    for name in ("manifest.json", "rejects.jsonl"):
        user_file = write_jsonl(Path(f"has-{name}") / name, [{"theirs": 1}])
        with pytest.raises(RaysftError, match=name):
            prepare(out=f"has-{name}", overwrite=True)
        assert read_jsonl(user_file) == [{"theirs": 1}]


def test_a_template_s_date_is_pinned_so_that_tomorrow_gives_the_same_store(prepare, tokenized):
    write_jsonl(Path("data/a.jsonl"), chats(5))
    keys = {"chat_template": stock_template("llama3_2"), "max_length": 512}
    first = prepare(**keys, date=datetime.date(2001, 2, 3))
    assert prepare(**keys).manifest == first.manifest
    assert len(tokenized) == 1
    assert prepare(**keys, out="today").fingerprint != first.fingerprint


def test_an_engine_that_goes_wrong_is_caught_and_the_split_is_done_by_the_reference(prepare, monkeypatch):
    write_jsonl(Path("data/a.jsonl"), chats(30))
    sound = prepare()
    encode = Engine.encode

    def wrong(self, drafts):
        encoded = encode(self, drafts)
        if "answer" in drafts.texts[0]:
            return replace(encoded, ids=encoded.ids[::-1])
        return encoded

    monkeypatch.setattr(Engine, "encode", wrong)
    monkeypatch.setattr(plan, "_builders", {})
    caught = prepare(out="other")
    assert caught.shards() == sound.shards()
    assert "disagreed with its reference" in store_summary(caught.manifest)


def test_weights_and_trees_survive_export(prepare):
    weighted = chat("q", "a")
    weighted["messages"][1]["weight"] = 0.5
    shared = "a long shared question " * 3
    write_jsonl(Path("data/a.jsonl"), [weighted])
    write_jsonl(
        Path("data/b.jsonl"), [node("prompter", shared, *(node("assistant", f"The {number}") for number in range(3)))]
    )
    flat = prepare()
    tree = prepare(layout="tree", out="tree")
    assert sorted(exported_lines(flat)) == sorted(exported_lines(tree))
    assert {weight for line in exported_lines(flat) for weight in json.loads(line)["weights"]} == {0, 0.5, 1}
    assert tree.counts["tokens"] < 0.9 * flat.counts["tokens"]
    assert "--layout tree would" in store_summary(flat.manifest)


def test_an_unshuffled_source_keeps_its_order(prepare):
    write_jsonl(Path("data/a.jsonl"), chats(50))
    store = prepare(sources=[{"path": "data", "shuffle": False}], split_bytes=2000)
    assert [sample.line for sample in store.samples()] == list(range(1, 51))


def test_the_store_s_tokenizer_loads_in_transformers_with_its_template(prepare):
    from transformers import AutoTokenizer

    write_jsonl(Path("data/a.jsonl"), [chat("q", "a")])
    store = prepare(chat_template="plain", add_tokens=["<new>"])
    tokenizer = AutoTokenizer.from_pretrained(f"store/{store.manifest.tokenizer.folder}")
    assert tokenizer.apply_chat_template(chat("q", "a")["messages"])["input_ids"] == next(store.samples()).ids.tolist()
    assert [tokenizer.convert_tokens_to_ids("<new>")] == store.manifest.tokenizer.added_ids


def test_a_store_of_a_later_format_is_refused(prepare):
    write_jsonl(Path("data/a.jsonl"), chats(2))
    prepare()
    manifest = Path("store/manifest.json")
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 4'))
    with pytest.raises(RaysftError, match="Upgrade raysft"):
        open_store("store")
