import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
import ray

from raysft.cluster import output
from raysft.cluster.capacity import LargestCluster, count_placed
from raysft.cluster.checks import check_resources
from raysft.cluster.connecting import connect
from raysft.cluster.private import COORDINATOR
from raysft.cluster.scaling import NOT_FOR_TRAINING, more_nodes
from raysft.errors import RaysftError, UsageError
from tests.cluster.servers import free_ports, living, until

LOCAL_RUN = """
import json, os, psutil, ray
from raysft.cluster.output import RELAY
from raysft.cluster.connecting import connect

def talk(row):
    print("chatter")
    print(RELAY + "news")
    return row

before = dict(os.environ)
with connect():
    ray.data.from_items([1]).map(talk).take_all()
    children = psutil.Process().children(recursive=True)
    found = {
        "pids": [child.pid for child in children],
        "commands": " ".join(word for child in children for word in child.cmdline()),
        "hosts": [one.laddr.ip for child in children for one in child.net_connections() if one.status == "LISTEN"],
    }
    input()
found["left set"] = [name for name in os.environ if name.startswith("RAY_AUTH") and name not in before]
print(json.dumps(found))
"""


@pytest.fixture
def unconnected(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("ray.init would wait for minutes"))


def test_a_dead_cluster_is_an_error_with_the_remedy(unconnected, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(RaysftError, match=f"no Ray cluster answers at {address}.*--address local"), connect():
        pass


def test_the_port_of_a_web_server_is_not_taken_for_a_cluster(unconnected):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(RaysftError, match="no Ray cluster answers"), connect(f"127.0.0.1:{server.server_port}"):
            pass


@pytest.mark.parametrize("address", ["http://127.0.0.1:1", "ray://127.0.0.1:1", "head", "127.0.0.1:port"])
def test_an_address_of_the_wrong_kind_is_a_usage_error(unconnected, address):
    with pytest.raises(UsageError, match="HOST:PORT"), connect(address):
        pass


@pytest.mark.ray
def test_a_local_ray_is_quiet_private_and_gone_afterwards(tmp_path):
    # Ray's sockets need a short path.
    home, temporary = tmp_path / "home", tempfile.mkdtemp(dir="/tmp")
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.makedirs(f"{temporary}/ray")
    with open(f"{temporary}/ray/ray_current_cluster", "w") as stale:
        stale.write(f"127.0.0.1:{free_ports(1)[0]}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    environment |= {"HOME": str(home), "RAY_TMPDIR": temporary}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", LOCAL_RUN], env=environment, text=True, **pipes) as run:
        said = next(line for line in run.stderr if not line.startswith("Waiting"))
        stdout, stderr = run.communicate("\n")
    shutil.rmtree(temporary)

    assert said + stderr == "news\n"
    found = json.loads(stdout)
    assert {host.removeprefix("::ffff:") for host in found["hosts"]} == {"127.0.0.1"}
    # That process is the one that would call cloud metadata services.
    assert "gcs_server" in found["commands"] and "dashboard.py" not in found["commands"]
    assert os.listdir(home) == ["ray_bootstrap_config.yaml"]
    assert found["left set"] == []
    assert living(psutil.Process(pid) for pid in found["pids"] if psutil.pid_exists(pid)) == []


def test_the_callers_own_ray_is_used_and_left_as_it_was(cluster):
    settings = ray.data.DataContext.get_current()
    job, bars = ray.get_runtime_context().get_job_id(), settings.enable_progress_bars
    with connect():
        assert ray.get_runtime_context().get_job_id() == job
        assert settings.enable_progress_bars == bars
    assert ray.is_initialized()


def test_resources_that_a_fixed_cluster_lacks_fail_with_the_numbers(cluster):
    with pytest.raises(RaysftError, match=r"training needs 3 x \(1 CPU\).*only 2 of these 3.*1 x \(2 CPU\)"):
        check_resources([{"CPU": 1, "GPU": 0}] * 3, "training")


def test_waiting_for_cpus_that_others_hold_is_announced(cluster, capsys):
    held = ray.util.placement_group([{"CPU": 2}])
    assert held.wait(240)
    with ThreadPoolExecutor() as pool:
        try:
            checked = pool.submit(check_resources, [{"CPU": 1}], "prepare")
            said = until(lambda: capsys.readouterr().err, "a word")
            assert not checked.done()
        finally:
            ray.util.remove_placement_group(held)
    checked.result()
    assert "Waiting for 1 x (1 CPU) for prepare: the cluster has 0 of 2 CPU free" in said


@pytest.mark.parametrize(
    ("bundles", "most_workers", "count"),
    [
        ([{"GPU": 1}] * 9, 3, 8),
        ([{"GPU": 1}] * 9, 1, 4),
        ([{"GPU": 5}], 3, 0),
        ([{"CPU": 1}] * 16 + [{"GPU": 1, "CPU": 2}] * 8, 3, 24),
        ([{"CPU": 0.1}] * 320, 3, 320),
    ],
)
def test_bundles_fit_whole_on_the_nodes_that_may_run_together(bundles, most_workers, count):
    nodes = [{}, {"CPU": 16}, {"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 4}]
    assert count_placed(bundles, LargestCluster(nodes, most_workers)) == count


def test_relayed_lines_lose_their_credentials_and_are_not_repeated(capsys):
    lines = ["Waiting for the server of s3://key:secret@relayed."] * 3 + ["anything else"]
    with output.relayed_output():
        ray._private.worker.print_to_stdstream({"pid": 7, "lines": lines}, ignore_prefix=False)
    assert capsys.readouterr() == ("", "Waiting for the server of s3://relayed.\n")


def test_the_cause_of_a_failed_task_is_its_own_error_and_not_rays_advice(cluster):
    def fail(row):
        raise ValueError("no such s3://key:secret@thing")

    with pytest.raises(ray.exceptions.RayError) as caught:
        ray.data.from_items([1]).map(fail).take_all()
    assert output.cause_of(caught.value) == "ValueError: no such s3://thing"


def test_a_request_for_cpus_spares_gpu_nodes_and_leaves_the_requests_of_others(cluster, monkeypatch):
    from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL as CHANNEL
    from ray.autoscaler.sdk import request_resources
    from ray.data import DataContext
    from ray.experimental.internal_kv import _internal_kv_get

    def standing():
        return Counter(name for bundle in json.loads(_internal_kv_get(CHANNEL) or "[]") for name in bundle)

    def request_directly():
        request_resources(bundles=[{"direct": 1}])
        return standing()

    # Ray Data itself replaces a request that was not made through its coordinator, with no raysft involved.
    # It does so on a timer too, so the request may have to be made again before it is seen.
    until(lambda: request_directly() == {"direct": 1}, "the direct request", seconds=30)
    ray.data.range(1).materialize()
    until(lambda: "direct" not in standing(), "Ray Data to replace it")
    coordinator = COORDINATOR.get()()
    ray.get(coordinator.request_resources.remote("another job", [{"other": 1}], 600))

    largest = LargestCluster([{}, {"CPU": 8}, {"CPU": 48, "GPU": 4}, {"CPU": 8}], most_workers=3)
    monkeypatch.setattr("raysft.cluster.scaling.largest_cluster", lambda: largest)
    options = DataContext.get_current().execution_options
    try:
        with more_nodes(1000):
            until(lambda: standing() == {"CPU": 16, "other": 1}, "both requests")
            assert options.resource_limits.cpu == 16 and options.label_selector == NOT_FOR_TRAINING
        assert standing() == {"other": 1} and not options.label_selector
    finally:
        ray.get(coordinator.cancel_request.remote("another job"))
