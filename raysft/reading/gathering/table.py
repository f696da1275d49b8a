"""This module sorts rows into groups by their keys, and joins whole groups into batches. All gathering goes through it.

A key is what the rows of one record have in common, such as a conversation's id. `keys.py` finds a row's keys.
The rows pass through a temporary SQLite file, so that memory holds no more than one batch. Rows are numbered from 1 as
they come, and a group's id is the number of its first row.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from xxhash import xxh3_128_digest

from raysft.errors import RaysftError

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -16384;
    CREATE TABLE rows (number INTEGER PRIMARY KEY, group_id INTEGER, file INTEGER, line INTEGER, data BLOB);
    CREATE TABLE keys (key BLOB PRIMARY KEY, group_id INTEGER) WITHOUT ROWID;
    CREATE TABLE merged (later INTEGER PRIMARY KEY, earlier INTEGER);
"""
_GROUP_OF_KEY = "INSERT INTO keys VALUES (?, ?) ON CONFLICT DO UPDATE SET group_id = group_id RETURNING group_id"
_SHORTEN_MERGES = """
    UPDATE merged SET earlier = (SELECT above.earlier FROM merged AS above WHERE above.later = merged.earlier)
    WHERE earlier IN (SELECT later FROM merged)
"""
_ROWS_BY_GROUP = """
    SELECT coalesce(earlier, group_id) AS root, file, line, data FROM rows LEFT JOIN merged ON later = group_id
    ORDER BY root, number
"""
_CACHED_KEYS = 20_000


class StoredRow(NamedTuple):
    """This is a row as the table keeps it. The caller decides how `data` is encoded."""

    file: str
    line: int
    data: bytes


Keyed = tuple[StoredRow, Sequence[bytes]]
"""This is a row and its keys. Rows that share any key are one group, and a row with none stands alone."""


class GatheredGroup(NamedTuple):
    rows: Iterable[StoredRow]
    """These must be read before the next group is."""
    progress: float
    """About this fraction of all the rows comes before the group."""


class GroupBatch(NamedTuple):
    rows: list[StoredRow]
    progress: float


def gather_groups(rows: Iterable[Keyed]) -> Iterator[GatheredGroup]:
    """Read all the rows, and then yield their groups, in the order of each group's first row."""
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.executescript(_SCHEMA)
            union_find = _UnionFind(database)
            file_numbers: dict[str, int] = {}
            row_count = 0
            for row, keys in rows:
                row_count += 1
                file_number = file_numbers.setdefault(row.file, len(file_numbers))
                values = (row_count, union_find.add_row(row_count, keys), file_number, row.line, row.data)
                database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", values)
            while database.execute(_SHORTEN_MERGES).rowcount:
                pass  # until each merged group points straight at its root
            file_names = list(file_numbers)
            for group_id, results in groupby(database.execute(_ROWS_BY_GROUP), itemgetter(0)):
                members = (StoredRow(file_names[file], line, data) for _, file, line, data in results)
                yield GatheredGroup(members, group_id / row_count)
    except sqlite3.OperationalError as error:
        raise RaysftError(
            f"gathering a source's rows failed: {error}. It needs temporary space of about twice the source's size; "
            "point SQLITE_TMPDIR at a disk that has it."
        ) from None


def join_groups(groups: Iterable[GatheredGroup], size: int, within_files: bool = False) -> Iterator[GroupBatch]:
    """Join groups into batches, each of which ends with the group that takes it to `size` bytes.

    With `within_files`, a batch also ends before a group that starts in another file.
    """
    batch: list[StoredRow] = []
    total_bytes = 0
    for group in groups:
        rows = list(group.rows)
        if batch and (total_bytes >= size or (within_files and rows[0].file != batch[0].file)):
            yield GroupBatch(batch, group.progress)
            batch = []
            total_bytes = 0
        batch += rows
        for row in rows:
            total_bytes += len(row.data)
    if batch:
        yield GroupBatch(batch, progress=1.0)


class _UnionFind:
    """This union-find is on disk. A row that has the keys of two groups merges the later group into the earlier."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._cache: dict[bytes, int] = {}

    def add_row(self, number: int, keys: Sequence[bytes]) -> int:
        """Merge the groups of a row's keys, and return the row's group."""
        if not keys:
            return number
        group_id = self._group_of(keys[0], default=number)
        for key in keys[1:]:
            other_id = self._group_of(key, default=group_id)
            if other_id != group_id:
                group_id = self._merge(group_id, other_id)
        return group_id

    def _group_of(self, key: bytes, default: int) -> int:
        """Return the group of a key. A new key joins the group `default`."""
        if key not in self._cache:
            if len(self._cache) >= _CACHED_KEYS:
                self._cache.clear()
            self._cache[key] = self._database.execute(_GROUP_OF_KEY, (xxh3_128_digest(key), default)).fetchone()[0]
        return self._cache[key]

    def _merge(self, group_id: int, other_id: int) -> int:
        earlier, later = sorted((self._root(group_id), self._root(other_id)))
        if earlier != later:
            self._database.execute("INSERT INTO merged VALUES (?, ?)", (later, earlier))
        return earlier

    def _root(self, group_id: int) -> int:
        """Return the group that this one has been merged into, and point those on the way straight at it."""
        path = []
        while result := self._database.execute("SELECT earlier FROM merged WHERE later = ?", (group_id,)).fetchone():
            path.append(group_id)
            group_id = result[0]
        shortcuts = [(group_id, later) for later in path[:-1]]
        self._database.executemany("UPDATE merged SET earlier = ? WHERE later = ?", shortcuts)
        return group_id
