"""An executor calls a function on many inputs, either in this process or as Ray Data tasks, with the same results.

This module has the interface, and the executor for this process. `ray_data.py` has the other, and `choosing.py` picks
between them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from raysft.reading.splits import Split, read_splits
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.store.work import Folder, MemoryFolder

T = TypeVar("T")


class FinishedSplit(NamedTuple, Generic[T]):
    """What a function returned for one split."""

    unit: int
    """The index of the split's unit, among the units that were passed to `map_splits`."""
    split: int
    """The index of the split in that unit."""
    size: int
    """The split's share of the unit's size."""
    result: T


class Executor(Protocol):
    def map(self, function: Callable[[Any, Any], T], shared: Any, items: Sequence[Any], what: str) -> list[T]:
        """Return `function(shared, item)` for each item, in order. A long wait is announced as "Waiting for `what`"."""

    def map_splits(
        self, function: Callable[[Any, Unit, Split], T], shared: Any, units: Sequence[Unit], recipe: Recipe
    ) -> Iterator[FinishedSplit[T]]:
        """Read the units, and call `function(shared, unit, split)` for each split. Results come in any order."""

    def scratch(self) -> Folder:
        """Return a new folder in memory, which every function that this executor runs can reach."""


class InProcess:
    """This executor makes the calls in this process, one after another."""

    def map(self, function: Callable[[Any, Any], T], shared: Any, items: Sequence[Any], what: str) -> list[T]:
        return [function(shared, item) for item in items]

    def map_splits(
        self, function: Callable[[Any, Unit, Split], T], shared: Any, units: Sequence[Unit], recipe: Recipe
    ) -> Iterator[FinishedSplit[T]]:
        for unit_index, unit in enumerate(units):
            for split in read_splits(unit, recipe):
                yield FinishedSplit(unit_index, split.index, split.size, function(shared, unit, split))

    def scratch(self) -> Folder:
        return MemoryFolder()
