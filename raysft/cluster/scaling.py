"""Asking an autoscaler for CPU nodes."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from raysft.cluster import output
from raysft.cluster.capacity import LargestCluster, largest_cluster
from raysft.cluster.private import COORDINATOR, replaced
from raysft.console import say

NOT_FOR_TRAINING = {"raysft/only": "!train"}
"""Selects every node but those with the label `raysft/only: train`."""
_LAPSES_SECONDS = 30


@contextmanager
def more_nodes(cpus: int) -> Iterator[bool]:
    """Ask the autoscaler for this many CPUs in all, and let them go when the block ends. Gives whether there is one.

    Ray Data alone would double the cluster step by step, waiting for machines to boot each time. Within the block,
    its tasks neither start nor use a node that is labelled for training.
    """
    import ray
    from ray.data import DataContext

    largest = largest_cluster()
    most, now = _most_cpus(largest), ray.cluster_resources().get("CPU", 0)
    options = DataContext.get_current().execution_options
    selector, limits = NOT_FOR_TRAINING | (options.label_selector or {}), options.resource_limits
    with ExitStack() as stack:
        stack.enter_context(replaced(options, "label_selector", selector))
        if most:  # else, once the CPU nodes are all up, Ray Data goes on asking, and gets GPU nodes that have no label
            stack.enter_context(replaced(options, "resource_limits", limits.copy(cpu=min(limits.cpu, max(most, now)))))
        if (cpus if most is None else min(cpus, most)) > now and (start := COORDINATOR.get()):
            stack.enter_context(_requested(start(), cpus, most, selector))
        yield largest is None or largest.most_workers is not None


@contextmanager
def _requested(coordinator: Any, cpus: int, most: int | None, selector: dict[str, str]) -> Iterator[None]:
    """Keep up a request beside those of other jobs. It lapses by itself if this process is killed."""
    import ray

    me = f"raysft-{uuid.uuid4().hex}"

    def ask() -> None:
        # The autoscaler ignores a request that it cannot meet in full, so an unknown limit is approached in steps.
        with suppress(ray.exceptions.RayError):
            now = int(ray.cluster_resources().get("CPU", 0))
            count = min(cpus, most or 2 * now + 1)
            count = count if count > now else 0  # once it is met, it would only make Ray Data's own too large
            bundles, selectors = [{"CPU": 1}] * count, [selector] * count
            ray.get(coordinator.request_resources.remote(me, bundles, _LAPSES_SECONDS, label_selectors=selectors))

    say(f"Asking the autoscaler for {min(cpus, most or cpus):,} CPUs.")
    try:
        with output.repeating(ask, first=0, every=2):
            yield
    finally:
        with suppress(ray.exceptions.RayError):
            ray.get(coordinator.cancel_request.remote(me), timeout=10)


def _most_cpus(cluster: LargestCluster | None) -> int | None:
    """The CPUs that can be had without renting GPUs for them: 0 with no autoscaler, and None if it is not known."""
    if cluster is None:
        return None
    if cluster.most_workers is None:
        return 0
    head, *workers = cluster.nodes
    sizes = sorted((node.get("CPU", 0) for node in workers if not node.get("GPU")), reverse=True)
    return int(head.get("CPU", 0) + sum(sizes[: cluster.most_workers]))
