"""cluster.yaml and the RayJob, as far as they can be checked without a cloud."""

import re
import shlex
from importlib import import_module

import pytest
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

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


def test_rays_validator_accepts_the_cluster_file(config):
    validate_config(config)
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())


def test_the_head_runs_no_tasks_and_workers_scale_from_zero(config):
    kinds = config["available_node_types"]
    assert kinds[config["head_node_type"]]["resources"] == {"CPU": 0}
    assert kinds["cpu"]["min_workers"] == kinds["gpu"]["min_workers"] == 0
    assert kinds["cpu"]["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert kinds["gpu"]["resources"]["GPU"] > 0


def test_the_dashboard_stays_on_loopback_and_every_install_is_pinned(config):
    assert re.findall(r"--dashboard-host=(\S+)", " ".join(commands(config))) == ["127.0.0.1"]
    installs = [command.partition("pip install")[2] for command in commands(config) if "pip install" in command]
    assert installs
    assert all(re.fullmatch(r" --quiet (-r ~/requirements.txt|\S+==\S+)", install) for install in installs)


def test_rays_autoscaler_reads_the_rayjobs_cluster(rayjob):
    cluster = rayjob["rayClusterSpec"]
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": cluster})
    kinds = config["available_node_types"]
    assert kinds[config["head_node_type"]]["resources"]["CPU"] == 0
    assert kinds["cpu"]["min_workers"] == kinds["gpu"]["min_workers"] == 0
    assert kinds["gpu"]["resources"]["GPU"] == 4
    assert cluster["rayVersion"] == ray.__version__


def test_the_rayjob_runs_real_scripts_with_real_flags(rayjob):
    lines = shlex.split(rayjob["entrypoint"])[2].split("&&")
    for line, name in zip(lines, ["prepare", "train"], strict=True):
        _, script, *arguments = shlex.split(line)
        assert ROOT / script.removeprefix("/app/") == ROOT / "jobs" / f"{name}.py"
        import_module(f"raysft.cli.{name}").command.make_context(name, arguments)
