"""The user's own Ray Dataset as splits. They depend on its rows alone, not on how those lie in blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import ray

from raysft.errors import Reject
from raysft.reading.columns import batch_rows
from raysft.reading.forest import cut_forest, is_flat_table
from raysft.reading.keys import Keys
from raysft.reading.lines import cut_rows
from raysft.reading.pieces import HEAD_ROWS, Piece, outline
from raysft.reading.splits import Split, make_split, splits_of
from raysft.recipe.reading import Limits, ReadOptions, Source

_SCHEMA = pa.schema({"json": pa.large_binary(), "reason": pa.string()})
"""A record as JSON; or, beside a reason, the detail of its refusal."""

Stretch = tuple[ray.ObjectRef, int, int]
"""A block, and a range of its rows."""


def dataset_splits(source: Source, recipe: ReadOptions) -> list[tuple[ray.ObjectRef, int]]:
    """Run the source's Dataset once, in order. Gives each Split, in the object store, with its size."""
    dataset = ray.data.Dataset.copy(source.dataset, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    as_json = dataset.map_batches(_as_json, batch_format="pyarrow", batch_size=None, fn_args=[recipe.limits])
    blocks = as_json.to_arrow_refs()
    plans = list(_plan(blocks, [_sizes.remote(block) for block in blocks], recipe.split_bytes))
    if not plans:
        return []
    options = recipe.for_source(source)
    head = ray.get(_head.remote(plans[0][0], recipe.limits))
    keys = Keys(options.field_names)
    if options.format == "openassistant-table" or (
        options.format in (None, "openassistant") and is_flat_table(head, keys)
    ):
        stretches = [stretch for own, _, _ in plans for stretch in own]
        made = list(_forest.remote(source.name, stretches, sum(size for _, _, size in plans), keys, recipe))
        return list(zip(made[::2], ray.get(made[1::2]), strict=True))
    return [(_split.remote(source.name, index, *plan, head), plan[2]) for index, plan in enumerate(plans)]


def _as_json(table: pa.Table, limits: Limits) -> pa.Table:
    rows = [_dumped(row) for batch in table.to_batches() for row in batch_rows(batch, limits)]
    return pa.Table.from_arrays([[data for data, _ in rows], [reason for _, reason in rows]], schema=_SCHEMA)


def _dumped(row: dict[str, Any] | Reject) -> tuple[bytes, str | None]:
    if isinstance(row, Reject):
        return row.detail.encode(), row.reason
    try:
        return orjson.dumps(row, default=_plain, option=orjson.OPT_NON_STR_KEYS), None
    except orjson.JSONEncodeError as error:
        return f"a value is not JSON: {error}.".encode(), "invalid_row"


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else [{"type": "binary"}]


@ray.remote
def _sizes(block: pa.Table) -> np.ndarray:
    return pc.binary_length(block["json"]).to_numpy() + 1 if len(block) else np.zeros(0, np.int64)


def _plan(
    blocks: Sequence[ray.ObjectRef], sizes: Sequence[ray.ObjectRef], size: int
) -> Iterator[tuple[list[Stretch], int, int]]:
    """The rows, the first record's number and the bytes of each split. It ends with the row that takes it to `size`."""
    held: list[Stretch] = []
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


def _rows(stretches: Sequence[Stretch]) -> Iterator[bytes | Reject]:
    for block, start, end in stretches:
        table = ray.get(block).slice(start, end - start)
        for data, reason in zip(table["json"].to_pylist(), table["reason"].to_pylist(), strict=True):
            yield data if reason is None else Reject(reason, data.decode())


@ray.remote
def _head(stretches: Sequence[Stretch], limits: Limits) -> bytes:
    rows = [row for row, _ in zip(_rows(stretches), range(HEAD_ROWS), strict=False) if isinstance(row, bytes)]
    return outline(Piece("", "lines", b"\n".join(rows), 1), limits)


@ray.remote
def _split(name: str, index: int, stretches: Sequence[Stretch], first: int, size: int, head: bytes) -> Split:
    return make_split(
        index, [replace(piece, head=head) for piece in cut_rows(name, _rows(stretches), size, first)], size
    )


@ray.remote
def _forest(
    name: str, stretches: Sequence[Stretch], total: int, keys: Keys, recipe: ReadOptions
) -> Iterator[Split | int]:
    """Each split, then its size, which the driver can fetch alone."""
    size = recipe.split_bytes
    for split in splits_of(cut_forest(cut_rows(name, _rows(stretches), size), keys, size, recipe.limits), total, size):
        yield split
        yield split.size
