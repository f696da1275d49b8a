"""Whether two tools train the same tokens, in the same contexts, the same number of times."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import orjson
import pyarrow.parquet as pq
import xxhash

IGNORE = -100
Labelled = tuple[Sequence[int], Sequence[int]]
"""A sample's `input_ids` and `labels`."""


class Disagreement(Exception):
    pass


@dataclass(frozen=True)
class Trained:
    turns: Counter[tuple[int, int, str]]
    """Start, end, and a hash of the labels and of every token up to the end. Packing and order play no part."""
    tokens: int


def exported(file: Path) -> Iterator[Labelled]:
    """The samples that `raysft export` wrote."""
    for sample in map(orjson.loads, file.read_bytes().splitlines()):
        yield sample["input_ids"], sample["labels"]


def unpacked(file: Path) -> Iterator[Labelled]:
    """The samples in a peer's packs."""
    for pack in pq.read_table(file).to_pylist():
        for start, end in pairwise(accumulate(pack["seq_lengths"], initial=0)):
            yield pack["input_ids"][start:end], pack["labels"][start:end]


def trained(samples: Iterable[Labelled], separator: int | None = None) -> Trained:
    """What the samples train. With a `separator`, every trained turn must end in that token, which is left out."""
    turns: Counter[tuple[int, int, str]] = Counter()
    tokens = 0
    for sample in samples:
        ids, labels = (np.asarray(column, np.int64) for column in sample)
        tokens += len(ids)
        edges = np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():
            if separator is not None:
                if labels[end - 1] != separator:
                    raise Disagreement(f"a turn ends in token {labels[end - 1]}, and not in the separator {separator}")
                end -= 1
            turns[start, end, xxhash.xxh3_128_hexdigest(ids[:end].tobytes() + labels[start:end].tobytes())] += 1
    return Trained(turns, tokens)


def compare(ours: Trained, theirs: Trained) -> None:
    if not ours.turns:
        raise Disagreement("raysft trained nothing, so there is nothing to compare")
    if ours.turns != theirs.turns:
        missing, extra = ours.turns - theirs.turns, theirs.turns - ours.turns
        raise Disagreement(
            f"of raysft's {ours.turns.total():,} turns the peer lacks {missing.total():,}, "
            f"and it trains {extra.total():,} that raysft does not"
        )
