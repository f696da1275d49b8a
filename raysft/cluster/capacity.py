"""What a cluster has, and what it can grow to."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import psutil
import yaml

from raysft.cluster import private
from raysft.console import say

Resources = dict[str, float]
HEAD = "node:__internal_head__"


@dataclass(frozen=True)
class LargestCluster:
    """The nodes of a cluster at its largest."""

    nodes: list[Resources]
    most_workers: int | None = None
    """With an autoscaler, how many of them may run beside the head at one time. Without one, None."""


def alive_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def largest_cluster() -> LargestCluster | None:
    """None for a cluster that may grow by an unknown amount, as under KubeRay."""
    import ray

    nodes = alive_nodes()
    context = ray.get_runtime_context()
    head = next((node for node in nodes if HEAD in node["Resources"]), None)
    if head is None:
        return None
    if head["NodeID"] == context.get_node_id():
        config = _autoscaler_config(context.gcs_address)
    else:
        on_head = ray.remote(num_cpus=0, resources={HEAD: 0.001})(_autoscaler_config)
        config = ray.get(on_head.remote(context.gcs_address))
    if config is None:
        return LargestCluster([node["Resources"] for node in nodes])
    kinds = [kind for name, kind in config.get("available_node_types", {}).items() if name != config["head_node_type"]]
    if not kinds or not all(kind.get("resources") for kind in kinds):
        return None
    most = int(config.get("max_workers", 2))
    workers = [kind["resources"] for kind in kinds for _ in range(min(most, kind.get("max_workers", most)))]
    return LargestCluster([head["Resources"], *workers], most)


def available_gpus(device: str) -> int:
    """The GPUs that the cluster has, or else those of one node that it can start. `device` is auto, gpu or cpu."""
    import ray

    gpus = int(ray.cluster_resources().get("GPU", 0))
    if device == "cpu" or gpus:
        return 0 if device == "cpu" else gpus
    largest = largest_cluster()
    if largest is None and device == "auto":
        say("The cluster has no GPU now, and does not say whether it can start one. To ask, pass --device gpu.")
    return next((int(node["GPU"]) for node in largest.nodes if node.get("GPU")), 0) if largest else 0


def _autoscaler_config(gcs_address: str) -> dict[str, Any] | None:
    """On the head: the autoscaler's file, empty if it cannot be read, or None if there is no autoscaler.

    Ray does not publish the autoscaler's limits, but its process names the file that holds them.
    """
    port = gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if not any("autoscaler" in word and word.endswith("monitor.py") for word in words):
            continue
        flags = dict(word.split("=", 1) for word in words if "=" in word)
        if not flags.get("--gcs-address", "").endswith(f":{port}"):
            continue
        if "--autoscaling-config" not in flags:
            return None
        try:
            with open(os.path.join(process.cwd(), os.path.expanduser(flags["--autoscaling-config"]))) as file:
                return dict(yaml.safe_load(file))
        except (OSError, psutil.Error, yaml.YAMLError):
            return {}
    # KubeRay's autoscaler lives in a container of its own.
    return {} if "KUBERAY_GEN_RAY_START_CMD" in os.environ else None


def placed(bundles: list[Resources], cluster: LargestCluster) -> int:
    """How many of the bundles fit at once, each whole on one node."""
    free = [dict(node) for node in cluster.nodes]
    used: set[int] = set()
    count = 0
    for bundle in sorted(bundles, key=lambda bundle: (-bundle.get("GPU", 0), -bundle.get("CPU", 0))):
        may_add = cluster.most_workers is None or len(used - {0}) < cluster.most_workers
        roomy = [
            at
            for at, node in enumerate(free)
            if (may_add or at in used or at == 0)
            and all(node.get(name, 0) + 1e-9 >= amount for name, amount in bundle.items())
        ]
        if roomy:
            at = max(roomy, key=lambda at: (at in used, [free[at].get(name, 0) for name in sorted(bundle)[::-1]]))
            used.add(at)
            count += 1
            for name, amount in bundle.items():
                free[at][name] = free[at].get(name, 0) - amount
    return count


def most_that_fit(bundle: Resources, wanted: int) -> int:
    """How many of `wanted` such bundles the cluster can hold, as it is or at its largest."""
    bundles = [bundle] * wanted
    fit_now = placed(bundles, LargestCluster([node["Resources"] for node in alive_nodes()]))
    if fit_now == wanted:
        return wanted
    largest = largest_cluster()
    return max(fit_now, placed(bundles, largest)) if largest else wanted


def nodes_that_fit(bundle: Resources) -> frozenset[str]:
    """The living nodes that are large enough for the bundle."""
    return frozenset(node["NodeID"] for node in alive_nodes() if placed([bundle], LargestCluster([node["Resources"]])))


def free_memory() -> int:
    """The bytes that are free on this node, within its container's limit."""
    free = int(psutil.virtual_memory().available)
    limit = private.MEMORY.get()
    used = private.USED_MEMORY.get()
    return min(free, limit() - used()) if limit and used else free


def lacking(bundles: list[Resources], what: str) -> str:
    """What some work waits for, and what the cluster has."""
    import ray

    names = sorted({name for bundle in bundles for name in bundle})
    free = ray.available_resources()
    total = ray.cluster_resources()
    state = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in names)
    return f"{described(bundles, names)} for {what}: the cluster has {state} free"


def described(bundles: Iterable[Resources], names: Iterable[str]) -> str:
    """As in `2 x (4 CPU, 1 GPU)`."""
    listed = sorted(names)
    shapes = Counter(", ".join(f"{bundle.get(name, 0):g} {name}" for name in listed) for bundle in bundles)
    return " + ".join(f"{count} x ({shape})" for shape, count in shapes.items())
