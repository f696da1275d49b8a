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
from raysft.reading.hub import _quiet_datasets
from tests.accounting.decoded import answers
from tests.curation.hub import COMMITS, TOKEN, Hub
from tests.support import chat, write_jsonl


def write_data_set(folder, splits_by_config, files=1, prefix=""):
    """Write a data set with its card. Each split has this many files, of three records each."""
    configs = []
    for config, splits in splits_by_config.items():
        (folder / config).mkdir(parents=True)
        for split in splits:
            for index in range(files):
                rows = [chat(f"{prefix}{config} {split} {index} {row}", "yes") for row in range(3)]
                pq.write_table(pa.Table.from_pylist(rows), folder / config / f"{split}-{index:05}.parquet")
        configs.append({"config_name": config, "data_files": [{"split": s, "path": f"{config}/{s}-*"} for s in splits]})
    (folder / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")


def files_in(store, side="train"):
    return sorted({sample.source for sample in store.samples(side)})


def test_a_local_folder_is_read_by_config_and_split_and_an_ambiguous_one_lists_them(prepared):
    write_data_set(Path("set"), {"en": ["train", "test"], "de": ["dev", "test"], "fr": ["only"]})
    store = prepared({"path": "set", "config": "en"}, eval=[{"path": "set", "config": "en", "split": "test"}])
    assert [source.name for source in store.manifest.sources] == ["set/en", "set/en/test"]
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


@pytest.mark.parametrize("form", ["parquet", "saved", "dataset"])
def test_a_class_is_read_by_its_name(prepared, form):
    import datasets

    rows = datasets.Dataset.from_list(
        [{"prompt": "q", "completion": text, "label": index} for index, text in enumerate("AB")]
    )
    rows = rows.cast_column("label", datasets.ClassLabel(names=["good", "bad"]))
    rows.to_parquet("parquet")
    rows.save_to_disk("saved")
    assert answers(prepared({"dataset": rows, "name": form} if form == "dataset" else form)) == ["A"]


@pytest.mark.parametrize("option", ["filters", "field", "features"])
def test_a_card_s_options_give_the_rows_of_load_dataset(prepared, monkeypatch, tmp_path, option):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [{"prompt": f"q{index}", "completion": f"a{index}", "kind": index % 2} for index in range(6)]
    Path("set").mkdir()
    card = {"configs": [{"config_name": "default", "data_files": "rows.*"}]}
    if option == "filters":
        pq.write_table(pa.Table.from_pylist(rows), "set/rows.parquet")
        card["configs"][0]["filters"] = [["kind", "==", 1]]
    elif option == "field":
        Path("set/rows.json").write_text(json.dumps({"data": rows[:1], "wanted": rows[1:4]}))
        card["configs"][0]["field"] = "wanted"
    else:
        write_jsonl(Path("set/rows.jsonl"), [{"prompt": row["prompt"], "completion": row["kind"]} for row in rows])
        names = {"class_label": {"names": {"0": "even", "1": "odd"}}}
        card["dataset_info"] = {
            "features": [{"name": "prompt", "dtype": "string"}, {"name": "completion", "dtype": names}]
        }
    Path("set/README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    trained = answers(prepared("set"))
    with _quiet_datasets():
        loaded = datasets.load_dataset(str(tmp_path / "set"), split="train")
    named = getattr(loaded.features["completion"], "int2str", list)(list(loaded["completion"]))
    assert trained == sorted(named) and len(named) == (6 if option == "features" else 3)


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
    write_data_set(Path("hub/org/chats/v1"), {"default": ["train"]}, prefix="old ")
    write_data_set(Path("hub/org/gated/main"), {"default": ["train"]})
    write_jsonl(Path("own.jsonl"), [chat("Default test 4 2!", "leaked"), chat("default train 4 2", "clean")])
    for branch in COMMITS:
        folder = Path("hub/org/filtered", branch)
        write_data_set(folder, {"default": ["train"]})
        card = folder / "README.md"
        card.write_text(card.read_text().replace('"config_name"', '"columns": ["messages"], "config_name"'))
    calls = {
        "plain": {"sources": ["org/chats"]},
        "old": {"sources": [{"path": "org/chats", "revision": "v1"}]},
        "clean": {"sources": ["own.jsonl"], "decontaminate": ["org/chats"]},
        "filtered": {"sources": ["org/filtered"]},
        "cached": {"sources": ["org/filtered"], "revision": "v1"},
        "missing": {"sources": ["org/none"]},
        "no-branch": {"sources": [{"path": "org/chats", "revision": "v9"}]},
        "locked": {"sources": ["org/gated"]},
        "opened": {"sources": ["org/gated"], "environment": {"HF_TOKEN": TOKEN}},
    }
    with Hub(tmp_path / "hub") as hub:
        hub.busy = {"cursor=4", "GET /datasets/org/chats/resolve/" + COMMITS["main"] + "/default/train-00003"}
        hub.busy |= {"org/chats/resolve/main/README.md", "org/filtered/resolve/v1/README.md"}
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
    assert files_in(plain) == [f"hf://datasets/org/chats/default/train-0000{index}.parquet" for index in range(5)]
    assert [package.open_store(name).counts["kept"] for name in ("filtered", "cached")] == [3, 3]
    assert [store.counts["kept"] for store in (plain, old, opened)] == [15, 3, 3]
    assert [store.manifest.recipe["sources"][0]["revision"] for store in (plain, old)] == list(COMMITS.values())
    assert [sample.line for sample in clean.samples()] == [2]
    assert clean.manifest.recipe["decontaminate"][0]["revision"] == COMMITS["main"]
