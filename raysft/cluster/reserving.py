"""The driver of `train` uses this module to reserve room for workers, and to learn which of their nodes are gone."""

from collections.abc import Iterable
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysft.cluster.capacity import Resources


class Reservation:
    """A reservation is a list of placement groups, each with room for the same number of workers.

    A group that waits makes the autoscaler start a node. A group that is placed keeps its node up, and proves that the
    room is neither held by other work nor on a draining node.
    """

    def __init__(self, resources: Resources, workers_per_group: int) -> None:
        self._resources = resources
        self._workers_per_group = workers_per_group
        self._groups: list[Any] = []

    def ask_for(self, workers: int) -> None:
        """Add groups until the reservation is for this many workers, rounded down to whole groups."""
        while (len(self._groups) + 1) * self._workers_per_group <= workers:
            self._groups.append(placement_group([self._resources] * self._workers_per_group))

    def room(self) -> int:
        """Return how many workers have room now."""
        states = [placement_group_table(group).get("state") for group in self._groups]
        return states.count("CREATED") * self._workers_per_group

    def close(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())


def gone_nodes(nodes: Iterable[str]) -> list[str]:
    """Return the ids of those nodes that are dead or draining.

    Ray lists a node as alive for some 15 seconds after it has died. A task that is sent there waits for that verdict.
    """
    ping = ray.remote(num_cpus=0, max_retries=3)(lambda: None)
    answers = {}
    for node in nodes:
        on_node = NodeAffinitySchedulingStrategy(node, soft=False)
        answers[node] = ping.options(scheduling_strategy=on_node).remote()
    gone = []
    for node, answer in answers.items():
        try:
            ray.get(answer)
        except (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
            gone.append(node)
        except ray.exceptions.RayError:
            continue  # the node is there, and cannot run a task
    return gone
