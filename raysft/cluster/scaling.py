"""Asking an autoscaler for CPU nodes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from raysft.cluster import output
from raysft.cluster.capacity import LargestCluster, largest_cluster
from raysft.cluster.private import COORDINATOR, replaced
from raysft.console import say


@contextmanager
def more_nodes(cpus: int) -> Iterator[None]:
    """Ask the autoscaler for this many CPUs in all, and let them go when the block ends.

    Ray Data alone would double the cluster step by step, waiting for machines to boot each time.
    """
    import ray

    most, now = _most_cpus(largest_cluster()), ray.cluster_resources().get("CPU", 0)
    with ExitStack() as stack:
        if most:
            stack.enter_context(_at_most(max(most, now)))
        if (cpus if most is None else min(cpus, most)) > now:
            stack.enter_context(_requested(cpus, most))
        yield


@contextmanager
def _at_most(cpus: float) -> Iterator[None]:
    """Once the CPU nodes are all up, Ray Data would go on asking, and be given GPU nodes for their CPUs."""
    from ray.data import DataContext

    options = DataContext.get_current().execution_options
    limits = options.resource_limits
    with replaced(options, "resource_limits", limits.copy(cpu=min(limits.cpu, cpus))):
        yield


@contextmanager
def _requested(cpus: int, most: int | None) -> Iterator[None]:
    import ray
    from ray.autoscaler.sdk import request_resources

    def ask() -> None:
        # The autoscaler ignores a request that it cannot meet in full, so an unknown limit is approached in steps.
        with suppress(ray.exceptions.RayError):
            request_resources(num_cpus=min(cpus, most or 2 * int(ray.cluster_resources().get("CPU", 0)) + 1))

    # A cluster has one standing request, which this actor of Ray Data's overwrites every few seconds. So ours must
    # be repeated, and it lapses by itself if this process is killed.
    if start := COORDINATOR.get():
        start()
    say(f"Asking the autoscaler for {min(cpus, most or cpus):,} CPUs.")
    try:
        with output.repeating(ask, first=0, every=1):
            yield
    finally:
        with suppress(ray.exceptions.RayError):
            request_resources(bundles=[])


def _most_cpus(cluster: LargestCluster | None) -> int | None:
    """The CPUs that can be had without renting GPUs for them: 0 with no autoscaler, and None if it is not known."""
    if cluster is None:
        return None
    if cluster.most_workers is None:
        return 0
    head, *workers = cluster.nodes
    sizes = sorted((node.get("CPU", 0) for node in workers if not node.get("GPU")), reverse=True)
    return int(head.get("CPU", 0) + sum(sizes[: cluster.most_workers]))
