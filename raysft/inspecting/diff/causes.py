"""Work out why a record of the old store is not in the new one.

The new store lists its rejects by their lines in today's file, and lines may have been added or deleted since. So the
record's nearest neighbours that are in both stores tell at which line it would stand now.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raysft.accounting.secrets import without_secrets
from raysft.accounting.tally import UNLISTED, reason_in
from raysft.inspecting.diff.buckets import Buckets
from raysft.inspecting.diff.hashes import name_hash
from raysft.inspecting.diff.matching import Matches
from raysft.store.reader import Store

_MOVE = np.dtype([("file", "<u8"), ("line", "<i8"), ("new_file", "<u8"), ("new_line", "<i8"), ("new_shard", "<i8")])
_DELETED = "not_in_input"
_SOURCE_REMOVED = "source_removed"
_WORDS_OF_REASON = {
    _DELETED: "it is no longer in the input",
    _SOURCE_REMOVED: "its source is no longer in the mix",
    "filtered": "`where` or a transform filters it out",
    "not_taken": "`take` does not pick it",
}


class Cause(NamedTuple):
    reasons: list[str]
    """The reason, or each possible one where the stores do not tell which it is."""
    text: str


class _Neighbour(NamedTuple):
    line: int
    new_file: int
    new_line: int
    new_shard: int

    @property
    def shift(self) -> int:
        return self.new_line - self.line


@dataclass
class _Surroundings:
    """This is a removed record, with the nearest records before and after it in its file that are in both stores."""

    row: np.void
    before: _Neighbour | None = None
    after: _Neighbour | None = None

    @property
    def shift(self) -> int:
        return self.before.shift if self.before else 0

    @property
    def new_place(self) -> tuple[int, int]:
        """The file and line at which it stands, if no line between it and the record before was added or deleted."""
        neighbour = self.before or self.after
        file = neighbour.new_file if neighbour else int(self.row["file"])
        return file, int(self.row["line"]) + self.shift

    @property
    def has_no_line_left(self) -> bool:
        """Whether its two neighbours now stand side by side."""
        line_before = self.before.new_line if self.before else 0
        return self.after is not None and self.after.new_line == line_before + 1


class Causes:
    """Give this every match, and then ask it about a few removed records."""

    def __init__(self, old: Store, new: Store, folder: str, most_rows: int) -> None:
        self._old = old
        self._new = new
        self._moves = Buckets(folder, _MOVE, most_rows)

    def add(self, matches: Matches) -> None:
        kind, old, new = matches
        if kind in ("same", "changed"):
            columns = [old["file"], old["line"], new["file"], new["line"], new["first_shard"]]
            self._moves.add(np.rec.fromarrays(columns, dtype=_MOVE).view(np.ndarray), old["content"])

    def of(self, removed_rows: Sequence[np.void]) -> list[Cause]:
        if not removed_rows:
            return []
        records = [_Surroundings(row) for row in removed_rows]
        for moves in self._moves.drain():
            for record in records:
                _take_nearer_neighbours(record, moves)

        lines = {record.new_place[1] for record in records}
        rejects = {}
        for reject in self._new.rejects():
            if reject["line"] in lines and reject["kind"] != "turn":
                rejects[name_hash(reject["source"]), reject["line"]] = reject
        return [self._cause(record, rejects.get(record.new_place)) for record in records]

    def _cause(self, record: _Surroundings, reject: dict[str, Any] | None) -> Cause:
        """`reject` is the one at the record's `new_place`, if there is any."""
        old_source = self._old.manifest.shards[record.row["first_shard"]].source
        source = old_source
        neighbour = record.before or record.after
        if source not in self._new.counts["sources"]:
            if not neighbour:
                return _one_of([_SOURCE_REMOVED])
            source = self._new.manifest.shards[neighbour.new_shard].source  # it has another name now
        if record.has_no_line_left:
            return _one_of([_DELETED])

        reasons = left_out(self._new, source)
        grown_reasons = reasons - left_out(self._old, old_source)
        if record.after:
            is_place_sure = record.after.shift == record.shift
        else:  # the end of the source stands for the record after it
            growth = self._new.counts["sources"][source]["records"] - self._old.counts["sources"][old_source]["records"]
            is_place_sure = growth == record.shift or bool(reject and reject["reason"] in grown_reasons)
        if not is_place_sure:
            return _one_of([_DELETED, *grown_reasons])
        if reject:
            return _rejected(record, reject)
        # Its line is there, and has no reject. So it is left out unlisted, or another record has replaced it.
        grown_unlisted = [reason for reason in UNLISTED if reason in grown_reasons]
        return _one_of(grown_unlisted or [_DELETED, *(reason for reason in UNLISTED if reason in reasons)])


def left_out(store: Store, source: str) -> Counter[str]:
    """Return how many of a source's records were left out for each reason."""
    counts = Counter[str]()
    for key, count in store.manifest.statistics["sources"][source]["reasons"].items():
        if not key.startswith("turn:"):
            counts[reason_in(key)] += count
    return counts


def _take_nearer_neighbours(record: _Surroundings, moves: np.ndarray) -> None:
    in_file = moves["file"] == record.row["file"]
    lines = moves["line"]
    earlier = np.flatnonzero(in_file & (lines < record.row["line"]))
    if len(earlier):
        nearest = _Neighbour(*moves[earlier[lines[earlier].argmax()]].tolist()[1:])
        record.before = max(record.before or nearest, nearest)
    later = np.flatnonzero(in_file & (lines > record.row["line"]))
    if len(later):
        nearest = _Neighbour(*moves[later[lines[later].argmin()]].tolist()[1:])
        record.after = min(record.after or nearest, nearest)


def _rejected(record: _Surroundings, reject: dict[str, Any]) -> Cause:
    text = f"it is {reject['kind']} as {reject['reason']}"
    if record.new_place != (record.row["file"], record.row["line"]):
        text += f", now at {reject['source']}:{reject['line']}"
    detail = without_secrets(" ".join(reject["detail"].split()))
    return Cause([reject["reason"]], f"{text}: {detail}")


def _one_of(reasons: list[str]) -> Cause:
    texts = [_WORDS_OF_REASON.get(reason, f"it is left out as {reason}") for reason in reasons]
    return Cause(reasons, ", or ".join(texts))
