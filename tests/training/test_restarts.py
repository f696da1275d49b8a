"""The driver's choices on a cluster that changes. tests/cluster/test_autoscaler.py has the real thing."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

import raysft
from raysft.errors import RaysftError, UsageError
from raysft.modeling.weights.pretrained import Pretrained
from raysft.recipe.training import TrainOptions
from raysft.training.driver import attempt, following, restarts, sizing
from raysft.training.driver.attempt import AttemptEnding, Reason
from raysft.training.driver.following import Progress
from raysft.training.driver.messages import Order
from raysft.training.driver.placement import Placement
from raysft.training.driver.sizing import worker_counts
from raysft.training.loop import Worker
from raysft.training.spec import make_spec
from tests.support import read_jsonl
from tests.training.runs import Stopped, run_here, spec_for, weights


@pytest.fixture
def endings(train, monkeypatch):
    """A list of (step, reason) to fill. Each attempt takes one, and ends so once it has logged that step."""
    waiting = []

    def in_this_process(spec, placement, start, lock, metrics, began):
        last, reason = waiting.pop(0) if waiting else (None, Reason.FINISHED)

        def report(event):
            metrics.record(event)
            if event.get("step", -1) == last:
                raise Stopped

        train.attempted.append(spec.options)
        try:
            Worker(spec, torch.device("cpu"), report).run(start)
        except Stopped:
            return AttemptEnding(reason, "it broke")
        return AttemptEnding(reason)

    train.attempted = []
    monkeypatch.setattr(restarts, "run_attempt", in_this_process)
    return waiting


def test_lost_nodes_use_up_no_failures_and_the_metrics_have_every_step_once(store, tmp_path, train, endings, capsys):
    endings += [(1, Reason.NODE_LOST), (5, Reason.PREEMPTED), (4, Reason.NODE_LOST), (6, Reason.PREEMPTED)]
    options = {"steps": 8, "checkpoint_every": 4, "eval_every": 2, "global_batch": 2}
    model = train(store, tmp_path / "run", max_failures=0, **options)
    assert [line for line in capsys.readouterr().err.splitlines() if "preempted" in line] == [
        "A node died, or was preempted with no notice: 2 steps lost. Going on from step 0.",
        "A node was preempted: 2 steps lost. Going on from step 4.",
        "A node died, or was preempted with no notice: 1 step lost. Going on from step 4.",
        "A node was preempted: 3 steps lost. Going on from step 4.",
    ]
    events, unbroken = read_jsonl(tmp_path / "run/metrics.jsonl"), run_here(store, tmp_path / "unbroken", **options)
    for key in ("step", "loss", "evaluated", "checkpoint"):
        assert [event[key] for event in events if key in event] == [event[key] for event in unbroken if key in event]
    assert [event["lost_steps"] for event in events if "preempted" in event] == [2, 2, 1, 3]
    assert torch.equal(weights(model), weights(tmp_path / "unbroken/model"))


def test_failures_are_counted_since_the_last_checkpoint_whatever_comes_between(store, tmp_path, train, endings):
    endings += [
        (0, Reason.FAILED),
        (2, Reason.PREEMPTED),
        (2, Reason.FAILED),
        (2, Reason.NODE_LOST),
        (3, Reason.FAILED),
    ]
    with pytest.raises(RaysftError, match=r"training failed: it broke\. The same command goes on from step 2"):
        train(store, tmp_path, steps=8, checkpoint_every=2, max_failures=1)
    assert endings == []


def test_a_run_that_keeps_taking_its_nodes_down_ends(store, tmp_path, train, endings):
    endings += [(0, Reason.NODE_LOST)] * 12
    with pytest.raises(RaysftError, match="nodes went 11 times with no notice and no checkpoint between"):
        train(store, tmp_path)


@pytest.mark.parametrize(("strategy", "in_the_end"), [("ddp", "1:3"), ("fsdp", 3)])
def test_the_device_and_the_global_batch_outlast_the_nodes_that_they_were_chosen_by(
    store, tmp_path, train, endings, monkeypatch, strategy, in_the_end
):
    placement = Placement(3, True, {"GPU": 1})
    monkeypatch.setattr(restarts, "place_workers", lambda options: placement)
    monkeypatch.setattr(restarts, "reserved", lambda options: nullcontext(placement))
    endings += [(0, Reason.FAILED), (0, Reason.NODE_LOST)]
    train(store, tmp_path, global_batch=None, strategy=strategy)
    found = [(options.device, options.global_batch, options.workers) for options in train.attempted]
    assert found == [("gpu", 9, 3), ("gpu", 9, 3), ("gpu", 9, in_the_end)]


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"workers": 3, "global_batch": 6}, [3]),
        ({"workers": "1:8", "global_batch": 8}, [1, 2, 3, 4, 8]),
        ({"workers": "5:16", "global_batch": 8}, [5, 8]),
        ({"workers": "1:8", "global_batch": 8, "micro_batch": 4}, [1, 2]),
        ({"workers": "2:8", "global_batch": 4, "context_parallel": 2}, [2, 4, 8]),
    ],
)
def test_a_run_takes_more_workers_only_where_a_step_is_then_faster(options, counts):
    assert worker_counts(TrainOptions(**options)) == counts


@pytest.mark.parametrize(("fitting", "asked"), [(4, 0), (7, 0), (8, 4)])
def test_a_run_asks_for_no_room_that_it_could_never_use(monkeypatch, fitting, asked):
    reservation = Mock(**{"room.return_value": 0})
    monkeypatch.setattr(sizing, "Reservation", lambda *given: reservation)
    monkeypatch.setattr(sizing, "most_that_fit", lambda *given: fitting)
    growth = sizing.Growth(TrainOptions(workers="2:8", global_batch=8), Placement(4, True, {"GPU": 1}))
    assert not growth.has_room()
    assert max(0, *reservation.ask_for.call_args.args) == asked


def test_an_order_to_grow_is_withdrawn_when_the_room_goes_and_brought_forward_when_it_stays(monkeypatch):
    monkeypatch.setattr(following, "Queue", lambda **options: Mock())
    monkeypatch.setattr(following.ray, "get_runtime_context", lambda: Mock(get_node_id=lambda: "f" * 55 + "0"))
    monkeypatch.setattr(following, "_GROWING_SECONDS", -1)
    growth = Mock(**{"has_room.side_effect": [False, True, False, True, True]})
    follower = following.Follower(Progress(nodes=["a"], started=True), Mock(), growth, 0)
    for _ in range(6):
        follower._give_orders()
    orders = [call.args[0] for call in follower.orders.put.call_args_list]
    assert orders == [Order.STOP_AT_CHECKPOINT, Order.GO_ON, Order.STOP_AT_CHECKPOINT, Order.STOP]


def test_a_notice_does_not_hide_a_checkpoint_that_could_not_be_written(store, tmp_path):
    progress = Progress(has_notice=True, refusals=[RaysftError("cannot write the checkpoint")])
    with pytest.raises(RaysftError, match="cannot write"):
        attempt._ending(spec_for(store, tmp_path), Placement(1, False, {}), progress, Exception())


@pytest.mark.parametrize(
    ("placed", "reason"), [([], Reason.NODE_LOST), (["b"], Reason.NODE_LOST), (["a"], Reason.FAILED)]
)
def test_a_worker_that_has_not_begun_may_have_been_on_any_node(store, tmp_path, monkeypatch, placed, reason):
    monkeypatch.setattr(attempt, "gone_nodes", lambda nodes: set(nodes) & {"b"})
    placement = Placement(1, False, {}, frozenset("ab"))
    assert attempt._ending(spec_for(store, tmp_path), placement, Progress(nodes=placed), Exception()).reason is reason


@pytest.mark.parametrize("workers", [2, 3, 12])
def test_the_global_batch_of_a_range_suits_its_most_workers_however_many_there_are(store, tmp_path, workers):
    def global_batch(**options):
        options = TrainOptions(workers="2:12", **options)
        return make_spec(store, str(tmp_path), Pretrained(store.model), [], options, workers, None).global_batch

    assert (global_batch(), global_batch(worker_packs=2), global_batch(global_batch=7)) == (12, 24, 7)


def test_both_ends_of_a_range_must_suit_shared_packs(store, tmp_path):
    options = TrainOptions(workers="2:5", context_parallel=2)
    with pytest.raises(UsageError, match="does not divide the 5 workers"):
        make_spec(store, str(tmp_path), Pretrained(store.model), [], options, 2, None)


@pytest.mark.parametrize(
    ("written", "workers"), [("2:8", "2:8"), ('"2:8"', "2:8"), ("4", 4), ("'4'", 4), ("4.0", 4), ("4:4", 4)]
)
def test_a_recipe_s_range_needs_no_quotes(tmp_path, written, workers):
    (tmp_path / "recipe.yaml").write_text(f"train:\n  workers: {written}\n")
    assert raysft.load_recipe(tmp_path / "recipe.yaml").train.workers == workers


@pytest.mark.parametrize("workers", [0, "0:4", "8:2", "2:", "2-8", "1:2:3", 2.5, (2, 8), True])
def test_any_other_workers_are_refused_with_the_right_form(workers):
    with pytest.raises(UsageError, match=r"`train.workers` is .*: should be (a number from 1 up|MIN:MAX)"):
        raysft.load_recipe(train={"workers": workers})
