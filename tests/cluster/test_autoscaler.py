"""The real jobs, through `ray job submit`, on cluster.yaml's node types under Ray's real autoscaler.

The tests share one cluster, since its head is slow to start. The first one needs it to have no worker nodes yet.
"""

import json
import random
import re
import shutil
import sys
import time
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest

import raysft
from raysft import files
from raysft.cli.main import main
from raysft.preparing.prepare import prepare_store
from tests import support
from tests.cluster.runs import checksums, paused, processes_on, running, shards_in
from tests.cluster.servers import SECRET, family, kill, living
from tests.training.runs import assert_same_training, run_here

STEPS = 240
EVERY = 20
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

CHECKS = """
import ray
from raysft import RaysftError, files
from raysft.cluster import checks
from raysft.cluster.connecting import connect
from raysft.cluster.checks import check_resources, check_visible

# Like a disk that one node has, fsspec's memory is not seen from another process.
files.write_bytes("memory://data/a.jsonl", b"{}")
files.write_bytes("memory://data/b.jsonl", b"{}")

def check_as_the_only_node_leaves():
    leaving = [{"NodeID": ray.NodeID.from_random().hex(), "Resources": {"CPU": 1}}]
    listings = iter([leaving, leaving])
    alive_nodes = checks.alive_nodes
    checks.alive_nodes = lambda: next(listings, None) or alive_nodes()
    check_visible(["memory://data/b.jsonl"], None)

with connect():
    for check in (
        lambda: check_resources([{"GPU": 1}] * 2, "training on 2 workers"),
        lambda: check_visible(["memory://data/a.jsonl"], None),
        lambda: check_visible([], "memory://store"),
        check_as_the_only_node_leaves,
    ):
        try:
            check()
        except RaysftError as error:
            print(error)
"""


def busy_workers(raylet):
    """Return the node's processes that run a task or an actor of Ray Data."""
    return processes_on(raylet, r"ray::.*(Map|Read)")


def wait_for_a_busy_node(scaling, run):
    return run.until(lambda: next(filter(busy_workers, scaling.workers()), None), "a task")


def preempt_a_busy_node(scaling, run):
    """Give a node notice while it works for this job, and then take it away."""
    node = wait_for_a_busy_node(scaling, run)
    with paused(busy_workers(node)):
        scaling.give_notice(node)
        assert run.process.poll() is None
    scaling.take_away(node)


def test_jobs_grow_the_cluster_from_zero_outlive_faults_and_give_the_nodes_back(
    scaling, s3, recipe, unbroken, tiny_model, tmp_path
):
    store, trained = s3.url("scaled/store"), s3.url("scaled/run")
    # As on a real cluster, no credential is on the command line, which Ray logs.
    job = tmp_path / "job.yaml"
    with open(recipe) as file:
        job.write_text(f"{file.read()}out: {store}\ntrain: {{out: '{trained}', model: {tiny_model}, device: cpu}}\n")
    assert scaling.workers() == {}

    with running(scaling.submit("prepare", "--recipe", job), tmp_path, scaling.environment) as run:
        run.until(lambda: shards_in(store), "a shard")
        # Without the server, tasks stand still in the middle of their splits.
        s3.stop()
        try:
            run.until(lambda: "Waiting for the server of s3://bucket" in run.output, "a word about the server")
            run.until(lambda: len(scaling.workers()) >= 2, "two nodes")
            # The job loses a worker, then a node that had notice, and then a node that had none.
            worker, *_ = run.until(lambda: next(filter(None, map(busy_workers, scaling.workers())), None), "a task")
            worker.kill()
            worker.wait(60)
            preempt_a_busy_node(scaling, run)
            kill(family(wait_for_a_busy_node(scaling, run).pid))
        finally:
            s3.start()
        output = run.finish()
    assert checksums(store) == unbroken
    assert "Asking the autoscaler for 2 CPUs" in output
    assert set(re.findall(r"Adding \d+ node\(s\) of type (\w+)", output)) == {"cpu"}, output
    assert not [resources for resources in scaling.workers().values() if "GPU" in resources]
    assert not re.search(r"Traceback|\r|\x1b\[\d*[AK]|streaming_executor", output), output
    (upload,) = scaling.folder.glob("ray/session_latest/runtime_resources/working_dir_files/*/")
    assert sum(path.stat().st_size for path in upload.rglob("*") if "__pycache__" not in path.parts) < 5_000_000

    arguments = ["--recipe", job, "--workers", "2", "--steps", "2", "--global-batch", "2"]
    with running(scaling.submit("train", *arguments), tmp_path, scaling.environment) as run:
        output += run.finish()
    written = files.list_files(trained)
    assert any(name.endswith("model.safetensors") for name in written)
    assert any("checkpoint" in name for name in written)

    scaling.wait_until_nodes_are_given_back()
    assert SECRET not in output
    listed = [*written.values(), *files.list_files(store).values()]
    assert [file.location for file in listed if SECRET.encode() in files.read_bytes(file.location)] == []
    assert [path for path in scaling.logs() if SECRET.encode() in path.read_bytes()] == []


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
def store(trees, tiny_model, tmp_path_factory):
    out = str(tmp_path_factory.mktemp("job") / "store")
    keys = {"layout": "tree", "max_length": 1024, "eval_fraction": 0.02, "max_lost": 1}
    return prepare_store(raysft.load_recipe(sources=[str(trees)], model=tiny_model, out=out, **keys), prefer_here=True)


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


def test_a_run_on_two_one_and_two_workers_follows_an_unbroken_one(scaling, store, tmp_path, request):
    scaling.wait_until_nodes_are_given_back()  # with a third node, the run would never shrink
    request.addfinalizer(lambda: scaling.sell_out(False))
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
        with scaling.with_cpu_nodes(2):  # they boot while the job starts, which mostly saves it a start on one worker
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
        scaling.sell_out()  # or the run would take the time to grow once more
        with all_paused():
            before_the_kill = steps_on(out, 2)
            kill(family(next(iter(trainers())).pid))
        unbroken = run_here(store, tmp_path / "unbroken", **SETTINGS)  # meanwhile, Ray comes to miss that node
        output = run.finish()
    scaling.sell_out(False)

    events = logged(out)
    with_notice, without = [event for event in events if "preempted" in event]
    assert with_notice["had_notice"] and with_notice["lost_steps"] == 0 and not without["had_notice"]
    assert without["preempted"] >= before_the_kill[0] and without["lost_steps"] <= 2 * EVERY
    assert without["preempted"] + without["lost_steps"] - before_the_kill[-1] in (1, 2)
    assert output.count(f"preempted: 0 steps lost. Going on from step {with_notice['preempted']}.") == 1
    assert len(re.findall(rf"with no notice: {without['lost_steps']} steps? lost", output)) == 1
    assert "Traceback" not in output and "A worker failed" not in output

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
    scaling.wait_until_nodes_are_given_back()


@contextmanager
def job_with_a_drained_node(scaling, folder, job, *arguments):
    """Run a job, and preempt a node that works for it. The block runs while the job waits for another node."""
    with running(scaling.submit(job, *arguments), folder, scaling.environment) as run:
        preempt_a_busy_node(scaling, run)
        yield
        assert "Traceback" not in run.finish()


def test_export_outlives_a_drained_node(scaling, unbroken_store, tmp_path):
    arguments = [unbroken_store, "--for", "trl", "--to"]
    with job_with_a_drained_node(scaling, tmp_path, "export", *arguments, tmp_path / "drained"):
        main(["export", *arguments, str(tmp_path / "undisturbed")])
    drained, undisturbed = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.parquet")}
        for folder in (tmp_path / "drained", tmp_path / "undisturbed")
    )
    assert drained == undisturbed and drained


def test_score_outlives_a_drained_node(scaling, recipe, tiny_model, tmp_path):
    store = str(tmp_path / "store")
    main(["prepare", "--recipe", recipe, "--take", "500", "--out", store])
    copy = shutil.copytree(store, str(tmp_path / "copy"))  # a store keeps its scores, so each run needs its own
    flags = ["--model", tiny_model, "--device", "cpu", "--to"]
    arguments = [store, *flags, tmp_path / "drained.parquet", "--workers", 2]
    with job_with_a_drained_node(scaling, tmp_path, "score", *arguments):
        main(["score", copy, *flags, str(tmp_path / "undisturbed.parquet")])
    drained, undisturbed = (pq.read_table(tmp_path / f"{name}.parquet") for name in ("drained", "undisturbed"))
    assert drained["line"] == undisturbed["line"]
    assert drained["loss"].to_pylist() == pytest.approx(undisturbed["loss"].to_pylist(), rel=1e-5)


def test_a_worker_whose_node_has_notice_still_gets_its_packs(scaling, store, tmp_path):
    """Ray starts no more tasks on such a node."""
    command = [sys.executable, "-c", READS_ON_A_DRAINING_NODE, store.path]
    with running(command, tmp_path, scaling.environment | {"RAY_ADDRESS": scaling.address}) as run:
        node = run.until(lambda: next((one for one in scaling.workers() if processes_on(one, "ray::read")), None), "it")
        scaling.give_notice(node)
        assert "the same packs: True" in run.finish()


def test_what_the_cluster_can_never_do_fails_first_and_with_the_numbers(scaling, tmp_path):
    environment = scaling.environment | {"RAY_ADDRESS": scaling.address}
    with running([sys.executable, "-c", CHECKS], tmp_path, environment) as run:
        output = run.finish()
    assert "training on 2 workers needs 2 x (1 GPU), and only 1 of these 2 can ever run at once" in output
    assert re.search(r"(\d) of \1 other nodes .* lacks 1 of the 1 files checked.*memory://data/a.jsonl", output)
    assert "does not see what this one writes in memory://store" in output
    assert re.search(r"lacks 1 of the 1 files checked.*memory://data/b.jsonl", output)
