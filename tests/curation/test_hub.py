"""Data sets by name, config, split and revision: on a mock Hub, and in local folders."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raysft as package
from raysft.errors import UsageError
from tests.curation.hub import COMMITS, TOKEN, Hub
from tests.support import chat, write_jsonl


def write_data_set(folder, parts, files=1, mark=""):
    """`parts` has the splits of each config. Each file has three records."""
    configs = []
    for config, splits in parts.items():
        (folder / config).mkdir(parents=True)
        for split in splits:
            for at in range(files):
                rows = [chat(f"{mark}{config} {split} {at} {row}", "yes") for row in range(3)]
                pq.write_table(pa.Table.from_pylist(rows), folder / config / f"{split}-{at:05}.parquet")
        configs.append({"config_name": config, "data_files": [{"split": s, "path": f"{config}/{s}-*"} for s in splits]})
    (folder / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")


def files_in(store, side="train"):
    return sorted({sample.source for sample in store.samples(side)})


def test_a_local_folder_is_read_by_config_and_split_and_an_ambiguous_one_lists_them(prepared):
    write_data_set(Path("set"), {"en": ["train", "test"], "de": ["dev", "test"], "fr": ["only"]})
    store = prepared({"path": "set", "config": "en"}, eval=[{"path": "set", "config": "en", "split": "test"}])
    assert [one.name for one in store.manifest.sources] == ["set/en", "set/en/test"]
    assert (files_in(store), files_in(store, "eval")) == (["set/en/train-00000.parquet"], ["set/en/test-00000.parquet"])
    assert files_in(prepared("set", config="fr")) == ["set/fr/only-00000.parquet"]
    for keys, message in (
        ({"split": "test"}, "has several configs. .* one of: en, de, fr"),
        ({"config": "de"}, "has several splits. .* one of: dev, test"),
        ({"config": "es"}, "has no config 'es'"),
        ({"config": "en", "split": "train[:9]"}, "one of: train, test. .* use `take`"),
    ):
        with pytest.raises(UsageError, match=message):
            prepared("set", **keys)


def test_a_folder_without_a_card_has_the_splits_that_its_files_are_named_for(prepared):
    import datasets

    for split in ("train", "test"):
        write_jsonl(Path(f"set/{split}.jsonl"), [chat(split, "yes")])
    assert files_in(prepared("set", split="test")) == ["set/test.jsonl"]
    rows = datasets.Dataset.from_list([chat("q", "a")])
    datasets.DatasetDict(train=rows, test=rows).save_to_disk("saved")
    assert files_in(prepared("saved", split="test")) == ["saved/test/data-00000-of-00001.arrow"]
    with pytest.raises(UsageError, match="are for a Hub name or a local folder"):
        prepared("set/test.jsonl", split="test")


# The Hub's address is read when its libraries are imported, so the calls are made in one process of their own.
CALLS = """
import json, os, sys, time
def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print("refused a look-up of", arguments[0], file=sys.stderr)
        os._exit(3)
sys.addaudithook(only_loopback)
time.sleep = lambda seconds: None  # before each retry
import raysft
for name, keys in json.loads(sys.argv[1]).items():
    os.environ.update(keys.pop("environment", {}))
    try:
        raysft.prepare(model=sys.argv[2], out=name, **keys)
    except raysft.RaysftError as error:
        print(name, error)
"""


def test_the_hub_by_name_with_paging_a_rate_limit_revisions_and_a_gated_set(tiny_tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data_set(Path("hub/org/chats/main"), {"default": ["train", "test"]}, files=5)
    write_data_set(Path("hub/org/chats/v1"), {"default": ["train"]}, mark="old ")
    write_data_set(Path("hub/org/gated/main"), {"default": ["train"]})
    write_jsonl(Path("own.jsonl"), [chat("Default test 4 2!", "leaked"), chat("default train 4 2", "clean")])
    calls = {
        "plain": {"sources": ["org/chats"]},
        "old": {"sources": [{"path": "org/chats", "revision": "v1"}]},
        "clean": {"sources": ["own.jsonl"], "decontaminate": ["org/chats"]},
        "missing": {"sources": ["org/none"]},
        "no-branch": {"sources": [{"path": "org/chats", "revision": "v9"}]},
        "locked": {"sources": ["org/gated"]},
        "opened": {"sources": ["org/gated"], "environment": {"HF_TOKEN": TOKEN}},
    }
    with Hub(tmp_path / "hub") as hub:
        hub.busy = {"cursor=4", "GET /datasets/org/chats/resolve/" + COMMITS["main"] + "/default/train-00003"}
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "*", "no_proxy": "*"}
        command = [sys.executable, "-c", CALLS, json.dumps(calls), tiny_tokenizer]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        hub.shutdown()
    assert done.returncode == 0 and not hub.busy, done.stderr
    failures = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert list(failures) == ["missing", "no-branch", "locked"], done.stdout
    assert "is no file or folder" in failures["missing"] and "'v9' doesn't exist" in failures["no-branch"]
    assert "is a gated dataset" in failures["locked"] and "hf auth login" in failures["locked"]
    plain, old, clean, opened = map(package.open_store, ["plain", "old", "clean", "opened"])
    assert files_in(plain) == [f"hf://datasets/org/chats/default/train-0000{at}.parquet" for at in range(5)]
    assert [one.counts["kept"] for one in (plain, old, opened)] == [15, 3, 3]
    assert [one.manifest.recipe["sources"][0]["revision"] for one in (plain, old)] == list(COMMITS.values())
    assert [sample.line for sample in clean.samples()] == [2]
    assert clean.manifest.recipe["decontaminate"][0]["revision"] == COMMITS["main"]
