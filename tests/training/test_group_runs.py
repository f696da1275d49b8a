"""Runs on groups: any number of workers, the reference, resuming, reward models and StoreTrainer."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainingArguments

import raysft
from raysft.errors import RaysftError
from raysft.recipe.training import TrainOptions
from raysft.samples.scored.group_counts import answers_of, pairs_of
from raysft.scoring.packs import Scorer
from raysft.training.evaluation import evaluate
from raysft.training.saving.converting import convert_checkpoint
from tests import support
from tests.forking import torchrun
from tests.groups import prepared
from tests.training.families import release
from tests.training.grouped import first_step, nearby_model, rated_rows, rated_store
from tests.training.runs import Stopped, assert_same_training, run_here, started_at, weights


@pytest.fixture(scope="module")
def stores(tmp_path_factory, shallow_model):
    folder = tmp_path_factory.mktemp("groups")
    return {
        "preference": rated_store(folder / "preference", shallow_model, most=4),
        "binary": rated_store(folder / "binary", shallow_model, "binary", count=30),
    }


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, stores, shallow_model):
    """Those without `steps` give the first step's gradient."""
    other = {"reference": nearby_model(shallow_model, tmp_path_factory.mktemp("other"))}
    ranked, labelled = stores.values()
    return {
        "dpo": (ranked, {**other, "sft_weight": 0.5}),
        "kto": (labelled, other),
        "reward": (ranked, {"loss": "reward"}),
        "fsdp dpo uneven": (ranked, {**other, "strategy": "fsdp", "global_batch": 5, "uneven": True}),
        "fsdp kto padded": (labelled, {**other, "strategy": "fsdp", "attention": "padded"}),
        "fsdp lora run": (ranked, {"strategy": "fsdp", "lora_rank": 2, "steps": 3}),
        "fsdp reward run": (ranked, {"strategy": "fsdp", "loss": "reward", "steps": 3}),
    }


@pytest.fixture(scope="module")
def by_ranks(tmp_path_factory, jobs):
    """Two ranks run every job, and three those that give a gradient."""
    folder, worlds = tmp_path_factory.mktemp("ranks"), []
    for ranks in (3, 2):
        own = {name: job for name, job in jobs.items() if ranks == 2 or "steps" not in job[1]}
        listed = [(store.path, str(folder / f"{name} {ranks}"), options) for name, (store, options) in own.items()]
        worlds.append((ranks, listed))
    torchrun(3, "tests/training/grouped.py", folder, json.dumps(worlds))
    return folder


@pytest.mark.parametrize("name", ["dpo", "kto", "reward", "fsdp dpo uneven", "fsdp kto padded"])
def test_the_gradient_is_the_same_on_any_number_of_workers_with_any_accumulation(by_ranks, jobs, name, tmp_path):
    store, options = jobs[name]
    at_once = {"micro_batch": options.get("global_batch", 6), "attention": "auto"}
    figures, gradient, worker = first_step(store, tmp_path, **options | at_once)
    assert worker.batches.accumulation == 1
    for shared in (torch.load(by_ranks / f"{name} {ranks}.pt") for ranks in (2, 3)):
        assert torch.allclose(figures, shared[0], atol=1e-5) and (gradient - shared[1]).norm() < 1e-5 * gradient.norm()


@pytest.mark.parametrize("name", ["fsdp lora run", "fsdp reward run"])
def test_sharded_ranks_evaluate_and_save_what_one_worker_does(by_ranks, jobs, name, tmp_path):
    (store, options), shared = jobs[name], torch.load(by_ranks / f"{name} 2.pt")
    events = run_here(store, tmp_path, **options)
    last = [[one for one in own if "evaluated" in one][-1] for own in (events, shared)]
    assert last[0]["eval_margin"] > 0
    assert all(last[0][key] == pytest.approx(last[1][key], abs=1e-4) for key in ("eval_loss", "eval_margin"))
    assert torch.allclose(weights(tmp_path / "model"), weights(by_ranks / f"{name} 2/model"), atol=2e-3)


@pytest.mark.parametrize(
    "objective, options", [("preference", {"lora_rank": 2}), ("binary", {}), ("preference", {"loss": "reward"})]
)
def test_a_run_learns_and_resumes_exactly(stores, tmp_path, objective, options):
    options = {"steps": 6, "checkpoint_every": 2, **options}
    shutil.rmtree(Path(stores[objective].path, "scores"), ignore_errors=True)  # other runs' have other rounding
    events = run_here(stores[objective], tmp_path / "whole", **options)
    before, after = (one for one in events if "evaluated" in one)
    assert after["eval_margin"] > before["eval_margin"] and after["eval_loss"] < before["eval_loss"]
    assert all({"loss", "accuracy", "margin"} <= one.keys() for one in events if "step" in one)
    run_here(stores[objective], tmp_path / "broken", stop_at=3, **options)
    shutil.rmtree(Path(stores[objective].path, "scores"), ignore_errors=True)  # it must come from the first model again
    assert started_at(run_here(stores[objective], tmp_path / "broken", **options)) == 2
    assert torch.allclose(weights(tmp_path / "whole/model"), weights(tmp_path / "broken/model"), rtol=0, atol=0)


def test_each_pack_goes_through_the_reference_once_across_restarts_and_runs(shallow_model, tmp_path, monkeypatch):
    monkeypatch.setattr("raysft.store.shards._GROUP_TOKENS", 320)
    store, computed, real = rated_store(tmp_path, shallow_model, most=4), [], Scorer.__call__

    def counting(scorer, packs):
        if len(computed) == 5 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            computed.pop()  # its part is not saved yet
            raise Stopped
        computed.extend(pack.ids.tobytes() for pack in packs)
        return real(scorer, packs)

    monkeypatch.setattr(Scorer, "__call__", counting)
    assert not [one for one in run_here(store, tmp_path / "run", micro_batch=1, epochs=2) if "step" in one]
    run_here(store, tmp_path / "run", micro_batch=1, epochs=2)
    run_here(store, tmp_path / "another run", steps=1, beta=0.2)
    assert len(computed) == len(set(computed)) == store.counts["packs"]
    damaged = max(Path(store.path, "scores").glob("*/*.parquet"), key=lambda path: path.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    run_here(store, tmp_path / "run", micro_batch=1, epochs=3)
    assert 0 < len(computed) - store.counts["packs"] <= 2


def test_a_run_does_not_go_on_against_another_reference(stores, jobs, tmp_path):
    run_here(stores["preference"], tmp_path, stop_at=1, checkpoint_every=1)
    with pytest.raises(RaysftError, match=r"trained against other weights .* Restore its --reference"):
        run_here(stores["preference"], tmp_path, reference=jobs["kto"][1]["reference"])


def test_a_loss_that_does_not_fit_is_refused_with_the_remedy(stores, store, train, tmp_path):
    for data, loss, remedy in (
        (store, "dpo", "Use --loss sft or distill, or prepare the data with --objective preference"),
        (stores["preference"], "sft", "Use --loss dpo or"),
        (stores["preference"], "kto", "--objective binary"),
        (stores["binary"], "reward", "Use --loss kto"),
    ):
        with pytest.raises(RaysftError, match=remedy):
            train(data, tmp_path, loss=loss)
    train(stores["preference"], tmp_path)
    with pytest.raises(RaysftError, match=r"beta was 0.1 and is now 0.2"):
        train(stores["preference"], tmp_path, steps=3, beta=0.2)


def test_a_store_of_groups_has_a_format_that_the_first_reader_refuses(stores, store):
    assert [one.manifest.format_version for one in (store, *stores.values())] == [2, 2, 2]


def test_sources_of_groups_are_mixed_by_weight(shallow_model, tmp_path):
    files = [support.write_jsonl(tmp_path / f"{seed}.jsonl", rated_rows(12, 3, seed)) for seed in (0, 1)]
    store = prepared(tmp_path / "store", [files[0] + ":3", files[1] + ":1"], shallow_model, max_length=160)
    steps = [one for one in run_here(store, tmp_path / "run", steps=4, learning_rate=1e-12) if "step" in one]
    drawn = [store.pack(pack).members[0].source for one in steps for pack in one["ranks"][0]]
    assert drawn.count(files[0]) == 0.75 * len(drawn)
    assert [one["margin"] for one in steps] == pytest.approx([0] * 4, abs=1e-5)  # each pack met its own reference


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_reward_model_loads_as_a_classifier_and_scores_as_it_was_evaluated(
    stores, train, tmp_path, capsys, lora_rank
):
    store = stores["preference"]
    train(store, tmp_path, loss="reward", steps=4, eval_every=4, lora_rank=lora_rank)
    model, samples = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model"), list(store.samples("eval"))
    rewards = [model(input_ids=torch.tensor(one.ids[None], dtype=torch.int64)).logits.item() for one in samples]
    margins = [
        torch.tensor([rewards[one.samples[0]] - rewards[other.samples[0]] for one, other in pairs_of(group)]).mean()
        for group in answers_of(samples)
    ]
    logged = [one for one in support.read_jsonl(tmp_path / "metrics.jsonl") if "evaluated" in one][-1]
    again = evaluate(store.path, TrainOptions(model=str(tmp_path / "model")))
    assert [logged["eval_margin"], again["margin"]] == pytest.approx([torch.stack(margins).mean().item()] * 2, abs=1e-5)
    assert "accuracy" in capsys.readouterr().err


@pytest.mark.parametrize("objective, keys", [("preference", {"loss": "ipo", "beta": 0.5}), ("binary", {})])
def test_store_trainer_and_evaluate_agree_with_train(stores, shallow_model, tmp_path, objective, keys):
    store = stores[objective]
    events = run_here(store, tmp_path / "ours", steps=3, warmup=0, decay="none", **keys)
    batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "logging_steps": 1}
    rate = {"learning_rate": 3e-3, "lr_scheduler_type": "constant"}
    arguments = TrainingArguments(tmp_path / "theirs", max_steps=3, use_cpu=True, **batch, **rate)
    trainer = raysft.StoreTrainer(AutoModelForCausalLM.from_pretrained(shallow_model), arguments, store=store, **keys)
    trainer.train()
    assert_same_training(tmp_path / "theirs/checkpoint-3", tmp_path / "ours/model", shallow_model)
    margins = [[one["margin"] for one in log if "margin" in one] for log in (trainer.state.log_history, events)]
    assert margins[0] == pytest.approx(margins[1], abs=1e-4)
    last = [one for one in events if "evaluated" in one][-1]["eval_margin"]
    again = evaluate(store.path, TrainOptions(model=str(tmp_path / "ours/model"), **keys))
    assert [trainer.evaluate()["eval_margin"], again["margin"]] == pytest.approx([last] * 2, abs=1e-4) and last > 0


@pytest.mark.parametrize("family, options", [("Gemma 3", {"precision": "bf16"}), ("Qwen3 MoE", {"lora_rank": 2})])
def test_a_released_model_s_checkpoint_converts_to_the_same_reward_model(stores, tiny_model, tmp_path, family, options):
    source = release(family, tmp_path / "source", tiny_model)
    run_here(stores["preference"], tmp_path / "run", model=source, loss="reward", steps=1, eval_every=0, **options)
    convert_checkpoint(str(tmp_path / "run"), None, str(tmp_path / "again"))
    model, loading = AutoModelForSequenceClassification.from_pretrained(tmp_path / "again", output_loading_info=True)
    assert model.config.num_labels == 1 and not loading["missing_keys"] and not loading["unexpected_keys"]
    assert torch.equal(weights(tmp_path / "again"), weights(tmp_path / "run/model"))
