"""This module asks a cluster's autoscaler for the CPU nodes that `prepare` or `export` can use."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from raysft.cluster import output
from raysft.cluster.capacity import LargestCluster, largest_cluster
from raysft.cluster.private import COORDINATOR, replaced
from raysft.console import say

NOT_FOR_TRAINING = {"raysft/only": "!train"}
"""This label selector takes every node but those with the label `raysft/only: train`."""
_EXPIRY_SECONDS = 30
"""A request that is not renewed expires after this long."""


@contextmanager
def more_nodes(cpus: int) -> Iterator[bool]:
    """Ask the autoscaler for this many CPUs in all, until the block ends. Yield whether the cluster can grow.

    Ray Data alone would double the cluster step by step, waiting for machines to boot each time. Within the block,
    its tasks neither start nor use a node that is labelled for training.
    """
    import ray
    from ray.data import DataContext

    largest = largest_cluster()
    most_cpus = _most_cpus(largest)
    present_cpus = ray.cluster_resources().get("CPU", 0)
    options = DataContext.get_current().execution_options
    selector = NOT_FOR_TRAINING | (options.label_selector or {})
    limits = options.resource_limits
    with ExitStack() as stack:
        stack.enter_context(replaced(options, "label_selector", selector))
        if most_cpus:
            # With no limit, Ray Data goes on asking once the CPU nodes are all up, and gets GPU nodes with no label.
            cpu_limit = min(limits.cpu, max(most_cpus, present_cpus))
            stack.enter_context(replaced(options, "resource_limits", limits.copy(cpu=cpu_limit)))

        obtainable_cpus = cpus if most_cpus is None else min(cpus, most_cpus)
        if obtainable_cpus > present_cpus:
            start_coordinator = COORDINATOR.get()
            if start_coordinator:
                stack.enter_context(_standing_request(start_coordinator(), cpus, most_cpus, selector))
        can_grow = largest is None or largest.most_workers is not None
        yield can_grow


@contextmanager
def _standing_request(coordinator: Any, cpus: int, most_cpus: int | None, selector: dict[str, str]) -> Iterator[None]:
    """Keep up a request for CPUs beside those of other jobs. It expires by itself if this process is killed."""
    import ray

    requester = f"raysft-{uuid.uuid4().hex}"

    def renew() -> None:
        with suppress(ray.exceptions.RayError):
            present_cpus = int(ray.cluster_resources().get("CPU", 0))
            # The autoscaler ignores a request that it cannot meet in full, so an unknown limit is approached in steps.
            limit = most_cpus or 2 * present_cpus + 1
            count = min(cpus, limit)
            if count <= present_cpus:
                count = 0  # once this request is met, it would only make Ray Data's own too large
            bundles = [{"CPU": 1}] * count
            selectors = [selector] * count
            reply = coordinator.request_resources.remote(requester, bundles, _EXPIRY_SECONDS, label_selectors=selectors)
            ray.get(reply)

    say(f"Asking the autoscaler for {min(cpus, most_cpus or cpus):,} CPUs.")
    try:
        with output.repeating(renew, first=0, every=2):
            yield
    finally:
        with suppress(ray.exceptions.RayError):
            ray.get(coordinator.cancel_request.remote(requester), timeout=10)


def _most_cpus(cluster: LargestCluster | None) -> int | None:
    """Return how many CPUs can be had without renting GPUs: 0 with no autoscaler, and None if that is not known."""
    if cluster is None:
        return None
    if cluster.most_workers is None:
        return 0
    head, *workers = cluster.nodes
    worker_cpus = sorted((node.get("CPU", 0) for node in workers if not node.get("GPU")), reverse=True)
    return int(head.get("CPU", 0) + sum(worker_cpus[: cluster.most_workers]))
