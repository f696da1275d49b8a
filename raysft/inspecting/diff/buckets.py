"""Keep rows in temporary files, so that memory does not grow with the number of records."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from raysft.curation.words import HashArray
from raysft.ragged import bounds_of

_BUCKET_ROWS = 100_000


class Buckets:
    """Each row goes to a file by its key, so those with equal keys are read together."""

    def __init__(self, folder: str, row_type: np.dtype, most_rows: int) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._row_type = row_type
        self._count = 1 + most_rows // _BUCKET_ROWS
        self._held: list[tuple[NDArray, HashArray]] = []

    def add(self, rows: NDArray, keys: HashArray) -> None:
        self._held.append((rows, keys))
        if sum(len(rows) for rows, _ in self._held) >= _BUCKET_ROWS:
            self._write()

    def _write(self) -> None:
        if not self._held:
            return
        rows = np.concatenate([rows for rows, _ in self._held], dtype=self._row_type)
        numbers = (np.concatenate([keys for _, keys in self._held]) % np.uint64(self._count)).astype(np.int64)
        self._held = []
        rows = rows.take(np.argsort(numbers))  # indexing would copy a row field by field
        bounds = bounds_of(np.bincount(numbers, minlength=self._count))
        for number in np.flatnonzero(np.diff(bounds)):
            with open(self._folder / str(number), "ab") as file:
                file.write(rows[bounds[number] : bounds[number + 1]].data)

    def drain(self) -> Iterator[NDArray]:
        """Yield the rows of each bucket that has any, and delete its file."""
        self._write()
        for file in sorted(self._folder.iterdir()):
            rows = np.fromfile(file, self._row_type)
            file.unlink()
            yield rows
