"""An export carries the tokenizer and the template that made it, and can give them to a model."""

import json
import random
import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer
from trl.chat_template_utils import add_response_schema, get_training_chat_template

from raysft.interop.exports.trainers import TRAINERS
from raysft.store.served_tokenizer import tokenizer_files
from tests.images.families import FAMILIES, release
from tests.interop.stores import (
    assert_is_served_as_trained,
    assert_writes_the_samples,
    make_start_model,
    own_template,
    random_chats,
    taught_by,
)
from tests.support import CHATML, chat, stock_template, write_jsonl
from tests.training import families

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
WITH_TOOLS = "{{ tools | tojson }}" + CHATML


@pytest.fixture
def chats(tmp_path):
    return write_jsonl(tmp_path / "chats.jsonl", random_chats(random.Random(0), 4, 1, 3))


@pytest.fixture
def export(raysft):
    def run(trainer, store="store", *flags):
        done = raysft("export", store, "--for", trainer, "--to", "it's out", *flags)
        assert done.status == 0, done.err
        return done

    return run


def exported():
    return AutoTokenizer.from_pretrained("it's out/tokenizer")


def run_make_model(model, out="start"):
    with patch("sys.argv", ["make_model.py", model, out]):
        runpy.run_path("it's out/make_model.py", run_name="__main__")


def model_with(model, **config):
    """Return a copy of the model whose tokenizer_config.json has these keys, and which has no Jinja file."""
    folder = Path(shutil.copytree(model, "model", ignore=shutil.ignore_patterns("*.jinja")))
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return str(folder)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_every_export_has_the_tokenizer_and_its_card_gives_the_printed_lines(export, stores, trainer):
    done = export(trainer, stores["added"].path)
    tokenizer = exported()
    assert_writes_the_samples(tokenizer, stores["added"])
    assert tokenizer.eos_token == "<|done|>" and isinstance(tokenizer.model_max_length, int)
    assert tokenizer.decode(tokenizer.encode("<|turn|><think>"), skip_special_tokens=True) == "<think>"
    assert "63 added tokens, the end-of-turn token as its EOS, chat_template.jinja" in done.err

    card = Path("it's out/README.md").read_text()
    model = make_start_model(done.err)
    assert bool(model) == (trainer not in ("trl", "axolotl")) == ("python FOLDER/make_model.py MODEL " in card)
    assert ("FOLDER/tokenizer" in card) == ("out/tokenizer" in done.out) == (trainer != "llama-factory")
    if model:
        assert model in done.out and model in card
        assert_is_served_as_trained(model, stores["added"])


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_model_s_own_tokenizer_needs_no_copy_of_the_model(export, prepared, chats, tiny_model, trainer):
    model = model_with(tiny_model, chat_template=CHATML, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    store = prepared(chats, model=model, max_length=250, template_variables={"unread": 1})
    done = export(trainer)
    assert "make_model" not in done.err and "./model-" not in done.out
    assert Path("it's out/tokenizer/chat_template.jinja").read_text() == CHATML
    assert exported().pad_token == "<|endoftext|>"
    assert_writes_the_samples(exported(), store)


def test_both_named_templates_reach_the_model_and_a_later_export_leaves_neither(export, prepared, tiny_model):
    templates = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": WITH_TOOLS}]
    model = model_with(tiny_model, chat_template=templates)
    source = write_jsonl(Path("a.jsonl"), [chat("q", "a"), chat("q", "b", tools=TOOLS)])
    store = prepared(source, model=model, max_length=250)
    done = export("trl")
    start = make_start_model(done.err)
    assert yaml.safe_load(done.out).items() >= {"model_name_or_path": start, "chat_template_path": None}.items()
    assert_is_served_as_trained(start, store)

    prepared(write_jsonl(Path("b.jsonl"), [chat("q", "a")]), model=model, chat_template="steerlm", out="other")
    done = export("trl", "other", "--overwrite")
    assert not list(Path("it's out").rglob("*.jinja")) and exported().chat_template is None
    assert "no Jinja template" in done.err and "no Jinja template" in Path("it's out/README.md").read_text()
    assert start not in done.out
    assert AutoTokenizer.from_pretrained(make_start_model(done.err)).chat_template is None


@pytest.mark.parametrize("value", ['it\'s "{{ odd }}" %}\\n\r\n é 😀', False, None, 1e-7, {"a": [1, True, None]}])
def test_a_variable_of_any_kind_is_the_template_s_default(export, prepared, chats, value):
    Path("own.jinja").write_text("  {% macro show() %}{{ style | tojson }}{% endmacro %}\n{{ show() }}" + CHATML)
    store = prepared(chats, chat_template="own.jinja", template_variables={"style": value}, max_length=250)
    export("verl")
    assert_writes_the_samples(exported(), store)
    assert exported().apply_chat_template(chat("q")["messages"], style=7, tokenize=False).startswith("7<|im_start|>")


def test_a_variable_that_replaces_a_special_token_does_so_when_served(export, prepared, chats):
    store = prepared(chats, chat_template="plain", template_variables={"eos_token": "<|im_end|>"}, max_length=250)
    export("verl")
    assert_writes_the_samples(exported(), store)
    assert exported().eos_token == "<|im_end|>"


def test_a_model_that_was_trained_not_to_think_is_prompted_so_by_train_s_model_too(export, prepared, chats):
    keys = {"chat_template": stock_template("qwen3"), "add_tokens": ["<think>", "</think>"], "max_length": 250}
    store = prepared(chats, template_variables={"enable_thinking": False}, **keys)
    export("trl")
    options = {"conversation": chat("q")["messages"], "add_generation_prompt": True, "tokenize": False}
    assert exported().apply_chat_template(**options).endswith("<think>\n\n</think>\n\n")
    assert exported().apply_chat_template(**options, enable_thinking=True).endswith("assistant\n")
    assert tokenizer_files(store)["chat_template.jinja"].decode() == exported().chat_template

    # This is the manual's remedy for TRL, which knows a template by its text.
    tokenizer = exported()
    with pytest.raises(ValueError, match="template"):
        add_response_schema(tokenizer)
    tokenizer.chat_template = tokenizer.chat_template.partition("\n")[2]
    add_response_schema(tokenizer)
    assert get_training_chat_template(tokenizer)
    assert tokenizer.apply_chat_template(**options, enable_thinking=False) == exported().apply_chat_template(**options)


def test_the_exported_tokenizer_prepares_the_same_samples_with_no_other_key(export, prepared, stores):
    store = stores["added"]
    export("trl", store.path)
    again = prepared(store.manifest.recipe["sources"][0]["path"], model="it's out/tokenizer", max_length=250)
    assert taught_by(again.samples()) == taught_by(store.samples())


def test_variables_with_no_one_value_are_named_and_no_secret_is_written(export, prepared, chats):
    Path("own.jinja").write_text("{{ agreed }} {{ mixed }} {{ lone }} {{ key[:2] }}" + CHATML)
    secret = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3x"
    sources = [
        {"path": chats, "template_variables": {"agreed": "A", "mixed": "other", "lone": "L"}},
        {"path": write_jsonl(Path("b.jsonl"), [chat("q", "a")]), "template_variables": {"agreed": "A"}},
    ]
    prepared(*sources, chat_template="own.jinja", template_variables={"mixed": "M", "key": secret}, max_length=250)
    assert "with each request: key, lone, mixed." in export("trl").err
    assert exported().apply_chat_template(chat("q")["messages"], key="", tokenize=False).startswith("A M  <|im_start|>")
    assert secret not in exported().chat_template and "checksum" not in exported().chat_template


def test_plain_text_has_no_say_in_the_variables_and_a_system_prompt_is_named(export, prepared, chats):
    Path("own.jinja").write_text("{{ style }}" + CHATML)
    documents = write_jsonl(Path("a.jsonl"), [{"text": "the quick brown fox"}])
    source = {"path": chats, "template_variables": {"style": "terse"}, "system": "Be kind."}
    token_ids = write_jsonl(Path("b.jsonl"), [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}])
    prepared(documents, token_ids, source, chat_template="own.jinja", max_length=250)
    done = export("trl")
    assert exported().apply_chat_template(chat("q")["messages"], tokenize=False).startswith("terse<|im_start|>")
    assert "differ among the sources" not in done.err
    assert "`system` prompt" in done.err and "`system` prompt" in Path("it's out/README.md").read_text()


@pytest.mark.parametrize("trainer", ["trl", "llama-factory"])
def test_an_added_token_that_the_vocabulary_had_reaches_the_model(export, prepared, tiny_model, trainer):
    model = model_with(tiny_model, chat_template="{{ ' the' }}" + CHATML, eos_token="<|im_end|>")
    store = prepared(write_jsonl(Path("a.jsonl"), [chat("q", "a")]), model=model, add_tokens=["t"])
    assert not store.manifest.tokenizer.added_ids
    with pytest.raises(AssertionError):
        assert_writes_the_samples(AutoTokenizer.from_pretrained(model), store)
    assert_is_served_as_trained(make_start_model(export(trainer).err), store)


def test_a_content_token_that_the_model_had_is_not_hidden_by_adding_it(export, prepared, chats, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(tiny_model, "model"))
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained("model")
    prepared(chats, model="model", add_tokens=["<think>"], max_length=250)
    export("axolotl")
    assert exported().decode(exported().encode("<think>"), skip_special_tokens=True) == "<think>"


def test_a_store_of_documents_keeps_the_eos_that_ends_them(export, prepared):
    prepared(write_jsonl(Path("a.jsonl"), [{"text": "the quick brown fox"}]))
    assert "make_model" not in export("llama-factory").err
    assert exported().eos_token == "<|endoftext|>"


def test_a_second_token_that_ends_a_turn_stops_the_model_too(export, prepared, tiny_model):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.tool_calls %}{{ m.tool_calls | tojson }}<|call|>"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    Path("own.jinja").write_text(template)
    source = write_jsonl(Path("a.jsonl"), [chat("q", "a")])
    prepared(source, model=tiny_model, chat_template="own.jinja", add_tokens=["<|call|>"])
    start = make_start_model(export("axolotl").err)
    stop_ids = json.loads(Path(start, "generation_config.json").read_text())["eos_token_id"]
    assert exported().convert_ids_to_tokens(stop_ids) == ["<|im_end|>", "<|call|>", "<|endoftext|>"]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_mistral_s_tokenizer_is_carried_and_no_setting_names_it(export, prepared, chats, trainer):
    file = Path(find_spec("mistral_common").origin).parent / "data/mistral_instruct_tokenizer_240323.model.v3"
    prepared(chats, model=str(file))
    done = export(trainer)
    assert Path("it's out/tokenizer/tokenizer.model.v3").read_bytes() == file.read_bytes()
    assert "no Jinja template" in done.err and "serve it with mistral-common" in done.err
    assert "out/tokenizer" not in done.out and "make_model" not in done.err


def test_a_vision_model_keeps_its_processor_and_its_weights_and_gets_the_template(export, prepared, chats, tmp_path):
    release(FAMILIES["Idefics3"], tmp_path / "model")
    assert "processor_class" not in Path("model/tokenizer_config.json").read_text()
    Path("model/chat_template.json").write_text(json.dumps({"chat_template": "the processor's old one"}))
    store = prepared(chats, model="model", max_length=250, **own_template(tmp_path))
    assert yaml.safe_load(export("trl").out)["chat_template_path"] is None
    Path("model").rename("moved")  # With no model to look at, the lines are those that suit any model.
    assert "model.tokenizer_path=null" in export("verl", "store", "--overwrite").out
    Path("moved").rename("model")
    done = export("verl")
    assert "model.tokenizer_path=null" in done.out
    start = make_start_model(done.err)
    assert_is_served_as_trained(start, store)
    assert AutoProcessor.from_pretrained(start).chat_template == exported().chat_template
    assert load_file(f"{start}/model.safetensors").keys() == load_file("model/model.safetensors").keys()


def test_growing_keeps_every_weight_and_otherwise_none_is_copied(export, stores, tiny_model):
    original = load_file(f"{tiny_model}/model.safetensors")
    grown = load_file(make_start_model(export("verl", stores["added"].path).err) + "/model.safetensors")
    assert len(grown["lm_head.weight"]) == 576
    assert all(torch.equal(grown[name][: len(tensor)], tensor) for name, tensor in original.items())
    start = make_start_model(export("verl", stores["flat"].path, "--overwrite").err)
    assert Path(start, "model.safetensors").samefile(f"{tiny_model}/model.safetensors")


@pytest.mark.parametrize("family", ["Qwen3.5", "Gemma 4", "gpt-oss", "DeepSeek V3", "Nemotron-H"])
def test_growing_changes_only_the_rows_of_tokens(export, stores, tiny_model, family):
    families.release(family, "model", tiny_model)
    export("verl", stores["added"].path)
    run_make_model("model")
    original = load_file("model/model.safetensors")
    grown = load_file("start/model.safetensors")
    assert grown.keys() == original.keys()
    for name, tensor in original.items():
        assert grown[name].dtype == tensor.dtype
        assert torch.equal(grown[name][: len(tensor)].float(), tensor.float())
        has_token_rows = "embed_tokens" in name or name.endswith(("lm_head.weight", "backbone.embeddings.weight"))
        assert len(grown[name]) == (576 if has_token_rows else len(tensor)), name
    config = json.loads(Path("model/config.json").read_text())
    new_config = json.loads(Path("start/config.json").read_text())
    assert new_config.keys() == config.keys()
    assert new_config.get("quantization_config") == config.get("quantization_config")
    if not families.FAMILIES[family].quantised:
        model = getattr(transformers, families.FAMILIES[family].served_by).from_pretrained("start")
        assert model(input_ids=torch.tensor([[575]])).logits.shape[-1] == 576


@pytest.mark.parametrize("layout", ["shards", "bin"])
def test_a_copy_has_only_the_model_s_files_and_links_those_that_do_not_grow(export, stores, tiny_model, layout):
    config = transformers.GPT2Config(vocab_size=512, n_positions=512, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    shutil.copytree(tiny_model, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    if layout == "shards":
        model.save_pretrained("model", max_shard_size=17_000)
    else:
        torch.save(model.state_dict(), "model/pytorch_model.bin")
    config.architectures = None
    config.save_pretrained("model")
    for name in ("optimizer.pt", "trainer_state.json", ".env", "train.py", "LICENSE"):
        Path("model", name).write_text("other")
    before = {file: file.read_bytes() for file in Path("model").iterdir()}
    export("verl", stores["added"].path)
    run_make_model("model")

    assert before == {file: file.read_bytes() for file in Path("model").iterdir()}
    assert [file.name for file in Path("start").iterdir() if file.read_bytes() == b"other"] == ["LICENSE"]
    if layout == "shards":
        links = [file.is_symlink() for file in Path("start").glob("*.safetensors")]
        assert links.count(False) == 1 and any(links)
    grown = AutoModelForCausalLM.from_pretrained("start")
    assert torch.equal(grown.transformer.wpe.weight, model.transformer.wpe.weight)
    assert torch.equal(grown.lm_head.weight[:512], model.lm_head.weight)
    assert torch.allclose(grown.lm_head.weight[575], model.lm_head.weight.mean(0))


def test_the_copy_is_of_the_revision_that_the_store_was_prepared_for(export, prepared, chats, tiny_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = Path("hub/models--me--tiny")
    old, new = (shutil.copytree(tiny_model, repository / "snapshots" / (digit * 40)) for digit in "ab")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old.name)
    prepared(chats, model="me/tiny", max_length=250)
    (repository / "refs/main").write_text(new.name)
    (new / "preprocessor_config.json").write_text("{}")
    done = export("verl")
    assert "out/tokenizer" in done.out
    assert Path(make_start_model(done.err), "model.safetensors").samefile(old / "model.safetensors")
    assert f"--revision {old.name} me/tiny " in Path("it's out/README.md").read_text()


def test_no_model_is_made_from_an_unfit_one_or_over_a_folder(export, stores, tiny_model, capsys):
    export("verl", stores["added"].path)
    for name in ("other", "empty", "pointer", "part", "adapter", "quantised"):
        shutil.copytree(tiny_model, name)
    other = AutoTokenizer.from_pretrained("other")
    other.add_tokens(["<|new|>"])
    other.save_pretrained("other")
    Path("empty/model.safetensors").rename("empty/consolidated.safetensors")
    Path("pointer/model.safetensors").write_text("version of a file that git did not fetch")
    Path("part/model.safetensors").unlink()
    Path("part/model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "gone.safetensors"}}')
    Path("adapter/adapter_config.json").write_text("{}")
    save_file({"lm_head.weight": torch.zeros(512, 4, dtype=torch.int8)}, "quantised/model.safetensors")
    for model, out, cause in [
        ("other", "start", "another tokenizer"),
        ("empty", "start", "has no weights"),
        ("pointer", "start", "cannot be read"),
        ("part", "start", "gone.safetensors cannot be read"),
        ("adapter", "start", "holds an adapter"),
        ("quantised", "start", "is quantised"),
        (tiny_model, "other", "exists already"),
    ]:
        with pytest.raises(SystemExit, match="1"):
            run_make_model(model, out)
        assert cause in capsys.readouterr().err and not Path("start").exists()


def test_an_export_of_an_earlier_version_is_named_as_such(export, raysft, stores):
    export("verl", stores["flat"].path)
    index = Path("it's out/.raysft/export.json")
    index.write_text(json.dumps({"fingerprint": "0" * 12, "files": json.loads(index.read_text())["files"]}))
    assert "another version of raysft" in raysft("export", stores["flat"].path, "--for", "verl", "--to", "it's out").err
