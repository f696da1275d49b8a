"""Arrow arrays over numpy's memory. `pyarrow.array` would import pandas, which takes longer than a small input does."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike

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
