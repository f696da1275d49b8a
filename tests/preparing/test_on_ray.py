"""`prepare` and `raysft.pipeline` give the same packs on Ray as in one process."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
import zstandard

import raysft
from raysft.formats.load_recipe import load_recipe
from raysft.preparing.prepare import prepare_store
from raysft.store.shards import from_table
from tests.support import chat, read_jsonl, run_cli, write_jsonl, write_tokenizer

ROWS = [chat(f"question {number % 150}", f"answer {number % 150} " * (1 + number % 5)) for number in range(160)]


@pytest.fixture
def recipe(tiny_tokenizer, tmp_path):
    data = Path(write_jsonl(tmp_path / "data" / "plain.jsonl", ROWS)).read_bytes()
    (tmp_path / "data" / "packed.jsonl.gz").write_bytes(gzip.compress(data.replace(b"question", b"g")))
    (tmp_path / "data" / "packed.jsonl.zst").write_bytes(zstandard.compress(data.replace(b"question", b"z")))
    sources = [str(tmp_path / "data")]
    return {"sources": sources, "model": tiny_tokenizer, "max_length": 128, "split_bytes": 4000, "eval_fraction": 0.1}


def test_a_cluster_makes_the_same_store_as_one_process(cluster, recipe, tmp_path):
    recipe |= {"dedup": True, "eval": [write_jsonl(tmp_path / "held.jsonl", [chat("question 7", "other")])]}
    store = raysft.prepare(recipe, out=tmp_path / "store")
    assert (store.counts["records"], store.counts["duplicates"], store.counts["eval_prompts"]) == (481, 30, 2)
    assert store.manifest == prepare_store(load_recipe(recipe, out=str(tmp_path / "local")), prefer_here=True).manifest


def test_the_lazy_pipeline_gives_the_store_s_packs(cluster, recipe, tmp_path):
    dataset = raysft.pipeline(recipe)
    lazy_ids = [
        pack.ids.tolist() for block in dataset.iter_batches(batch_format="pyarrow") for pack in from_table(block)
    ]
    store = prepare_store(load_recipe(recipe, out=str(tmp_path / "store")), prefer_here=True)
    assert sorted(lazy_ids) == sorted(pack.ids.tolist() for pack in store.packs())


def test_a_source_may_be_the_user_s_own_dataset(cluster, tiny_tokenizer, tmp_path):
    import ray.data

    store = raysft.prepare(sources=[ray.data.from_items(ROWS[:20])], model=tiny_tokenizer, out=tmp_path / "store")
    assert sorted(sample.line for sample in store.samples()) == list(range(1, 21))


def test_a_cut_off_archive_fails_by_name_without_a_traceback(cluster, recipe, tmp_path):
    archive = tmp_path / "data" / "packed.jsonl.gz"
    archive.write_bytes(archive.read_bytes()[:-40])
    with pytest.raises(raysft.RaysftError, match=r"packed\.jsonl\.gz") as raised:
        raysft.prepare(recipe, out=tmp_path / "store")
    assert "Traceback" not in str(raised.value)


@pytest.mark.ray
def test_the_command_starts_its_own_ray_and_its_workers_import_neither_torch_nor_transformers(recipe, tmp_path):
    script = f"""
import sys, ray, raysft
ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
from raysft.preparing import run
real = run.prepare_split
def checked(*arguments):
    result = real(*arguments)
    assert not {{"torch", "transformers"}} & set(sys.modules)
    return result
run.prepare_split = checked
print(raysft.prepare({recipe!r}, out={str(tmp_path / "one")!r}).fingerprint)
"""
    on_one_cpu = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert on_one_cpu.returncode == 0, on_one_cpu.stderr
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    done = run_cli("prepare", "--recipe", tmp_path / "recipe.yaml", "--out", tmp_path / "two", "--address", "local")
    assert done.returncode == 0, done.stderr
    assert "480 = 480 kept" in done.stdout
    assert raysft.open_store(tmp_path / "two").fingerprint in on_one_cpu.stdout
    assert run_cli("export", tmp_path / "two", "--side", "all", "--to", tmp_path / "all.jsonl").returncode == 0
    assert len(read_jsonl(tmp_path / "all.jsonl")) == 480
    # With nothing to do, it does not even look for the cluster.
    again = run_cli(
        "prepare", "--recipe", tmp_path / "recipe.yaml", "--out", tmp_path / "two", "--address", "127.0.0.1:1"
    )
    assert (again.returncode, again.stdout) == (0, done.stdout)


@pytest.mark.parametrize("mistake", ["file", "model", "template"])
def test_a_mistake_is_one_line_before_ray_starts(recipe, tmp_path, mistake):
    source, model, words = {
        "file": (tmp_path / "missing.jsonl", recipe["model"], "missing.jsonl"),
        "model": (tmp_path / "data", tmp_path / "no" / "model", "neither a folder nor a Hub name"),
        "template": (tmp_path / "data", write_tokenizer(tmp_path / "base", template=None), "--chat-template"),
    }[mistake]
    done = run_cli("prepare", source, "--model", model, "--out", tmp_path / "store", "--address", "127.0.0.1:1")
    assert (done.returncode, done.stdout) == (2 if mistake == "file" else 1, "")
    [line] = done.stderr.splitlines()
    assert words in line
    assert not (tmp_path / "store").exists()
