import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from raysft import files
from raysft.errors import RaysftError
from raysft.training.reporting.metrics import Metrics
from raysft.training.saving.finishing import is_run_finished
from raysft.types import Sample
from tests import support
from tests.loading.stores import random_samples, slow_loss, tiny, tree_samples, write_store
from tests.training.runs import BARE, assert_same_training, model_folder, run_here, spec_for, started_at, weights


def test_training_lowers_an_exact_evaluation_loss_and_saves_a_usable_model(store, tmp_path):
    events = run_here(store, tmp_path, steps=12, micro_batch=6)
    before, after = (event for event in events if "evaluated" in event)
    assert after["eval_loss"] < before["eval_loss"] - 0.5
    model, held_out = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), list(store.samples("eval"))
    with torch.no_grad():
        assert after["eval_loss"] == pytest.approx(slow_loss(model, held_out).item(), rel=1e-5)
        assert after["sources"]["other"] == pytest.approx(slow_loss(model, held_out[-3:]).item(), rel=1e-5)
    assert model.generation_config.eos_token_id == [2, 0]
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == support.CHATML
    assert is_run_finished(spec_for(store, tmp_path, steps=12)) and not is_run_finished(
        spec_for(store, tmp_path, steps=13)
    )


def test_fractional_weights_reach_the_loss(store, tmp_path, shallow_model):
    first = next(event for event in run_here(store, tmp_path, steps=1, **BARE) if "step" in event)
    samples = [sample for pack in first["ranks"][0] for sample in store.pack(pack).samples()]
    plain = [replace(sample, targets=[(*sample.targets[0][:2], 1.0)]) for sample in samples]
    model = AutoModelForCausalLM.from_pretrained(shallow_model)
    assert first["loss"] == pytest.approx(slow_loss(model, samples).item(), rel=1e-6)
    assert first["loss"] != pytest.approx(slow_loss(model, plain).item(), rel=1e-5)


@pytest.fixture(scope="module")
def plainly_trained(store, tmp_path_factory):
    run_here(store, run := tmp_path_factory.mktemp("plain"), steps=5, **BARE)
    return run / "model"


@pytest.mark.parametrize(
    "options", [{"micro_batch": 1}, {"attention": "padded"}, {"attention": "eager"}, {"gradient_checkpointing": True}]
)
def test_how_a_step_is_computed_does_not_change_the_model(store, plainly_trained, tmp_path, shallow_model, options):
    run_here(store, tmp_path, steps=5, **BARE, **options)
    assert_same_training(tmp_path / "model", plainly_trained, shallow_model)


def test_tree_and_flat_stores_train_the_same_model(tmp_path, tiny_model):
    samples, losses = tree_samples(8, weights=(0.5, 1)), []
    for layout in ("flat", "tree"):
        made = write_store(tmp_path / layout, {"t": samples}, {"t": samples}, model=tiny_model, layout=layout)
        losses.append(run_here(made, tmp_path / layout / "run", steps=3, global_batch=12)[-2]["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert_same_training(tmp_path / "tree/run/model", tmp_path / "flat/run/model", tiny_model)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"precision": "bf16"}])
def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one_even_with_dropout(store, tmp_path, options):
    options = {"model": model_folder(tmp_path / "gpt2", "gpt2", n_layer=1), **options}
    options |= {"steps": 8, "micro_batch": 3, "checkpoint_every": 2}
    run_here(store, tmp_path / "whole", **options | {"checkpoint_every": 0})
    run_here(store, tmp_path / "broken", stop_at=4, **options)
    (tmp_path / "broken/checkpoints/step-00000006").mkdir()
    (tmp_path / "broken/checkpoints/step-00000006/__0_0.distcp").write_text("cut off")
    (tmp_path / "broken/checkpoints/step-00000002/notes.txt").write_text("the user's")
    assert run_here(store, tmp_path / "broken", **options)[0]["started"] == 4
    assert torch.equal(weights(tmp_path / "broken/model"), weights(tmp_path / "whole/model"))
    kept = {path.name: len(list(path.iterdir())) for path in (tmp_path / "broken/checkpoints").iterdir()}
    assert kept == {"step-00000002": 1, "step-00000006": 3, "step-00000008": 3}


def test_a_run_resumes_and_saves_on_a_remote_file_system(store, tmp_path):
    run = f"memory://runs/{tmp_path.name}"
    run_here(store, run, stop_at=2, steps=4, micro_batch=6, checkpoint_every=2)
    assert started_at(run_here(store, run, steps=4, micro_batch=6, checkpoint_every=2)) == 2
    run_here(store, tmp_path, steps=4, micro_batch=6, **BARE)
    assert files.read_bytes(f"{run}/model/model.safetensors") == (tmp_path / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_added_tokens_get_rows_that_are_trained(tmp_path, tied, lora_rank):
    tokenizer = AutoTokenizer.from_pretrained(support.write_tokenizer(tmp_path / "base"))
    new = len(tokenizer)
    tiny("llama", vocabulary=new, num_hidden_layers=1, tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["<extra_id_1>", "<extra_id_2>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "grown")
    samples = [Sample(np.array([5, at, new, new + 1, 9], np.int32), [(2, 5, 1.0)]) for at in range(10, 40)]
    store = write_store(
        tmp_path / "store", {"a": samples}, model=str(tmp_path / "grown"), length=10, added=[new, new + 1]
    )
    options = {"model": str(tmp_path / "base"), "lora_rank": lora_rank, "learning_rate": 0.03, "micro_batch": 6}
    run_here(store, tmp_path / "start", steps=1, **options | BARE | {"learning_rate": 1e-12})
    run_here(store, tmp_path / "run", stop_at=10, steps=20, checkpoint_every=10, **options)
    assert started_at(run_here(store, tmp_path / "run", steps=20, **options, **BARE)) == 10
    start, model = (AutoModelForCausalLM.from_pretrained(tmp_path / run / "model") for run in ("start", "run"))
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(model, layer)().weight - getattr(start, layer)().weight).abs().amax(1) > 1e-3
        assert moved[new:].tolist() == [True, True] and moved[:new].any() == (not lora_rank)
    ids = torch.tensor([[5, 11, new]])
    assert model(ids).logits[0, 1:].argmax(-1).tolist() == [new, new + 1]
    assert spec_for(store, tmp_path / "next", model=str(tmp_path / "run/model")).new_ids == []
    if lora_rank:
        from peft import PeftModel

        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(new + 2)
        adapted = PeftModel.from_pretrained(base, tmp_path / "run/adapter")
        torch.testing.assert_close(adapted(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_a_recurrent_model_trains_on_padded_batches_and_says_so(store, tmp_path):
    events = run_here(store, tmp_path / "run", steps=2, model=model_folder(tmp_path / "mamba", "mamba"), micro_batch=3)
    assert "Falling back to padded" in events[0]["notice"] and events[1]["attention"] == "padded"


def test_the_rate_warms_up_and_decays_to_a_tenth(store, tmp_path):
    spec = spec_for(store, tmp_path, steps=9, warmup=0.4, learning_rate=1.0, decay="linear")
    assert [spec.learning_rate(step) for step in range(9)] == pytest.approx(
        [0.25, 0.5, 0.75, 1, 1, 0.775, 0.55, 0.325, 0.1]
    )
    assert spec_for(store, tmp_path, steps=5, warmup=0, learning_rate=1.0).learning_rate(1) == pytest.approx(
        0.868, abs=1e-3
    )


def test_gradients_are_clipped(store, tmp_path, shallow_model):
    # So far below Adam's epsilon, a gradient hardly moves the weights.
    for name, clip in (("clipped", 1e-12), ("free", 0)):
        run_here(store, tmp_path / name, steps=1, clip=clip, **BARE)
    clipped, free = (
        (weights(tmp_path / name / "model") - weights(shallow_model)).norm() for name in ("clipped", "free")
    )
    assert clipped < free / 1000


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_packs(store, tmp_path):
    with pytest.raises(RaysftError, match=r"step \d has a loss of .* on packs \[\[\d"):
        run_here(store, tmp_path, steps=5, learning_rate=1e30, checkpoint_every=0)


def test_a_checkpoint_of_another_run_or_a_damaged_one_is_refused(store, tmp_path, shallow_model):
    run = tmp_path / "run"
    run_here(store, run, steps=2, eval_every=0)
    other = write_store(tmp_path / "other", {"a": random_samples(30, 9)}, model=shallow_model)
    with pytest.raises(RaysftError, match=f"the store was {store.fingerprint} and is now.*--allow-changes"):
        spec_for(other, run)
    for options, cause in (
        ({"global_batch": 4}, "global batch was 6 and is now 4"),
        ({"lora_rank": 4, "allow_changes": True}, "another model: lora_rank was 0"),
        ({"model": shutil.copytree(shallow_model, str(tmp_path / "copy"))}, "another model"),
        ({"steps": 1}, "has done 2 steps"),
        ({"global_batch": None, "workers": 4}, "6 packs cannot be divided among 4 workers"),
    ):
        with pytest.raises(RaysftError, match=cause):
            spec_for(store, run, **options)
    assert run_here(other, run, steps=3, checkpoint_every=0, allow_changes=True)[0]["started"] == 2
    Path(run, "checkpoints/step-00000002/__0_0.distcp").write_bytes(b"short")
    with pytest.raises(RaysftError, match=r"every checkpoint in .* is damaged"):
        run_here(store, run, steps=3)


@pytest.mark.parametrize("remote", [False, True])
def test_metrics_reach_the_terminal_tensorboard_and_a_file_without_repeats(store, tmp_path, capsys, remote):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events, run = (
        run_here(store, tmp_path / "unused", steps=4),
        f"file://{tmp_path}/run" if remote else f"{tmp_path}/run",
    )
    for start, part in ((0, events[:5]), (2, events[4:])):
        metrics = Metrics(run, start, 4, 10)
        for event in part:
            metrics.record(event)
        metrics.close()
    assert support.read_jsonl(tmp_path / "run/metrics.jsonl") == json.loads(json.dumps(events))
    assert "tokens/s" in capsys.readouterr().err.partition("step 3 of 4: loss")[2].partition("waiting for data")[0]
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert board.Scalars("train/loss")[-1].value == pytest.approx(events[5]["loss"])
    assert {"train/tokens_per_second", "train/data_wait", "eval_by_source/other"} <= set(board.Tags()["scalars"])
