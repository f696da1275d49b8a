"""Each trainer's own loader, given the lines that the command printed, trains what the store holds.

The model that the trainer saves is then served as it was trained.
"""

import json
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.interop.loaders.exchange import as_transformers_reads
from tests.interop.stores import (
    an_epoch,
    assert_is_served_as_trained,
    assert_writes_the_samples,
    make_start_model,
    plain_loss,
    run_with,
    taught,
    taught_by,
)

TRL_KEYS = {"output_dir": "run", "use_cpu": True, "bf16": False, "report_to": "none", "per_device_train_batch_size": 4}


@pytest.fixture
def export(raysft, stores):
    """The function returns the printed config. The folder's name must survive each trainer's syntax."""

    def run(trainer, store, *flags):
        done = raysft("export", stores[store].path, "--for", trainer, "--to", f"{store} x={len(flags)},y", *flags)
        assert done.status == 0, done.err
        make_start_model(done.err)
        return done.out

    return run


@pytest.fixture
def loaded(tiny_model, tmp_path):
    def run(trainer, *configs):
        file = tmp_path / "exchange.json"
        file.write_text(json.dumps({"model": tiny_model, "configs": configs}))
        run_with(trainer, f"load_{trainer.replace('-', '_')}.py", file, folder=tmp_path)
        return json.loads(file.read_text())

    return run


def assert_trains_the_store(loaded_data, store):
    for side in ("train", "eval"):
        assert taught(loaded_data.get(side, ())) == taught_by(an_epoch(store, side))


@pytest.mark.parametrize("flags", [(), ("--context-parallel", 2)], ids=["packs", "context-parallel"])
def test_trl_gets_the_store_s_targets_and_its_gradient(export, stores, tiny_model, tmp_path, flags, monkeypatch):
    import datasets
    from trl import ScriptArguments, SFTConfig, SFTTrainer, TrlParser

    monkeypatch.setattr("trl.trainer.base_trainer._BaseTrainer._send_telemetry", lambda self: None)
    Path("trl.yaml").write_text(export("trl", "trees", *flags) + yaml.safe_dump(TRL_KEYS))
    script, arguments = TrlParser((ScriptArguments, SFTConfig)).parse_args_and_config(["--config", "trl.yaml"])
    splits = datasets.load_dataset(script.dataset_name, cache_dir=str(tmp_path / "cache"))
    model, plain = (AutoModelForCausalLM.from_pretrained(tiny_model) for _ in range(2))
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=splits[script.dataset_train_split],
        eval_dataset=splits[script.dataset_test_split],
        processing_class=AutoTokenizer.from_pretrained(f"{script.dataset_name}/tokenizer"),
    )
    batches = {"train": list(trainer.get_train_dataloader()), "eval": list(trainer.get_eval_dataloader())}
    loaded_data = {}
    for side in batches:
        loaded_data[side] = [sequence for batch in batches[side] for sequence in as_transformers_reads(batch)]
    assert_trains_the_store(loaded_data, stores["trees"])
    if flags:  # it would see nothing but the causal mask
        assert all("position_ids" not in batch and batch["input_ids"].shape[1] % 4 == 0 for batch in batches["train"])

    samples = an_epoch(stores["trees"])
    for batch in batches["train"]:
        trainer.compute_loss(
            model, batch, num_items_in_batch=sum(sample.trained_tokens for sample in samples)
        ).backward()
    plain_loss(plain, samples).backward()
    for plain_parameter, trained_parameter in zip(plain.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(trained_parameter.grad, plain_parameter.grad, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["flat", "plain", "added"])
def test_trl_s_command_saves_a_model_that_is_served_as_it_was_trained(export, stores, tiny_model, name, monkeypatch):
    from trl.scripts import sft

    monkeypatch.setattr("trl.trainer.base_trainer._BaseTrainer._send_telemetry", lambda self: None)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").absolute())
    config = export("trl", name)
    assert "model_name_or_path" not in config
    Path("trl.yaml").write_text(config + yaml.safe_dump(TRL_KEYS | {"model_name_or_path": tiny_model, "max_steps": 1}))
    sft.main(*sft.make_parser().parse_args_and_config(["--config", "trl.yaml"]))
    assert_is_served_as_trained("run", stores[name])


def test_verl_gets_the_store_s_targets_and_its_loss_with_fractional_weights(export, loaded, stores):
    names = ["trees", "weighted", "plain", "added"]
    for name, loaded_data in zip(names, loaded("verl", *(export("verl", name) for name in names)), strict=True):
        assert_trains_the_store(loaded_data, stores[name])
        model = AutoModelForCausalLM.from_pretrained(loaded_data["model"])
        assert loaded_data["loss"] == pytest.approx(plain_loss(model, an_epoch(stores[name])).item(), rel=2e-6)
        if name != "trees":
            assert_is_served_as_trained(loaded_data["saved"], stores[name])


@pytest.mark.heavy_install
def test_megatron_gets_the_store_s_targets_with_any_context_parallelism(export, loaded, stores):
    cases = [("trees",), ("trees", "--context-parallel", 4), ("flat",), ("plain",), ("added",)]
    for case, loaded_data in zip(
        cases, loaded("megatron", *(export("megatron", *case) for case in cases)), strict=True
    ):
        assert_trains_the_store(loaded_data, stores[case[0]])
        if case[0] != "trees":
            assert_writes_the_samples(AutoTokenizer.from_pretrained(loaded_data["saved"]), stores[case[0]])
            assert_is_served_as_trained(loaded_data["model"], stores[case[0]])


@pytest.mark.heavy_install
def test_axolotl_gets_the_store_s_targets_with_and_without_its_own_packing(export, loaded, stores):
    packing = "sample_packing: true\neval_sample_packing: false\nattn_implementation: flex_attention\n"
    names = ["trees", "trees", "flat", "plain", "added"]
    configs = [export("axolotl", name) for name in names]
    configs[1] += packing
    for name, loaded_data in zip(names, loaded("axolotl", *configs), strict=True):
        assert_trains_the_store(loaded_data, stores[name])
        if name != "trees":
            assert_is_served_as_trained(loaded_data["saved"], stores[name])


@pytest.mark.heavy_install
def test_llama_factory_gets_the_store_s_targets(export, loaded, stores):
    names = ["trees", "flat", "plain", "added"]
    for name, loaded_data in zip(
        names, loaded("llama-factory", *(export("llama-factory", name) for name in names)), strict=True
    ):
        assert_trains_the_store(loaded_data, stores[name])
        if name != "trees":
            assert_is_served_as_trained(loaded_data["saved"], stores[name])
