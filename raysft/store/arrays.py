"""Arrow arrays over numpy's memory. `pyarrow.array` would import pandas, which takes longer than a small input does."""

from collections.abc import Sequence

import numpy as np
import orjson
import pyarrow as pa
import xxhash
from numpy.typing import ArrayLike, DTypeLike, NDArray

from raysft.ragged import Indices
from raysft.types import Ids


def numbers(values: ArrayLike, kind: DTypeLike | None = None) -> pa.Array:
    array = np.ascontiguousarray(values, kind)
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, pa.py_buffer(array)])


def end_to_end(arrays: Sequence[Ids]) -> pa.Array:
    """In Arrow's own memory, which it uses again with no page faults."""
    ids = np.frombuffer(pa.allocate_buffer(4 * sum(map(len, arrays))), np.int32)
    return numbers(np.concatenate(arrays, out=ids))


def lists(lengths: ArrayLike, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(_offsets(lengths), values)


def strings(texts: Sequence[str]) -> pa.Array:
    data = list(map(str.encode, texts))
    return pa.StringArray.from_buffers(
        len(data), _offsets(list(map(len, data))).buffers()[1], pa.py_buffer(b"".join(data))
    )


def _offsets(lengths: ArrayLike) -> pa.Array:
    return numbers(np.append(0, np.cumsum(lengths)), np.int32)


def values_of(array: pa.Array) -> NDArray:
    """A view of an array of numbers. `to_numpy` would import pandas."""
    return np.from_dlpack(array)


def sizes_of(lists: pa.Array) -> Indices:
    return np.diff(values_of(lists.offsets)).astype(np.int64)


def content_checksum(table: pa.Table) -> str:
    """Of the values alone. It does not depend on the version of pyarrow, as a file's bytes do."""
    state = xxhash.xxh3_128()

    def add(array: pa.Array) -> None:
        kind = array.type
        if pa.types.is_struct(kind):
            for child in array.flatten():
                add(child)
        elif pa.types.is_list(kind) and not array.null_count:
            state.update(np.diff(np.from_dlpack(array.offsets)).data)
            add(array.flatten())
        elif (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not array.null_count:
            state.update(np.from_dlpack(array).data)
        else:
            state.update(orjson.dumps(array.to_pylist()))

    for column in table.columns:
        add(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    return state.hexdigest()
