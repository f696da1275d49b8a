"""The batches under torchrun and in a transformers Trainer."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainingArguments

import raysft
from raysft.errors import RaysftError
from raysft.loading.fetches import rank_packs
from raysft.loading.plan import Plan
from tests import support
from tests.forking import torchrun
from tests.loading.stores import random_samples, slow_loss, tiny, tree_samples, write_store
from tests.training.families import release
from tests.training.runs import BARE, assert_same_training, model_folder, run_here, weights


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, store, tiny_model):
    """One start of two processes, which run several jobs and then read an epoch together."""
    folder = tmp_path_factory.mktemp("ranks")
    trees = write_store(
        folder / "trees", {"t": tree_samples(30)}, {"t": tree_samples(3, 1)}, model=tiny_model, layout="tree"
    )
    large = write_store(folder / "large", {"a": random_samples(900), "b": random_samples(5, 1)}, group=2, per_shard=50)
    damaged = Path(shutil.copytree(store.path, folder / "damaged"), store.shards()[0].file)
    damaged.write_bytes(bytes(damaged.stat().st_size))
    recurrent = support.write_tokenizer(folder / "lfm2")
    tiny("lfm2", vocabulary=512).save_pretrained(recurrent)
    capped = model_folder(folder / "gemma3", "gemma3_text", final_logit_softcapping=1.5)
    experts, tower = (release(name, folder / name, tiny_model) for name in ("Qwen3 MoE", "Mistral 3"))
    jobs = {
        "fsdp experts": (store, {"strategy": "fsdp", "model": experts, "lora_rank": 2, "router_loss": 0.5}),
        "fsdp tower": (store, {"strategy": "fsdp", "model": tower}),
        "ddp padded": (store, {"attention": "padded"}),
        "fsdp recurrent": (store, {"strategy": "fsdp", "model": recurrent}),
        "fsdp trees": (trees, {"strategy": "fsdp", "gradient_checkpointing": True}),
        "fsdp varlen": (trees, {"strategy": "fsdp", "attention": "varlen", "model": capped}),
        "ddp capped": (store, {"model": capped}),
        "ddp lora head": (store, {"lora_rank": 2, "lora_targets": ["lm_head", "v_proj"]}),
        "fsdp lora head": (store, {"strategy": "fsdp", "lora_rank": 2, "lora_targets": ["lm_head", "v_proj"]}),
        "fsdp uneven": (store, {"strategy": "fsdp", "global_batch": 5, "uneven": True}),
        "fsdp lora": (store, {"strategy": "fsdp", "lora_rank": 2}),
        "fsdp lora bf16": (store, {"strategy": "fsdp", "lora_rank": 2, "precision": "bf16"}),
    }
    for name, (_, options) in jobs.items():  # the fifth step ends the epoch, and is short
        whole = name in ("ddp padded", "ddp capped", "fsdp recurrent", "fsdp uneven")
        options |= {"steps": 5} if whole else {"steps": 2, "global_batch": 4}
    listed = [(data.path, str(folder / name), options) for name, (data, options) in jobs.items()]
    order = {"jobs": listed, "large": large.path, "damaged": str(folder / "damaged"), "out": str(folder)}
    torchrun(2, "tests/training/sharded.py", json.dumps(order))
    return folder, jobs, large


@pytest.mark.parametrize(
    "name",
    [
        *("ddp padded", "ddp capped", "ddp lora head", "fsdp recurrent", "fsdp trees", "fsdp varlen", "fsdp uneven"),
        *("fsdp lora", "fsdp lora head", "fsdp lora bf16", "fsdp experts", "fsdp tower"),
    ],
)
def test_two_ranks_train_the_model_that_one_does(two_ranks, name, tmp_path):
    folder, (data, options) = two_ranks[0], two_ranks[1][name]
    run_here(data, tmp_path, **options | BARE)
    tolerance = 0.2 if "bf16" in name else 1e-3
    assert_same_training(folder / name / "model", tmp_path / "model", options.get("model", data.model), tolerance)


def test_ranks_share_the_reading_and_all_hear_of_a_damaged_shard(two_ranks):
    folder, _, large = two_ranks
    packs, plan = list(large.packs()), Plan(large, 6)
    planned = list(rank_packs(plan, range(plan.steps_per_epoch), 2))
    seen = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
    for rank in (0, 1):
        wanted = [packs[pack].ids.tolist() for step in planned for pack in step[rank]]
        assert [ids for ids in seen[rank]["tokens"] if ids] == wanted
        assert "raysft verify" in seen[rank]["error"]
    assert seen[0]["groups"] + seen[1]["groups"] < 1.05 * sum(-(-shard.packs // 2) for shard in large.shards())


def test_the_torchrun_example_follows_the_plan_and_resumes_on_another_world_size(store, tmp_path):
    for ranks, steps in ((2, range(2)), (1, range(2, 4))):
        printed = torchrun(ranks, "examples/torchrun_loop.py", store.path, tmp_path, "--steps", steps.stop)
        found = sorted(re.findall(r"step (\d+), rank (\d): packs (.*)", printed))
        planned = rank_packs(Plan(store, 4), steps, ranks)
        assert [json.loads(packs) for _, _, packs in found] == [packs for step in planned for packs in step]


def test_the_trainer_example_resumes_across_an_epoch(store, tmp_path, monkeypatch):
    def example(run, *flags):
        monkeypatch.setattr(sys, "argv", ["example", store.path, str(tmp_path / run), *flags])
        runpy.run_path(str(support.ROOT / "examples/hf_trainer.py"))

    example("whole", "--steps", "17")
    example("broken", "--steps", "3")
    steps, compute_loss = set(), raysft.StoreTrainer.compute_loss

    def noting_the_step(trainer, model, batch, **options):
        steps.add(batch["step"])
        return compute_loss(trainer, model, batch, **options)

    monkeypatch.setattr(raysft.StoreTrainer, "compute_loss", noting_the_step)
    example("broken", "--steps", "17", "--resume")
    assert steps == set(range(3, 17))  # a run that began anew would end with the same weights
    assert Plan(store, 2).steps_per_epoch < 17
    assert torch.equal(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


def test_a_transformers_trainer_trains_trees_as_raysft_train_does(tmp_path, tiny_model):
    samples = tree_samples(25, weights=(0.5, 1))
    store = write_store(tmp_path / "store", {"t": samples}, {"t": samples[:9]}, model=tiny_model, layout="tree")
    run_here(store, tmp_path / "ours", steps=4, warmup=0, decay="none", **BARE)

    def trainer(**changes):
        batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
        rate = {"learning_rate": 3e-3, "lr_scheduler_type": "constant"}
        arguments = TrainingArguments(tmp_path / "theirs", max_steps=4, use_cpu=True, **batch, **rate, **changes)
        return raysft.StoreTrainer(AutoModelForCausalLM.from_pretrained(tiny_model), arguments, store=store)

    theirs = trainer(eval_strategy="steps", eval_steps=4)
    theirs.train()
    assert_same_training(tmp_path / "theirs/checkpoint-4", tmp_path / "ours/model", tiny_model)
    (logged,) = (line["eval_loss"] for line in theirs.state.log_history if "eval_loss" in line)
    assert logged == pytest.approx(slow_loss(theirs.model, samples[:9]).item(), rel=1e-5)
    with pytest.raises(RaysftError, match="seed was 0 and is now 7"):
        trainer(data_seed=7).train(resume_from_checkpoint=True)
