"""This module finds out what a cluster has now, what it can grow to, and whether some work fits on it.

A bundle, as in Ray, is a set of resources that must all be on one node, such as `{"CPU": 4, "GPU": 1}`.
"""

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
_HEAD_RESOURCE = "node:__internal_head__"
"""Ray gives this resource to the head node, and to no other."""


@dataclass(frozen=True)
class LargestCluster:
    """The nodes of a cluster at its largest."""

    nodes: list[Resources]
    """With an autoscaler, the head comes first, and then every worker node that could be started."""
    most_workers: int | None = None
    """How many worker nodes the autoscaler may run at one time, or None if there is no autoscaler."""


def alive_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def largest_cluster() -> LargestCluster | None:
    """Return the cluster at its largest, or None if it may grow by an unknown amount, as under KubeRay."""
    import ray

    nodes = alive_nodes()
    context = ray.get_runtime_context()
    head = next((node for node in nodes if _HEAD_RESOURCE in node["Resources"]), None)
    if head is None:
        return None

    if head["NodeID"] == context.get_node_id():
        config = _autoscaler_config(context.gcs_address)
    else:
        task_on_head = ray.remote(num_cpus=0, resources={_HEAD_RESOURCE: 0.001})(_autoscaler_config)
        config = ray.get(task_on_head.remote(context.gcs_address))
    if config is None:
        return LargestCluster([node["Resources"] for node in nodes])

    node_types = config.get("available_node_types", {})
    worker_types = [node_type for name, node_type in node_types.items() if name != config["head_node_type"]]
    if not worker_types or not all(worker_type.get("resources") for worker_type in worker_types):
        return None
    most_workers = int(config.get("max_workers", 2))
    workers = []
    for worker_type in worker_types:
        count = min(most_workers, worker_type.get("max_workers", most_workers))
        workers += [worker_type["resources"]] * count
    return LargestCluster([head["Resources"], *workers], most_workers)


def _autoscaler_config(gcs_address: str) -> dict[str, Any] | None:
    """Return the autoscaler's config, an empty one if it cannot be read, or None if there is no autoscaler.

    This must run on the head. Ray does not publish the autoscaler's limits, but the command line of its process names
    the file that holds them.
    """
    port = gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        is_autoscaler = any("autoscaler" in word and word.endswith("monitor.py") for word in words)
        if not is_autoscaler:
            continue
        flags = dict(word.split("=", 1) for word in words if "=" in word)
        if not flags.get("--gcs-address", "").endswith(f":{port}"):
            continue  # it belongs to another cluster on this machine
        if "--autoscaling-config" not in flags:
            return None
        try:
            path = os.path.join(process.cwd(), os.path.expanduser(flags["--autoscaling-config"]))
            with open(path) as file:
                return dict(yaml.safe_load(file))
        except (OSError, psutil.Error, yaml.YAMLError):
            return {}
    if "KUBERAY_GEN_RAY_START_CMD" in os.environ:  # KubeRay's autoscaler lives in a container of its own
        return {}
    return None


def available_gpus(device: str) -> int:
    """Return how many GPUs the cluster has. If it has none, return those of one node that it can start.

    `device` is `auto`, `gpu` or `cpu`.
    """
    import ray

    gpus = int(ray.cluster_resources().get("GPU", 0))
    if device == "cpu":
        return 0
    if gpus:
        return gpus
    largest = largest_cluster()
    if largest is None:
        if device == "auto":
            say("The cluster has no GPU now, and does not say whether it can start one. To ask, pass --device gpu.")
        return 0
    for node in largest.nodes:
        if node.get("GPU"):
            return int(node["GPU"])
    return 0


def count_placed(bundles: list[Resources], cluster: LargestCluster) -> int:
    """Return how many of the bundles fit on the cluster at once. The largest bundles are placed first."""
    free = [dict(node) for node in cluster.nodes]
    nodes_in_use: set[int] = set()
    count = 0
    for bundle in sorted(bundles, key=lambda bundle: (-bundle.get("GPU", 0), -bundle.get("CPU", 0))):
        chosen = _choose_node(bundle, free, nodes_in_use, cluster.most_workers)
        if chosen is None:
            continue
        nodes_in_use.add(chosen)
        count += 1
        for name, amount in bundle.items():
            free[chosen][name] = free[chosen].get(name, 0) - amount
    return count


def _choose_node(
    bundle: Resources, free: list[Resources], nodes_in_use: set[int], most_workers: int | None
) -> int | None:
    """Return the index of the node for a bundle, or None if it fits on none.

    A node that is already in use is preferred, and then the one with the most room.
    """
    running = nodes_in_use | {0}  # the head is always up
    may_start_node = most_workers is None or len(running) - 1 < most_workers
    candidates = [
        index for index, node in enumerate(free) if (may_start_node or index in running) and _fits(bundle, node)
    ]
    names = sorted(bundle, reverse=True)  # GPU comes before CPU

    def preference(index: int) -> tuple[bool, list[float]]:
        return index in nodes_in_use, [free[index].get(name, 0) for name in names]

    return max(candidates, key=preference, default=None)


def _fits(bundle: Resources, free: Resources) -> bool:
    """The margin allows for the rounding of fractions, such as a tenth of a CPU."""
    return all(free.get(name, 0) + 1e-9 >= amount for name, amount in bundle.items())


def most_that_fit(bundle: Resources, wanted: int) -> int:
    """Return how many copies of the bundle, up to `wanted`, the cluster can hold now or at its largest."""
    bundles = [bundle] * wanted
    present_cluster = LargestCluster([node["Resources"] for node in alive_nodes()])
    fit_now = count_placed(bundles, present_cluster)
    if fit_now == wanted:
        return wanted
    largest = largest_cluster()
    if largest is None:
        return wanted
    return max(fit_now, count_placed(bundles, largest))


def nodes_that_fit(bundle: Resources) -> frozenset[str]:
    """Return the ids of the living nodes that are large enough for the bundle."""
    return frozenset(node["NodeID"] for node in alive_nodes() if _fits(bundle, node["Resources"]))


def free_memory() -> int:
    """Return how many bytes are free on this node, within its container's limit."""
    free = int(psutil.virtual_memory().available)
    get_limit = private.MEMORY.get()
    get_used = private.USED_MEMORY.get()
    if get_limit and get_used:
        return min(free, get_limit() - get_used())
    return free


def describe_shortage(bundles: list[Resources], work: str) -> str:
    """Describe what the work waits for and what the cluster has free, in words that can follow "Waiting for"."""
    import ray

    names = sorted({name for bundle in bundles for name in bundle})
    free = ray.available_resources()
    total = ray.cluster_resources()
    amounts = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in names)
    return f"{describe_bundles(bundles, names)} for {work}: the cluster has {amounts} free"


def describe_bundles(bundles: Iterable[Resources], names: Iterable[str]) -> str:
    """Describe the named resources of some bundles or nodes, as in `2 x (4 CPU, 1 GPU)`."""
    sorted_names = sorted(names)
    shapes: Counter[str] = Counter()
    for bundle in bundles:
        shape = ", ".join(f"{bundle.get(name, 0):g} {name}" for name in sorted_names)
        shapes[shape] += 1
    return " + ".join(f"{count} x ({shape})" for shape, count in shapes.items())
