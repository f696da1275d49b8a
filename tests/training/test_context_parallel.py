"""Workers that share each pack, against one worker and against each sample alone."""

import json

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

import raysft
from raysft.errors import RaysftError, UsageError
from raysft.loading.collate import Collator
from raysft.loading.slices import Slicing
from raysft.packing.packs import flat_pack
from raysft.types import Sample
from tests import support
from tests.forking import torchrun
from tests.loading.stores import gradient, slow_loss, tree_samples, write_store
from tests.training.families import release
from tests.training.grouped import first_step, nearby_model, rated_store
from tests.training.runs import assert_same_training, model_folder, run_here, spec_for, started_at

GRADIENTS = """trees, sliding varlen fsdp, three heads eager, one target, hybrid, sinks, dpo, kto, reward, distill,
lora checkpointed, router""".replace("\n", " ").split(", ")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, tiny_model):
    """By name: the store, the workers that share a pack, and the options. Packs have an odd length."""
    folder = tmp_path_factory.mktemp("sharing")
    samples = {"trees": tree_samples(24, weights=(0.5, 1), turn=9)}
    trees = write_store(
        folder / "trees", samples, {"trees": tree_samples(3, 1)}, model=tiny_model, length=61, layout="tree"
    )
    lone = {"a": [Sample(np.arange(3, 10, dtype=np.int32), [(6, 7, 1.0)])]}
    heads = {"num_attention_heads": 3, "hidden_size": 48}
    other = nearby_model(tiny_model, folder / "other")
    ranked, labelled = (rated_store(folder / name, tiny_model, name, count=8) for name in ("preference", "binary"))
    return {
        "trees": (trees, 2, {}),
        "sliding varlen fsdp": (
            trees,
            4,
            {"model": model_folder(folder / "gemma", "gemma3_text"), "attention": "varlen", "strategy": "fsdp"},
        ),
        "three heads eager": (
            trees,
            2,
            {"model": model_folder(folder / "odd", "llama", **heads), "attention": "eager"},
        ),
        "one target": (write_store(folder / "lone", lone, model=tiny_model, length=7), 4, {}),
        "hybrid": (trees, 2, {"model": release("Granite 4-H", folder / "granite", tiny_model)}),
        "sinks": (trees, 2, {"model": release("gpt-oss", folder / "oss", tiny_model)}),
        "dpo": (ranked, 2, {"reference": other, "sft_weight": 0.5, "strategy": "fsdp"}),
        "kto": (labelled, 2, {"reference": other}),
        "reward": (ranked, 4, {"loss": "reward"}),
        "distill": (trees, 2, {"teacher": other, "top_k": 4}),
        "lora checkpointed": (trees, 2, {"lora_rank": 2, "gradient_checkpointing": True}),
        "router": (trees, 2, {"model": model_folder(folder / "moe", "qwen3_moe"), "router_loss": 1, "micro_batch": 1}),
        "resumed": (trees, 2, {"steps": 4, "checkpoint_every": 2}),
        "loaders": (trees, 2, {"loaders": True}),
    }


@pytest.fixture(scope="module")
def by_ranks(tmp_path_factory, jobs):
    folder = tmp_path_factory.mktemp("ranks")
    store, _, options = jobs["resumed"]
    run_here(store, folder / "resumed", stop_at=2, **options)
    listed = [(one.path, str(folder / name), {"context_parallel": n, **more}) for name, (one, n, more) in jobs.items()]
    torchrun(4, "tests/training/grouped.py", folder, json.dumps([(4, listed)]))
    return folder


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_loss_and_the_gradient_are_those_of_one_worker(by_ranks, jobs, name, tmp_path):
    store, _, options = jobs[name]
    figures, found = torch.load(by_ranks / f"{name}.pt")
    wanted, whole, _ = first_step(store, tmp_path, **options)
    assert torch.allclose(figures, wanted, atol=1e-5) and (found - whole).norm() < 1e-5 * whole.norm()


@pytest.mark.parametrize("name", ["trees", "sliding varlen fsdp", "one target", "hybrid"])
def test_they_are_those_of_each_sample_alone(by_ranks, jobs, name):
    store, _, options = jobs[name]
    model = AutoModelForCausalLM.from_pretrained(options.get("model", store.model), dtype=torch.float32)
    samples = [one for at in raysft.Batches(store, 6).plan.packs(0) for one in store.pack(at).samples()]
    (loss, wanted), (figures, found) = gradient(model, [slow_loss(model, samples)]), torch.load(by_ranks / f"{name}.pt")
    assert float(figures[0]) == pytest.approx(loss, rel=1e-5) and (found - wanted).norm() < 1e-5 * wanted.norm()


def test_a_run_that_goes_on_with_shared_packs_ends_as_an_unbroken_one(by_ranks, jobs, tiny_model, tmp_path):
    store, _, options = jobs["resumed"]
    alone, shared = run_here(store, tmp_path, **options), torch.load(by_ranks / "resumed.pt")
    assert started_at(shared) == 2
    assert_same_training(by_ranks / "resumed/model", tmp_path / "model", tiny_model)
    for key in ("tokens", "eval_loss"):
        one, other = ([event[key] for event in events if key in event][-1] for events in (alone, shared))
        assert one == pytest.approx(other, rel=1e-5)


def test_loaders_give_each_rank_its_slice_and_read_each_row_group_once(by_ranks, jobs):
    store, ranks = jobs["loaders"][0], torch.load(by_ranks / "loaders.pt")
    for rank, (slices, _, in_a_group) in enumerate(ranks):
        whole = list(raysft.Batches(store, 2, rank=rank // 2, world_size=2))
        assert [ids for ids, _ in slices] == in_a_group == [batch["pack_ids"] for batch in whole]
        assert all(own.equal(one["input_ids"][:, rank % 2 :: 2]) for (_, own), one in zip(slices, whole, strict=True))
    assert sum(groups for _, groups, _ in ranks) == sum(-(-shard.packs // 4) for shard in store.shards())


def test_targets_that_cluster_are_shared_evenly():
    pack = flat_pack([Sample(np.arange(3, 203, dtype=np.int32), [(160, 200, 1.0)])])
    slices = [Collator(0, slicing=Slicing(rank, 4))([pack]) for rank in range(4)]
    assert [int(one["target_weights"].sum()) for one in slices] == [10] * 4
    assert sorted(torch.cat([one["target_ids"][0] for one in slices]).tolist()) == list(range(163, 203))


def test_what_cannot_be_shared_is_refused_before_any_worker_starts(store, tmp_path):
    with pytest.raises(UsageError, match="does not divide the 3 workers"):
        spec_for(store, tmp_path, 3, context_parallel=2)
    with pytest.raises(RaysftError, match=r"padded batches\. Leave out --context-parallel"):
        spec_for(store, tmp_path, 2, context_parallel=2, attention="padded")
    with pytest.raises(RaysftError, match="its attention cannot be replaced"):
        spec_for(store, tmp_path, 2, context_parallel=2, model=model_folder(tmp_path / "bloom", "bloom"))


def test_the_manual_s_recipe_for_long_traces_is_valid():
    text = (support.ROOT / "docs/long-traces.md").read_text().partition("```yaml")[2].partition("```")[0]
    recipe = raysft.load_recipe(yaml.safe_load(text))
    assert recipe.max_length >= 128_000 and recipe.train.workers % recipe.train.context_parallel == 0
