"""This module makes units of the user's own Ray Dataset. Its splits depend on its rows alone, not on its blocks.

Ray first encodes every row. The driver then plans the splits from the rows' sizes, and a task builds each split, which
stays in the object store.
"""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import ray

from raysft.cluster.private import replaced
from raysft.errors import Reject
from raysft.preparing.inputs.memory_rows import confirmed_grouping
from raysft.preparing.inputs.placed_rows import is_placed, placed_excerpts
from raysft.preparing.inputs.row_json import encode_row
from raysft.reading.arrow_rows import batch_rows
from raysft.reading.containers.rows import cut_rows
from raysft.reading.excerpts import Cut, Excerpt, outline_head
from raysft.reading.gathering.kinds import Grouping
from raysft.reading.gathering.scored_rows import PromptKeys
from raysft.reading.splits import Split, build_splits, make_split
from raysft.reading.units import Unit
from raysft.recipe.reading import Limits, ReadOptions
from raysft.recipe.source import Source

_SCHEMA = pa.schema({"json": pa.large_binary(), "row": pa.large_binary()})
"""`row` is a pickled row or Reject. `json` is never parsed: it sizes and names the splits, whatever a block's types."""


class _BlockRange(NamedTuple):
    block: ray.ObjectRef
    start: int
    end: int


class _SplitPlan(NamedTuple):
    ranges: list[_BlockRange]
    first_line: int
    """This is the number of the split's first row in the Dataset, counted from 1."""
    size: int


class _RemoteSplit(NamedTuple):
    """This is a split in the object store, and its size, which is all that the driver needs of it."""

    ref: ray.ObjectRef
    size: int


def dataset_units(
    dataset: Any, source: Source, recipe: ReadOptions, prompt_keys: PromptKeys | None = None
) -> list[Unit]:
    """Run a Dataset once, in order, and return a unit for each of its splits."""
    encoded = dataset.map_batches(_encode_block, batch_format="pyarrow", batch_size=None, fn_args=[recipe.limits])
    with replaced(encoded.context.execution_options, "preserve_order", True):
        blocks = encoded.to_arrow_refs()
    plans = list(_plan_splits(blocks, recipe.split_bytes))
    if not plans:
        return []

    head = ray.get(_outline_head.remote(plans[0]))
    has_placed_rows = any(is_placed(row) for row in orjson.loads(head))
    # The answers to a prompt may lie in different splits, so those are cut anew.
    is_cut_anew = prompt_keys is not None and len(plans) > 1
    splits = []
    for index, plan in enumerate(plans):
        if has_placed_rows:
            ref = _build_placed_split.remote(source, index, plan)
        else:
            ref = _build_split.remote(source.name, index, plan, head, keeps_json=is_cut_anew)
        splits.append(_RemoteSplit(ref, plan.size))

    # Tasks must not get the user's Datasets with the recipe.
    options = ReadOptions.model_construct(**{key: getattr(recipe, key) for key in ReadOptions.model_fields})
    grouping = ray.get(_find_grouping.remote(splits[0].ref, source, options))
    if grouping or is_cut_anew:
        refs = list(_gather_splits.remote(splits, source, options, grouping, prompt_keys))
        splits = [_RemoteSplit(ref, size) for ref, size in zip(refs[::2], ray.get(refs[1::2]), strict=True)]
    return [Unit(source, (), split.size, kind="dataset", fetch=partial(_fetch, split.ref)) for split in splits]


def _fetch(ref: ray.ObjectRef) -> Any:
    return ray.get(ref)


def _encode_block(table: pa.Table, limits: Limits) -> pa.Table:
    encoded = [encode_row(row) for batch in table.to_batches() for row in batch_rows(batch, limits)]
    json_column = [data for data, _ in encoded]
    row_column = [pickle.dumps(row) for _, row in encoded]
    return pa.Table.from_arrays([json_column, row_column], schema=_SCHEMA)


@ray.remote
def _measure_rows(block: pa.Table) -> np.ndarray:
    """Return the size of each row as a line of JSONL."""
    if len(block) == 0:
        return np.zeros(0, np.int64)
    return pc.binary_length(block["json"]).to_numpy() + 1


def _plan_splits(blocks: Sequence[ray.ObjectRef], split_bytes: int) -> Iterator[_SplitPlan]:
    """Yield the plan of each split, which ends with the row that takes it to `split_bytes`."""
    size_refs = [_measure_rows.remote(block) for block in blocks]
    ranges: list[_BlockRange] = []
    size = 0
    first_line = 1
    rows_planned = 0
    for block, size_ref in zip(blocks, size_refs, strict=True):
        offsets = np.concatenate([[0], np.cumsum(ray.get(size_ref))])
        block_rows = len(offsets) - 1
        start = 0
        while start < block_rows:
            end = min(block_rows, int(np.searchsorted(offsets, offsets[start] + split_bytes - size)))
            ranges.append(_BlockRange(block, start, end))
            size += int(offsets[end] - offsets[start])
            rows_planned += end - start
            start = end
            if size >= split_bytes:
                yield _SplitPlan(ranges, first_line, size)
                ranges = []
                size = 0
                first_line = rows_planned + 1
    if ranges:
        yield _SplitPlan(ranges, first_line, size)


def _read_rows(plan: _SplitPlan) -> Iterator[tuple[bytes | Reject, Any]]:
    """Yield each row's JSON, and the row. For a row that is refused, both are its Reject."""
    for block, start, end in plan.ranges:
        table = ray.get(block).slice(start, end - start)
        rows = map(pickle.loads, table["row"].to_pylist())
        for data, row in zip(table["json"].to_pylist(), rows, strict=True):
            if isinstance(row, Reject):
                yield row, row
            else:
                yield data, row


@ray.remote
def _outline_head(plan: _SplitPlan) -> bytes:
    return outline_head(row for _, row in _read_rows(plan))


@ray.remote
def _build_split(name: str, index: int, plan: _SplitPlan, head: bytes, keeps_json: bool) -> Split:
    """Return a split whose digest is that of the rows' JSON, and whose excerpts hold the rows themselves.

    Excerpts that will be cut into splits again must keep their JSON too, since it sizes and names those.
    """
    json_rows, rows = zip(*_read_rows(plan), strict=True)
    excerpts = [replace(excerpt, head=head) for excerpt in cut_rows(name, json_rows, plan.size, plan.first_line)]
    split = make_split(index, excerpts, plan.size)
    excerpts = [_with_pickled_rows(excerpt, rows, plan.first_line, keeps_json) for excerpt in excerpts]
    return replace(split, excerpts=tuple(excerpts))


def _with_pickled_rows(excerpt: Excerpt, split_rows: Sequence[Any], split_first_line: int, keeps_json: bool) -> Excerpt:
    if excerpt.kind != "lines":
        return excerpt
    start = excerpt.first_line - split_first_line
    end = start + excerpt.data.count(b"\n") + 1
    # An `enumerate` is pickled as its rows and its start, so no tuple is stored for each row.
    pickled = pickle.dumps(enumerate(split_rows[start:end], excerpt.first_line))
    return replace(excerpt, data=excerpt.data if keeps_json else b"", pickled=pickled)


@ray.remote
def _build_placed_split(source: Source, index: int, plan: _SplitPlan) -> Split:
    rows = (row for _, row in _read_rows(plan))
    return make_split(index, list(placed_excerpts(rows, source, plan.size)), plan.size)


@ray.remote
def _find_grouping(first_split: Split, source: Source, recipe: ReadOptions) -> Grouping | None:
    return confirmed_grouping(first_split.excerpts, source, recipe)


@ray.remote
def _gather_splits(
    splits: Sequence[_RemoteSplit],
    source: Source,
    recipe: ReadOptions,
    grouping: Grouping | None,
    prompt_keys: PromptKeys | None,
) -> Iterator[Split | int]:
    """Yield each new split and then its size, so that the driver can fetch the sizes alone."""

    def each_cut() -> Iterator[Cut]:
        for number, split in enumerate(splits, 1):
            for excerpt in _fetch(split.ref).excerpts:
                yield Cut(excerpt, number / len(splits))

    total_size = sum(split.size for split in splits)
    for gathered in build_splits(each_cut(), total_size, source, recipe, grouping, prompt_keys):
        yield gathered
        yield gathered.size
