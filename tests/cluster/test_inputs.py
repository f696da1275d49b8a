"""A store's input and its manifest are checked: neither may change, or be the store itself, without a word."""

import json
import os
from pathlib import Path

import pytest

import raysft
from raysft.cli.main import main
from raysft.errors import RaysftError
from raysft.preparing import sinks
from raysft.preparing.prepare import prepare_store
from tests.loading.stores import random_samples, write_store
from tests.support import chat, write_jsonl


@pytest.fixture
def prepare(tiny_tokenizer):
    def run(source, out, **keys):
        recipe = raysft.load_recipe(sources=[str(source)], model=tiny_tokenizer, out=out, **keys)
        return prepare_store(recipe, prefer_here=True)

    return run


def test_an_input_that_is_replaced_while_it_is_read_fails_the_run(prepare, tmp_path, monkeypatch):
    old, new = (write_jsonl(tmp_path / name, [chat(f"{name} {at}", "yes") for at in range(99)]) for name in "ab")
    os.utime(new, (1, 1))
    write_shard = sinks.write_shard

    def replacing(*given):
        if os.path.exists(new):
            os.replace(new, old)
        return write_shard(*given)

    monkeypatch.setattr(sinks, "write_shard", replacing)
    with pytest.raises(RaysftError, match="a changed while it was read"):
        prepare(old, tmp_path / "store", split_bytes=2500)
    assert not (tmp_path / "store/manifest.json").exists()
    again, fresh = (prepare(old, tmp_path / name, split_bytes=2500) for name in ("store", "fresh"))
    assert again.fingerprint == fresh.fingerprint and len(fresh.shards()) > 2


def test_a_store_is_never_read_as_a_source(prepare, tmp_path, capsys):
    write_jsonl(tmp_path / "d/a.jsonl", [*(chat(f"q{at}", "a") for at in range(9)), {"messages": 3}])
    with pytest.raises(RaysftError, match="rejected"):
        prepare(tmp_path / "d", tmp_path / "d/store")
    for source, out in (("d", "d/store"), ("d/**/*.json*", "d/store"), ("d/**/*.jsonl", "other")):
        assert prepare(tmp_path / source, tmp_path / out, max_rejects=0.5).counts["records"] == 10
    assert f"not read, as part of the store {tmp_path}/d/store" in capsys.readouterr().err
    with pytest.raises(RaysftError, match="only files of the store"):
        prepare(tmp_path / "d/store/train/*.parquet", tmp_path / "third")


@pytest.mark.parametrize("wrong", ["fewer", "more", "fewer in all too", "row groups"])
def test_the_loader_does_not_trust_the_manifest_s_pack_counts(tmp_path, wrong, capsys):
    store = write_store(tmp_path, {"a": random_samples(40)}, per_shard=99)
    manifest, change = json.loads(Path(store.path, "manifest.json").read_text()), 1 if wrong == "more" else -3
    if wrong == "row groups":
        manifest["group_packs"] = 2
    else:
        manifest["shards"][0]["packs"] += change
        manifest["counts"]["packs"] += change * (wrong == "fewer in all too")
    Path(store.path, "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(RaysftError, match=r"the manifest of .* is damaged"):
        list(raysft.Batches(store.path, 2))
    with pytest.raises(SystemExit):
        main(["batches", store.path, "--world-size", "2"])
    assert "is damaged" in capsys.readouterr().err
