"""Work out why a record of the old store is not in the new one.

The new store lists its rejects by their lines in today's file, and lines may have been added or deleted since. So the
record's nearest neighbours that are in both stores tell at which line it would stand now.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raysft.accounting.secrets import without_secrets
from raysft.accounting.tally import UNLISTED, reason_in
from raysft.inspecting.diff.buckets import Buckets
from raysft.inspecting.diff.hashes import name_hash
from raysft.inspecting.diff.matching import Matches
from raysft.inspecting.diff.settings import source_keys
from raysft.store.reader import Store

_MOVE = np.dtype([("file", "<u8"), ("line", "<i8"), ("new_file", "<u8"), ("new_line", "<i8")])
DELETED = "not_in_input"
_SOURCE_REMOVED = "source_removed"
UNRECOGNIZED = "unrecognized"
_WORDS_OF_REASON = {
    DELETED: "it is no longer in the input",
    _SOURCE_REMOVED: "its source is no longer in the mix",
    UNRECOGNIZED: "it has changed so much that it counts as added",
    "filtered": "`where` or a transform filters out its line",
    "not_taken": "`take` does not pick its line",
}


class Cause(NamedTuple):
    reasons: list[str]
    """The reason, or each possible one where the stores do not tell which it is."""
    text: str


class _Neighbour(NamedTuple):
    line: int
    new_file: int
    new_line: int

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
    def is_place_sure(self) -> bool:
        return self.after is not None and self.after.shift == self.shift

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
        old = matches.old
        new = matches.new
        if len(old) and len(new):
            columns = [old["file"], old["line"], new["file"], new["line"]]
            self._moves.add(np.rec.fromarrays(columns, dtype=_MOVE).view(np.ndarray), old["content"])

    def of(
        self, removed_rows: Sequence[np.void], new_names: Mapping[str, str], doubts: Mapping[str, list[str]]
    ) -> list[Cause]:
        """`new_names` has each source's name in the new store, and `doubts` further reasons that it may have."""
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

        causes = []
        for record in records:
            old_source = self._old.manifest.shards[record.row["first_shard"]].source
            source = new_names.get(old_source)
            if source is None:
                causes.append(_one_of([_SOURCE_REMOVED]))
                continue
            record.after = record.after or self._end_of_file(record, old_source, source)
            reasons = left_out(self._new, source)
            causes.append(_cause(record, rejects.get(record.new_place), reasons, doubts.get(source, [])))
        return causes

    def _end_of_file(self, record: _Surroundings, old_source: str, source: str) -> _Neighbour | None:
        """Return the line after a file's last as a neighbour. It is known where the file is a whole source."""
        if name_hash(source_keys(self._old)[old_source]["path"]) != record.row["file"]:
            return None
        old_records = self._old.counts["sources"][old_source]["records"]
        new_records = self._new.counts["sources"][source]["records"]
        new_file = name_hash(source_keys(self._new)[source]["path"])
        return _Neighbour(old_records + 1, new_file, new_records + 1)


def _cause(record: _Surroundings, reject: dict[str, Any] | None, reasons: Counter[str], doubts: list[str]) -> Cause:
    """`reject` is the one at the record's `new_place`, and `reasons` are all those of its source in the new store."""
    if record.has_no_line_left:
        return _one_of([DELETED])
    if record.is_place_sure and reject:
        return _rejected(record, reject)
    possible = [DELETED, *(reason for reason, _ in reasons.most_common())]
    if record.is_place_sure:  # its line is there and has no reject, so it is left out unlisted, or holds another record
        possible = [reason for reason in UNLISTED if reason in reasons] or [DELETED]
    return _one_of(list(dict.fromkeys(possible + doubts)))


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
    text = f"its line is {reject['kind']} as {reject['reason']}"
    if record.new_place != (record.row["file"], record.row["line"]):
        text += f", now at {reject['source']}:{reject['line']}"
    detail = without_secrets(" ".join(reject["detail"].split()))
    return Cause([reject["reason"]], f"{text}: {detail}")


def _one_of(reasons: list[str]) -> Cause:
    texts = [_WORDS_OF_REASON.get(reason, f"it is left out as {reason}") for reason in reasons]
    return Cause(reasons, ", or ".join(texts))
