"""A later raysft has more keys and better rules, and leaves an earlier one's stores as they are."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import raysft
from raysft.errors import RaysftError
from raysft.preparing.prepare import prepare_store
from raysft.recipe.reading import Limits
from raysft.recipe.recorded import _FORMAT_1, recorded
from raysft.recipe.source import Source
from raysft.samples.builder import SampleBuilder
from raysft.store.older import revisions
from tests.support import chat, write_jsonl


@pytest.fixture
def prepare(tiny_tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("data/a.jsonl"), [chat("q", "a"), chat("why", "because")])
    recipe = {"sources": ["data"], "model": tiny_tokenizer, "out": "store"}
    return lambda **keys: prepare_store(raysft.load_recipe(recipe, **keys), prefer_here=True)


def change_the_rules(monkeypatch):
    """Act as a later revision, in which every message ends with an exclamation mark."""
    build = SampleBuilder.build

    def louder(self, records):
        changed = []
        for record in records:
            messages = [replace(message, content=message.content + "!") for message in record.messages]
            changed.append(replace(record, messages=messages))
        return build(self, changed)

    monkeypatch.setattr(SampleBuilder, "build", louder)
    monkeypatch.setattr(revisions, "CHANGES", [*revisions.CHANGES, revisions.Change(99, "it is louder")])


def test_a_newer_key_counts_only_where_it_is_not_at_its_default(prepare, monkeypatch):
    for block, key in (("Recipe", "merge_records"), ("Source", "shuffle"), ("Limits", "paths")):
        monkeypatch.setitem(_FORMAT_1, block, _FORMAT_1[block].replace(key, ""))
    store = prepare()
    assert "merge_records" not in store.manifest.options and "paths" not in store.manifest.options["limits"]
    assert "shuffle" not in store.manifest.recipe["sources"][0]
    assert recorded(Source(path="a", shuffle=False))["shuffle"] is False and recorded(Limits(paths=3))["paths"] == 3
    with pytest.raises(RaysftError, match="merge_records at its default, not false"):
        prepare(merge_records=False)


def test_a_reader_ignores_manifest_keys_that_it_does_not_know(prepare):
    store = prepare()
    file = Path("store/manifest.json")
    data = json.loads(file.read_text())
    for block in (data, data["tokenizer"], data["sources"][0], data["shards"][0]):
        block["later"] = [1]
    file.write_text(json.dumps(data))
    assert raysft.open_store("store").manifest == store.manifest


def test_a_store_of_earlier_rules_stays_until_it_is_overwritten(prepare, monkeypatch, capsys):
    old = prepare()
    change_the_rules(monkeypatch)
    Path("data/a.jsonl").touch()
    assert prepare().manifest == old.manifest
    assert "Since then, it is louder. --overwrite" in capsys.readouterr().err
    reweighed = prepare(sources=["data:2"])
    assert (reweighed.fingerprint, reweighed.manifest.sources[0].weight) == (old.fingerprint, 2)
    new = prepare(overwrite=True)
    assert new.manifest.revision == 99 > old.manifest.revision and new.fingerprint != old.fingerprint
    assert new.manifest == prepare(out="fresh").manifest


@pytest.mark.parametrize("dedup", [False, True])
def test_splits_of_two_revisions_never_share_a_store(prepare, monkeypatch, dedup):
    old = prepare(dedup=dedup)
    change_the_rules(monkeypatch)
    write_jsonl(Path("data/b.jsonl"), [chat("more", "data")])
    with pytest.raises(RaysftError, match="its input has changed"):
        prepare(dedup=dedup)
    grown = prepare(dedup=dedup, overwrite=True)
    assert grown.manifest == prepare(dedup=dedup, out="fresh").manifest and old.shards()[0] not in grown.shards()


def test_without_its_work_folder_a_store_of_earlier_rules_is_never_replaced_unasked(prepare, monkeypatch):
    old = prepare()
    shutil.rmtree("store/work")
    change_the_rules(monkeypatch)
    for _ in range(2):
        with pytest.raises(RaysftError, match=r"It stays as it is.*--overwrite"):
            prepare()
    assert raysft.open_store("store").manifest == old.manifest and len(list(old.samples())) == 2
    assert prepare(overwrite=True).manifest.revision == 99
