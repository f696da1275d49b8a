"""Real Ray Train workers. A start takes some 20 s, so each run here proves several things."""

import json
import os
import runpy
import signal
import sys

import pytest
import ray
from ray.train.backend import Backend, BackendConfig

import raysft
from raysft.cli.main import main
from raysft.errors import RaysftError
from raysft.loading.fetches import fetch_of, pack_ids, part_of
from raysft.loading.plan import Plan
from raysft.store.shards import from_table
from raysft.training import ray_batches
from raysft.training.driver import attempt, launch, ray_train
from raysft.training.loop import Worker
from raysft.training.ray_batches import read_on_this_node
from raysft.training.saving.checkpoints import sound_state
from tests.cluster.runs import RAYSFT, running
from tests.cluster.servers import family, kill, living, until
from tests.loading.stores import random_samples, write_store
from tests.support import ROOT, read_jsonl
from tests.training.runs import BARE, assert_same_training, run_here, weights

SETTINGS = {"global_batch": 6, "steps": 12, "learning_rate": 3e-3, "weights": {"b": 0.5}, "eval_every": 100}


def fail_a_worker_once(monkeypatch, step, failure, marker):
    """The last rank calls `failure` as it is about to train a step."""

    def work(*arguments):
        train_step = Worker.train_step

        def fatal(self, batches, asked):
            if batches[0]["step"] == step and self.batches.rank == self.batches.world_size - 1 and not marker.exists():
                marker.touch()
                self.checkpointer.wait()
                failure()
            train_step(self, batches, asked)

        Worker.train_step = fatal
        attempt.work(*arguments)

    monkeypatch.setattr(attempt, "work", work)


def terminate_the_driver(monkeypatch, step):
    """This process gets SIGTERM during a step, which lasts until the workers have heard of it."""
    driver = os.getpid()

    def work(*arguments):
        train_step = Worker.train_step

        def preempted(self, batches, asked):
            if batches[0]["step"] == step and self.batches.rank == 0:
                os.kill(driver, signal.SIGTERM)
                assert self.stop.wait(120)
            train_step(self, batches, asked)

        Worker.train_step = preempted
        attempt.work(*arguments)

    monkeypatch.setattr(attempt, "work", work)


def printed_plan(store, world_size, capsys):
    capsys.readouterr()
    main(["batches", store.path, *f"--global-batch 6 --world-size {world_size} --steps 12 --weight b:0.5".split()])
    return [json.loads(line)["ranks"] for line in capsys.readouterr().out.splitlines()]


def test_a_run_that_fails_is_preempted_and_is_killed_on_two_three_and_one_workers_ends_as_an_unbroken_one(
    cluster, store, tmp_path, monkeypatch, capsys
):
    run, unbroken = tmp_path / "run", run_here(store, tmp_path / "unbroken", **SETTINGS)

    # The error that is shown is that of rank 1. Rank 0 fails too, but only because it has lost that one.
    fail_a_worker_once(monkeypatch, 3, lambda: {}["libcuda.so.1"], tmp_path / "mid-epoch")
    message = r"training failed: KeyError: 'libcuda\.so\.1'\. The same command goes on from step 2"
    with pytest.raises(RaysftError, match=message):
        raysft.train(store, out=run, workers=2, checkpoint_every=2, max_failures=0, **SETTINGS)
    terminate_the_driver(monkeypatch, 4)  # the epoch's last
    with pytest.raises(SystemExit, match="143"):
        raysft.train(store, out=run, workers=3, strategy="fsdp", checkpoint_every=100, **SETTINGS)
    fail_a_worker_once(monkeypatch, 9, lambda: os.kill(os.getpid(), signal.SIGKILL), tmp_path / "retried")
    saved = raysft.train(store, out=run, workers=1, micro_batch=2, checkpoint_every=4, **SETTINGS)

    said = capsys.readouterr().err
    assert "12 steps of 6 packs; an epoch is 5 steps" in said and "Traceback" not in said
    assert "Stopped by SIGTERM. The same command goes on from step 5" in said
    assert "its process died. Starting again from step 8 (retry 1 of 3, 1 step lost)" in said
    assert_same_training(saved, tmp_path / "unbroken/model", store.model)
    events = read_jsonl(run / "metrics.jsonl")
    steps, plans = (
        [event for event in events if "step" in event],
        {n: printed_plan(store, n, capsys) for n in (1, 2, 3)},
    )
    assert [event["ranks"] for event in steps] == plans[2][:2] + plans[3][2:5] + plans[1][5:]
    for key in ("loss", "gradient_norm", "sources"):
        found, wanted = ([event[key] for event in each if key in event] for each in (events, unbroken))
        assert found == [pytest.approx(value, rel=1e-4) for value in wanted]

    monkeypatch.setattr(launch, "connect", lambda *given: pytest.fail("a finished run started Ray"))
    assert raysft.train(store, out=run, **SETTINGS) == saved


def test_after_its_first_fetch_a_worker_reads_through_ray_data(cluster, shallow_model, tmp_path, monkeypatch):
    large = write_store(tmp_path / "store", {"a": random_samples(600)}, model=shallow_model, group=1, per_shard=100)
    read = tmp_path / "read"

    def work(*arguments):
        own = ray_batches.read_on_this_node

        def noted(fetch):
            with read.open("a") as file:
                print(fetch.first_step, file=file)
            return own(fetch)

        ray_batches.read_on_this_node = noted
        attempt.work(*arguments)

    monkeypatch.setattr(attempt, "work", work)
    options = {"global_batch": 48, "micro_batch": 48, "steps": 5, "learning_rate": 3e-3, **BARE}
    saved = raysft.train(large, out=tmp_path / "run", **options)
    later = [fetch.start for fetch in Plan(large, 48).fetches(range(5))][1:]
    assert list(map(int, read.read_text().split())) == later != []
    run_here(large, tmp_path / "alone", **options)
    assert_same_training(saved, tmp_path / "alone/model", shallow_model)


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_own_loop_example_is_fed_although_its_workers_hold_every_cpu(cluster, store, tmp_path, monkeypatch):
    run_example("ray_train_loop.py", monkeypatch, store.path, tmp_path / "own", "--workers", 2, "--steps", 16)
    same = {"learning_rate": 2e-5, "warmup": 0, "decay": "none", "clip": 0, "weight_decay": 0.01}
    run_here(store, tmp_path / "ours", steps=16, global_batch=2, **same)
    assert_same_training(tmp_path / "own/model", tmp_path / "ours/model", store.model, 0.02)


def test_the_raw_files_example_trains_with_no_store(cluster, tmp_path, tiny_model, monkeypatch):
    run_example("from_raw_files.py", monkeypatch, ROOT / "examples/chats.jsonl", tiny_model, tmp_path, "--workers", 1)
    assert 0 < (weights(tmp_path / "model") - weights(tiny_model)).abs().max() < 0.01


@pytest.fixture
def no_free_cpu(cluster):
    held = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert held.wait(600)
    yield
    ray.util.remove_placement_group(held)


def test_each_reader_has_ray_data_read_its_own_part_with_no_free_cpu(no_free_cpu, tmp_path):
    large = write_store(tmp_path, {"a": random_samples(400)}, group=1, per_shard=100)
    fetch, packs, read = fetch_of(Plan(large, 6), range(3, 12)), list(large.packs()), []
    for part in (part_of(fetch, reader, 3) for reader in range(3)):
        found = from_table(read_on_this_node(part))
        assert len(found) == 18
        assert [pack.ids.tolist() for pack in found] == [packs[at].ids.tolist() for at in pack_ids(part)]
        read += pack_ids(part).tolist()
    assert read == sorted(pack for step in fetch.steps for pack in step)
    assert not read_on_this_node(part_of(fetch, 0, 100))
    (tmp_path / large.shards()[0].file).write_bytes(b"damaged")
    with pytest.raises(RaysftError, match=large.shards()[0].file):
        read_on_this_node(fetch)


@pytest.mark.ray
def test_sigterm_to_every_process_of_a_local_run_leaves_a_checkpoint(store, tmp_path):
    """`timeout` signals the process group, and Slurm every process."""
    out, steps = tmp_path / "run", "--global-batch 2 --steps 100000 --eval-every 0 --checkpoint-every 0 --log-every 1"
    with running([*RAYSFT, "train", store.path, "--out", out, "--address", "local", *steps.split()], tmp_path) as run:
        run.until(lambda: "step 2 of" in run.output, "some steps")
        processes = family(run.process.pid)
        os.killpg(run.process.pid, signal.SIGTERM)
        kill(processes, signal.SIGTERM)
        output = run.finish(143)
    until(lambda: not living(processes), "Ray's processes to end", seconds=10)
    done = len([event for event in read_jsonl(out / "metrics.jsonl") if "step" in event])
    assert sound_state(str(out))["data"]["step"] == done >= 2
    assert f"goes on from step {done:,}." in output and "Traceback" not in output and "***" not in output


def test_a_worker_that_cannot_start_ends_the_run_within_max_failures(cluster, store, tmp_path, monkeypatch, capsys):
    """Its process is killed at the first start, and it raises at the second."""
    starts = tmp_path / "starts"

    def die():
        with starts.open("a") as file:
            file.write(".")
        if starts.read_text() == ".":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError("no libnccl")

    class Dying(Backend):
        def on_start(self, worker_group, backend_config):
            worker_group.execute(die)

    class Config(BackendConfig):
        backend_cls = property(lambda self: Dying)

    monkeypatch.setattr(ray_train, "WorkerProcesses", Config)
    with pytest.raises(RaysftError, match=r"a worker could not start \(OSError: no libnccl\)"):
        raysft.train(store, out=tmp_path / "run", max_failures=1, **SETTINGS)
    assert starts.read_text() == ".."
    retry = "a worker could not start (its process died). Starting again from the start (retry 1 of 1,"
    assert retry in capsys.readouterr().err
