"""Lists of unequal lengths that lie end to end in one array, and the few moves that every stage makes on them."""

from collections.abc import Iterable, Sequence, Sized
from operator import truth
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike, NDArray

Value = TypeVar("Value")

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
Objects = NDArray[np.object_]


def starts_of(sizes: NDArray) -> Indices:
    """Where each list begins, if lists of these sizes lie end to end."""
    return np.cumsum(sizes, dtype=np.int64) - sizes


def bounds_of(sizes: NDArray) -> Indices:
    """Where each list begins, and then where the last one ends."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def owners_of(sizes: NDArray) -> Indices:
    """The number of its list, for each item."""
    return np.repeat(np.arange(len(sizes)), sizes)


def spread(starts: NDArray, sizes: NDArray) -> Indices:
    """For each start, `size` numbers from it on."""
    numbers = np.repeat(starts - starts_of(sizes), sizes)
    numbers += np.arange(len(numbers))
    return numbers


def items_of(sizes: NDArray, chosen: NDArray) -> Indices:
    """The indices of the items of the chosen lists, in the order of the choice."""
    return spread(starts_of(sizes)[chosen], sizes[chosen])


def sums_of(values: NDArray, sizes: NDArray) -> Indices:
    """The sum of each list of whole numbers or flags."""
    return np.diff(bounds_of(values)[bounds_of(sizes)])


def lengths_of(values: Sequence[Sized] | Objects) -> Indices:
    return np.fromiter(map(len, values), np.int64, len(values))


def flags_of(values: Iterable[Any]) -> Flags:
    """Whether each value is true."""
    return np.frombuffer(bytearray(map(truth, values)), np.bool_)


def objects(values: Iterable[Any]) -> Objects:
    """An array with one item for each value, even where the values are lists."""
    return np.fromiter(values, np.object_)


def repeated(tables: Sequence[NDArray], chosen: NDArray) -> tuple[NDArray, Indices]:
    """The rows of each chosen table end to end, and how many each has. A table may be chosen many times."""
    sizes = lengths_of(tables)
    rows = np.concatenate(tables, dtype=tables[0].dtype)
    return rows.take(items_of(sizes, chosen)), sizes[chosen]


def slices_of(values: NDArray, starts: Indices, lengths: Indices) -> NDArray:
    """These slices of some numbers, end to end. Arrow copies each whole, where numpy needs an index for each item."""
    views = pa.LargeListViewArray.from_arrays(in_arrow(starts), in_arrow(lengths), in_arrow(values))
    return np.from_dlpack(views.flatten())


def empty(size: int, kind: DTypeLike) -> NDArray:
    """In Arrow's own memory, which it uses again with no page faults."""
    return np.frombuffer(pa.allocate_buffer(np.dtype(kind).itemsize * size), kind)


def in_arrow(values: ArrayLike, kind: DTypeLike | None = None) -> pa.Array:
    """Numbers as an Arrow array over numpy's memory. `pyarrow.array` would import pandas, which takes a second."""
    array = np.ascontiguousarray(values, kind)
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, pa.py_buffer(array)])


def interleaved(is_first: Flags, first: list[Value], second: list[Value]) -> list[Value]:
    """For each flag, the next of the `first` values if it is set, and else the next of the `second`."""
    if not first or not second:
        return first or second
    values = iter(second), iter(first)
    return [next(values[flag]) for flag in is_first.tolist()]
