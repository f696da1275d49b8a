"""Reserving room for workers, and finding out which of their nodes are gone."""

from collections.abc import Iterable
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysft.cluster.capacity import Resources


class Reservation:
    """Placement groups, each with room for `together` workers.

    One that waits makes the autoscaler start a node. One that is placed keeps its node up, and shows room that neither
    other work holds nor a draining node has.
    """

    def __init__(self, resources: Resources, together: int) -> None:
        self._resources = resources
        self._together = together
        self._groups: list[Any] = []

    def ask_for(self, workers: int) -> None:
        """Raise the reservation to this many workers."""
        while (len(self._groups) + 1) * self._together <= workers:
            self._groups.append(placement_group([self._resources] * self._together))

    def room(self) -> int:
        """The number of workers that have room now."""
        states = [placement_group_table(group).get("state") for group in self._groups]
        return states.count("CREATED") * self._together

    def close(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())


def gone_nodes(nodes: Iterable[str]) -> list[str]:
    """Those of these nodes that are dead or draining.

    Ray lists a node as alive for some 15 seconds after it has died. A task that is sent there waits for that verdict.
    """
    ping = ray.remote(num_cpus=0, max_retries=3)(lambda: None)
    answers = {}
    for node in nodes:
        answers[node] = ping.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
    gone = []
    for node, answer in answers.items():
        try:
            ray.get(answer)
        except (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
            gone.append(node)
        except ray.exceptions.RayError:
            continue  # the node is there, and cannot run a task
    return gone
