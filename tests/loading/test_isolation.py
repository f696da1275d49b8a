import pytest
import torch

import raysft
from raysft.errors import RaysftError
from raysft.loading.collate import Collator
from raysft.loading.isolation import checked_collator
from raysft.packing.packs import pack_samples
from tests.loading.stores import assert_same, gradient, random_samples, slow_loss, tiny


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trees", [False, True])
def test_models_that_keep_samples_apart_get_packs(kind, dtype, trees):
    model, said = tiny(kind).to(dtype).train(), []
    assert checked_collator(model, Collator(0, trees=trees), tell=said.append).attention == "sdpa"
    assert not said and model.training


@pytest.mark.parametrize(("kind", "attention"), [("lfm2", "sdpa"), ("mamba", "eager"), ("bloom", "eager")])
def test_models_that_leak_fall_back_to_padding_and_cannot_have_trees(kind, attention):
    model, said, samples = tiny(kind, attention), [], random_samples(6)
    collator = checked_collator(model, Collator(0), tell=said.append)
    assert collator.attention == "padded" and "Falling back to padded batches" in said[0]
    found = gradient(model, [raysft.loss(model, collator(pack_samples(samples, 64)))])
    assert_same(found, gradient(model, [slow_loss(model, samples)]))
    with pytest.raises(RaysftError, match="--layout flat"):
        checked_collator(model, Collator(0, trees=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("dropped", "cause"), [("attention_mask", "sees another"), ("position_ids", "its place")])
def test_a_model_that_ignores_the_mask_or_the_positions_is_found_out(dropped, cause, dtype):
    model = tiny("llama").to(dtype)
    spoilt = {dropped: None, "use_cache": True}
    model.register_forward_pre_hook(lambda module, args, given: (args, {**given, **spoilt}), with_kwargs=True)
    with pytest.raises(RaysftError, match=cause):
        checked_collator(model, Collator(0, trees=True))


def test_a_back_end_that_cannot_run_gives_way_to_the_next():
    model, said = tiny("llama", "eager"), []
    collator = checked_collator(model, Collator(0, trees=True), ["flash_attention_2", "sdpa"], said.append)
    assert collator.attention == model.config._attn_implementation == "sdpa"
    assert said[0].startswith("Using sdpa attention, because with flash_attention_2 it fails")
