"""What a saved model needs to be served, and what is found before it could fail to be saved."""

import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import raysft
from raysft.errors import RaysftError
from raysft.files import write_files
from raysft.modeling.weights.compatibility import check_model
from raysft.modeling.weights.pretrained import Pretrained
from raysft.training.driver import launch
from raysft.training.saving.serving import serving_files
from tests import support
from tests.loading.stores import random_samples, tiny, write_store
from tests.training.families import PER_LAYER, TWO
from tests.training.runs import model_folder

ADDED = ["<think>", "</think>", "<|extra|>"]
MISTRAL_V3 = Path(find_spec("mistral_common").origin).parent / "data/mistral_instruct_tokenizer_240323.model.v3"


def prepared(tmp_path, model, **options):
    source = support.write_jsonl(tmp_path / "a.jsonl", [support.chat(f"q{at}", "<think>a</think>b") for at in range(9)])
    return raysft.prepare(sources=[source], model=str(model), out=tmp_path / "store", **{"max_length": 64, **options})


@pytest.mark.parametrize("trainer", ["train", "StoreTrainer"])
def test_added_tokens_are_trained_saved_and_left_for_parsers_to_see(tmp_path, train, trainer):
    known = len(AutoTokenizer.from_pretrained(support.write_tokenizer(base := tmp_path / "base")))
    tiny("llama", vocabulary=known).save_pretrained(base)
    store, saved = prepared(tmp_path, base, add_tokens=ADDED), tmp_path / "run/model"
    if trainer == "train":
        train(store, tmp_path / "run", steps=1)
    else:
        arguments = TrainingArguments(saved, max_steps=1, use_cpu=True, per_device_train_batch_size=1)
        theirs = raysft.StoreTrainer(model := AutoModelForCausalLM.from_pretrained(base), arguments, store=store)
        theirs.train()
        theirs.save_model()
        with pytest.raises(RaysftError, match=rf"resize_token_embeddings\({known + 3}\)"):
            raysft.StoreTrainer(tiny("llama", vocabulary=known).requires_grad_(False), arguments, store=store)
    tokenizer, model = AutoTokenizer.from_pretrained(saved), AutoModelForCausalLM.from_pretrained(saved)
    ids = tokenizer.encode("<think>a</think><|extra|>")
    assert [ids[0], *ids[2:]] == store.manifest.tokenizer.added_ids and model.config.vocab_size == known + 3
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>a</think>"
    assert tokenizer.chat_template == support.CHATML and model.generation_config.eos_token_id == [2, 0]


def test_a_token_between_parallel_calls_is_no_stop_token(tmp_path, capsys):
    specials = ("<｜end▁of▁sentence｜>", "<｜tool▁call▁end｜>")
    model = support.write_tokenizer(tmp_path / "model", specials=specials)
    options = {"chat_template": support.stock_template("deepseek_r1_distill")}
    assert prepared(tmp_path, model, **options).manifest.tokenizer.stop_ids == [0]
    manifest = json.loads((file := tmp_path / "store/manifest.json").read_text())
    manifest["tokenizer"]["stop_ids"] = [0, 1]  # as raysft 0.1.0 wrote it
    manifest["revision"] = 1
    file.write_text(json.dumps(manifest))
    assert prepared(tmp_path, model, **options).manifest.tokenizer.stop_ids == [0, 1]
    assert "--overwrite corrects them" in capsys.readouterr().err
    assert prepared(tmp_path, model, overwrite=True, **options).manifest.tokenizer.stop_ids == [0]


def test_a_mistral_store_is_saved_with_the_files_that_transformers_reads(tmp_path, tiny_model):
    source = Path(shutil.copytree(tiny_model, tmp_path / "source"))
    (tmp_path / "own").mkdir()
    for folder in (source, tmp_path / "own"):
        (folder / "tokenizer.model.v3").write_text("mistral-common's")
    (source / "consolidated.safetensors").write_text("the untrained weights")
    store = write_store(tmp_path / "store", {"a": random_samples(3)}, model=str(tmp_path / "own"))
    write_files(saved := str(tmp_path / "saved"), contents := serving_files(store, Pretrained(str(source))))
    assert contents.keys() == {"tokenizer.model.v3", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert AutoTokenizer.from_pretrained(saved).encode("a fox") == AutoTokenizer.from_pretrained(source).encode("a fox")


@pytest.fixture
def mistral_s_file_first(monkeypatch):
    """Folders are listed as some file systems list them: `tokenizer.model.v3` before `tokenizer.model`."""
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda *folder: sorted(listdir(*folder), reverse=True))


def test_a_model_with_only_mistral_s_own_tokenizer_file_is_saved_so_that_transformers_reads_it(
    tmp_path, train, mistral_s_file_first
):
    tiny("mistral", vocabulary=32768, hidden_size=8).save_pretrained(source := tmp_path / "source")
    shutil.copy(MISTRAL_V3, source / "tokenizer.model.v3")
    store = prepared(tmp_path, source)
    saved, ids = train(store, tmp_path / "run", steps=1, global_batch=1), next(store.samples()).ids.tolist()
    served = AutoTokenizer.from_pretrained(saved)
    assert "<think>a</think>b" in served.decode(ids) and served.eos_token == "</s>"

    # Such a folder, with no tokenizer.json, is also a source for a template of one's own.
    shutil.copy(MISTRAL_V3, source / "tokenizer.model")
    (tmp_path / "own").mkdir()
    store = prepared(tmp_path / "own", source, chat_template="plain")
    assert check_model(store, Pretrained(str(source))) == []


def test_a_tokenizer_json_that_is_made_for_a_mistral_model_cuts_text_as_sentencepiece_does(tmp_path):
    transformers.MistralConfig().save_pretrained(source := tmp_path / "source")
    shutil.copy(MISTRAL_V3, source / "tokenizer.model.v3")
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    store = prepared(tmp_path, source)
    write_files(str(source), serving_files(store, Pretrained(str(source))))
    text = "Hello  world 12 é中\n x"
    wanted = SentencePieceProcessor(str(MISTRAL_V3)).encode(text)
    assert AutoTokenizer.from_pretrained(source).encode(text, add_special_tokens=False) == wanted


def test_what_cannot_be_trained_or_saved_is_refused_before_ray_starts(store, tmp_path, train, monkeypatch):
    def refusal(config=None, **options):
        file = Path(options.get("model", ""), "config.json")
        if config:
            file.write_text(json.dumps(json.loads(file.read_text()) | config))
        with pytest.raises(RaysftError) as caught:
            train(store, tmp_path / "run", **options)
        assert not (tmp_path / "run").exists()
        return str(caught.value)

    monkeypatch.setattr(launch, "connect", lambda *given: pytest.fail("Ray was started"))
    model = model_folder(tmp_path / "tied", "llama", tie_word_embeddings=True)
    assert "could not be merged" in refusal(model=model, lora_rank=2, lora_targets=["lm_head"])
    assert "cannot add LoRA" in refusal(model=model, lora_rank=2, lora_targets=["nothing"])
    assert "has no router loss" in refusal(model=model, router_loss=0.01)
    with monkeypatch.context() as patch:
        patch.setattr(transformers.LlamaConfig, "save_pretrained", lambda *given: int("unsaveable"))
        assert "could not be saved after training" in refusal(model=model)
    assert "quantised with awq" in refusal({"quantization_config": {"quant_method": "awq"}}, model=model)
    if not find_spec("timm"):
        text = {**TWO, **PER_LAYER, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}
        transformers.Gemma3nConfig(text_config=text).save_pretrained(gemma := support.write_tokenizer(tmp_path / "3n"))
        assert "needs a package that is not installed" in (message := refusal(model=gemma)) and "timm" in message


def test_missing_weights_and_a_full_disk_are_found_before_the_first_step(
    store, tiny_model, tmp_path, train, monkeypatch
):
    train.during = lambda event: pytest.fail("it began to train")
    file = Path(shutil.copytree(tiny_model, tmp_path / "cut"), "model.safetensors")
    save_file({key: one for key, one in load_file(file).items() if "1.mlp" not in key}, file, {"format": "pt"})
    with pytest.raises(RaysftError, match=r"lacks 3 weights of a LlamaForCausalLM, such as model\.layers\.1\.mlp"):
        train(store, tmp_path / "run", model=str(file.parent))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100_000))
    with pytest.raises(RaysftError, match=r"will take 0\.2 MB in .* which has 0\.1 MB free"):
        train(store, tmp_path / "run", model=tiny_model)


def test_a_model_is_loaded_without_kernels_from_the_hub(tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path)
    asked = []
    monkeypatch.setattr(transformers.modeling_utils, "_kernels_enabled", lambda: True)
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: asked.append(use))
    AutoModelForCausalLM.from_pretrained(tmp_path)
    Pretrained(str(tmp_path), None).load(torch.float32)
    assert asked == [True, False]
