"""The real jobs, through `ray job submit`, on cluster.yaml's node types under Ray's real autoscaler."""

import re
import sys
from contextlib import suppress

import psutil
import pytest

from raysft import files
from tests.cluster.runs import Autoscaling, checksums, running, shards_in
from tests.cluster.servers import SECRET, family, kill, until

CHECKS = """
from raysft import RaysftError, files
from raysft.cluster.connecting import connect
from raysft.cluster.checks import check_resources, check_visible

# Like a disk that one node has, fsspec's memory is not seen from another process.
files.write_bytes("memory://data/a.jsonl", b"{}")
with connect():
    for check in (
        lambda: check_resources([{"GPU": 1}] * 2, "training on 2 workers"),
        lambda: check_visible(["memory://data/a.jsonl"], None),
        lambda: check_visible([], "memory://store"),
    ):
        try:
            check()
        except RaysftError as error:
            print(error)
"""


@pytest.fixture(scope="module")
def scaling():
    cluster = Autoscaling()
    try:
        cluster.wait_until_up()
        yield cluster
    finally:
        cluster.close()


def busy_worker(raylet):
    for process in family(raylet.pid):
        with suppress(psutil.Error, IndexError):
            if re.match(r"ray::.*(Map|Read)", process.cmdline()[0]):
                return process
    return None


@pytest.mark.ray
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
            nodes = run.until(lambda: len(found := scaling.workers()) >= 2 and found, "two nodes")
            first = run.until(lambda: next(filter(None, map(busy_worker, nodes)), None), "a task")
            first.kill()
            first.wait(60)
            kill(family(run.until(lambda: next(filter(busy_worker, nodes), None), "a task again").pid))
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

    until(lambda: not scaling.workers(), "the nodes to be given back", pause=0.5)
    assert SECRET not in output
    listed = [*written.values(), *files.list_files(store).values()]
    assert [file.location for file in listed if SECRET.encode() in files.read_bytes(file.location)] == []
    assert [path for path in scaling.logs() if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.ray
def test_what_the_cluster_can_never_do_fails_first_and_with_the_numbers(scaling, tmp_path):
    environment = scaling.environment | {"RAY_ADDRESS": scaling.address}
    with running([sys.executable, "-c", CHECKS], tmp_path, environment) as run:
        output = run.finish()
    assert "training on 2 workers needs 2 x (1 GPU), and only 1 of these 2 can ever run at once" in output
    assert re.search(r"(\d) of \1 other nodes .* lacks 1 of the 1 files checked.*memory://data/a.jsonl", output)
    assert "does not see what this one writes in memory://store" in output
