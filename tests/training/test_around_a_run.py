"""`evaluate`, `convert checkpoint`, the trackers, and the options of the loss and the rate."""

import ast
import json
import re
import runpy
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from accelerate import ParallelismConfig
from transformers import AutoModelForCausalLM, TrainingArguments

import raysft
from raysft.cli.main import main
from raysft.training.loop import Worker
from raysft.training.lora import adapter_summary
from raysft.training.reporting import trackers
from raysft.training.reporting.metrics import Metrics
from tests import support
from tests.loading.stores import random_samples, slow_loss, write_store
from tests.training.grouped import nearby_model, rated_store
from tests.training.runs import assert_same_training, model_folder, run_here, spec_for, weights


def test_evaluate_gives_each_source_s_loss_for_any_model(store, tmp_path, capsys):
    other, held_out = model_folder(tmp_path, "qwen3"), list(store.samples("eval"))
    main(["evaluate", store.path, "--model", other, "--json", "--micro-batch", "2"])
    found, model = json.loads(capsys.readouterr().out), AutoModelForCausalLM.from_pretrained(other)
    for figures, samples in ((found, held_out), (found["sources"]["other"], held_out[-3:])):
        assert figures["loss"] == pytest.approx(slow_loss(model, samples).item(), rel=1e-5)
        assert figures["trained_tokens"] == sum((sample.weights() > 0).sum() for sample in samples)
    main(["evaluate", store.path])
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["source", "a", "other", "(all)"]


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "precision": "bf16"}])
def test_a_checkpoint_converts_to_the_model_of_its_step(store, tmp_path, train, options, capsys):
    def convert(to, *flags):
        main(["convert", "checkpoint", str(tmp_path / "run"), "--to", str(tmp_path / to), *flags])
        return {file.name: file.read_bytes() for file in (tmp_path / to).iterdir()}

    saved = []
    for steps in (1, 2):
        train(store, tmp_path / "run", steps=steps, **options)
        saved.append({file.name: file.read_bytes() for file in (tmp_path / "run/model").iterdir()})
    assert [convert("first", "--step", "1"), convert("newest")] == saved and saved[0] != saved[1]
    for arguments, cause in ((["first"], "is not empty"), (["third", "--step", "3"], "one of: 1, 2")):
        with pytest.raises(SystemExit):
            convert(*arguments)
        assert cause in capsys.readouterr().err


def test_a_released_checkpoint_converts_to_its_finished_model(tmp_path):
    released = support.ROOT / "tests/release/format-1"
    for file in (released / "finished/checkpoints/step-00000004").iterdir():
        (copy := tmp_path / "checkpoints/step-00000004" / file.name).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.read_bytes().replace(b"FOLDER", bytes(released)))
    main(["convert", "checkpoint", str(tmp_path), "--to", str(tmp_path / "model"), "--store", str(released / "tree")])
    assert torch.equal(weights(tmp_path / "model"), weights(released / "finished/model"))


def test_warm_up_in_steps_and_the_final_rate(store, tmp_path):
    spec = spec_for(store, tmp_path, steps=5, warmup_steps=2, final_rate=0.0, learning_rate=1.0, decay="linear")
    assert [spec.learning_rate(step) for step in range(5)] == [0.5, 1, 1, 0.5, 0]


def started(store, run, **options):
    worker = Worker(spec_for(store, run, **options), torch.device("cpu"), id)
    worker.start(0)
    return worker


def test_lora_dropout_drops_and_the_run_says_that_experts_get_no_adapter(store, tmp_path):
    worker = started(store, tmp_path, model=model_folder(tmp_path / "moe", "qwen3_moe"), lora_rank=2, lora_dropout=0.5)
    assert "LoRA adapts q_proj, k_proj, v_proj, o_proj: " in (said := adapter_summary(worker.model, worker.spec))
    assert "The experts stay frozen" in said
    batches, gradients = next(worker.batches.by_step()), []
    for _ in range(2):
        worker.optimizer.zero_grad()
        worker.accumulate(batches)
        gradients.append(torch.cat([one.grad.flatten() for one in worker.model.parameters() if one.requires_grad]))
    assert not torch.allclose(*gradients)


@pytest.mark.parametrize("options", [{}, {"attention": "padded", "gradient_checkpointing": True}])
def test_the_router_loss_is_the_model_s_own_on_the_real_tokens(store, tmp_path, options):
    source = model_folder(tmp_path / "moe", "qwen3_moe", output_router_logits=True)
    worker = started(store, tmp_path, model=source, router_loss=0.5, global_batch=1, **options)
    batches = next(worker.batches.by_step())
    samples = list(store.pack(batches[0]["pack_ids"][0]).samples())
    padded = worker.batches.collator.pad(samples)
    assert worker.batches.collator.attention == options.get("attention", "sdpa") and len(samples) > 1
    batches = [padded] if options else batches  # padded samples may be regrouped, and each batch has its own loss
    model = AutoModelForCausalLM.from_pretrained(source)
    balance = model(input_ids=padded["input_ids"], attention_mask=padded["attention_mask"]).aux_loss
    (wanted := slow_loss(model, samples) + 0.5 * balance).backward()
    assert worker.accumulate(batches).figures.item() == pytest.approx(wanted.item(), rel=1e-5)
    router = "model.layers.0.mlp.gate.weight"
    torch.testing.assert_close(worker.model.get_parameter(router).grad, model.get_parameter(router).grad)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "DO_NOT_TRACK": "true",
    }
    settings |= {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": f"file://{tmp_path}/mlflow"}
    settings["MLFLOW_ASYNC_LOGGING_BUFFERING_SECONDS"] = "60"  # unbuffered, each flush waits out a poll of a second
    for name, value in (settings | {"MLFLOW_ALLOW_FILE_STORE": "true", "WANDB_CONSOLE": "off"}).items():
        monkeypatch.setenv(name, value)
    import wandb

    yield
    wandb.teardown()


def test_a_run_and_its_resumption_report_to_one_run_of_each_tracker(store, tmp_path, train, offline):
    import mlflow

    for steps in (1, 2):
        train(store, tmp_path / "run", steps=steps, eval_every=5 * (steps - 1), report_to=["wandb", "mlflow"])
    ids, events = (
        json.loads((tmp_path / "run/trackers.json").read_text()),
        support.read_jsonl(tmp_path / "run/metrics.jsonl"),
    )
    losses, client = [event["loss"] for event in events if "step" in event], mlflow.MlflowClient()
    history = client.get_metric_history(ids["mlflow"], "train/loss")
    assert [(one.step, one.value) for one in history] == list(enumerate(losses)) and len(losses) == 2
    run = client.get_run(ids["mlflow"])
    assert run.data.params["fingerprint"] == store.fingerprint and "eval_by_source/other" in run.data.metrics
    logged = b"".join(file.read_bytes() for file in tmp_path.glob(f"wandb/offline-run-*/run-{ids['wandb']}.wandb"))
    assert all(repr(loss)[:12].encode() in logged for loss in losses) and b"eval_by_source/other" in logged


def test_each_tracker_gets_every_source_s_loss_and_the_worst_records(shallow_model, tmp_path, train, offline):
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    names = ["数据.jsonl", "模型.jsonl", "a/b", "a_b", "..", "s3://bucket/" + "很长/" * 80 + "*.jsonl"]
    sources = {name: random_samples(1, seed, source="<b>\x1b.jsonl") for seed, name in enumerate(names)}
    store = write_store(tmp_path / "store", sources, model=shallow_model)
    train(store, tmp_path / "run", steps=1, global_batch=6, report_to=["wandb", "mlflow"])
    ids = json.loads((tmp_path / "run/trackers.json").read_text())
    [event] = (event for event in support.read_jsonl(tmp_path / "run/metrics.jsonl") if "step" in event)
    worst = f"{event['worst'][0]['loss']:.4f}  <b>\\x1b.jsonl:1"

    metrics = mlflow.MlflowClient().get_run(ids["mlflow"]).data.metrics
    by_source = {name: loss for name, loss in metrics.items() if name.startswith("train_by_source/")}
    assert list(event["sources"]) == names and sorted(by_source.values()) == sorted(event["sources"].values())
    assert all(by_source[f"train_by_source/{name}"] == event["sources"][name] for name in ("a_b", "数据.jsonl"))
    assert mlflow.artifacts.load_text(f"runs:/{ids['mlflow']}/train/worst/00000000.txt") == f"step 0\n{worst}\n\n"

    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert {name: board.Scalars(name)[0].value for name in by_source} == pytest.approx(by_source)
    assert board.Tensors("train/worst/text_summary")[0].tensor_proto.string_val == [f"    {worst}".encode()]

    [logged] = (file.read_bytes() for file in tmp_path.glob(f"wandb/offline-run-*/run-{ids['wandb']}.wandb"))
    assert all(name.encode() in logged for name in by_source) and json.dumps(worst).encode() in logged


@pytest.mark.parametrize("names", [["日本語.jsonl"], ["日本語.jsonl", "中文.jsonl"]])
def test_an_evaluation_s_curve_keeps_its_released_tag_unless_another_has_it(tmp_path, names):
    logged = {}
    metrics = Metrics(str(tmp_path), 0, 1, 1, lambda figures, step: logged.update(figures), ["训练.jsonl", *names])
    metrics.record({"evaluated": 0, "sources": dict.fromkeys(names, 1.0)})
    metrics.close()
    assert len(logged) == len(names) and ("eval_by_source/jsonl" in logged) == (len(names) == 1)


def test_mlflow_keeps_its_metrics_if_it_takes_no_artifacts(store, tmp_path, train, offline, monkeypatch, capsys):
    import mlflow

    monkeypatch.setattr(trackers, "_ARTIFACT_EVERY_SECONDS", 0.0)
    monkeypatch.setattr(mlflow.MlflowClient, "log_text", lambda *arguments: 1 / 0)
    train(store, tmp_path / "run", report_to=["mlflow"])
    run = json.loads((tmp_path / "run/trackers.json").read_text())["mlflow"]
    assert len(mlflow.MlflowClient().get_metric_history(run, "train/worst_loss")) == 2
    assert capsys.readouterr().err.count("mlflow takes no artifacts") == 1


def test_a_tracker_that_fails_does_not_end_the_run(store, tmp_path, train, monkeypatch, capsys):
    @contextmanager
    def failing(*given):
        yield "id", lambda figures, step: 1 / 0

    monkeypatch.setitem(trackers._TRACKERS, "mlflow", failing)
    assert weights(train(store, tmp_path, report_to=["mlflow"])).any()
    assert capsys.readouterr().err.count("mlflow failed, and training goes on without it") == 1


def test_the_lightning_example_trains_as_raysft_train_does(store, tmp_path, shallow_model, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", store.path, str(tmp_path / "theirs"), "--steps", "3"])
    runpy.run_path(str(support.ROOT / "examples/lightning_loop.py"), run_name="__main__")
    same = {"learning_rate": 2e-5, "warmup": 0, "decay": "none", "clip": 0, "weight_decay": 0.01}
    run_here(store, tmp_path / "ours", steps=3, global_batch=4, eval_every=0, **same)
    assert_same_training(tmp_path / "theirs", tmp_path / "ours/model", shallow_model, 0.02)


def test_with_no_tracking_uri_mlflow_s_records_go_to_the_run(store, tmp_path, train, offline, monkeypatch):
    import mlflow

    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.delenv(name)
    train(store, tmp_path / "run", report_to=["mlflow"])
    run = json.loads((tmp_path / "run/trackers.json").read_text())["mlflow"]
    assert len(mlflow.MlflowClient((tmp_path / "run/mlflow").as_uri()).get_metric_history(run, "train/loss")) == 2
    assert not mlflow.is_tracking_uri_set()


def test_evaluate_takes_the_reference_and_the_loss_that_a_model_was_trained_with(tiny_model, tmp_path, train, capsys):
    def evaluated(model, *flags):
        main(["evaluate", store.path, "--model", str(model), "--json", *flags])
        return json.loads(capsys.readouterr().out)["loss"]

    store, start = rated_store(tmp_path, tiny_model), nearby_model(tiny_model, tmp_path / "start")
    saved = train(store, tmp_path / "run", model=start, loss="ipo", beta=0.3, eval_every=5)
    wanted = [one["eval_loss"] for one in support.read_jsonl(tmp_path / "run/metrics.jsonl") if "eval_loss" in one][-1]
    main(["convert", "checkpoint", str(tmp_path / "run"), "--to", str(tmp_path / "converted")])
    capsys.readouterr()
    assert [evaluated(saved), evaluated(tmp_path / "converted")] == pytest.approx([wanted] * 2, rel=1e-4)
    assert evaluated(saved, "--reference", tiny_model) != pytest.approx(wanted, rel=1e-2)
    assert evaluated(saved, "--beta", "0.1") != pytest.approx(wanted, rel=1e-2)
    support.write_model(tmp_path / "start", layers=2)
    for model, cause in ((start, "does not record which model"), (saved, "whose weights have changed")):
        with pytest.raises(SystemExit):
            evaluated(model)
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("split", ["tp_size", "cp_size"])
def test_store_trainer_refuses_ranks_that_would_share_a_pack(store, tmp_path, split):
    arguments = TrainingArguments(tmp_path, use_cpu=True)
    arguments.parallelism_config = ParallelismConfig(**{split: 2})
    with pytest.raises(raysft.RaysftError, match=f"{split} above 1"):
        raysft.StoreTrainer(AutoModelForCausalLM.from_pretrained(store.model), arguments, store=store)


def test_a_program_that_leaves_its_batches_unfinished_ends_quietly(store):
    code = f"import raysft; batches = iter(raysft.Batches({store.path!r}, 2)); next(batches)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_no_example_or_benchmark_loads_a_model_with_kernels_from_the_hub():
    paths = [*support.ROOT.glob("examples/*.py"), *support.ROOT.glob("benchmarks/**/*.py")]
    calls = [node for path in paths for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
    loads = [
        ast.unparse(call) for call in calls if re.fullmatch(r"AutoModel\w*\.from_pretrained", ast.unparse(call.func))
    ]
    assert len(loads) > 5 and all("use_kernels=False" in load for load in loads)
