"""What a GPU runs by default, on CPUs: bfloat16, FSDP and Inductor's compiled blocks together, on trees.

Each run is held to one worker's in float32, with nothing compiled. Each new kind of block takes some 25 s to compile,
so the options are spread over as few kinds as there are.
"""

import json

import pytest
import torch

from tests.forking import torchrun
from tests.images import families as seeing
from tests.images.test_training import stored
from tests.loading.stores import tree_samples, write_store
from tests.support import chat
from tests.training.grouped import nearby_model, rated_store
from tests.training.runs import assert_same_training, model_folder, run_here

AS_ON_A_GPU = {"precision": "bf16", "strategy": "fsdp", "compile": True}
RUN = {"steps": 3, "global_batch": 2, "micro_batch": 1, "checkpoint_every": 1, "learning_rate": 1e-3}
KINDS = ["sliding with DPO", "experts with LoRA", "hybrid", "dense with vision"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, tiny_model):
    """The store and the options of each kind."""
    folder = tmp_path_factory.mktemp("kinds")
    samples = {"trees": tree_samples(24, weights=(0.5, 1), turn=9)}
    trees = write_store(folder / "trees", samples, {"trees": tree_samples(3, 1)}, model=tiny_model, layout="tree")
    pairs = rated_store(folder / "pairs", tiny_model, count=12)
    questions = [chat(f"What is {number}?", "A river.", image=f"{number % 4}.png") for number in range(12)]
    images = stored(folder, seeing.release(seeing.FAMILIES["Qwen3-VL"], folder / "qwen"), questions)
    assert {store.layout for store in (trees, pairs, images)} == {"tree"}
    gemma = model_folder(folder / "gemma", "gemma3_text")
    reference = nearby_model(gemma, folder / "reference")
    return {
        "sliding with DPO": (pairs, {"model": gemma, "reference": reference, "gradient_checkpointing": True}),
        "experts with LoRA": (trees, {"model": model_folder(folder / "experts", "qwen3_moe"), "lora_rank": 4}),
        "hybrid": (trees, {"model": model_folder(folder / "hybrid", "qwen3_5_text", initializer_range=0.05)}),
        "dense with vision": (images, {"model": images.model, "attention": "varlen"}),
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory, jobs):
    folder = tmp_path_factory.mktemp("runs")
    listed = [(store.path, str(folder / kind), RUN | options | AS_ON_A_GPU) for kind, (store, options) in jobs.items()]
    torchrun(2, "tests/training/grouped.py", folder, json.dumps([(2, listed)]))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_takes_every_fast_path_and_follows_the_plain_one(jobs, runs, kind, tmp_path):
    store, options = jobs[kind]
    events = torch.load(runs / f"{kind}.pt")
    plain = run_here(store, tmp_path, **RUN | options)
    (started,) = [event for event in events if "started" in event]
    assert (started["precision"], started["compiled"], started["workers"]) == ("bf16", True, 2)
    assert [event["notice"] for event in events if "notice" in event and "Scoring" not in event["notice"]] == []
    assert [event["checkpoint"] for event in events if "checkpoint" in event] == [1, 2, 3]
    for key, tolerance in (("loss", 0.01), ("eval_loss", 0.01), ("gradient_norm", 0.05)):
        wanted = [event[key] for event in plain if key in event]
        assert [event[key] for event in events if key in event] == pytest.approx(wanted, rel=tolerance), key
    assert_same_training(runs / kind / "model", tmp_path / "model", options["model"], 0.5)
