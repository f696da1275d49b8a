"""Operations on ragged arrays, which every stage uses to work on a whole batch at once.

A ragged array holds lists of unequal sizes end to end, with a second array of their sizes. The lists `[a, b]`, `[]`
and `[c, d, e]` are the items `[a, b, c, d, e]` with the sizes `[2, 0, 3]`. The examples below use these sizes.
"""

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
    """Return where each list begins: `[0, 2, 2]`."""
    return np.cumsum(sizes, dtype=np.int64) - sizes


def bounds_of(sizes: NDArray) -> Indices:
    """Return where each list begins, and then where the last one ends: `[0, 2, 2, 5]`."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def owners_of(sizes: NDArray) -> Indices:
    """Return the number of each item's list: `[0, 0, 2, 2, 2]`."""
    return np.repeat(np.arange(len(sizes)), sizes)


def items_of(sizes: NDArray, chosen: NDArray) -> Indices:
    """Return the indices of the items of the chosen lists. Choosing `[2, 0]` gives `[2, 3, 4, 0, 1]`."""
    return spread(starts_of(sizes)[chosen], sizes[chosen])


def spread(starts: NDArray, sizes: NDArray) -> Indices:
    """Return `range(start, start + size)` for each list. The starts `[10, 20, 30]` give `[10, 11, 30, 31, 32]`."""
    numbers = np.repeat(starts - starts_of(sizes), sizes)
    numbers += np.arange(len(numbers))
    return numbers


def sums_of(values: NDArray, sizes: NDArray) -> Indices:
    """Return the sum of each list of whole numbers or flags."""
    return np.diff(bounds_of(values)[bounds_of(sizes)])


def sizes_of(opens_list: Flags) -> Indices:
    """Return the sizes of the lists, given a flag for each item that is the first of its list."""
    return np.diff(np.flatnonzero(np.append(opens_list, True)))


def changes_in(numbers: NDArray) -> Flags:
    """Flag the first number, and each that differs from the one before it. No number may be -1."""
    return np.diff(numbers, prepend=-1) != 0


def repeated(tables: Sequence[NDArray], chosen: NDArray) -> tuple[NDArray, Indices]:
    """Return the rows of the chosen tables end to end, and how many each has. A table may be chosen many times."""
    sizes = lengths_of(tables)
    rows = np.concatenate(tables, dtype=tables[0].dtype)
    return rows.take(items_of(sizes, chosen)), sizes[chosen]


def slices_of(values: NDArray, starts: Indices, lengths: Indices) -> NDArray:
    """Return these slices end to end. Arrow copies each slice whole, where numpy needs an index for each item."""
    views = pa.LargeListViewArray.from_arrays(in_arrow(starts), in_arrow(lengths), in_arrow(values))
    return np.from_dlpack(views.flatten())


def lengths_of(values: Sequence[Sized] | Objects) -> Indices:
    return np.fromiter(map(len, values), np.int64, len(values))


def flags_of(values: Iterable[Any]) -> Flags:
    """Return whether each value is true."""
    return np.frombuffer(bytearray(map(truth, values)), np.bool_)


def objects(values: Iterable[Any]) -> Objects:
    """Return an array with one item for each value, even where the values are lists."""
    return np.fromiter(values, np.object_)


def empty(size: int, kind: DTypeLike) -> NDArray:
    """Return an uninitialized array in Arrow's memory pool, which uses memory again with no page faults."""
    return np.frombuffer(pa.allocate_buffer(np.dtype(kind).itemsize * size), kind)


def in_arrow(values: ArrayLike, kind: DTypeLike | None = None) -> pa.Array:
    """Return numbers as an Arrow array in numpy's memory. `pyarrow.array` would import pandas, which takes a second."""
    array = np.ascontiguousarray(values, kind)
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, pa.py_buffer(array)])


def interleaved(is_first: Flags, first: list[Value], second: list[Value]) -> list[Value]:
    """Merge two lists: for each flag, take the next of `first` if it is set, and else the next of `second`."""
    if not first or not second:
        return first or second
    from_first = iter(first)
    from_second = iter(second)
    return [next(from_first if flag else from_second) for flag in is_first.tolist()]
