import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysft.cli.main import main
from raysft.errors import RaysftError, UsageError
from raysft.loading import mixing
from raysft.loading.dealing import deal, measure
from raysft.loading.fetches import fetch_of
from raysft.loading.plan import Plan
from raysft.loading.shuffle import permutation
from raysft.loading.unrolled import unroll
from raysft.store.shards import from_table
from tests.loading.stores import paper_store, random_samples, table_of, tree_samples, write_store

shard_sizes = st.lists(st.lists(st.integers(1, 150), min_size=1, max_size=4), min_size=1, max_size=4)


def stream(plan, steps, start=0):
    return np.concatenate(plan.steps(range(start, start + steps)))


@given(shard_sizes, st.integers(1, 3), st.integers(1, 20), st.integers(0, 5))
def test_without_weights_every_pack_comes_once_in_each_epoch(sizes, group, batch, epoch):
    plan = Plan(paper_store({f"s{number}": shards for number, shards in enumerate(sizes)}, group), batch)
    steps = plan.steps(range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch))
    assert sorted(np.concatenate(steps)) == list(range(sum(map(sum, sizes))))
    assert all(len(ids) == batch for ids in steps[:-1])


@given(shard_sizes, st.integers(1, 20), st.integers(0, 300))
def test_a_step_is_the_same_however_it_is_reached(sizes, batch, step):
    store = paper_store({f"s{number}": shards for number, shards in enumerate(sizes)}, 1, {"s0": 0.3})
    plan = Plan(store, batch)
    in_turn = [ids for fetch in plan.fetches(range(step + 1)) for ids in plan.steps(fetch)]
    assert len(in_turn) == step + 1
    assert in_turn[-1].tolist() == Plan(store, batch).packs(step)


def test_the_order_is_fixed_for_this_state_version():
    """If this fails, raise STATE_VERSION: old checkpoints would resume on other batches."""
    plan = Plan(paper_store({"a": [500, 300], "b": [7]}, 4, {"a": 3}), 8, seed=5)
    assert plan.state(0)["version"] == 1
    assert plan.packs(1000) == [252, 273, 58, 800, 403, 586, 652, 804]


def test_the_permutation_is_even():
    firsts = Counter(int(permutation(5, key)[0]) for key in range(2000))
    assert all(330 < firsts[item] < 470 for item in range(5))


def test_sorted_input_is_well_mixed_and_each_epoch_and_seed_is_new():
    store = paper_store({"sorted": [1000] * 100})
    plan = Plan(store, 50)
    first = stream(plan, 2000)
    second = stream(plan, 2000, 2000)
    for other in (np.arange(100_000), second, stream(Plan(store, 50, seed=1), 2000)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.1
    assert abs(np.corrcoef(first[:-1], first[1:])[0, 1]) < 0.05
    assert min(len(set(batch // 10_000)) for batch in first.reshape(-1, 50)) >= 7
    assert np.mean([len(set(batch // 1000)) for batch in first.reshape(-1, 50)]) > 30


@given(st.lists(st.floats(0.001, 10), min_size=2, max_size=60), st.integers(0, 10**12))
def test_weights_hold_within_one_percent_over_any_thousand_packs(weights, position):
    rates = mixing.rates([mixing.SourceSize(str(number), 10, 10, 10, weight) for number, weight in enumerate(weights)])
    sources = mixing.sources_at(rates, position, 3000)
    for source, weight in enumerate(weights):
        before = np.concatenate([[0], np.cumsum(sources == source)])
        assert np.abs((before[1000:] - before[:-1000]) / 1000 - weight / sum(weights)).max() < 0.01
    drawn = np.subtract(mixing.drawn_before(rates, position + 3000), mixing.drawn_before(rates, position))
    assert drawn.tolist() == np.bincount(sources, minlength=len(weights)).tolist()


def test_a_small_source_repeats_in_a_new_order_and_the_forecast_is_what_happens():
    plan = Plan(paper_store({"small": [20], "large": [9000]}, 8), 16, weights={"small": 0.25, "large": 0.75})
    ids = stream(plan, 700)
    passes = ids[ids < 20][:2000].reshape(-1, 20)
    assert (np.sort(passes) == np.arange(20)).all()
    assert len({tuple(order) for order in passes}) == 100
    small, large = mixing.forecast(plan.sources, 16, 700)
    assert (small.packs, large.packs) == ((ids < 20).sum(), (ids >= 20).sum())
    assert small.epochs == small.packs / 20 == pytest.approx(len(ids) / 80, abs=0.1)


def test_weights_can_be_shares_of_trained_tokens():
    store = paper_store({"long": [5000], "short": [5000]}, weights={"long": 1}, trained={"long": 90, "short": 10})
    ids = stream(Plan(store, 10, mix_by="tokens"), 100)
    assert (ids < 5000).sum() * 90 == (ids >= 5000).sum() * 10


def test_weight_zero_leaves_a_source_out_and_the_rest_once_each():
    plan = Plan(paper_store({"data/a": [5], "data/b": [30], "c": [4]}), 3, weights={"a": 0})
    assert sorted(stream(plan, plan.steps_per_epoch)) == list(range(5, 39))


def test_an_unshuffled_source_keeps_its_order():
    ids = stream(Plan(paper_store({"text": [70, 30], "chat": [100]}, 4, unshuffled=["text"]), 10), 40)
    assert ids[ids < 100].tolist() == 2 * list(range(100))


def test_each_row_group_is_read_about_once_per_epoch():
    store = paper_store({"a": [1000] * 60, "b": [777] * 9, "c": [3000]})
    plan = Plan(store, 48)
    read = sum(len(fetch_of(plan, fetch).groups) for fetch in plan.fetches(range(plan.steps_per_epoch)))
    assert 1 <= read / sum(-(-shard.packs // 64) for shard in store.shards()) < 1.05


def test_a_late_step_of_a_huge_store_needs_only_its_own_row_groups():
    store = paper_store({"huge": [1000] * 100_000})
    tracemalloc.start()
    fetch = fetch_of(Plan(store, 32), range(1_000_000, 1_000_001))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(fetch.steps[0])) == 32 >= len(fetch.groups)
    assert peak < 150e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"typo": 1}}, "'typo', which is not one source of this store. It has: a, b"),
        ({"weights": {"a": -1}}, "positive number"),
        ({"weights": {"a": float("nan")}}, "positive number"),
        ({"weights": {"a": 0, "b": 0}}, "every source has weight 0"),
        ({"mix_by": "bytes"}, "shares of 'packs'"),
        ({"side": "eval"}, "--eval-fraction"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(RaysftError, match=message):
        Plan(paper_store({"a": [5], "b": [5]}), 2, **options)


def test_packs_are_measured_as_the_collator_sees_them():
    table = table_of(tree_samples(40, weights=(0.5, 1)), 64, "tree").slice(1)
    packs = from_table(table)
    measures = measure(table, np.arange(len(packs)))
    for number, row in enumerate(unroll([pack]) for pack in packs):
        assert measures.work[number] == (row.position + 1 + 8192 + 1024 * (row.weight > 0)).sum()
        assert (measures.weight[number], measures.longest[number]) == (row.weight.sum(), row.position.max() + 1)


def test_dealing_evens_out_the_work():
    work = [100, 90, 95, 85, 10, 15, 5, 20]
    ranks = np.array(deal(work, 4, 2))
    assert [np.array(work)[ranks == rank].sum() for rank in range(4)] == [105] * 4
    assert Counter(deal([100, 1, 1, 1], 2, 2)) == {0: 2, 1: 2}


def test_the_command_prints_the_same_packs_for_any_world_size(tmp_path, capsys):
    store = write_store(tmp_path, {"a": random_samples(60), "b": random_samples(20, 1)})
    plan = Plan(store, 6, seed=3, weights={"b": 2})
    for size in (1, 2, 3, 4):
        flags = f"--global-batch 6 --world-size {size} --steps 9 --start-step 2 --seed 3 --weight b:2 --uneven"
        main(["batches", store.path, *flags.split()])
        lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert [line["step"] for line in lines] == list(range(2, 11))
        for line in lines:
            assert len(line["ranks"]) == size
            assert sorted(pack for rank in line["ranks"] for pack in rank) == sorted(plan.packs(line["step"]))
    with pytest.raises(SystemExit, match="2"):
        main(["batches", store.path, "--global-batch", "6", "--world-size", "4"])
    assert "cannot be divided among 4 workers. Make it a multiple of 4, such as 8" in capsys.readouterr().err
    with pytest.raises(UsageError, match="at least 1 pack"):
        Plan(store, 0)
