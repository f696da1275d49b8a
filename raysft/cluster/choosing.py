"""This module decides whether some work stays in this process or goes to Ray."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from raysft.cluster.executor import Executor, InProcess
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe

SMALL_BYTES = 64_000_000
"""Up to this much input is processed in this process. Such work is over before Ray would have paid for its start."""
_SPLITS_PER_CPU = 16
"""One more CPU is asked for with every so many splits. A split takes a second or two, and a node minutes to boot."""


class Executors:
    """This picks the executor for each piece of a run's work.

    Small work stays in this process, unless a cluster is named or Ray is running. With `prefer_here`, only the recipe's
    `address` counts as that. Ray is joined or started when work first needs it, and is kept until `stack` closes.
    `writable` is a folder in which every node must be able to write.
    """

    def __init__(
        self, stack: ExitStack, recipe: Recipe, writable: str | None = None, prefer_here: bool = False
    ) -> None:
        self._stack = stack
        self._recipe = recipe
        self._writable = writable
        self._ray_executor: Executor | None = None

        is_running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        has_cluster = is_running or bool(os.environ.get("RAY_ADDRESS"))
        self._always_use_ray = bool(recipe.address) or (has_cluster and not prefer_here)

    def for_work(self, units: Sequence[Unit], other_bytes: int = 0) -> Executor:
        """Return the executor for reading these units, and `other_bytes` of anything else."""
        size = other_bytes + sum(unit.unpacked_size for unit in units)
        if self._ray_executor or self._always_use_ray or size > SMALL_BYTES:
            return self.on_ray(units)
        return InProcess()

    def on_ray(self, units: Sequence[Unit]) -> Executor:
        """Return the Ray executor. The first call asks for the nodes that these units can use, and checks them."""
        from raysft.cluster.checks import check_resources, check_visible
        from raysft.cluster.connecting import connect
        from raysft.cluster.ray_data import OnRay
        from raysft.cluster.scaling import more_nodes

        if self._ray_executor is None:
            self._stack.enter_context(connect(self._recipe.address))
            split_count = sum(max(1, unit.size // self._recipe.split_bytes) for unit in units)
            can_grow = self._stack.enter_context(more_nodes(1 + split_count // _SPLITS_PER_CPU))
            check_resources([{"CPU": 1}], "preparing")
            locations = dict.fromkeys(file.location for unit in units for file in unit.files)
            check_visible(list(locations), self._writable)
            self._ray_executor = OnRay(can_grow)
        return self._ray_executor
