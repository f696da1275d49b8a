"""This module makes units of rows that are in the driver's memory: a list, a pandas frame or a `datasets.Dataset`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from raysft.errors import Reject
from raysft.preparing.inputs.placed_rows import is_placed, placed_excerpts
from raysft.preparing.inputs.row_json import encode_row
from raysft.reading.containers.class_names import class_namer
from raysft.reading.containers.rows import cut_rows
from raysft.reading.excerpts import Cut, Excerpt, first_rows, outline_head
from raysft.reading.gathering.choosing import choose_grouping
from raysft.reading.gathering.kinds import Grouping
from raysft.reading.gathering.scored_rows import PromptKeys
from raysft.reading.splits import Split, build_splits
from raysft.reading.units import Unit
from raysft.recipe.reading import ReadOptions
from raysft.recipe.source import Source


def memory_units(
    dataset: Any, source: Source, recipe: ReadOptions, prompt_keys: PromptKeys | None = None
) -> list[Unit]:
    """Return a unit for each split of the rows. This needs no Ray."""
    excerpts = _cut_into_excerpts(_iterate_rows(dataset), source, recipe)
    if not excerpts:
        return []
    cuts = [Cut(excerpt, number / len(excerpts)) for number, excerpt in enumerate(excerpts, 1)]
    total_size = _count_bytes(excerpts)
    # These rows have no file to measure progress by, so a split's size is that of its own JSON.
    splits = [
        replace(split, size=_count_bytes(split.excerpts)) for split in build_splits(cuts, total_size, source, recipe)
    ]
    grouping = confirmed_grouping(excerpts, source, recipe)
    if grouping or (prompt_keys and len(splits) > 1):
        splits = list(build_splits(cuts, total_size, source, recipe, grouping, prompt_keys))
    return [Unit(source, (), split.size, kind="dataset", fetch=partial(_identity, split)) for split in splits]


def confirmed_grouping(excerpts: Iterable[Excerpt], source: Source, recipe: ReadOptions) -> Grouping | None:
    """Return the grouping of rows from Python. They have no other files in which a key could be seen to repeat."""
    grouping = choose_grouping(excerpts, source, recipe)
    if grouping is None or grouping.needs_repeat:
        return None
    return grouping


def _iterate_rows(dataset: Any) -> Iterator[Any]:
    is_pandas_frame = hasattr(dataset, "iloc")
    rows = iter(dataset.to_dict("records") if is_pandas_frame else dataset)
    if hasattr(dataset, "features") and dataset.features:
        name_classes = class_namer(dataset.features.arrow_schema)
        if name_classes:
            return map(name_classes, rows)
    return rows


def _cut_into_excerpts(rows: Iterator[Any], source: Source, recipe: ReadOptions) -> list[Excerpt]:
    peeked = list(islice(rows, 1))
    if not peeked:
        return []
    rows = chain(peeked, rows)
    if is_placed(peeked[0]):
        return list(placed_excerpts(rows, source, recipe.split_bytes))
    json_rows = (row if isinstance(row, Reject) else data for data, row in map(encode_row, rows))
    excerpts = list(cut_rows(source.name, json_rows, recipe.split_bytes))
    first_with_rows = next((excerpt for excerpt in excerpts if excerpt.kind != "refusal"), excerpts[0])
    head = outline_head(first_rows([first_with_rows], recipe.limits))
    return [replace(excerpt, head=head) for excerpt in excerpts]


def _count_bytes(excerpts: Iterable[Excerpt]) -> int:
    return sum(len(excerpt.data) for excerpt in excerpts)


def _identity(split: Split) -> Split:
    return split
