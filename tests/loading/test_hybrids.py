"""On packs and trees, hybrid models must give what they give for each sample alone."""

import numpy as np
import pytest
import torch
import transformers

import raysft
from raysft.errors import RaysftError
from raysft.loading.collate import Collator
from raysft.modeling.backends import set_attention
from raysft.modeling.check.checking import checked_collator
from raysft.modeling.hybrids import states
from raysft.modeling.hybrids.forest import Forest
from raysft.modeling.hybrids.mixers import mixings
from raysft.packing.packs import pack_samples
from raysft.types import Sample
from tests.loading.stores import assert_same, gradient, random_samples, slow_loss, tiny, tree_samples
from tests.training.families import FAMILIES

HYBRIDS = ["Qwen3.5", "Qwen3-Next", "LFM2", "Granite 4-H", "Nemotron-H"]


def family(name, **changes):
    kind = getattr(transformers, FAMILIES[name].served_by)
    torch.manual_seed(0)
    model = kind(kind.config_class(**FAMILIES[name].settings | changes)).eval()
    for key, parameter in model.named_parameters():
        parameter.requires_grad = "visual" not in key
        if key.endswith("A_log"):  # a state that lasts, so that a wrong one shows
            parameter.data.fill_(-3.0)
    return model


@pytest.mark.parametrize("name", HYBRIDS)
def test_packs_and_trees_give_each_sample_s_own_gradient_by_both_ways(name):
    model = family(name)
    samples = tree_samples(4, weights=(0.5, 1), turn=24) + random_samples(2, longest=90)
    expected = gradient(model, [slow_loss(model, samples)])
    checked_collator(model, Collator(0, trees=True), tell=pytest.fail)
    assert mixings[model] == "states"
    for layout, backend, mixing in [
        ("tree", "sdpa", "states"),
        ("tree", "sdpa", "paths"),
        ("flat", "eager", "states"),
        ("tree", "varlen", "states"),
    ]:
        mixings[model] = mixing
        set_attention(model, backend)
        batch = Collator(0, backend, trees=True, weighted=True)(pack_samples(samples, 200, layout))
        assert_same(gradient(model, [raysft.loss(model, batch)]), expected)


def test_the_mixers_run_again_under_gradient_checkpointing():
    model = family("Granite 4-H")
    samples = tree_samples(3)
    expected = gradient(model, [slow_loss(model, samples)])
    model.train().activation_checkpointing_enable({"use_reentrant": False})
    collator = checked_collator(model, Collator(0, trees=True), tell=pytest.fail)
    assert_same(gradient(model, [raysft.loss(model, collator(pack_samples(samples, 64, "tree")))]), expected)


def test_a_scan_that_loses_the_state_s_gradient_gives_way_to_the_paths(monkeypatch):
    original = states._scan_forest
    notices = []

    def detached(forest, inputs, scan):
        return original(
            forest, inputs, lambda rows, state, last: scan(rows, state if state is None else 0 * state, last)
        )

    monkeypatch.setattr(states, "_scan_forest", detached)
    model = family("Nemotron-H")
    samples = tree_samples(3)
    collator = checked_collator(model, Collator(0, trees=True), tell=notices.append)
    assert "mixers that run along every path" in notices[0]
    batch = collator(pack_samples(samples, 64, "tree"))
    assert_same(gradient(model, [raysft.loss(model, batch)]), gradient(model, [slow_loss(model, samples)]))


def test_the_scan_s_work_follows_the_tree_s_tokens(monkeypatch):
    """A trace of 40 calls, each of which branches off."""
    spine = np.arange(3, 3 + 40 * 7, dtype=np.int32)
    scanned = []
    samples = [
        Sample(np.append(spine[: 7 * call], np.int32(2)), [(7 * call, 7 * call + 1, 1.0)]) for call in range(1, 41)
    ]
    model = family("Granite 4-H")
    original = states._chunk_size

    def count_tokens(inputs, usual):
        scanned.append(inputs[0][..., 0, 0].numel())
        return original(inputs, usual)

    monkeypatch.setattr(states, "_chunk_size", count_tokens)
    mixings[model] = "states"
    [pack] = pack_samples(samples, 512, "tree")
    raysft.loss(model, Collator(0, trees=True)([pack]))
    assert len(pack.ids) <= sum(scanned) / 2 < 2 * len(pack.ids)  # the first pass also learns the head


def test_a_forest_is_cut_at_every_branch_point_and_padding_is_one_stretch():
    forest = Forest(np.array([0, 1, 2, 3, 2, 3, 1, 0, 0, 0, 0, 1]))
    assert (forest.lengths, forest.parents) == ([1, 1, 2, 2, 1, 3, 2], [-1, 0, 1, 1, 0, -1, -1])
    row, places = forest.with_history(2)
    assert row[places].tolist() == list(range(12)) and row[places[4] - 2 : places[4]].tolist() == [0, 1]


def test_mixers_that_get_no_route_are_never_run_on_a_pack(monkeypatch):
    model = tiny("lfm2")
    block = type(model.model.layers[0])
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda *args, route=None, **options: forward(*args, **options))
    with pytest.raises(RaysftError, match="cannot be told where a sample ends"):
        raysft.loss(model, Collator(0)(pack_samples(random_samples(4), 64)))
