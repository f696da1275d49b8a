"""Convert between numpy and Arrow arrays without copying, and take the checksum of a table's values.

pyarrow's own `array` and `to_numpy` would import pandas, which takes longer than preparing a small input does.
"""

from collections.abc import Sequence

import numpy as np
import orjson
import pyarrow as pa
import xxhash
from numpy.typing import ArrayLike, NDArray

from raysft.ragged import Flags, Indices, in_arrow


def list_array(lengths: ArrayLike, values: pa.Array) -> pa.Array:
    """Cut `values` into consecutive lists of these lengths."""
    return pa.ListArray.from_arrays(_offsets(lengths), values)


def string_array(texts: Sequence[str]) -> pa.Array:
    encoded = list(map(str.encode, texts))
    _, offsets = _offsets(list(map(len, encoded))).buffers()
    return pa.StringArray.from_buffers(len(encoded), offsets, pa.py_buffer(b"".join(encoded)))


def boolean_array(flags: Flags) -> pa.Array:
    bits = np.packbits(flags, bitorder="little")
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, pa.py_buffer(bits)])


def _offsets(lengths: ArrayLike) -> pa.Array:
    return in_arrow(np.append(0, np.cumsum(lengths)), np.int32)


def as_numpy(numbers: pa.Array) -> NDArray:
    """Return a read-only view of an array of numbers."""
    return np.from_dlpack(numbers)


def one_array(column: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array. `combine_chunks` would copy even a single chunk."""
    if column.num_chunks == 1:
        return column.chunk(0)
    return column.combine_chunks()


def list_lengths(lists: pa.Array) -> Indices:
    return np.diff(as_numpy(lists.offsets)).astype(np.int64)


def content_checksum(table: pa.Table) -> str:
    """Return the checksum of the table's values. Unlike a Parquet file's, it is the same in any version of pyarrow."""
    hasher = xxhash.xxh3_128()

    def add(array: pa.Array) -> None:
        is_numeric = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
        if pa.types.is_struct(array.type):
            for child in array.flatten():
                add(child)
        elif pa.types.is_list(array.type) and not array.null_count:
            hasher.update(np.diff(as_numpy(array.offsets)).data)
            add(array.flatten())
        elif is_numeric and not array.null_count:
            hasher.update(as_numpy(array).data)
        else:
            hasher.update(orjson.dumps(array.to_pylist()))

    for column in table.columns:
        if column.num_chunks == 1:
            add(column.chunk(0))
        else:
            add(column.combine_chunks())
    return hasher.hexdigest()
