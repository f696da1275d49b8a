import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask, flex_attention

import raysft
from raysft.errors import RaysftError, UsageError
from raysft.loading.collate import Collator, bucket_by_length
from raysft.modeling.anatomy import layer_kinds
from raysft.modeling.attention import block_mask, dense_mask
from raysft.modeling.forward import model_inputs, target_logits
from raysft.packing.packs import flat_pack, pack_samples
from raysft.types import Sample
from tests.loading.stores import assert_same, gradient, random_samples, slow_loss, table_of, tiny, tree_samples

FIRST = Sample(np.array([5, 6, 7, 0], np.int32), [(2, 4, 1.0)], fields={"reward": 1.0, "labels": 3.0})
SECOND = Sample(np.array([8, 9], np.int32), [(1, 2, 1.0)], fields={"reward": -0.5})


def test_padding_is_masked_by_position_on_either_side():
    pack = flat_pack([FIRST, SECOND])
    right = Collator(0, "padded", pad_to_multiple_of=5)([pack])
    assert right["input_ids"].tolist() == [[5, 6, 7, 0, 0], [8, 9, 0, 0, 0]]
    assert right["labels"].tolist() == [[-100, -100, 7, 0, -100], [-100, 9, -100, -100, -100]]
    assert right["attention_mask"].tolist() == [[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]]
    left = Collator(0, "padded", pad_to_multiple_of=1, padding_side="left")([pack])
    assert left["input_ids"].tolist() == [[5, 6, 7, 0], [0, 0, 8, 9]]
    assert left["label_mask"].tolist() == [[0, 0, 1, 1], [0, 0, 0, 1]]
    assert left["position_ids"][1, 2:].tolist() == [0, 1]


@pytest.mark.parametrize("attention", ["padded", "sdpa", "flex_attention", "flash_attention_2"])
def test_batches_carry_the_numbers_of_their_samples(attention):
    batch = Collator(0, attention)(table_of([FIRST, SECOND], 100, ordered=True))
    assert batch["reward"].tolist() == [1.0, -0.5] and batch["reward"].dtype == torch.float32
    assert batch["field_labels"][0] == 3 and batch["field_labels"][1].isnan()
    assert batch["labels"].dtype == torch.int64


def test_flash_attention_gets_one_row_and_its_boundaries():
    batch = Collator(0, "flash_attention_2")([flat_pack([FIRST, SECOND]), flat_pack([SECOND])])
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1, 0, 1]]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 4, 6, 8]
    assert batch["cu_seq_lens_q"].dtype == torch.int32 and batch["max_length_q"] == 4
    assert "attention_mask" not in model_inputs(batch, tiny("llama").config)
    with pytest.raises(UsageError, match="cannot mask token trees"):
        Collator(0, "flash_attention_2")(pack_samples(tree_samples(5), 64, "tree"))


@pytest.mark.parametrize(("kind", "attention"), [("llama", "sdpa"), ("llama", "eager"), ("gpt2", "sdpa")])
def test_packed_and_padded_batches_give_the_loss_and_gradient_of_samples_alone(kind, attention):
    model = tiny(kind, attention)
    samples = random_samples(12)
    packs = pack_samples(samples, 100)
    expected = gradient(model, [slow_loss(model, samples)])
    for collator in (Collator(0, attention), Collator(0, "padded"), Collator(0, "padded", padding_side="left")):
        batch = collator(packs)
        assert_same(gradient(model, [raysft.loss(model, batch)]), expected)
        assert_same(gradient(model, [model(**batch).loss]), expected)


@pytest.mark.parametrize(
    ("kind", "attention"),
    [("llama", "sdpa"), ("qwen3", "sdpa"), ("mistral", "sdpa"), ("gemma3_text", "sdpa"), ("gemma3_text", "eager")],
)
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6), capacity=st.integers(36, 120), weights=st.sampled_from([(1.0,), (0.25, 1.0, 3.0)]))
def test_trees_and_flat_packs_give_the_loss_and_gradient_of_samples_alone(kind, attention, seed, capacity, weights):
    model = tiny(kind, attention)
    samples = tree_samples(3, seed, weights)
    expected = gradient(model, [slow_loss(model, samples)])
    for layout, shape in (("tree", attention), ("flat", attention), ("tree", "padded")):
        batch = Collator(0, shape)(pack_samples(samples, capacity, layout))
        assert_same(gradient(model, [raysft.loss(model, batch)]), expected)


def test_logits_are_computed_only_where_they_are_trained():
    model = tiny("llama")
    seen = []
    model.lm_head.register_forward_hook(lambda layer, inputs, output: seen.append(output.shape[:2]))
    raysft.loss(model, Collator(0)([flat_pack([FIRST, SECOND])]))
    assert seen == [(1, 3)]


@pytest.mark.parametrize("attention", ["sdpa", "padded"])
def test_no_packs_give_a_batch_with_no_loss_and_no_gradient(attention):
    model = tiny("llama")
    batch = Collator(0, attention)([])
    for value in (raysft.loss(model, batch), model(**batch).loss):
        total, vector = gradient(model, [value])
        assert total == 0 and not vector.any()


@pytest.mark.parametrize(
    ("packs", "cause"),
    [
        (pack_samples(tree_samples(5), 64, "tree"), "token trees"),
        (pack_samples(random_samples(5, weights=(0.5,)), 64), "weights other than 1"),
    ],
)
def test_a_consumer_that_would_shift_labels_is_refused(packs, cause):
    batch = pickle.loads(pickle.dumps(Collator(0)(packs)))
    labels = batch["labels"]
    for use in (
        lambda: tiny("llama")(**batch),
        lambda: labels[..., 1:],
        lambda: labels != -100,
        lambda: labels.view(-1),
    ):
        with pytest.raises(RaysftError, match=rf"{cause}.*raysft\.loss"):
            use()


def test_padded_groups_stay_within_their_budget():
    samples = random_samples(50)
    groups = bucket_by_length(samples, 64)
    assert sorted(sample.line for group in groups for sample in group) == list(range(1, 51))
    assert max(Collator(0, pad_to_multiple_of=1).pad(group)["input_ids"].numel() for group in groups) <= 64


def test_a_window_that_the_architecture_ignores_is_ignored():
    assert layer_kinds(tiny("llama", sliding_window=4).config) == ["full_attention"]
    assert layer_kinds(tiny("mistral").config) == ["sliding_attention"]


def long_batch(seed, packs=2):
    trees = pack_samples(tree_samples(6, seed, turn=150), 900, "tree")
    return Collator(0, "flex_attention", row_length=1800)(trees[:packs])


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([(None, None), (5, None), (300, None), (None, 300)]))
def test_the_block_mask_is_the_dense_mask(seed, local):
    batch = long_batch(seed)
    end = batch["subtree_end"]
    position = batch["position_ids"]
    blocks = block_mask(end, position, *local)
    dense = dense_mask(end, position, *local)

    def spread(counts, indices):
        listed = torch.arange(indices.shape[-1]) < counts[..., None]
        chosen = torch.zeros_like(listed).scatter(-1, indices.long(), listed)
        return chosen.repeat_interleave(128, -1).repeat_interleave(128, -2)

    partial = spread(blocks.kv_num_blocks, blocks.kv_indices)
    whole = spread(blocks.full_kv_num_blocks, blocks.full_kv_indices)
    assert not (partial & whole).any()
    assert torch.equal(whole | (partial & create_mask(blocks.mask_mod, 1, 1, 1920, 1920, "cpu")), dense)
    if local == (None, None):  # no block is visited in vain
        assert torch.equal(blocks.to_dense().bool(), dense.view(1, 1, 15, 128, 15, 128).any(5).any(3))


def test_flex_attention_compiles_once_and_agrees_with_the_dense_mask(monkeypatch):
    from transformers.integrations import flex_attention as integration

    graphs = []
    compiled = torch.compile(flex_attention, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(integration, "WrappedFlexAttention", lambda training: lambda: compiled)
    shape = {"sliding_window": 200, "num_attention_heads": 1}
    flex = tiny("mistral", "flex_attention", **shape)
    dense = tiny("mistral", **shape)
    with torch.no_grad():
        for batch in (long_batch(1), long_batch(2, packs=1), long_batch(3, packs=0)):
            torch.testing.assert_close(target_logits(flex, batch), target_logits(dense, batch), atol=1e-4, rtol=0)
    assert len(graphs) == 1
