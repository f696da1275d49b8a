"""The loss in chunks must equal its slow twin, which holds every logit."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import raysft
from raysft.loading.collate import Collator
from raysft.modeling import chunks
from raysft.modeling.chunks import Head
from raysft.modeling.head import head_of, plain_loss, summed_loss
from raysft.packing.packs import pack_samples
from tests.loading.stores import VOCABULARY, assert_same, gradient, slow_loss, tiny, tree_samples

CAPPED = {"final_logit_softcapping": 1.5}
SAMPLES = tree_samples(6, weights=(0.25, 1, 3))
BATCH = Collator(0)(pack_samples(SAMPLES, 40, "tree"))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(chunks._CHUNK_LOGITS, "cpu", 16 * VOCABULARY)
    assert BATCH["target_ids"].numel() > 40 and BATCH["target_ids"].numel() % 16 and len(BATCH["input_ids"]) > 1


@pytest.mark.parametrize(
    ("kind", "changes", "scale", "cap"),
    [
        ("llama", {}, 1, None),
        ("llama", {"tie_word_embeddings": True}, 1, None),
        ("gemma3_text", CAPPED, 1, 1.5),
        ("granite", {}, 1 / 3, None),
        ("cohere", {}, 0.3, None),
        ("phi", {}, 1, None),
    ],
)
def test_chunks_give_the_loss_and_gradient_of_samples_alone(kind, changes, scale, cap):
    model = tiny(kind, **changes)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    assert head_of(model, BATCH) == Head(pytest.approx(scale), cap and pytest.approx(cap))
    expected = gradient(model, [slow_loss(model, SAMPLES)])
    assert_same(gradient(model, [raysft.loss(model, BATCH)]), expected)
    with torch.no_grad():
        assert raysft.loss(model, BATCH).item() == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": ["v_proj"]},
        {"target_modules": ["v_proj", "lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["v_proj"], "trainable_token_indices": {"lm_head": [3, 4]}},
    ],
)
def test_heads_under_peft_are_chunked_too(adapter):
    base = tiny("gemma3_text", tie_word_embeddings=False, **CAPPED)
    model = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, **adapter))
    assert head_of(model, BATCH)
    assert_same(gradient(model, [summed_loss(model, BATCH)]), gradient(model, [plain_loss(model, BATCH)]))


def test_under_autocast_it_is_as_near_to_float32_as_the_plain_loss_is():
    model = tiny("gemma3_text", **CAPPED)
    exact = gradient(model, [plain_loss(model, BATCH)])[1]
    with torch.autocast("cpu", torch.bfloat16):
        losses = summed_loss(model, BATCH), plain_loss(model, BATCH)
    chunked, plain = ((gradient(model, [loss])[1] - exact).norm() / exact.norm() for loss in losses)
    assert 0 < chunked < 1.2 * plain


def test_a_kept_graph_can_be_gone_through_twice():
    model = tiny("llama")
    once = gradient(model, [summed_loss(model, BATCH)])[1]
    total = 3 * summed_loss(model, BATCH)
    model.zero_grad()
    total.backward(retain_graph=True)
    total.backward()
    torch.testing.assert_close(
        torch.cat([weight.grad.flatten() for weight in model.parameters()]), 6 * once, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize(
    "after",
    [lambda logits: logits + torch.arange(logits.shape[-1]) / 99, lambda logits: logits.repeat(1, 1, 2), torch.sin],
)
def test_a_head_that_a_scale_and_a_cap_do_not_explain_is_left_whole(after):
    model = tiny("llama")
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=after(output.logits)))
    assert head_of(model, BATCH) is None
    assert_same(gradient(model, [raysft.loss(model, BATCH)]), gradient(model, [slow_loss(model, SAMPLES)]))
