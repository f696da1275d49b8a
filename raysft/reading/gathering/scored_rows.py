"""Rows that each score one answer, cut into splits so that the answers to a prompt are never parted."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any, Protocol

from raysft.errors import unexpected
from raysft.reading.excerpts import Excerpt, with_rows
from raysft.reading.gathering.table import Stored, groups


class Gather(Protocol):
    def __call__(self, excerpt: Excerpt) -> Iterator[tuple[int, Any, bytes | None]]:
        """Each row of an excerpt, transformed, with its line and a key that the rows of one group have in common."""

    def is_whole(self, excerpt: Excerpt) -> bool:
        """Whether each of its rows is a whole group as it stands."""


def cut_by_prompt(excerpts: Iterable[Excerpt], gather: Gather, size: int) -> Iterator[tuple[list[Excerpt], float]]:
    """The excerpts of each split, with the share of the rows given out by then."""
    places: dict[str, int] = {}

    def keyed() -> Iterator[tuple[Stored, list[bytes]]]:
        for excerpt in excerpts:
            places.setdefault(excerpt.name, len(places))
            for line, row, prompt in gather(excerpt):
                yield Stored(excerpt.name, line, _saved(row)), [prompt] if prompt else []

    held: list[Stored] = []
    held_bytes = 0
    for rows, share in groups(keyed()):
        if held_bytes >= size:
            yield _excerpts(held, places), share
            held, held_bytes = [], 0
        for row in rows:
            held.append(row)
            held_bytes += len(row.data)
    if held:
        yield _excerpts(held, places), 1.0


def _saved(row: Any) -> bytes:
    try:
        return pickle.dumps(row)
    except RecursionError as error:
        return pickle.dumps(unexpected(error))


def _excerpts(rows: list[Stored], places: dict[str, int]) -> list[Excerpt]:
    """The rows in the order of their files and lines."""
    rows.sort(key=lambda row: (places[row.file], row.line))
    return [
        with_rows(Excerpt(file, "numbered", b"", 0), ((row.line, pickle.loads(row.data)) for row in own))
        for file, own in groupby(rows, attrgetter("file"))
    ]
