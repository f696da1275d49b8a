"""What `raysft train` refuses before it starts Ray, and how it places workers."""

import shutil
from pathlib import Path

import pytest

from raysft.cli.main import main
from raysft.cluster import capacity
from raysft.cluster.capacity import LargestCluster
from raysft.modeling.weights.compatibility import check_model
from raysft.recipe.training import TrainOptions
from raysft.training.driver import launch, placement
from tests import support
from tests.loading.stores import random_samples, tiny, tree_samples, write_store


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(launch, "connect", lambda *given: pytest.fail("Ray was started"))

    def refused(*arguments, status=1):
        with pytest.raises(SystemExit) as stop:
            main(["train", "--out", str(tmp_path / "run"), *map(str, arguments)])
        assert stop.value.code == status
        return capsys.readouterr().err.splitlines()[-1]

    return refused


def test_a_store_of_another_tokenizer_is_refused(store, tmp_path, refusal):
    other = support.write_tokenizer(tmp_path / "other", specials=("<|endoftext|>", "<|im_end|>", "<|im_start|>"))
    tiny("llama", vocabulary=512).save_pretrained(other)
    assert "'<|im_start|>' is token 1 in the store and 2 for the model" in refusal(store.path, "--model", other)
    tiny("llama", vocabulary=300).save_pretrained(tmp_path / "bare")
    assert "only 300 embeddings" in refusal(store.path, "--model", tmp_path / "bare")


def test_a_sample_longer_than_the_context_is_refused_but_a_longer_pack_is_not(tmp_path, refusal):
    model = support.write_tokenizer(tmp_path / "model")
    tiny("gpt2", vocabulary=512, n_positions=30).save_pretrained(model)
    assert check_model(write_store(tmp_path / "short", {"a": random_samples(30, longest=30)}, model=model), model) == []
    long = write_store(tmp_path / "long", {"a": random_samples(30)}, model=model)
    message = refusal(long.path)
    assert "chats.jsonl:" in message and "--max-length 30" in message


def test_trees_are_refused_for_recurrent_layers(tmp_path, refusal):
    model = support.write_tokenizer(tmp_path / "model")
    tiny("mamba", "eager", vocabulary=512).save_pretrained(model)
    assert "--layout flat" in refusal(
        write_store(tmp_path / "s", {"a": tree_samples(3)}, model=model, layout="tree").path
    )


def test_a_shard_that_is_cut_short_or_missing_is_refused(store, tmp_path, refusal):
    shard = Path(shutil.copytree(store.path, tmp_path / "store"), store.shards()[0].file)
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} has" in refusal(tmp_path / "store")
    shard.unlink()
    assert f"{shard} is missing" in refusal(tmp_path / "store")


def test_mistakes_in_the_command_are_named(store, tmp_path, tiny_tokenizer, refusal):
    assert "multiple of 3" in refusal(store.path, "--workers", 3, "--global-batch", 8, status=2)
    assert "micro-batches of 3" in refusal(store.path, "--micro-batch", 3, "--global-batch", 8, status=2)
    assert "not one source" in refusal(store.path, "--weight", "c:2", status=2)
    assert "steps" in refusal(store.path, "--steps", 0, status=2)
    assert "attention" in refusal(store.path, "--attention", "quick", status=2)
    assert "Name a STORE" in refusal(status=2)
    assert "folder of its own" in refusal(store.path, "--out", store.path, status=2)
    assert "not a finished store" in refusal(tmp_path / "nothing")
    assert "cannot load the model" in refusal(store.path, "--model", tiny_tokenizer)


@pytest.mark.parametrize(
    ("now", "largest", "options", "wanted"),
    [
        ({"CPU": 2}, [{"CPU": 2}], {}, (1, {"CPU": 1})),
        ({"CPU": 2}, [{"CPU": 2}], {"workers": 3}, (3, {"CPU": 0.5})),
        ({"CPU": 8, "GPU": 8}, None, {}, (8, {"GPU": 1})),
        ({"CPU": 8, "GPU": 8}, None, {"global_batch": 12}, (6, {"GPU": 1})),
        ({"CPU": 8, "GPU": 8}, None, {"device": "cpu"}, (1, {"CPU": 1})),
        ({}, [{}, {"CPU": 16}, {"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 4}], {}, (4, {"GPU": 1, "CPU": 2})),
        ({"CPU": 96, "GPU": 8}, [{"CPU": 96, "GPU": 8}], {}, (8, {"GPU": 1, "CPU": 4})),
        ({"CPU": 8, "GPU": 2}, [{"CPU": 8}, {"GPU": 2}], {}, (2, {"GPU": 1})),
        ({}, None, {"device": "gpu", "workers": 2}, (2, {"GPU": 1})),
    ],
)
def test_workers_get_gpus_where_the_cluster_has_or_can_start_any(monkeypatch, now, largest, options, wanted):
    monkeypatch.setattr(placement.ray, "cluster_resources", lambda: now)
    for module in (placement, capacity):
        monkeypatch.setattr(module, "largest_cluster", lambda: largest and LargestCluster(largest))
    monkeypatch.setattr(placement, "alive_nodes", list)
    found = placement.place_workers(TrainOptions(**options))
    assert (found.workers, found.resources) == wanted


def test_a_mistral_store_needs_the_same_tokenizer_file(tmp_path, refusal):
    for name in ("same", "other"):
        tiny("mistral", vocabulary=512).save_pretrained(tmp_path / name)
        (tmp_path / name / "tokenizer.model.v3").write_text(name)
    store = write_store(tmp_path / "store", {"a": random_samples(9)}, model=str(tmp_path / "same"))
    assert check_model(store, str(tmp_path / "same")) == []
    assert "does not have the same tokenizer.model.v3" in refusal(store.path, "--model", tmp_path / "other")
