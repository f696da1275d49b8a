"""These checks run before the work starts, so that a run fails in its first seconds and not in its last.

They show that the output can be written, that the cluster has the resources, and that every node sees the same files.
A probe is a small file that is written only to show that writing works, or that another node sees it.
"""

import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raysft import files
from raysft.cluster.capacity import (
    LargestCluster,
    Resources,
    alive_nodes,
    count_placed,
    describe_bundles,
    describe_shortage,
    largest_cluster,
)
from raysft.cluster.output import cause_of, waiting
from raysft.console import say
from raysft.errors import RaysftError

_MOST_FILES_CHECKED = 200
_USE_SHARED_STORAGE = "Use an object store (s3://...), or a folder that every node mounts at the same path."


def check_writable(location: str) -> None:
    """Raise unless files can be written in this folder. Nothing is left behind, not even the folder."""
    existing = files.info(location)
    if existing and not existing.is_folder:
        raise RaysftError(f"{files.redact(location)} is a file, and a folder is needed. Name another place.")
    with _probe_file(location, make_folder=False):
        pass


@contextmanager
def _probe_file(location: str, *, make_folder: bool) -> Iterator[str]:
    """Keep a probe in the folder during the block, and yield the probe's location.

    Without `make_folder`, the probe for a local folder that does not exist goes into its nearest parent that does.
    """
    folder = location
    if not make_folder:
        while not (files.is_url(folder) or os.path.lexists(folder)):
            folder = os.path.dirname(os.path.abspath(folder))
    # The probe is named like any write that was cut short, in case this process is killed.
    probe = files.join(folder, f".probe.{uuid.uuid4().hex}.partial")
    try:
        files.write_bytes(probe, b"raysft")
    except files.StorageError as error:
        raise files.StorageError(str(error).replace(files.redact(probe), files.redact(location))) from None
    try:
        yield probe
    finally:
        with suppress(files.StorageError):
            files.delete(probe)


def check_possible(bundles: list[Resources], work: str) -> None:
    """Raise if the cluster can never hold these bundles at once. `work` is a phrase like "training on 4 workers"."""
    present_cluster = LargestCluster([node["Resources"] for node in alive_nodes()])
    if count_placed(bundles, present_cluster) == len(bundles):
        return
    largest = largest_cluster()
    if largest is None:
        return
    fitting = count_placed(bundles, largest)
    if fitting == len(bundles):
        return

    names = {name for bundle in bundles for name in bundle}
    nodes = describe_bundles(largest.nodes, names)
    if largest.most_workers is None:
        limit = f"has nodes of {nodes}"
    else:
        limit = f"can grow to {largest.most_workers} workers, from nodes of {nodes}"
    raise RaysftError(
        f"{work} needs {describe_bundles(bundles, names)}, and only {fitting} of these {len(bundles)} can "
        f"ever run at once: the cluster {limit}. Ask for less, or use a larger cluster."
    )


def check_resources(bundles: list[Resources], work: str) -> None:
    """Wait until the cluster can hold these bundles at once, and say so if that takes time. Raise if it never can."""
    from ray.data import DataContext
    from ray.util import placement_group, remove_placement_group

    wanted = _without_zeros(bundles)
    if not wanted:
        return
    is_cpu_only = not any("GPU" in bundle for bundle in wanted)
    check_possible(wanted, work)

    # A trial reservation starts the nodes, and shows that other work does not hold them.
    selector = DataContext.get_current().execution_options.label_selector  # that of the tasks which will follow
    selectors = None
    if selector and is_cpu_only:
        selectors = [selector] * len(wanted)
    group = placement_group(wanted, bundle_label_selector=selectors)
    try:
        with waiting(lambda: describe_shortage(wanted, work)):
            while not group.wait(1):
                pass
    finally:
        remove_placement_group(group)


def _without_zeros(bundles: list[Resources]) -> list[Resources]:
    """Return the bundles without their amounts of zero, and without those that then ask for nothing."""
    kept = []
    for bundle in bundles:
        amounts = {name: amount for name, amount in bundle.items() if amount}
        if amounts:
            kept.append(amounts)
    return kept


def check_visible(readable: list[str], writable: str | None) -> None:
    """Raise unless every node that runs tasks can do the work.

    A node must have raysft, see the `readable` files as this node does, and be able to write in the folder `writable`.
    If the cluster's workers all have yet to start, or leave before they answer, one is started to stand for them.
    """
    import ray

    this_node = ray.get_runtime_context().get_node_id()
    if writable and "runtime_resources" in writable and "working_dir_files" in writable:
        say(f"Warning: {writable} is in the job's copy of its working folder, which Ray deletes. {_USE_SHARED_STORAGE}")
    departed: set[str] = set()
    while True:
        if not _working_nodes(departed):
            check_resources([{"CPU": 1}], "a first worker")
        other_nodes = [node for node in _working_nodes(departed) if node["NodeID"] != this_node]
        if not other_nodes:
            return
        answered = _check_nodes(other_nodes, readable, writable)
        if answered:
            return
        departed.update(node["NodeID"] for node in other_nodes)


def _working_nodes(departed: set[str]) -> list[dict[str, Any]]:
    """Return the nodes that can run tasks. Ray may still list those that are known to have departed."""
    nodes = [node for node in alive_nodes() if node["NodeID"] not in departed]
    return [node for node in nodes if node["Resources"].get("CPU") or node["Resources"].get("GPU")]


def _check_nodes(nodes: list[dict[str, Any]], readable: list[str], writable: str | None) -> int:
    """Raise if a node cannot do the work. Otherwise return how many nodes answered."""
    stride = max(1, math.ceil(len(readable) / _MOST_FILES_CHECKED))
    file_sizes = {}
    for location in readable[::stride]:
        info = files.info(location)
        if info:
            file_sizes[location] = info.size
    if writable is None:
        return _ask_nodes(nodes, file_sizes, writable=None, probe=None)
    with _probe_file(writable, make_folder=True) as probe:
        return _ask_nodes(nodes, file_sizes, writable, probe)


def _ask_nodes(nodes: list[dict[str, Any]], file_sizes: dict[str, int], writable: str | None, probe: str | None) -> int:
    """Run `_find_fault` on each node, and raise if any finds one. Otherwise return how many nodes answered."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0)(_find_fault)
    answers = []
    for node in nodes:
        on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        answers.append(task.options(scheduling_strategy=on_node).remote(file_sizes, writable, probe))

    faults = []
    answered = 0
    with waiting(lambda: "the other nodes to check that they see the files", first=15):
        for node, answer in zip(nodes, answers, strict=True):
            try:
                fault = ray.get(answer)
            except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
                fault = f"cannot run raysft ({cause_of(error)}). Install raysft and its requirements on every node."
            except ray.exceptions.RayError:
                # The node has gone, as spot machines and idle ones do.
                continue
            answered += 1
            if fault:
                faults.append(f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}) {fault}")
    if faults:
        raise RaysftError(f"{len(faults)} of {answered} other nodes cannot do the work. Node {faults[0]}")
    return answered


def _find_fault(file_sizes: dict[str, int], writable: str | None, probe: str | None) -> str | None:
    """Return why this node cannot do the work, in words that can follow its name, or None if it can."""
    try:
        unseen = []
        for location, size in file_sizes.items():
            info = files.info(location)
            if not info or info.size != size:
                unseen.append(location)
        if unseen:
            return (
                f"lacks {len(unseen):,} of the {len(file_sizes):,} files checked, or has others in their place, "
                f"such as {files.redact(unseen[0])}. {_USE_SHARED_STORAGE}"
            )
        if writable and probe:
            if files.info(probe) is None:
                return f"does not see what this one writes in {files.redact(writable)}. {_USE_SHARED_STORAGE}"
            check_writable(writable)
    except RaysftError as error:
        return f"{error} Each node needs access of its own."
    return None
