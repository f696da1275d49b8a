"""The user's own Ray Dataset as splits. They depend on its rows alone, not on how those lie in blocks."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import ray

from raysft.cluster.private import replaced
from raysft.errors import Reject
from raysft.preparing.inputs.given_rows import grouping_in, is_placed, placed_excerpts, with_json
from raysft.reading.arrow_rows import batch_rows
from raysft.reading.containers.lines import cut_rows
from raysft.reading.excerpts import HEAD_ROWS, Excerpt, outline
from raysft.reading.gathering.kinds import Grouping
from raysft.reading.gathering.scored_rows import Gather
from raysft.reading.splits import Split, gathered_splits, make_split
from raysft.reading.units import Unit
from raysft.recipe.reading import Limits, ReadOptions
from raysft.recipe.source import Source

_SCHEMA = pa.schema({"json": pa.large_binary(), "row": pa.large_binary()})
"""A row or its Reject, pickled. Its JSON is not parsed: it sizes and names the splits, whatever types a block has."""

BlockRange = tuple[ray.ObjectRef, int, int]
"""A block, and a range of its rows."""


def dataset_units(dataset: Any, source: Source, recipe: ReadOptions, gather: Gather | None = None) -> list[Unit]:
    """Run a Dataset once, in order. Gives a unit for each split, which lies in the object store."""
    rows = dataset.map_batches(_as_rows, batch_format="pyarrow", batch_size=None, fn_args=[recipe.limits])
    with replaced(rows.context.execution_options, "preserve_order", True):
        blocks = rows.to_arrow_refs()
    plans = list(_plan(blocks, [_sizes.remote(block) for block in blocks], recipe.split_bytes))
    if not plans:
        return []
    head = ray.get(_head.remote(plans[0][0], recipe.limits))
    if any(map(is_placed, orjson.loads(head))):
        splits = [(_placed_split.remote(source, index, own, size), size) for index, (own, _, size) in enumerate(plans)]
    else:
        splits = [(_split.remote(source.name, index, *plan, head), plan[2]) for index, plan in enumerate(plans)]
    # Tasks must not get the user's Datasets with the recipe.
    options = ReadOptions.model_construct(**{key: getattr(recipe, key) for key in ReadOptions.model_fields})
    grouping = ray.get(_grouping.remote(splits[0][0], source, options))
    if grouping or (gather and len(splits) > 1):
        splits = _paired(_gathered.remote(splits, source, options, grouping, gather))
    return [Unit(source, (), size, kind="dataset", fetch=partial(_get, split)) for split, size in splits]


def _get(split: ray.ObjectRef) -> Any:
    return ray.get(split)


def _with_sizes(splits: Iterable[Split]) -> Iterator[Split | int]:
    """What a task yields: each split, then its size, which the driver can fetch alone."""
    for split in splits:
        yield split
        yield split.size


def _paired(yielded: Iterable[ray.ObjectRef]) -> list[tuple[ray.ObjectRef, int]]:
    """Each split of `_with_sizes`, still in the object store, and its size."""
    made = list(yielded)
    return list(zip(made[::2], ray.get(made[1::2]), strict=True))


def _as_rows(table: pa.Table, limits: Limits) -> pa.Table:
    rows = [with_json(row) for batch in table.to_batches() for row in batch_rows(batch, limits)]
    return pa.Table.from_arrays([[data for data, _ in rows], [pickle.dumps(row) for _, row in rows]], schema=_SCHEMA)


@ray.remote
def _sizes(block: pa.Table) -> np.ndarray:
    return pc.binary_length(block["json"]).to_numpy() + 1 if len(block) else np.zeros(0, np.int64)


def _plan(
    blocks: Sequence[ray.ObjectRef], sizes: Sequence[ray.ObjectRef], size: int
) -> Iterator[tuple[list[BlockRange], int, int]]:
    """The rows, the first record's number and the bytes of each split. It ends with the row that takes it to `size`."""
    held: list[BlockRange] = []
    first, rows, held_bytes = 1, 0, 0
    for block, own in zip(blocks, sizes, strict=True):
        offsets = np.concatenate([[0], np.cumsum(ray.get(own))])
        start, count = 0, len(offsets) - 1
        while start < count:
            end = min(count, int(np.searchsorted(offsets, offsets[start] + size - held_bytes)))
            held.append((block, start, end))
            rows, held_bytes, start = rows + end - start, held_bytes + int(offsets[end] - offsets[start]), end
            if held_bytes >= size:
                yield held, first, held_bytes
                held, first, rows, held_bytes = [], first + rows, 0, 0
    if held:
        yield held, first, held_bytes


def _rows(ranges: Sequence[BlockRange]) -> Iterator[tuple[bytes | Reject, Any]]:
    """Each row's JSON, or its Reject in place of that, and the row."""
    for block, start, end in ranges:
        table = ray.get(block).slice(start, end - start)
        for data, row in zip(table["json"].to_pylist(), map(pickle.loads, table["row"].to_pylist()), strict=True):
            yield row if isinstance(row, Reject) else data, row


def _with_rows(excerpt: Excerpt, rows: Sequence[Any], first: int) -> Excerpt:
    """The excerpt with its rows in place of their JSON. `rows` count from the line `first`."""
    if excerpt.kind != "lines":
        return excerpt
    start = excerpt.first_line - first
    return replace(excerpt, data=b"", pickled=pickle.dumps(rows[start : start + excerpt.data.count(b"\n") + 1]))


@ray.remote
def _head(ranges: Sequence[BlockRange], limits: Limits) -> bytes:
    rows = [row for _, row in islice(_rows(ranges), HEAD_ROWS)]
    return outline(Excerpt("", "lines", b"", 1, pickled=pickle.dumps(rows)), limits)


@ray.remote
def _split(name: str, index: int, ranges: Sequence[BlockRange], first: int, size: int, head: bytes) -> Split:
    texts, rows = zip(*_rows(ranges), strict=True)
    split = make_split(index, [replace(excerpt, head=head) for excerpt in cut_rows(name, texts, size, first)], size)
    return replace(split, excerpts=tuple(_with_rows(excerpt, rows, first) for excerpt in split.excerpts))


@ray.remote
def _placed_split(source: Source, index: int, ranges: Sequence[BlockRange], size: int) -> Split:
    return make_split(index, list(placed_excerpts((row for _, row in _rows(ranges)), source, size)), size)


@ray.remote
def _grouping(first: Split, source: Source, recipe: ReadOptions) -> Grouping | None:
    return grouping_in(first.excerpts, source, recipe)


@ray.remote
def _gathered(
    splits: Sequence[tuple[ray.ObjectRef, int]],
    source: Source,
    recipe: ReadOptions,
    grouping: Grouping | None,
    gather: Gather | None,
) -> Iterator[Split | int]:
    excerpts = (
        (excerpt, number / len(splits))
        for number, (split, _) in enumerate(splits, 1)
        for excerpt in _get(split).excerpts
    )
    yield from _with_sizes(gathered_splits(excerpts, sum(size for _, size in splits), source, recipe, grouping, gather))
