"""Training on images: what learns, several workers, and the saved model."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import raysft
from raysft.errors import RaysftError
from raysft.preparing.prepare import prepare_store
from raysft.recipe.training import TrainOptions
from raysft.scoring.score import Pool, score
from raysft.store.scores import Wanted
from tests.forking import torchrun
from tests.images.families import FAMILIES, OTHER, picture, release
from tests.support import chat, write_jsonl
from tests.training.grouped import first_step
from tests.training.runs import assert_same_training, run_here, weights
from tests.training.test_step_losses import first_event

PROJECTOR = re.compile("merger|projector|connector")
TOWER = re.compile("visual|vision")


def stored(folder, model, rows, **keys):
    for number in range(4):
        picture(number).save(folder / f"{number}.png")
    keys = {"model": model, "out": folder / "store", "max_length": 64, "layout": "tree"} | keys
    return prepare_store(
        raysft.load_recipe(sources=[write_jsonl(folder / "rows.jsonl", rows)], **keys), prefer_here=True
    )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, qwen):
    """Some packs have images, and most have none."""
    rows = [chat(f"What is {index}?", "A river.", image=f"{index % 2}.png") for index in range(4)]
    rows += [
        chat(f"{index}: how does the quick brown fox jump?", "It jumps over a lazy dog. " * 2) for index in range(8)
    ]
    store = stored(tmp_path_factory.mktemp("mixed"), qwen, rows, max_length=80)
    assert {any(member.images for member in pack.members) for pack in store.packs()} == {True, False}
    return store


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, mixed, qwen):
    folder = tmp_path_factory.mktemp("jobs")
    pairs = [
        {"prompt": "What?", "image": f"{index}.png", "chosen": "A river.", "rejected": "Bread."} for index in range(4)
    ]
    gemma = release(FAMILIES["Gemma 3"], folder / "gemma")
    every = {"vision": "all", "global_batch": mixed.counts["packs"], "uneven": True, "micro_batch": 1}
    return {
        "ddp": (mixed, every),
        "fsdp": (mixed, every | {"strategy": "fsdp"}),
        "fsdp padded": (mixed, every | {"strategy": "fsdp", "attention": "padded", "vision": "projector"}),
        "shared": (mixed, every | {"context_parallel": 2}),
        "shared dpo": (stored(folder, gemma, pairs, objective="preference"), {"context_parallel": 2}),
    }


def test_text_and_images_mix_on_several_workers(jobs, tmp_path):
    listed = [(store.path, str(tmp_path / name), options) for name, (store, options) in jobs.items()]
    torchrun(2, "tests/training/grouped.py", tmp_path, json.dumps([(2, listed)]))
    for name, (store, options) in jobs.items():
        figures, gradient = torch.load(tmp_path / f"{name}.pt")
        wanted, whole, _ = first_step(store, tmp_path / "alone", **options | {"context_parallel": 1})
        assert torch.allclose(figures[0], wanted[0], atol=1e-5), name
        assert (gradient - whole).norm() < 1e-5 * whole.norm(), name


def test_a_step_s_worst_records_have_the_losses_of_their_samples_alone(qwen, tmp_path):
    rows = [chat("What?", "A river.", image=f"{index}.png") for index in range(4)] + [chat("What?", "Bread.")]
    store = stored(tmp_path, qwen, rows, max_length=160)
    event, worker = first_event(store, tmp_path / "run")
    padded = raysft.Collator.for_store(store, "padded")
    with torch.no_grad():
        losses = {sample.line: float(raysft.loss(worker.model, padded.pad([sample]))) for sample in store.samples()}
    assert {record["line"]: record["loss"] for record in event["worst"]} == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(("vision", "rank"), [("none", 0), ("projector", 0), ("all", 0), ("projector", 2), ("all", 2)])
def test_vision_says_what_learns_and_the_saved_model_serves(mixed, qwen, vision, rank, tmp_path):
    options = {
        "vision": vision,
        "lora_rank": rank,
        "steps": 3,
        "global_batch": mixed.counts["packs"],
        "micro_batch": 8,
        "uneven": True,
    }
    events = run_here(mixed, tmp_path, **options)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (qwen, tmp_path / "model"))
    moved = {name for name in before if TOWER.search(name) and not before[name].equal(after[name])}
    assert {bool(PROJECTOR.search(name)) for name in moved} == {
        "none": set(),
        "projector": {True},
        "all": {True, False},
    }[vision]
    assert (tmp_path / "model/preprocessor_config.json").exists()
    table = score(mixed, TrainOptions(model=str(tmp_path / "model")), Wanted(), Pool()).to_pydict()
    loss = sum(map(float.__mul__, table["loss"], map(float, table["trained_tokens"]))) / sum(table["trained_tokens"])
    assert loss < [event["loss"] for event in events if "loss" in event][-1]


def test_a_run_on_labelled_images_resumes_exactly(qwen, tmp_path):
    rows = [
        {"prompt": "What?", "image": f"{index % 4}.png", "completion": "river " * (index + 1), "label": index % 2 == 0}
        for index in range(8)
    ]
    store = stored(tmp_path, qwen, rows, objective="binary")
    options = {"steps": 3, "global_batch": 2, "checkpoint_every": 1}
    run_here(store, tmp_path / "whole", **options)
    run_here(store, tmp_path / "broken", stop_at=1, **options)
    run_here(store, tmp_path / "broken", **options)
    assert weights(tmp_path / "whole/model").equal(weights(tmp_path / "broken/model"))


def test_store_trainer_gets_pixels(mixed, qwen, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(qwen)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, per_device_train_batch_size=16, save_strategy="no", report_to=[]
    )
    wanted = first_step(mixed, tmp_path, global_batch=16, micro_batch=16)[0]
    assert raysft.StoreTrainer(model, arguments, store=mixed).train().training_loss == pytest.approx(float(wanted[0]))


def test_another_processor_and_trees_for_another_family_are_refused(mixed, qwen, tmp_path):
    other = release(
        FAMILIES["Qwen3-VL"]._replace(of_images=FAMILIES["Qwen3-VL"].of_images | {"max_pixels": 64}), tmp_path / "m"
    )
    with pytest.raises(RaysftError, match="has another image processor"):
        run_here(mixed, tmp_path / "run", model=other)
    store = stored(tmp_path, release(OTHER, tmp_path / "next"), [chat("What?", "No.", image="0.png")], max_length=128)
    with pytest.raises(RaysftError, match="--layout flat"):
        run_here(store, tmp_path / "run")


@pytest.mark.ray
def test_on_ray_two_workers_share_packs_of_images_and_learn_from_a_teacher_as_one_does(mixed, qwen, cluster, tmp_path):
    teacher = release(FAMILIES["Qwen3-VL"], tmp_path / "teacher", seed=1)
    options = {"steps": 3, "global_batch": 4, "uneven": True, "learning_rate": 1e-3, "teacher": teacher, "top_k": 8}
    raysft.train(mixed.path, out=str(tmp_path / "shared"), workers=2, context_parallel=2, address=cluster, **options)
    run_here(mixed, tmp_path / "alone", **options)
    assert_same_training(tmp_path / "shared/model", tmp_path / "alone/model", qwen)
