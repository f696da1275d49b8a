"""cluster.yaml and the RayJob, as far as they can be checked without a cloud."""

import os
import re
import shlex
import subprocess
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module, metadata

import pytest
import ray
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from raysft.cluster.scaling import NOT_FOR_TRAINING
from tests.cluster.runs import DRAINING
from tests.support import ROOT


@pytest.fixture
def config():
    """With Ray's defaults filled in, as `ray up` sees it."""
    return prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))


@pytest.fixture
def rayjob():
    return yaml.safe_load((ROOT / "jobs" / "rayjob.yaml").read_text())["spec"]


def commands(config):
    return [command for key, listed in config.items() if key.endswith("_commands") for command in listed]


def assert_only_gpu_nodes_are_for_training(kinds):
    ((label, excluded),) = NOT_FOR_TRAINING.items()
    assert [name for name, kind in kinds.items() if f"!{kind.get('labels', {}).get(label)}" == excluded] == ["gpu"]


def test_rays_validator_accepts_the_cluster_file(config):
    validate_config(config)
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())


def test_the_head_runs_no_tasks_and_workers_scale_from_zero(config):
    kinds = config["available_node_types"]
    assert kinds[config["head_node_type"]]["resources"] == {"CPU": 0}
    assert kinds["cpu"]["min_workers"] == kinds["gpu"]["min_workers"] == 0
    for kind in ("cpu", "gpu"):
        assert kinds[kind]["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert kinds["gpu"]["resources"]["GPU"] > 0
    assert_only_gpu_nodes_are_for_training(kinds)


def test_a_spot_machine_passes_its_notice_on_to_ray(config, tmp_path):
    """The metadata service is a mock on loopback, and `ray` only records its arguments."""
    asked = []

    class Metadata(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.answer(200 if self.headers["X-aws-ec2-metadata-token-ttl-seconds"] else 400, b"a-token")

        def do_GET(self):
            asked.append((self.path, self.headers["X-aws-ec2-metadata-token"], (tmp_path / "arguments").exists()))
            self.answer(200 if len(asked) > 1 else 404, b"{}")

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    (tmp_path / "ray").write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {tmp_path}/arguments\n')
    (tmp_path / "ray").chmod(0o755)
    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["bash", config["file_mounts"]["~/spot-notice.sh"], f"http://127.0.0.1:{server.server_port}"]
        subprocess.run(command, cwd=ROOT, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=True, timeout=60)
        server.shutdown()
    assert asked == [("/latest/meta-data/spot/instance-action", "a-token", False)] * 2
    assert (tmp_path / "arguments").read_text().splitlines() == ["drain-node", *DRAINING]
    assert "~/spot-notice.sh" in config["worker_start_ray_commands"][-1]


def test_the_dashboard_stays_on_loopback(config):
    assert re.findall(r"--dashboard-host=(\S+)", " ".join(commands(config))) == ["127.0.0.1"]


def pins(file):
    lines = (ROOT / file).read_text().splitlines()
    return {canonicalize_name(line.partition("==")[0]) for line in lines if "==" in line}


def with_dependencies(requirements):
    """The names of these packages and of all that they need, by the installed packages' own metadata."""
    seen, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        one = waiting.pop()
        for extra in {"", *one.extras}:
            if (key := (canonicalize_name(one.name), extra)) not in seen:
                seen.add(key)
                needed = map(Requirement, metadata.requires(one.name) or ())
                waiting += [other for other in needed if not other.marker or other.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen if not re.match("nvidia-|cuda-|triton|setuptools", name)}


@pytest.mark.parametrize("file", ["cluster.yaml", "jobs/Dockerfile"])
def test_a_cluster_installs_all_that_lora_and_mistral_need_and_all_of_it_pinned(file):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    text, installed, pinned = (ROOT / file).read_text(), set(), set()
    for line in re.findall(r"pip install (.*)", text):
        words = iter(word for word in shlex.split(line) if not word.startswith("--"))
        for word in words:
            if word in ("-r", "-c"):
                name = next(words).removeprefix("~/")
                assert text.count(name) > 1, "the file is not sent to the nodes"
                pinned |= pins(name)
                installed |= pins(name) if word == "-r" else set()
            elif "==" not in word:
                installed |= with_dependencies([word])
    assert with_dependencies([*extras["lora"], *extras["mistral"]]) <= installed <= pinned
    assert "accelerate" in installed


def test_rays_autoscaler_reads_the_rayjobs_cluster(rayjob):
    cluster = rayjob["rayClusterSpec"]
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": cluster})
    kinds = config["available_node_types"]
    assert kinds[config["head_node_type"]]["resources"]["CPU"] == 0
    assert kinds["cpu"]["min_workers"] == kinds["gpu"]["min_workers"] == 0
    assert kinds["gpu"]["resources"]["GPU"] == 4
    assert_only_gpu_nodes_are_for_training(kinds)
    assert cluster["rayVersion"] == ray.__version__


def test_the_rayjob_runs_real_scripts_with_real_flags(rayjob):
    lines = shlex.split(rayjob["entrypoint"])[2].split("&&")
    for line, name in zip(lines, ["prepare", "train"], strict=True):
        _, script, *arguments = shlex.split(line)
        assert ROOT / script.removeprefix("/app/") == ROOT / "jobs" / f"{name}.py"
        import_module(f"raysft.cli.{name}").command.make_context(name, arguments)
