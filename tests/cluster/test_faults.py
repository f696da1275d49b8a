"""What happens to `prepare` on one machine. Lost workers, nodes and servers are in test_autoscaler.py."""

import os
import signal
import subprocess
import sys

import pytest
import yaml

import raysft
from raysft import files
from raysft.errors import RaysftError
from raysft.store.lock import is_lock_file
from raysft.store.verify import faults
from tests.cluster.runs import RAYSFT, checksums, running, shards_in
from tests.cluster.servers import family, kill, living, until
from tests.support import chat, run_cli, write_jsonl

SMALL_FILES_ONLY = """
import os, resource, sys, ray
from raysft.cli.main import main

def limit():
    for log in (1, 2):  # the limit would hit the worker's own logs too
        os.dup2(os.open(os.devnull, os.O_WRONLY), log)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

ray.init(sys.argv[1], runtime_env={"worker_process_setup_hook": limit}, log_to_driver=False, logging_level="ERROR")
main(sys.argv[2:])
"""


def assert_a_second_run_ends_it(recipe, store, unbroken):
    with pytest.raises(RaysftError, match="not a finished store"):
        raysft.open_store(store)
    finished = raysft.prepare(recipe, out=store)
    assert checksums(store) == unbroken
    assert list(faults(finished)) == []
    assert not [name for name in files.list_files(store) if files.is_partial(name)]


def test_a_killed_driver_keeps_its_finished_splits(recipe, unbroken, cluster, s3, tmp_path):
    store = s3.url("killed")
    with running([*RAYSFT, "prepare", "--recipe", recipe, "--out", store, "--address", cluster], tmp_path) as run:
        run.until(lambda: len(shards_in(store)) >= 10, "some shards")
        with pytest.raises(RaysftError, match=f"being written by process {run.process.pid}"):
            raysft.prepare(recipe, out=store)
        run.process.kill()
        run.finish(-signal.SIGKILL)
    before = shards_in(store)
    assert_a_second_run_ends_it(recipe, store, unbroken)
    # Each of two workers may have been between a split's two shards and the note that it was done.
    assert len(before.items() - shards_in(store).items()) <= 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("moment", ["while Ray starts", "at work"])
def test_ctrl_c_and_sigterm_leave_no_ray_process_and_say_how_to_go_on(
    recipe, unbroken, cluster, tmp_path, moment, number
):
    store = str(tmp_path / "store")
    with running([*RAYSFT, "prepare", "--recipe", recipe, "--out", store, "--address", "local"], tmp_path) as run:
        run.until(lambda: shards_in(store) if moment == "at work" else len(family(run.process.pid)) > 4, moment)
        processes = family(run.process.pid)
        os.killpg(run.process.pid, number)
        if number == signal.SIGTERM:  # `timeout` signals the process group, and Slurm every process
            kill(processes, number)
        output = run.finish(128 + number)
    until(lambda: not living(processes), "Ray's processes to end", seconds=10)
    assert "run the same command again" in output
    assert "Traceback" not in output and "***" not in output
    assert not [name for name in files.list_files(store) if is_lock_file(name)]
    if moment == "at work" and number == signal.SIGINT:
        assert_a_second_run_ends_it(recipe, store, unbroken)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting is not allowed here; the test with a file size limit stands in")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(recipe, unbroken, cluster, small_disk):
    store = str(small_disk / "store")
    with pytest.raises(RaysftError, match=r"^cannot write .*The disk is full \(.* free of 2.1 MB\)"):
        raysft.prepare(recipe, out=store)
    assert shards_in(store)
    subprocess.run(["mount", "-o", "remount,size=64m", small_disk], check=True)
    assert_a_second_run_ends_it(recipe, store, unbroken)


def test_a_write_that_fails_halfway_is_one_line_and_leaves_no_broken_shard(recipe, unbroken, cluster, tmp_path):
    store = str(tmp_path / "store")
    command = [sys.executable, "-c", SMALL_FILES_ONLY, cluster, "prepare", "--recipe", recipe, "--out", store]
    with running(command, tmp_path) as run:
        last = run.finish(1).splitlines()[-1]
    assert last.startswith("error: cannot write") and "File too large" in last
    assert_a_second_run_ends_it(recipe, store, unbroken)


ENDS_A_CHILD = """
import subprocess

def edit(row):
    child = subprocess.Popen(["sleep", "100"])
    child.terminate()
    return {**row, "status": child.wait()}
"""


@pytest.mark.ray
def test_a_transform_can_end_its_own_processes_although_a_local_ray_is_deaf_to_sigterm(tiny_tokenizer, tmp_path):
    (tmp_path / "edits.py").write_text(ENDS_A_CHILD)
    source = {"path": write_jsonl(tmp_path / "a.jsonl", [chat("a", "b")]), "where": f"status == {-signal.SIGTERM}"}
    recipe = {"sources": [source | {"transform": f"{tmp_path}/edits.py:edit"}], "model": tiny_tokenizer}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    done = run_cli("prepare", "--recipe", tmp_path / "recipe.yaml", "--out", tmp_path / "store", "--address", "local")
    assert done.returncode == 0, done.stderr
    assert raysft.open_store(tmp_path / "store").counts["kept"] == 1
