"""An RL loop can pack its samples from memory into token trees, and get their log-probabilities back."""

import runpy

import numpy as np
import pytest
import torch

import raysft
from raysft.errors import UsageError
from tests.loading.stores import tiny, tree_samples
from tests.support import ROOT


@pytest.fixture(scope="module")
def grpo():
    return runpy.run_path(str(ROOT / "examples/grpo.py"))


def rollouts():
    samples = tree_samples(5)
    random = np.random.default_rng(0)
    samples += tree_samples(1)[:1]  # twice the same answer, which a tree holds once
    for sample in samples:
        sample.values = {"advantage": random.standard_normal(sample.trained_tokens, np.float32)}
    return samples


@pytest.mark.parametrize(("layout", "attention"), [("tree", "sdpa"), ("flat", "sdpa"), ("tree", "padded")])
def test_each_sample_gets_its_own_log_probabilities_and_values_at_its_place(layout, attention):
    model = tiny("llama")
    samples = rollouts()
    places = []
    for pack in raysft.pack(samples, 48, layout):
        batch = raysft.Collator(0, attention)([pack])
        logprobs_by_place = raysft.token_logprobs(model, batch)
        places += logprobs_by_place
        for place, logprobs in logprobs_by_place.items():
            ids = torch.tensor(samples[place].ids).long()
            [(start, end, _)] = samples[place].targets
            expected = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            torch.testing.assert_close(logprobs, expected[start - 1 : end - 1])
        wanted = np.concatenate([samples[place].values["advantage"] for place in logprobs_by_place])
        assert np.array_equal(batch["values"]["advantage"], wanted)
    assert sorted(places) == list(range(len(samples)))


def test_grpo_on_trees_moves_the_model_as_on_flat_packs(grpo):
    moved = []
    for layout in ("tree", "flat"):
        model = tiny("llama")
        start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        grpo["learn"](model, torch.optim.SGD(model.parameters(), 0.3), rollouts(), raysft.Collator(0), layout)
        moved.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start)
    assert (moved[0] - moved[1]).norm() < 1e-4 * moved[1].norm()


def test_the_example_runs(grpo, tiny_model, capsys):
    grpo["main"](tiny_model, steps=1)
    assert capsys.readouterr().out.startswith("step 0: ")


def test_samples_that_cannot_be_packed_are_refused_by_their_place():
    first, second = raysft.samples_from_ids([[5], [5, 6]], [[7], [8, 9]])
    with pytest.raises(UsageError, match=r"samples\[1\] has 4 tokens"):
        raysft.pack([first, second], 3)
    first.values = {"advantage": np.ones(1)}
    second.values = {"advantage": np.ones(1)}
    with pytest.raises(UsageError, match=r"samples\[1\] has 1 values of 'advantage' for 2"):
        raysft.pack([first, second], 8)
    first.targets = [(1, 2, -0.5)]
    with pytest.raises(UsageError, match="Give advantages as `values`"):
        raysft.pack([first], 8)
