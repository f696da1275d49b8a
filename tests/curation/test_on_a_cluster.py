"""`raysft.read`, the classifier example, and a whole mix on two nodes."""

import gzip
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import raysft as package
from raysft.preparing.prepare import prepare_store
from tests.support import ROOT, chat, write_jsonl


def places(store):
    return sorted((sample.source, sample.line, sample.ids.tolist()) for sample in store.samples())


def test_rows_that_went_through_ray_keep_their_file_line_and_key_order(cluster, prepared, tiny_tokenizer, tmp_path):
    rows = [
        {"z": index, **chat(f"question {index}", "answer"), "a": {"y": 1, "b": 2} if index % 2 else 3}
        for index in range(40)
    ]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/1.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "data/2.jsonl").write_text(f"{text}\n{{broken\n{text}")
    source = {"path": str(tmp_path / "data"), "where": "z % 3"}
    dataset = package.read(source, split_bytes=3000).materialize()
    read_rows = dataset.take_all()
    wanted = [row for row in rows if row["z"] % 3]
    assert [row["record"] for row in read_rows[:52]] == [json.dumps(row, separators=(",", ":")) for row in wanted * 2]
    through_ray = package.prepare(sources=[dataset], model=tiny_tokenizer, out="through")
    direct = prepared(source)
    assert places(through_ray) == places(direct) and len(places(direct)) == 78
    assert list(through_ray.rejects()) == list(direct.rejects()) and direct.counts["rejected"] == 1
    assert places(prepared({"dataset": read_rows[::-1]}, out="reversed")) == places(direct)


def test_read_runs_a_transforms_file_once_in_this_process(cluster, tmp_path, capsys):
    (tmp_path / "edit.py").write_text("print('loading a model')\ndef edit(row):\n    return row\n")
    write_jsonl(tmp_path / "chats.jsonl", [chat("question", "answer")])
    package.read({"path": str(tmp_path / "chats.jsonl"), "transform": f"{tmp_path}/edit.py:edit"})
    assert capsys.readouterr().out.splitlines().count("loading a model") == 1


@pytest.mark.parametrize(("key", "value"), [("take", 1), ("system", "Be brief.")])
def test_read_refuses_a_key_that_it_would_not_apply(tmp_path, key, value):
    write_jsonl(tmp_path / "chats.jsonl", [chat("question", "answer")])
    with pytest.raises(package.RaysftError, match=f"`{key}` is for records"):
        package.read({"path": str(tmp_path / "chats.jsonl"), key: value})


def test_the_classifier_example_keeps_the_records_that_score_high(cluster, tiny_tokenizer, tmp_path, monkeypatch):
    import torch
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=512, num_labels=1, initializer_range=1.0, **sizes)
    folder = tmp_path / "classifier"
    BertForSequenceClassification(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_tokenizer, pad_token="<|endoftext|>").save_pretrained(folder)
    example = str(ROOT / "examples/classify.py")
    data = ROOT / "examples/chats.jsonl"
    scores = runpy.run_path(example)["Scorer"](folder)({"record": data.read_text().splitlines()})["quality"].tolist()
    least = sum(sorted(scores)[14:16]) / 2
    arguments = [example, data, folder, tiny_tokenizer, tmp_path / "store", f"--least={least}"]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    runpy.run_path(example, run_name="__main__")
    kept = [place[:2] for place in places(package.open_store(tmp_path / "store"))]
    assert kept == [(str(data), line) for line, score in enumerate(scores, 1) if score > least] and len(kept) == 15


TWO_NODES = """
import os, sys, ray, raysft, raysft.preparing.searches.shares
from ray.cluster_utils import Cluster
work = os.getcwd()
os.chdir("/")  # the nodes cannot find the transforms' files
cluster, node = Cluster(), {"num_cpus": 1, "object_store_memory": 100_000_000}
try:
    cluster.add_node(include_dashboard=False, **node)
    cluster.add_node(**node)
    os.chdir(work)
    raysft.preparing.searches.shares.SHARE_RECORDS = 1500
    raysft.prepare("recipe.yaml", out="two", address=cluster.address)
finally:
    cluster.shutdown()
"""


@pytest.mark.ray
def test_a_mix_of_five_real_files_is_the_same_in_one_process_and_on_two_nodes(shared, prepared, tiny_tokenizer):
    shutil.copytree(ROOT / "examples", "examples")
    Path("own_edits.py").write_text("def shout(row):\n    return row | {'output': row['output'] + '！'}\n")
    recipe = yaml.safe_load((ROOT / "jobs/recipes/tulu-3.yaml").read_text())
    assert len(package.load_recipe(recipe).sources) == 5
    files = {
        "glaive_toolcall_en_demo.json": {"repeat": 2},
        "dummy_conversation.json": {"transform": "examples/edits.py:drop_other_identities", "take": 100},
        "codegen-instruct.json": {"where": "'python' in instruction.lower()", "system": "Write code.", "take": 0.25},
        "oaast_sft_zh.json": {"transform": "own_edits:shout", "train_on": "last", "take": 200},
        "oasst1_en_validation.trees.jsonl": {"take": 30},
    }
    questions = [row["instruction"] for row in json.loads((shared / "data/oaast_sft_zh.json").read_text())[:40]]
    recipe |= {"model": tiny_tokenizer, "chat_template": None, "split_bytes": 400_000, "max_length": 8192}
    recipe["max_lost"] = 1  # this template shows no tools
    recipe["sources"] = [{"path": str(shared / "data" / name), "name": name, **keys} for name, keys in files.items()]
    recipe["decontaminate"] = [write_jsonl(Path("test.jsonl").absolute(), [{"question": text} for text in questions])]
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    done = subprocess.run([sys.executable, "-c", TWO_NODES], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    in_process = prepare_store(package.load_recipe(recipe, out="one"), prefer_here=True)
    on_nodes = package.open_store("two")
    assert in_process.manifest == on_nodes.manifest and list(in_process.rejects()) == list(on_nodes.rejects())
    reasons = {key.partition(":")[2] for key in in_process.manifest.statistics["total"]["reasons"]}
    assert reasons >= {"filtered", "duplicate", "contaminated", "near_duplicate", "not_taken"}
    assert in_process.manifest.statistics["curation"]["benchmarks"][0]["found"] == 40
