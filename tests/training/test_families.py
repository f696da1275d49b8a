"""Each family as it is released, through a step, a save and a load by the class that serves it, and in shards.

`pytest -s` prints the table of docs/models.md.
"""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from raysft.modeling.weights.pretrained import Pretrained
from raysft.recipe.training import TrainOptions
from raysft.training.loop import Worker
from raysft.training.lora import adapter_summary
from raysft.training.model import apply_options
from raysft.training.saving.export import check_saveable, save_model
from raysft.training.spec import make_spec
from tests.forking import torchrun
from tests.support import ROOT
from tests.training.families import FAMILIES, PROCESSOR_FILES, release

IDS = torch.arange(3, 15)[None]
TOWER = re.compile(r"vision|visual|multi_modal_projector")
ROUTER = re.compile(r"\.(gate|router|router\.layer|shared_expert_gate)\.weight")


def trained(store, source, run, **options):
    """The worker after a step and a save, and the logits that it gave before it saved."""
    options = TrainOptions(steps=1, global_batch=2, learning_rate=0.02, eval_every=0, **options)
    worker = Worker(make_spec(store, str(run), Pretrained(source), [], options, 1, None), torch.device("cpu"), id)
    worker.start(0)
    worker.train_step(next(worker.batches.by_step()), 0.0)
    with torch.no_grad():
        logits = worker.model.eval()(input_ids=IDS).logits
    worker.summary = options.lora_rank and adapter_summary(worker.model, worker.spec)
    save_model(worker.spec, worker.model, worker.bf16)
    return worker, logits


def tensors(folder):
    return load_file(Path(folder, "model.safetensors"))


def unchanged(source, saved):
    """The names of the tensors that are the source's, bit for bit."""
    return {
        key for key, one in saved.items() if key in source and one.dtype == source[key].dtype and one.equal(source[key])
    }


@pytest.fixture(scope="module")
def sources(tmp_path_factory, tiny_model):
    """A folder that holds each family's release under its name."""
    folder = tmp_path_factory.mktemp("families")
    for name in FAMILIES:
        release(name, folder / name, tiny_model)
    return folder


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def lone_runs(name, sources, store, tmp_path_factory):
    """What `trained` returns for the family, by the rank of LoRA."""
    return {
        rank: trained(store, str(sources / name), tmp_path_factory.mktemp("run"), lora_rank=rank) for rank in (0, 2)
    }


@pytest.fixture(scope="module")
def sharded(sources, store):
    """The same folder, once two ranks have made the same runs in it, as NAME-0 and NAME-2."""
    torchrun(2, "tests/training/large.py", "families", store.path, sources)
    return sources


def test_two_ranks_each_read_their_half_and_save_what_one_rank_does(sharded, name, lone_runs):
    for rank in (0, 1):  # a quantised tensor is read whole, but for the experts of another rank
        share = json.loads((sharded / f"{rank}.json").read_text())[name]
        assert share < (0.9 if FAMILIES[name].quantised else 0.56)
    source = tensors(sharded / name)
    for lora_rank, (worker, _) in lone_runs.items():
        by_two = tensors(sharded / f"{name}-{lora_rank}/model")
        by_one = tensors(f"{worker.spec.run}/model")
        assert {key: by_two[key].dtype for key in by_two} == {key: by_one[key].dtype for key in by_one}
        assert unchanged(source, by_one) <= unchanged(source, by_two)
        # Adam's first step is the rate times a sign, which rounding turns where a gradient is nearly zero.
        close = torch.cat([torch.isclose(by_two[key], by_one[key], atol=1e-4).flatten() for key in by_one])
        assert close.float().mean() > 0.99


def test_what_is_saved_is_what_was_trained_and_it_serves(name, sources, lone_runs):
    family = FAMILIES[name]
    source = sources / name
    kind, before = getattr(transformers, family.served_by), tensors(source)
    names = {re.sub(r"_(blocks|scales|scale_inv)$", "", key) for key in before}
    never = {key for key in before if TOWER.search(key) or key == family.unloaded or "correction_bias" in key}
    for rank, (worker, logits) in lone_runs.items():
        run = Path(worker.spec.run)
        served, found = kind.from_pretrained(run / "model", output_loading_info=True)
        assert not found["missing_keys"] and set(found["unexpected_keys"]) <= {family.unloaded}
        assert served.config.architectures == [family.served_by] and not hasattr(served.config, "quantization_config")
        with torch.no_grad():
            torch.testing.assert_close(served(input_ids=IDS).logits, logits, atol=2e-4 if rank else 0, rtol=0)
        after = tensors(run / "model")
        same = unchanged(before, after)
        assert after.keys() == names and never <= same
        frozen = {key for key in names if ROUTER.search(key) or "embed_tokens" in key or after[key].ndim == 1}
        assert frozen <= same if rank else not any("embed_tokens." in key or ROUTER.search(key) for key in same)
        assert {key for key in same - never if re.search(r"(experts\.\w+_proj$|(v|down)_proj.weight)", key)} == set()
        settings = json.loads((run / "model/generation_config.json").read_text())
        assert (settings["temperature"], settings["eos_token_id"]) == (0.6, [2, 0])
        for file in PROCESSOR_FILES if "vision_config" in family.settings else ():
            assert (run / "model" / file).read_bytes() == Path(source, file).read_bytes()
    if "experts" in worker.summary:  # peft reads the names of a mixture's matrices in a way of its own
        adapted = PeftModel.from_pretrained(worker.spec.pretrained.load(torch.float32), run / "adapter")
        torch.testing.assert_close(adapted(input_ids=IDS).logits, logits, atol=2e-4, rtol=0)
    check_saveable(worker.spec, skeleton := worker.spec.pretrained.architecture())
    assert adapter_summary(apply_options(skeleton, worker.spec), worker.spec) == worker.summary

    kept = []
    if any(map(TOWER.search, before)):
        kept.append("vision tower")
    if family.float32:
        kept.append(f"float32 `{family.float32}`")
    if family.unloaded:
        kept.append("multi-token prediction layers")
    cells = [name, f"`{family.served_by}`", family.quantised or "bf16", ", ".join(kept) or "-"]
    cells += ["padded" if worker.batches.collator.attention == "padded" else "packed"]
    print(row := f"| {' | '.join(cells)} | {'yes' if 'experts.' in worker.summary else '-'} |")
    assert row in (ROOT / "docs/models.md").read_text()


@pytest.mark.parametrize(("name", "rank"), [("GLM-4-MoE", 0), ("GLM-4-MoE", 2), ("Qwen3.5", 0), ("DeepSeek V3", 0)])
def test_a_run_in_bf16_keeps_in_float32_what_the_release_does(name, rank, store, tiny_model, tmp_path):
    source = release(name, tmp_path / "source", tiny_model)
    worker, _ = trained(store, source, tmp_path, precision="bf16", lora_rank=rank)
    before, after = tensors(source), tensors(tmp_path / "model")
    wide = {key for key in before if FAMILIES[name].float32 in key}
    loaded_wide = {
        key for key in before if key.endswith("mlp.gate.weight") and not rank
    }  # by transformers, and trained
    assert wide and {key for key, one in after.items() if one.dtype != torch.bfloat16} == wide | loaded_wide
    if name == "Qwen3.5":  # these are trained
        assert all(after[key].equal(worker.model.get_parameter(key)) for key in wide - unchanged(before, after))
    else:
        assert all(after[key].tolist()[:2] == pytest.approx([8.01, 8.02]) for key in wide)
