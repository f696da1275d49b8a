from functools import partial
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import raysft
from raysft.errors import RaysftError
from raysft.loading.collate import Collator
from raysft.modeling import chunks, varlen
from raysft.modeling.check.checking import checked_collator
from raysft.modeling.weights.precision import with_bf16_compute
from raysft.packing.packs import pack_samples
from tests.loading.stores import assert_same, gradient, random_samples, slow_loss, tiny, write_store
from tests.support import SMOLLM


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trees", [False, True])
def test_models_that_keep_samples_apart_get_packs(kind, dtype, trees):
    model = tiny(kind).to(dtype).train()
    notices = []
    assert checked_collator(model, Collator(0, trees=trees), tell=notices.append).attention == "sdpa"
    assert not notices and model.training


@pytest.mark.parametrize(("kind", "attention"), [("mamba", "eager"), ("bloom", "eager")])
def test_models_that_leak_fall_back_to_padding_and_cannot_have_trees(kind, attention):
    model = tiny(kind, attention)
    notices = []
    samples = random_samples(6)
    collator = checked_collator(model, Collator(0), tell=notices.append)
    assert collator.attention == "padded" and "Falling back to padded batches" in notices[0]
    actual = gradient(model, [raysft.loss(model, collator(pack_samples(samples, 64)))])
    assert_same(actual, gradient(model, [slow_loss(model, samples)]))
    with pytest.raises(RaysftError, match="--layout flat"):
        checked_collator(model, Collator(0, trees=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("dropped", "cause"), [("attention_mask", "sees another"), ("position_ids", "its place")])
def test_a_model_that_ignores_the_mask_or_the_positions_is_found_out(dropped, cause, dtype):
    model = tiny("llama").to(dtype)
    spoilt = {dropped: None, "use_cache": True}
    model.register_forward_pre_hook(lambda module, args, options: (args, options | spoilt), with_kwargs=True)
    with pytest.raises(RaysftError, match=cause):
        checked_collator(model, Collator(0, trees=True))


def test_a_back_end_that_cannot_run_gives_way_to_the_next():
    model = tiny("llama", "eager")
    notices = []
    collator = checked_collator(model, Collator(0, trees=True), ["flash_attention_2", "sdpa"], notices.append)
    assert collator.attention == model.config._attn_implementation == "sdpa"
    assert notices[0].startswith("Using sdpa attention, because with flash_attention_2 it fails")


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}


def longrope_model():
    return tiny("phi3", original_max_position_embeddings=400, rope_parameters=dict(LONGROPE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_longrope_is_caught_only_where_the_store_reaches_its_threshold(dtype):
    model = longrope_model().to(dtype)
    notices = []
    assert checked_collator(model, Collator(0, row_length=512, longest=400)).attention == "sdpa"
    collator = checked_collator(model, Collator(0, row_length=512, longest=448), tell=notices.append)
    assert (collator.attention, collator.apart_above) == ("padded", 400) and "lengths of the others" in notices[0]


def test_under_longrope_long_and_short_samples_never_share_a_padded_batch(tmp_path):
    model = longrope_model()
    samples = random_samples(3) + random_samples(12, 5, longest=500)
    assert 0 < sum(len(sample.ids) > 400 for sample in samples) < 6
    store = write_store(tmp_path, {"a": samples}, length=512)
    batches = raysft.Batches(store, store.counts["packs"], model=model)
    with pytest.raises(RaysftError, match="--max-length 400"):
        next(iter(batches))
    actual = gradient(model, (raysft.loss(model, batch) for batch in next(batches.by_step())))
    assert_same(actual, gradient(model, [slow_loss(model, samples)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_llama_4_is_caught_where_a_row_is_long_enough_to_scale_its_queries(dtype):
    model = tiny("llama4_text", floor_scale=600).to(dtype)
    notices = []
    assert checked_collator(model, Collator(0, row_length=1024, packs=2)).attention == "sdpa"
    assert checked_collator(model, Collator(0, row_length=1024), tell=notices.append).attention == "padded"
    assert "its place in the pack" in notices[0]


def test_a_window_that_a_back_end_loses_shows_on_the_long_sample(monkeypatch):
    original = varlen.each_sequence
    model = tiny("mistral", sliding_window=100)
    notices = []
    monkeypatch.setattr(varlen, "each_sequence", lambda *args: original(*args[:-1], None))
    assert checked_collator(model, Collator(0), ["varlen", "sdpa"], notices.append).attention == "sdpa"
    assert "tokens gets another result than it does alone" in notices[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_back_end_that_is_right_forward_and_wrong_backward_is_dropped(monkeypatch, dtype):
    original = varlen.each_sequence
    model = tiny("llama").to(dtype)
    notices = []
    monkeypatch.setattr(varlen, "each_sequence", lambda query, key, *rest: original(query, key.detach(), *rest))
    assert checked_collator(model, Collator(0, trees=True), ["varlen", "sdpa"], notices.append).attention == "sdpa"
    assert "with varlen its loss or gradient is off" in notices[0]
    assert all(parameter.grad is None for parameter in model.parameters()) and not model.training


def test_a_chunked_loss_that_differs_is_dropped(monkeypatch):
    original = chunks._linear_loss
    model = tiny("llama")
    notices = []
    samples = random_samples(6)

    def wrong(*args):
        total, (hidden_gradient, weight_gradient, bias_gradient) = original(*args)
        return total, [hidden_gradient, weight_gradient / 2, bias_gradient]

    monkeypatch.setattr(chunks, "_linear_loss", wrong)
    collator = checked_collator(model, Collator(0), tell=notices.append)
    assert collator.attention == "sdpa" and notices[0].startswith("The loss holds every target's logits")
    actual = gradient(model, [raysft.loss(model, collator(pack_samples(samples, 64)))])
    assert_same(actual, gradient(model, [slow_loss(model, samples)]))


class Scaled(torch.autograd.Function):
    """Right forward, and off by a factor backward."""

    @staticmethod
    def forward(ctx, tensor, factor):
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, output_gradient):
        return output_gradient * ctx.factor, None


class FastProducts(TorchDispatchMode):
    """Large matrix products in bfloat16 are summed in float32 and rounded once, as a GPU computes them.

    On a CPU that has no instructions for bfloat16, torch's own would take minutes for a real model.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default and args[0].dtype == torch.bfloat16 and args[1].numel() > 10_000:
            return function(args[0].float(), args[1].float()).bfloat16()
        if function is torch.ops.aten.mm.out and args[0].dtype == torch.bfloat16 and args[1].numel() > 10_000:
            return kwargs["out"].copy_(args[0].float() @ args[1].float())
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", SMOLLM])
def test_in_bf16_a_gradient_that_is_a_tenth_off_is_caught(monkeypatch, kind):
    model = AutoModelForCausalLM.from_pretrained(kind, dtype=torch.float32) if kind == SMOLLM else tiny(kind)
    del model.model.layers[2:]  # the check runs only the first, and would fill the others' gradients with zeros
    original = varlen.each_sequence
    model = with_bf16_compute(model)

    def wrong(spoilt_input, factor, *args):
        tensors = dict(zip(("query", "key", "value"), args, strict=False))
        tensors[spoilt_input] = Scaled.apply(tensors[spoilt_input], factor)
        return original(*tensors.values(), *args[3:])

    collator = Collator(0, row_length=128, trees=True)
    with torch.autocast("cpu", torch.bfloat16), FastProducts():
        assert checked_collator(model, collator, ["varlen"], pytest.fail).attention == "varlen"
        if kind == SMOLLM:  # the faults are in its block, and most of the time would go to its 49,152 logits
            model.resize_token_embeddings(2048)
            assert checked_collator(model, collator, ["varlen"], pytest.fail).attention == "varlen"
        for fault in product(["query", "key", "value"], [0.9, 1.1]):
            monkeypatch.setattr(varlen, "each_sequence", partial(wrong, *fault))
            notices = []
            assert checked_collator(model, collator, ["varlen", "sdpa"], notices.append).attention == "sdpa", fault
            assert "with varlen its loss or gradient is off" in notices[0]


def test_the_check_runs_one_block_of_each_kind_and_costs_less_than_one_pass():
    kinds = ["sliding_attention", "sliding_attention", "sliding_attention", "full_attention"] * 3
    model = tiny("gemma3_text", "eager", num_hidden_layers=12, layer_types=kinds)
    ran = set()
    for number, block in enumerate(model.model.layers):
        block.mlp.register_forward_hook(lambda *args, number=number: ran.add(number))
    with FlopCounterMode(display=False) as check:
        collator = checked_collator(model, Collator(0, row_length=512), tell=pytest.fail)
    checked_collator(model, Collator(0, row_length=512), tell=pytest.fail)
    assert ran == {0, 3}
    batch = collator(pack_samples(random_samples(60), 512)[:1])
    with FlopCounterMode(display=False) as one_pass:
        raysft.loss(model, batch).backward()
    assert len(ran) == 12 and check.get_total_flops() < 0.6 * one_pass.get_total_flops()


def test_a_model_that_cannot_leave_out_blocks_is_checked_whole():
    model = tiny("llama")
    ran = []
    model.model.layers[1].register_forward_hook(lambda *args: ran.append(True))
    model.model.norm.register_forward_hook(lambda *args: ran.pop() and None)
    assert checked_collator(model, Collator(0), tell=pytest.fail).attention == "sdpa"
