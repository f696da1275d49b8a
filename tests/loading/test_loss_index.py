"""The loss index against each sample alone, with a made-up loss that depends on a token and the one before it."""

from dataclasses import replace

import numpy as np
import pytest

import raysft
from raysft.loading.collate import Collator
from raysft.store import shards
from raysft.types import Sample
from tests.loading.stores import tree_samples, write_store


def made_up_loss(previous_ids, ids, positions):
    return np.sin(previous_ids + 3.0 * ids + 7.0 * positions) + 1


def overlapping_samples(records, seed):
    """Return the paths of trees, with targets anywhere along them. So many samples train tokens that they share."""
    random = np.random.default_rng(seed)
    samples = []
    for sample in tree_samples(records, seed):
        cuts = np.unique(random.integers(1, len(sample.ids) + 1, 4)).tolist()
        targets = [(start, end, float(random.choice([0.25, 1, 3]))) for start, end in zip(cuts[::2], cuts[1::2])]  # noqa: B905
        samples.append(replace(sample, targets=targets or sample.targets, source=f"{sample.line % 3}.jsonl"))
    return samples


def losses_of(batches):
    parts = []
    for batch in batches:
        index = batch["target_index"]
        previous_ids = batch["input_ids"].gather(1, index).numpy()
        positions = batch["position_ids"].gather(1, index).numpy()
        weights = batch["target_weights"].numpy()
        losses = made_up_loss(previous_ids, batch["target_ids"].numpy(), positions) * weights
        parts.append(np.where(weights == 0, np.nan, losses).flatten())  # no sample may take anything from padding
    return np.concatenate(parts)


def indexed_steps(store, attention="sdpa", collating=None, **options):
    collator = Collator.for_store(store, attention, 2, **collating or {})
    loader = raysft.Batches(store, 5, collator=collator, micro_batch=2, uneven=True, **options)
    loader.indexes_losses = True
    return list(loader.by_step())


@pytest.mark.parametrize("layout", ["flat", "tree"])
@pytest.mark.parametrize(
    ("attention", "collating", "slices"),
    [
        ("sdpa", {}, 1),
        ("sdpa", {"fixed_shape": True}, 3),
        ("varlen", {}, 2),
        ("flex_attention", {}, 1),
        ("padded", {}, 1),
        ("padded", {"padding_side": "left"}, 1),
    ],
)
def test_each_sample_gets_the_losses_of_its_own_targets(tmp_path, layout, attention, collating, slices):
    store = write_store(tmp_path, {"t": overlapping_samples(40, seed=slices)}, layout=layout)
    ranks = {"world_size": slices, "context_parallel": slices}
    steps_by_rank = [indexed_steps(store, attention, collating, rank=rank, **ranks) for rank in range(slices)]
    packs = list(store.packs())
    assert len(packs) > 5

    for batches_by_rank in zip(*steps_by_rank, strict=True):
        parts = [batches[0]["loss_index"].add_up(losses_of(batches)) for batches in batches_by_rank]
        pack_ids = batches_by_rank[0][0]["pack_ids"]
        samples = [(pack_id, sample) for pack_id in pack_ids for sample in packs[pack_id].samples()]
        origins = parts[0].origins
        assert len(origins.lines) == len(samples)
        for number, (pack_id, sample) in enumerate(samples):
            file = origins.files[origins.file_numbers[number]]
            assert (origins.pack_ids[number], file, origins.lines[number]) == (pack_id, sample.source, sample.line)
            weights = sample.weights()[1:]
            losses = made_up_loss(sample.ids[:-1], sample.ids[1:], np.arange(len(weights)))
            assert sum(part.sums[0, number] for part in parts) == pytest.approx(losses @ weights)
            assert sum(part.weights[0, number] for part in parts) == pytest.approx(weights.sum())
            assert sum(part.tokens[number] for part in parts) == sample.trained_tokens


@pytest.mark.parametrize("attention", ["sdpa", "padded"])
def test_a_rank_with_no_pack_has_no_samples(tmp_path, attention):
    store = write_store(tmp_path, {"t": [Sample(np.arange(3, 9, dtype=np.int32), [(2, 6, 1.0)])]})
    [batches] = indexed_steps(store, attention, rank=1, world_size=2)
    assert batches[0]["loss_index"].add_up(losses_of(batches)).sums.shape == (1, 0)


def test_the_index_makes_no_object_of_a_sample_and_only_training_asks_for_it(tmp_path, monkeypatch):
    store = write_store(tmp_path, {"t": overlapping_samples(10, seed=0)}, layout="tree")
    monkeypatch.setattr(shards, "Member", None)
    assert all("loss_index" in batches[0] for batches in indexed_steps(store))
    assert not any("loss_index" in batch for batch in raysft.Batches(store, 2))
