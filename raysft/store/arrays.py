"""Arrow arrays over numpy's memory. `pyarrow.array` would import pandas, which takes longer than a small input does."""

from collections.abc import Sequence

import numpy as np
import orjson
import pyarrow as pa
import xxhash
from numpy.typing import ArrayLike, NDArray

from raysft.ragged import Flags, Indices, in_arrow


def lists(lengths: ArrayLike, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(_offsets(lengths), values)


def strings(texts: Sequence[str]) -> pa.Array:
    data = list(map(str.encode, texts))
    return pa.StringArray.from_buffers(
        len(data), _offsets(list(map(len, data))).buffers()[1], pa.py_buffer(b"".join(data))
    )


def booleans(flags: Flags) -> pa.Array:
    bits = np.packbits(flags, bitorder="little")
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, pa.py_buffer(bits)])


def _offsets(lengths: ArrayLike) -> pa.Array:
    return in_arrow(np.append(0, np.cumsum(lengths)), np.int32)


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
