"""Commands that run in the background while a test breaks things, and a cluster that really scales."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path

import psutil
import yaml

from raysft import files
from tests.cluster.servers import family, free_ports, kill, living, until
from tests.support import ROOT

RAY = str(Path(sys.executable).with_name("ray"))
DRAINING = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "EC2 spot interruption"]
DRAINING += ["--deadline-remaining-seconds", "120"]
RAYSFT = [sys.executable, "-m", "raysft"]


class Run:
    """A command in a process group of its own, as a shell would start it, with its output in a file."""

    def __init__(self, command, log, environment):
        self.log = log
        # Tests that a script runs in the background ignore SIGINT. That would be inherited, and a handler is not.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with open(log, "wb") as file:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=ROOT, env=environment, stdout=file, stderr=file, process_group=0
            )

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition, what):
        def met():
            assert self.process.poll() is None, f"it ended before {what}:\n{self.output}"
            return condition()

        return until(met, what, pause=0.05)

    def finish(self, status=0):
        assert self.process.wait(600) == status, self.output
        return self.output


@contextmanager
def running(command, folder, environment=None):
    run = Run(command, folder / f"{secrets.token_hex(4)}.log", environment)
    try:
        yield run
    finally:
        if run.process.poll() is None:
            kill(family(run.process.pid))
            run.process.wait()


def processes_on(raylet, title):
    """The Ray processes of a node whose title matches."""
    found = []
    for process in family(raylet.pid):
        with suppress(psutil.Error, IndexError):
            if re.match(title, process.cmdline()[0]):
                found.append(process)
    return found


@contextmanager
def paused(processes):
    """These stand still while the block lasts, however slow the machine is at what the block does."""
    kill(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        kill(processes, signal.SIGCONT)


def shards_in(store):
    return {name: found.modified_ns for name, found in files.list_files(store).items() if name.endswith(".parquet")}


def checksums(store):
    """What decides whether two stores are the same."""
    manifest = json.loads(files.read_bytes(files.join(store, "manifest.json")))
    rejects = files.read_bytes(files.join(store, "rejects.jsonl"))
    return [shard["checksum"] for shard in manifest["shards"]], manifest["counts"], rejects


def one_machine(config, gcs_address):
    """cluster.yaml with its node types, in miniature, on Ray's provider of nodes that are local processes."""
    config = config | {key: [] for key in config if key.endswith("_commands")} | {"file_mounts": {}, "auth": {}}
    config |= {"docker": {}, "cluster_synced_files": [], "initialization_commands": []}
    config |= {"file_mounts_sync_continuously": False, "rsync_exclude": [], "rsync_filter": []}
    config["provider"] = {
        "type": "external",
        "module": "one_machine.Provider",
        "gcs_address": gcs_address,
        "use_node_id_as_ip": True,
    }
    config["provider"] |= {"disable_node_updaters": True, "disable_launch_config_check": True, "launch_multiple": True}
    kinds = config["available_node_types"]
    for kind in kinds.values():
        kind["resources"] = {name: min(amount, 1) for name, amount in kind["resources"].items()}
        kind["resources"]["object_store_memory"] = 200_000_000
        kind |= {"node_config": {}, "max_workers": -(-kind.get("max_workers", 0) // 8)}
    # The provider knows the head by this name.
    kinds["ray.head.default"] = kinds.pop(config["head_node_type"])
    return config | {"head_node_type": "ray.head.default"}


def kuberay_token(rayjob):
    """The variables that KubeRay sets in every container for a RayJob's `authOptions`."""
    asked = rayjob["spec"]["rayClusterSpec"].get("authOptions", {}).get("mode") == "token"
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)} if asked else {}


class Autoscaling:
    """A head with no token but the one that jobs/rayjob.yaml asks for, under the autoscaler that `ray up` starts."""

    def __init__(self):
        # Ray's sockets need a short path.
        self.folder = Path(tempfile.mkdtemp(dir="/tmp"))
        gcs, dashboard, client, metrics, dashboard_metrics = free_ports(5)
        self.address, self.dashboard = f"127.0.0.1:{gcs}", f"http://127.0.0.1:{dashboard}"
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # see tests/conftest.py
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")} | {
            "HOME": str(self.folder),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_TMPDIR": str(self.folder),
            **kuberay_token(yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())),
            "PATH": f"{Path(RAY).parent}:{os.environ['PATH']}",
            # With statistics off, a head still reports that they are off.
            "RAY_USAGE_STATS_REPORT_URL": "off",
        }
        self._config = one_machine(yaml.safe_load((ROOT / "cluster.yaml").read_text()), self.address)
        self._write_config(self._config)
        command = [RAY, "start", "--head", "--block", "--num-cpus=0", "--object-store-memory=200000000"]
        command += [f"--port={gcs}", f"--dashboard-port={dashboard}", f"--ray-client-server-port={client}"]
        command += [
            "--include-dashboard=true",
            "--dashboard-host=127.0.0.1",
            "--dashboard-agent-listen-port=0",
            "--min-worker-port=0",
        ]
        command += ["--max-worker-port=0", f"--autoscaling-config={self.folder}/cluster.yaml"]
        settings = {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": "f" * 51 + "00000",
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": "f" * 51 + "00000",
            "AUTOSCALER_METRIC_PORT": str(metrics),
            "DASHBOARD_METRIC_PORT": str(dashboard_metrics),
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "240",
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "240",
            # As on a cluster without a way to the hub.
            "HF_HUB_OFFLINE": "1",
        }
        self.head = Run(command, self.folder / "head.log", self.environment | settings)
        self._seen = set()

    def _write_config(self, config):
        """The autoscaler reads this file anew in each of its rounds, so it must never be half written."""
        draft = self.folder / "draft.yaml"
        draft.write_text(yaml.safe_dump(config))
        draft.replace(self.folder / "cluster.yaml")

    @contextmanager
    def _configured(self, config):
        self._write_config(config)
        try:
            yield
        finally:
            self._write_config(self._config)

    def with_cpu_nodes(self, count):
        """Have the autoscaler start this many CPU nodes during a block, whether or not a job asks for them."""
        config = deepcopy(self._config)
        config["available_node_types"]["cpu"]["min_workers"] = count
        return self._configured(config)

    def wait_until_nodes_are_given_back(self):
        """Fail if anything still holds a node. At other times idle nodes stay, so that the next job finds them."""
        with self._configured(self._config | {"idle_timeout_minutes": 0.02}):
            until(lambda: not self.workers(), "the nodes to be given back", pause=0.5)

    def wait_until_up(self):
        self.head.until(lambda: "This command will now block" in self.head.output, "the head to start")

    def workers(self):
        """The raylet of each worker node, with its resources."""
        found = {}
        self._seen |= set(family(self.head.process.pid))
        for process in living(self._seen):
            try:
                words = " ".join(process.cmdline()) if process.name() == "raylet" else ""
            except psutil.Error:
                continue
            if (resources := re.search(r"--static_resource_list=(\S+)", words)) and "head" not in resources[1]:
                found[process] = resources[1]
        return found

    def sell_out(self, sold_out=True):
        """Let no more nodes come, or let them again."""
        if sold_out:
            (self.folder / "sold-out").touch()
        else:
            (self.folder / "sold-out").unlink(missing_ok=True)

    def give_notice(self, raylet):
        """Tell Ray that this node is about to be preempted, as jobs/spot-notice.sh does."""
        node = re.search(r"--node_id=(\w+)", " ".join(raylet.cmdline()))[1]
        command = [RAY, "drain-node", "--address", self.address, "--node-id", node, *DRAINING]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def take_away(self, raylet):
        """End a node that has had notice, unless it leaves by itself within 3 seconds.

        It gets SIGTERM first, as when its machine shuts down. Ray would take 15 seconds to miss a node that is killed.
        """
        deadline = time.monotonic() + 3
        processes = family(raylet.pid)
        until(lambda: not living([raylet]) or time.monotonic() > deadline, "the notice to run out")
        processes += family(raylet.pid)
        kill([raylet], signal.SIGTERM)
        deadline = time.monotonic() + 3
        until(lambda: not living([raylet]) or time.monotonic() > deadline, "the node's end")
        kill(processes)

    def submit(self, script, *arguments):
        options = ["--address", self.dashboard, "--working-dir", "."]
        return [RAY, "job", "submit", *options, "--", "python", f"jobs/{script}.py", *arguments]

    def logs(self):
        return [path for path in (self.folder / "ray/session_latest/logs").rglob("*") if path.is_file()]

    def close(self):
        kill(self._seen | set(family(self.head.process.pid)))
        self.head.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
