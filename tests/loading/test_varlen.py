"""The varlen layout, run through what stands in for the kernel on a CPU, and through its slow twin."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import raysft
from raysft.errors import UsageError
from raysft.loading.collate import Collator
from raysft.loading.unrolled import unroll
from raysft.modeling.attention import dense_mask
from raysft.modeling.backends import set_attention
from raysft.modeling.varlen import each_sequence, plain_varlen, varlen_attention
from raysft.packing.packs import pack_samples
from tests.loading.stores import assert_same, gradient, slow_loss, tiny, tree_samples


@given(st.integers(0, 10**6), st.sampled_from(["tree", "flat"]), st.sampled_from([None, 1, 4]), st.booleans())
def test_the_varlen_layout_is_the_dense_mask(seed, layout, window, fixed):
    packs = pack_samples(tree_samples(5, seed), 50, layout)[:3]
    batch = Collator(0, "varlen", 150, packs=3, fixed_shape=fixed)(packs)
    row = unroll(packs)
    count = len(row.ids)
    width = batch["input_ids"].shape[1]
    # With equal scores and a value of its own for each token, the result shows which tokens each one saw.
    zeros = torch.zeros(1, 1, width, width)
    one_hot_values = torch.eye(width)[None, None]
    arguments = {key: value for key, value in batch.items() if key.startswith(("cu_", "max_", "key_"))}
    seen = varlen_attention(None, zeros, zeros, one_hot_values, None, sliding_window=window, **arguments)[0][0, :, 0]
    expected = dense_mask(torch.tensor(row.end)[None], torch.tensor(row.position)[None], window)[0, 0]
    torch.testing.assert_close(seen[:count, :count], expected / expected.sum(1, keepdim=True))
    assert not seen[:count, count:].any() and seen.isfinite().all()
    keys = batch.get("key_index", torch.arange(width))
    query = torch.randn(width, 4, 8)
    key, value = torch.randn(2, len(keys), 2, 8)
    inputs = (query, key, value, batch["cu_seq_lens_q"], batch["cu_seq_lens_k"])
    torch.testing.assert_close(each_sequence(*inputs, 0.3, window), plain_varlen(*inputs, 0.3, window))
    for side in "qk":
        assert 0 < batch[f"cu_seq_lens_{side}"].diff().min() <= batch[f"cu_seq_lens_{side}"].diff().max()
        assert batch[f"cu_seq_lens_{side}"].diff().max() <= batch[f"max_length_{side}"]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text"])
@settings(max_examples=6)
@given(seed=st.integers(0, 10**6), layout=st.sampled_from(["tree", "flat"]))
def test_varlen_gives_the_loss_and_gradient_of_samples_alone(kind, seed, layout):
    model = tiny(kind)
    samples = tree_samples(3, seed, (0.25, 1.0, 3.0))
    expected = gradient(model, [slow_loss(model, samples)])
    set_attention(model, "varlen")
    assert_same(
        gradient(model, [raysft.loss(model, Collator(0, "varlen")(pack_samples(samples, 60, layout)))]), expected
    )


def test_a_varlen_tree_is_refused_by_a_model_on_another_back_end_until_it_is_checked():
    model = tiny("llama")
    collator = Collator(0, "varlen", trees=True)
    batch = collator(pack_samples(tree_samples(3), 60, "tree"))
    with pytest.raises(UsageError, match="Pass model="):
        raysft.loss(model, batch)
    assert raysft.checked_collator(model, collator) == collator
    assert raysft.loss(model, batch).item() == pytest.approx(slow_loss(tiny("llama"), tree_samples(3)).item(), rel=1e-5)
