import json
from functools import cache
from itertools import islice
from pathlib import Path

import pytest
import torch

import raysft
from raysft.errors import RaysftError, UsageError
from raysft.loading import fetches
from raysft.loading.plan import Plan
from raysft.training.batches import Batches
from tests.loading.stores import assert_same, gradient, random_samples, slow_loss, tiny, write_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    train = {"a": random_samples(700, weights=(0.5, 1, 2)), "b": random_samples(30, 1)}
    return write_store(tmp_path_factory.mktemp("store"), train, {"a": random_samples(19, 2)}, group=1, per_shard=50)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_each_rank_gets_the_tokens_of_the_packs_that_the_plan_prints(store, world_size):
    packs = list(store.packs())
    loaders = [Batches(store, 6, micro_batch=1, rank=rank, world_size=world_size) for rank in range(world_size)]
    epoch = range(loaders[0].plan.steps_per_epoch)
    assert len(packs) % 6 and len(list(loaders[0].plan.fetches(epoch))) > 1
    planned = list(fetches.rank_packs(loaders[0].plan, epoch, world_size))
    seen = []
    for rank, loader in enumerate(loaders):
        promised = len(loader)
        batches = list(loader)
        assert len(batches) == promised == len(epoch) * 6 // world_size
        expected = [pack for step in planned for pack in step[rank]]
        filled = [batch["input_ids"][0, : batch["tokens"]].tolist() for batch in batches if batch["tokens"]]
        assert filled == [packs[pack].ids.tolist() for pack in expected]
        seen += expected
    assert sorted(seen) == list(range(len(packs)))


@cache
def defined_gradient(path, step):
    store = raysft.open_store(path)
    model = tiny("llama")
    samples = [sample for pack in Plan(store, 6).packs(step) for sample in store.pack(pack).samples()]
    return gradient(model, [slow_loss(model, samples)])


@pytest.mark.parametrize(
    ("world_size", "micro_batch"), [(1, 6), (1, 1), (1, 2), (2, 3), (3, 1), (6, 1), (4, 1), (1, 4), (7, 2)]
)
@pytest.mark.parametrize("last", [False, True])
def test_the_gradient_is_the_same_for_any_accumulation_and_world_size(store, world_size, micro_batch, last):
    model = tiny("llama")
    batches = []
    for rank in range(world_size):
        loader = Batches(store, 6, micro_batch=micro_batch, uneven=True, rank=rank, world_size=world_size)
        loader.step = step = loader.plan.steps_per_epoch - 1 if last else 0
        batches += next(loader.by_step())
    actual = gradient(model, (raysft.loss(model, batch) / world_size for batch in batches))
    assert_same(actual, defined_gradient(store.path, step))


def test_resume_neither_skips_nor_repeats_whatever_was_prefetched(store):
    epoch = Batches(store, 12).plan.steps_per_epoch
    whole = [batch["pack_ids"] for batch in Batches(store, 12, steps=epoch + 3)]
    for stop in (4, epoch):
        broken = Batches(store, 12, micro_batch=4, steps=epoch + 3)
        assert [batch["ends_step"] for batch in islice(broken, 3 * stop + 1)] == [False, False, True] * stop + [False]
        resumed = Batches(store, 12, steps=epoch + 3)
        resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
        assert [batch["pack_ids"] for batch in resumed] == whole[stop:]


def test_each_iteration_is_the_next_epoch_but_evaluation_starts_afresh(store):
    train = Batches(store, 100)
    held_out = Batches(store, 2, side="eval")
    assert [[batch["step"] for batch in train] for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]
    next(iter(held_out))
    assert [pack for batch in held_out for pack in batch["pack_ids"]] == list(range(len(list(store.packs("eval")))))


def test_step_one_million_reads_only_its_own_packs(store, monkeypatch):
    groups = []
    read_shard = fetches.read_shard

    def counting_read(path, shard, row_groups):
        groups.extend(row_groups)
        return read_shard(path, shard, row_groups)

    monkeypatch.setattr(fetches, "read_shard", counting_read)
    loader = Batches(store, 4, steps=1_000_001)
    loader.load_state_dict(loader.plan.state(1_000_000))
    assert [batch["pack_ids"] for batch in loader] == [loader.plan.packs(1_000_000)]
    assert len(groups) == len(loader.plan.packs(1_000_000))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"seed": 9}, "seed was 0 and is now 9"),
        ({"global_batch": 8}, "global batch was 4 and is now 8"),
        ({"weights": {"b": 2}}, "weights was"),
        ({"mix_by": "tokens"}, "mix_by was packs"),
    ],
)
def test_a_state_of_other_batches_is_refused_unless_asked_for(store, changed, message):
    state = Batches(store, 4).plan.state(7)
    loader = Batches(store, **{"global_batch": 4, **changed})
    with pytest.raises(RaysftError, match=message):
        loader.load_state_dict(state)
    loader.load_state_dict(state, allow_changes=True)
    assert next(iter(loader))["step"] == 7


def test_a_damaged_shard_is_named(tmp_path):
    store = write_store(tmp_path, {"a": random_samples(40)})
    path = Path(store.path, store.shards()[0].file)
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)
    with pytest.raises(RaysftError, match=path.name):
        list(Batches(store, 4))


def test_a_data_loader_works_but_not_with_processes_that_would_repeat_batches(store, monkeypatch):
    assert next(iter(torch.utils.data.DataLoader(Batches(store, 2), batch_size=None)))["input_ids"].shape[0] == 2
    monkeypatch.setattr(torch.utils.data, "get_worker_info", object)
    with pytest.raises(UsageError, match="num_workers=0"):
        next(iter(Batches(store, 2)))
