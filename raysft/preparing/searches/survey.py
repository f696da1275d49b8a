"""Finding what the records of each source have in common, so that the searches do not mistake it for duplication.

Each public function here is one task, which the run starts once all splits are indexed.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from raysft.curation.instructions import OPENING, instructions_among
from raysft.curation.shared_text import RUN_COUNT, shared_runs
from raysft.preparing.searches.shares import Shares
from raysft.store.work import for_each, write_sealed

_MOST_SAMPLED_SPLITS = 64
"""This many of a source's splits, evenly spaced, are enough to show its instructions."""
_READ_AT_ONCE = 32


def find_instructions(shares: Shares, _: None) -> list[int]:
    """Return the hashes of the questions that are instructions in any source."""
    instructions: set[int] = set()
    for splits in _splits_by_source(shares):
        stride = math.ceil(len(splits) / _MOST_SAMPLED_SPLITS)
        openings = list(_read_tables(shares, splits[::stride], "openings", OPENING))
        instructions |= instructions_among(np.concatenate(openings))
    return sorted(instructions)


def write_shared_text(shares: Shares, file: str) -> None:
    """Write the runs of words that the records of any source share to this work file."""
    counts = shared_runs(_read_tables(shares, splits, "runs", RUN_COUNT) for splits in _splits_by_source(shares))
    write_sealed(shares.job.folder, file, counts.tobytes())


def _splits_by_source(shares: Shares) -> list[list[int]]:
    by_source: dict[str, list[int]] = {}
    for index, split in enumerate(shares.splits):
        by_source.setdefault(split.source, []).append(index)
    return list(by_source.values())


def _read_tables(shares: Shares, splits: list[int], kind: str, row_type: np.dtype) -> Iterator[NDArray]:
    """Yield the rows of one kind of work file for each split, holding only a few files at once."""
    for start in range(0, len(splits), _READ_AT_ONCE):
        next_splits = splits[start : start + _READ_AT_ONCE]
        for data in for_each(shares.job.folder.location, lambda split: shares.read(split, kind), next_splits):
            yield np.frombuffer(data, row_type)
