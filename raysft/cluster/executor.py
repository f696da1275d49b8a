"""Where a run's functions execute: in this process, or as Ray Data tasks. Both give the same results."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from raysft.reading.splits import Split, read_splits
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.store.work import Folder, MemoryFolder

Result = TypeVar("Result")

SMALL_BYTES = 64_000_000
"""Up to this much input is done in this process, which is over before Ray would have paid for its start."""
_SPLITS_PER_CPU = 16
"""A split is a second or two of work, and a node takes minutes to boot."""


class Done(NamedTuple, Generic[Result]):
    """A function's result for one split."""

    unit: int
    """The index of the split's unit among those that were given."""
    split: int
    """The split's place in that unit."""
    size: int
    result: Result


class Executor(Protocol):
    def map(self, function: Callable[[Any, Any], Result], shared: Any, items: Sequence[Any], what: str) -> list[Result]:
        """`function(shared, item)` for each item. `what` names the result, should it take long."""

    def map_splits(
        self, function: Callable[[Any, Unit, Split], Result], shared: Any, units: Sequence[Unit], recipe: Recipe
    ) -> Iterator[Done[Result]]:
        """Read the units, and call `function(shared, unit, split)` for each split. Results come in any order."""

    def scratch(self) -> Folder:
        """A new folder in memory, which all that this executor runs can reach."""


class InProcess:
    def map(self, function: Callable[[Any, Any], Result], shared: Any, items: Sequence[Any], what: str) -> list[Result]:
        return [function(shared, item) for item in items]

    def map_splits(
        self, function: Callable[[Any, Unit, Split], Result], shared: Any, units: Sequence[Unit], recipe: Recipe
    ) -> Iterator[Done[Result]]:
        for at, unit in enumerate(units):
            for split in read_splits(unit, recipe):
                yield Done(at, split.index, split.size, function(shared, unit, split))

    def scratch(self) -> Folder:
        return MemoryFolder()


class Executors:
    """Picks the executor for some work. Ray is joined or started only once work needs it, until the stack closes.

    Small work stays in this process, unless a cluster is named or running. With `prefer_here`, only the recipe's own
    `address` names one. `writable` is a folder that every node must be able to write.
    """

    def __init__(
        self, stack: ExitStack, recipe: Recipe, writable: str | None = None, prefer_here: bool = False
    ) -> None:
        self._stack, self._recipe, self._writable = stack, recipe, writable
        running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._asked = bool(recipe.address or (not prefer_here and (running or os.environ.get("RAY_ADDRESS"))))
        self._on_ray: Executor | None = None

    def for_work(self, units: Sequence[Unit], other_bytes: int = 0) -> Executor:
        size = other_bytes + sum(unit.unpacked_size for unit in units)
        return self.on_ray(units) if self._on_ray or self._asked or size > SMALL_BYTES else InProcess()

    def on_ray(self, units: Sequence[Unit]) -> Executor:
        """The first call asks for the nodes that these units can use, and checks that they can do the work."""
        from raysft.cluster.checks import check_resources, check_visible
        from raysft.cluster.connecting import connect
        from raysft.cluster.ray_data import OnRay
        from raysft.cluster.scaling import more_nodes

        if self._on_ray is None:
            self._stack.enter_context(connect(self._recipe.address))
            splits = sum(max(1, unit.size // self._recipe.split_bytes) for unit in units)
            can_grow = self._stack.enter_context(more_nodes(1 + splits // _SPLITS_PER_CPU))
            check_resources([{"CPU": 1}], "preparing")
            check_visible(list({file.location: None for unit in units for file in unit.files}), self._writable)
            self._on_ray = OnRay(can_grow)
        return self._on_ray
