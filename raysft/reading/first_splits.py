"""This module reads the start of a source, for every check that looks at its first records before the run begins."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from raysft.reading.excerpts import Cut
from raysft.reading.splits import Split, build_splits, read_splits
from raysft.reading.units import Unit
from raysft.recipe.reading import ReadOptions
from raysft.recipe.source import Source


class FirstSplit(NamedTuple):
    source: Source
    split: Split


def read_first_split(unit: Unit, recipe: ReadOptions, size: int | None = None) -> Split | None:
    """Return a unit's first split, or None if it has no rows. With `size`, the split has about that many bytes.

    Rows are gathered into records only within that split, so that the rest of the unit is not read.
    """
    if size is not None:
        recipe = recipe.model_copy(update={"split_bytes": size})
        if unit.is_byte_range:
            unit = replace(unit, end=min(unit.end, size))
    split = next(read_splits(replace(unit, grouping=None, prompt_keys=None), recipe), None)
    if split is None or unit.grouping is None:
        return split
    cuts = [Cut(excerpt, progress=0.0) for excerpt in split.excerpts]
    return next(build_splits(cuts, split.size, unit.source, recipe, unit.grouping), None)


def read_first_splits(units: Sequence[Unit], recipe: ReadOptions, size: int | None = None) -> Iterator[FirstSplit]:
    """Yield the first split of each source that has rows, starting with the last source."""
    first_units = {unit.source.name: unit for unit in reversed(units)}
    for unit in first_units.values():
        split = read_first_split(unit, recipe, size)
        if split is not None:
            yield FirstSplit(unit.source, split)
