"""Fixtures for all tests. Importing this keeps Ray on loopback and away from cloud metadata services."""

import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import settings

from tests import support

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "off"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
os.environ.pop("RAY_ADDRESS", None)
# raysft's cache is this process's own. The Hub's stays the user's, so that models are downloaded once.
os.environ.setdefault("HF_HOME", str(Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")))
_cache = tempfile.TemporaryDirectory(prefix="raysft-cache-")
os.environ["XDG_CACHE_HOME"] = _cache.name
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(support.ROOT / "tests/startup"), os.getenv("PYTHONPATH")]))
# A Ray head that lacks this file asks three cloud metadata services where it runs.
if not (_bootstrap := Path.home() / "ray_bootstrap_config.yaml").exists():
    _bootstrap.write_text("{}\n")

gc.set_threshold(100_000)  # as the command does: each collection visits all of torch and transformers
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
_SLOW_WITH_RAY = (
    "tests/cluster/test_autoscaler.py",
    "tests/training/test_ray_train.py",
    "tests/benchmarks/test_gpu_benchmark.py",
    "tests/release",
    "tests/cluster",
    "tests/curation/test_on_a_cluster.py",
    "tests/images",
    "tests/scoring",
)
_SLOW_WITHOUT_RAY = ("tests/test_docs.py", "tests/training", "tests/samples", "tests/loading", "tests/preparing")
"""Slow files go early, in the order of these two lists, so that both workers end together on short files."""


def _forks(module):
    return bool({"run_forked", "torchrun"} & vars(module).keys())


def _place_among(paths, item):
    """Return the index of the first path that holds this test. Tests that none holds come last."""
    for index, path in enumerate(paths):
        if item.nodeid.startswith(path):
            return index
    return len(paths)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"cluster", "scaling"} & set(item.fixturenames):
            item.add_marker(pytest.mark.ray)
    # Files that fork go first, while the process has no threads. They are also too slow to be left for last.
    slow = _SLOW_WITHOUT_RAY
    if config.option.markexpr != "not ray":
        slow = _SLOW_WITH_RAY + slow
    items.sort(key=lambda item: (not _forks(item.module), _place_among(slow, item)))


@pytest.fixture(scope="module", autouse=True)
def _as_in_a_worker():
    """What `raysft train` does in each of its workers. The tests' processes share the cores, as those do."""
    gc.freeze()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _no_wait_for_the_disk():
    """No test can cut the power, and a store's every file would wait to be on the disk."""
    with patch.object(os, "fsync", lambda descriptor: None):
        yield


@pytest.fixture(autouse=True)
def _no_ray_of_another_test(request):
    """Small work would go to a Ray that an earlier test started, whose workers do not see this test's patches."""
    if request.node.get_closest_marker("ray"):
        yield
        return
    with patch("raysft.cluster.choosing.sys", SimpleNamespace(modules={})):
        yield


@pytest.fixture(autouse=True)
def _nothing_was_checked_before():
    """A test that breaks a fast path must not meet the result of another's check, nor leave its own."""
    shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "raysft/checked"), ignore_errors=True)


@pytest.fixture(scope="session")
def cluster():
    """One local Ray for the whole run. Gives its address; this process is connected to it."""
    import ray

    from raysft.cluster.output import relayed_output

    with relayed_output():  # as under raysft's own Ray
        context = ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=500_000_000)
        yield context.address_info["address"]
        ray.shutdown()


@pytest.fixture(scope="session")
def tiny_tokenizer(tmp_path_factory):
    """A model folder with a 512-token byte-level tokenizer and a ChatML template, and no weights."""
    return support.write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The same tokenizer beside a two-layer Llama with random weights."""
    return support.write_model(tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture(scope="session")
def shared():
    """The folder of real files and reference outputs beside the checkout."""
    if not (support.SHARED / "data").is_dir():
        pytest.skip("the real files are not beside this checkout")
    return support.SHARED
