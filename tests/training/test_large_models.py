"""No process holds a whole model: not to load it, to save it, or to convert its checkpoint.

test_families.py loads and saves each family in shards.
"""

import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from raysft.errors import RaysftError
from raysft.loading.collate import Collator
from raysft.modeling.head import summed_loss
from raysft.modeling.weights.pretrained import Pretrained
from raysft.packing.packs import pack_samples
from raysft.training import startup
from raysft.training.driver import launch, preflight
from raysft.training.reporting.forecast import MemoryChoices, check_memory, estimate_memory, shapes_of
from raysft.training.saving import checkpoint_files, safetensors_files
from tests.forking import run_forked, torchrun
from tests.loading.stores import random_samples, tiny
from tests.training import large
from tests.training.runs import BARE, assert_same_training, model_folder, run_here, started_at, weights

CPU = torch.device("cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="it counts memory as Linux does")
def test_a_worker_s_memory_grows_by_little_more_than_its_share_of_the_model(store, tmp_path):
    sizes, peaks, converting = [], [], []
    for layers in (2, 10):
        shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": layers, "initializer_range": 0.02}
        model, run = str(tmp_path / f"model-{layers}"), tmp_path / f"run-{layers}"
        run_forked(partial(model_folder, Path(model), "llama", **shape))
        torchrun(2, "tests/training/large.py", "peak", store.path, model, run)
        sizes.append(Path(model, "model.safetensors").stat().st_size)
        peaks.append([int(Path(f"{run}-{rank}").read_text()) for rank in (0, 1)])
        converting.append(int(run_forked(large.converting, str(run), f"{run}-converted")))
    grown = [(after - before) / (sizes[1] - sizes[0]) for before, after in zip(*peaks, strict=True)]
    print("workers:", grown, "converting:", (converting[1] - converting[0]) / (sizes[1] - sizes[0]))
    assert min(grown) > 0.4 and max(grown) < 0.7
    assert converting[1] - converting[0] < 0.2 * (sizes[1] - sizes[0])
    assert torch.equal(weights(f"{run}-converted"), weights(run / "model"))
    shutil.rmtree(tmp_path)


def test_a_model_and_a_checkpoint_in_many_files_are_the_same_as_in_one(store, tmp_path, monkeypatch):
    run_here(store, tmp_path / "whole", steps=3, **BARE)
    monkeypatch.setattr(safetensors_files, "FILE_BYTES", 40_000)
    monkeypatch.setattr(checkpoint_files, "_FILE_BYTES", 40_000)
    run_here(store, tmp_path / "cut", steps=3, stop_at=2, checkpoint_every=1, eval_every=0, keep_checkpoints=1)
    resumed = run_here(store, tmp_path / "cut", steps=3, checkpoint_every=1, eval_every=0, keep_checkpoints=1)
    assert started_at(resumed) == 2
    (kept,) = (tmp_path / "cut/checkpoints").iterdir()
    assert len(list(kept.glob("*.distcp"))) > 3 and len(list(tmp_path.glob("cut/model/*.safetensors"))) > 2
    found, wanted = (AutoModelForCausalLM.from_pretrained(tmp_path / run / "model") for run in ("cut", "whole"))
    assert all(map(torch.equal, found.parameters(), wanted.parameters()))
    run_here(store, tmp_path / "next", steps=1, model=str(tmp_path / "cut/model"), **BARE)
    run_here(store, tmp_path / "other", steps=1, model=str(tmp_path / "whole/model"), **BARE)
    found, wanted = (AutoModelForCausalLM.from_pretrained(tmp_path / run / "model") for run in ("next", "other"))
    assert all(map(torch.equal, found.parameters(), wanted.parameters()))


@pytest.mark.parametrize("differing", [False, True])
def test_pickled_weights_with_both_halves_of_a_tie_load_as_transformers_loads_them(store, tmp_path, differing):
    folder = Path(model_folder(tmp_path / "model", "llama", tie_word_embeddings=True))
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + differing
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    found, wanted = Pretrained(str(folder)).load(torch.float32), AutoModelForCausalLM.from_pretrained(folder)
    assert len(list(found.parameters())) == len(list(wanted.parameters()))
    assert all(map(torch.equal, found.state_dict().values(), wanted.state_dict().values()))


def test_a_run_is_not_resumed_or_converted_on_weights_that_were_replaced(store, tmp_path, train, capsys):
    from raysft.cli.main import main

    model = model_folder(tmp_path / "model", "llama")
    train(store, tmp_path / "whole", model=model, lora_rank=2, steps=2, decay="none", warmup=0)
    train(store, tmp_path / "run", model=model, lora_rank=2, steps=1, decay="none", warmup=0)
    model_folder(tmp_path / "model", "llama", initializer_range=0.1)
    for steps in (1, 2):
        with pytest.raises(RaysftError, match=r"the weights in .* have changed since the run"):
            train(store, tmp_path / "run", model=model, lora_rank=2, steps=steps, decay="none", warmup=0)
    with pytest.raises(SystemExit):
        main(["convert", "checkpoint", str(tmp_path / "run"), "--to", str(tmp_path / "converted")])
    assert "have changed since" in capsys.readouterr().err
    model_folder(tmp_path / "model", "llama")
    resumed = train(store, tmp_path / "run", model=model, lora_rank=2, steps=2, decay="none", warmup=0)
    assert_same_training(resumed, tmp_path / "whole/model", model)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe"])
def test_the_forecast_of_a_pass_is_near_what_autograd_keeps(kind):
    model, kept = tiny(kind, hidden_size=128, intermediate_size=512, num_hidden_layers=4, head_dim=64), {}
    batch = Collator(0, row_length=256, fixed_shape=True)(pack_samples(random_samples(30), 256)[:1])
    own = {one.data_ptr() for one in model.parameters()}

    def keep(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in own:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = summed_loss(model, batch)
    assert loss.requires_grad
    assert shapes_of(model, CPU).activations * 256 * 4 == pytest.approx(sum(kept.values()), rel=0.3)


def test_the_forecast_names_settings_under_which_a_large_model_fits():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "head_dim": 128}
    with torch.device("meta"):
        model = tiny("llama", vocabulary=128_256, num_attention_heads=64, num_key_value_heads=8, **sizes)
    shapes, asked = shapes_of(model, torch.device("cuda")), MemoryChoices(8, True, 1, 4096, False, False, True)
    found = estimate_memory(shapes, asked)
    assert found.weights + found.updates == pytest.approx(70.55e9 * 16 / 8, rel=0.001)
    with pytest.raises(RaysftError) as caught:
        check_memory(shapes, asked, 80e9)
    assert "with --gradient-checkpointing --lora-rank 16;" in str(caught.value)
    workers = int(re.search(r"--gradient-checkpointing --strategy fsdp --workers (\d+)", str(caught.value))[1])
    assert check_memory(shapes, MemoryChoices(workers, True, 1, 4096, True, False, True), 80e9) is None
    assert check_memory(shapes, MemoryChoices(workers, True, 64, 4096, True, False, True), 80e9).startswith("Warning")


def test_the_need_is_said_before_ray_starts_and_a_run_that_cannot_fit_is_refused(
    store, tmp_path, train, monkeypatch, capsys
):
    train(store, tmp_path / "fits", device="cpu")
    said = capsys.readouterr().err
    assert said.index("Each worker needs about") < said.index("starting")
    monkeypatch.setattr(startup, "device_memory", lambda device, sharing: 1000)
    with pytest.raises(RaysftError, match="each worker needs about"):  # as the workers of a cluster find it
        train(store, tmp_path / "cluster", device="cpu")
    monkeypatch.setattr(preflight, "starts_local_ray", lambda address: True)
    monkeypatch.setattr(preflight, "device_memory", lambda device, sharing: 1000)
    monkeypatch.setattr(launch, "connect", lambda *given: pytest.fail("Ray was started"))
    with pytest.raises(RaysftError, match="each worker needs about"):
        train(store, tmp_path / "local", device="cpu")
