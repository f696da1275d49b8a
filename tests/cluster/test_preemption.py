"""The main job through `ray job submit` and the real autoscaler, on nodes that come and go."""

import json
import random
import re
import sys
import time

import pytest

import raysft
from tests import support
from tests.cluster.runs import paused, processes_on, running
from tests.cluster.servers import family, kill, living, until
from tests.training.runs import assert_same_training, run_here

STEPS, EVERY = 240, 20
SETTINGS = {"steps": STEPS, "global_batch": 2, "learning_rate": 1e-3, "checkpoint_every": EVERY, "eval_every": 80}

READS_ON_A_DRAINING_NODE = """
import sys, time, ray, raysft
from raysft.loading.fetches import fetch_of, read_groups
from raysft.loading.plan import Plan
from raysft.training.ray_batches import read_on_this_node

@ray.remote(num_cpus=1)
def read(fetch):
    while not ray._private.state.state.get_draining_nodes():
        time.sleep(0.1)
    time.sleep(1)
    return read_on_this_node(fetch) == read_groups(fetch)

print("the same packs:", ray.get(read.remote(fetch_of(Plan(raysft.open_store(sys.argv[1]), 2), range(3)))))
"""


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """The real trees where they are beside this checkout, and else made-up ones."""
    real = support.SHARED / "data/oasst1_en_validation.trees.jsonl"
    if real.exists():
        return real
    dice = random.Random(0)

    def message(depth):
        text = " ".join(dice.choices(["river", "bread", "garden", "window", "morning", "letters"], k=30))
        replies = [message(depth + 1) for _ in range(2)] if depth < 3 else []
        return {"role": ["prompter", "assistant"][depth % 2], "text": text, "replies": replies}

    rows = [{"prompt": message(0)} for _ in range(100)]
    return support.write_jsonl(tmp_path_factory.mktemp("trees") / "trees.jsonl", rows)


@pytest.fixture(scope="module")
def store(scaling, trees, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    arguments = [trees, "--model", tiny_model, "--layout", "tree", "--max-length", 1024, "--eval-fraction", 0.02]
    command = scaling.submit("prepare", *arguments, "--max-lost", 1, "--out", folder / "store")
    with running(command, folder, scaling.environment) as run:
        run.finish()
    return raysft.open_store(folder / "store")


def logged(out):
    """The whole lines of a metrics.jsonl that is being written."""
    file = out / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def steps_on(out, workers):
    """The steps since the last start, if that was on this many workers."""
    steps = []
    for event in logged(out):
        if "started" in event:
            steps = []
        elif "step" in event and len(event["ranks"]) == workers:
            steps.append(event["step"])
    return steps


def test_a_run_on_two_one_and_two_workers_follows_an_unbroken_one(scaling, store, tmp_path):
    out = tmp_path / "run"
    (tmp_path / "recipe.yaml").write_text("train:\n  max_failures: 0\n")
    flags = [word for key, value in SETTINGS.items() for word in (f"--{key.replace('_', '-')}", value)]
    flags += ["--recipe", tmp_path / "recipe.yaml", "--workers", "1:2", "--device", "cpu"]

    def trainers():
        return {node: found for node in scaling.workers() if (found := processes_on(node, "ray::RayTrainWorker"))}

    def all_paused():
        return paused([process for processes in trainers().values() for process in processes])

    def grow():
        """One worker waits for the second's node, so that the steps do not run out however long that takes."""
        with all_paused():
            scaling.sell_out(False)
            run.until(lambda: run.output.count("room for more") > run.output.count("to take more"), "a new node")
        run.until(lambda: len(steps_on(out, 2)) >= 3, "steps on two workers")

    with running(scaling.submit("train", store.path, "--out", out, *flags), tmp_path, scaling.environment) as run:
        run.until(lambda: steps_on(out, 1) or len(steps_on(out, 2)) >= 3, "steps on the nodes that there are")
        if steps_on(out, 1):
            grow()
        scaling.sell_out()
        drained = next(iter(trainers()))
        with all_paused():
            scaling.give_notice(drained)
            time.sleep(2)
        run.until(lambda: len(steps_on(out, 1)) >= 3, "steps on one worker")
        assert not living([drained]), "a node that is drained leaves once nothing runs there"
        grow()
        with all_paused():
            before_the_kill = steps_on(out, 2)
            kill(family(next(iter(trainers())).pid))
        output = run.finish()

    events = logged(out)
    with_notice, without = [event for event in events if "preempted" in event]
    assert with_notice["had_notice"] and with_notice["lost_steps"] == 0 and not without["had_notice"]
    assert without["preempted"] >= before_the_kill[0] and without["lost_steps"] <= 2 * EVERY
    assert without["preempted"] + without["lost_steps"] - before_the_kill[-1] in (1, 2)
    assert output.count(f"preempted: 0 steps lost. Going on from step {with_notice['preempted']}.") == 1
    assert len(re.findall(rf"with no notice: {without['lost_steps']} steps? lost", output)) == 1
    assert "Traceback" not in output and "A worker failed" not in output

    unbroken = run_here(store, tmp_path / "unbroken", **SETTINGS)
    for key in ("step", "evaluated", "tokens"):
        assert [event[key] for event in events if key in event] == [event[key] for event in unbroken if key in event]
    for key in ("loss", "eval_loss"):
        wanted = [event[key] for event in unbroken if key in event]
        assert [event[key] for event in events if key in event] == pytest.approx(wanted, rel=1e-4)
    found, wanted = (
        [sorted(pack for packs in event["ranks"] for pack in packs) for event in each if "step" in event]
        for each in (events, unbroken)
    )
    assert found == wanted and len(found) == STEPS
    assert_same_training(out / "model", tmp_path / "unbroken/model", store.model)
    until(lambda: not scaling.workers(), "the nodes to be given back", pause=0.5)


def test_a_worker_whose_node_has_notice_still_gets_its_packs(scaling, store, tmp_path):
    """Ray starts no more tasks on such a node."""
    command = [sys.executable, "-c", READS_ON_A_DRAINING_NODE, store.path]
    with running(command, tmp_path, scaling.environment | {"RAY_ADDRESS": scaling.address}) as run:
        node = run.until(lambda: next((one for one in scaling.workers() if processes_on(one, "ray::read")), None), "it")
        scaling.give_notice(node)
        assert "the same packs: True" in run.finish()
