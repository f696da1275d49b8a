"""This module gathers rows that each score one answer, so that the answers to a prompt end up in the same split."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from raysft.errors import unexpected
from raysft.reading.excerpts import Excerpt, with_rows
from raysft.reading.gathering.table import Keyed, StoredRow, gather_groups, join_groups


class PromptKeys(Protocol):
    """Reading cannot parse a row, so `preparing` hands it this way to find a row's prompt."""

    def keyed_rows(self, excerpt: Excerpt) -> Iterator[tuple[int, Any, bytes | None]]:
        """Yield each row's line, the row after its transform, and the key of its prompt if it is a single answer."""

    def holds_whole_groups(self, excerpt: Excerpt) -> bool:
        """Return whether each row of the excerpt is a whole group as it stands, such as a pair."""


class SplitContent(NamedTuple):
    excerpts: list[Excerpt]
    progress: float


def cut_by_prompt(excerpts: Iterable[Excerpt], prompt_keys: PromptKeys, size: int) -> Iterator[SplitContent]:
    """Yield the content of each split: about `size` bytes of rows, with all the answers to each of its prompts."""
    file_order: dict[str, int] = {}

    def keyed_rows() -> Iterator[Keyed]:
        for excerpt in excerpts:
            file_order.setdefault(excerpt.name, len(file_order))
            for line, row, prompt_key in prompt_keys.keyed_rows(excerpt):
                keys = [prompt_key] if prompt_key else []
                yield StoredRow(excerpt.name, line, _pickle_row(row)), keys

    for rows, progress in join_groups(gather_groups(keyed_rows()), size):
        rows.sort(key=lambda row: (file_order[row.file], row.line))
        rows_by_file = groupby(rows, attrgetter("file"))
        yield SplitContent([_as_excerpt(file, file_rows) for file, file_rows in rows_by_file], progress)


def _pickle_row(row: Any) -> bytes:
    """Pickle a row. The length decides where splits end, and it includes the name of any class in the row."""
    try:
        return pickle.dumps(row)
    except RecursionError as error:
        return pickle.dumps(unexpected(error))


def _as_excerpt(file: str, rows: Iterable[StoredRow]) -> Excerpt:
    empty = Excerpt(file, "numbered", b"", first_line=0)
    return with_rows(empty, ((row.line, pickle.loads(row.data)) for row in rows))
