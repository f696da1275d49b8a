"""Count the records of each kind as they are matched, and keep a few of each as examples."""

from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from raysft.inspecting.diff.hashes import name_hash
from raysft.inspecting.diff.matching import KINDS, Kind, Matches

MOST_EXAMPLES = 10


class Example(NamedTuple):
    """This is a record's row in each store. It has none in the store that lacks it."""

    old: np.void | None
    new: np.void | None


class _Candidate(NamedTuple):
    order: tuple[int, ...]
    example: Example


class MatchCounts:
    """A record counts for its source in the new store, unless it was removed. A source is known by its `name_hash`."""

    def __init__(self) -> None:
        self.by_source: dict[Kind, Counter[int]] = {kind: Counter() for kind in KINDS}
        self.moved = 0
        """How many of the records that are the same stand in another source, file or line."""
        self.by_line_alone = 0
        self.pairs_by_sources = Counter[tuple[int, int]]()
        """How many records went from each old source to each new source of another name."""
        self._candidates: dict[Kind, dict[int, list[_Candidate]]] = {kind: defaultdict(list) for kind in KINDS}

    def add(self, matches: Matches) -> None:
        kind, old, new, is_by_line_alone = matches
        if is_by_line_alone:
            self.by_line_alone += len(new)
        if len(old) and len(new):
            went = old["source"] != new["source"]
            self.pairs_by_sources.update(zip(old["source"][went].tolist(), new["source"][went].tolist(), strict=True))

        rows = old if kind == "removed" else new
        has_stayed = np.zeros(len(rows), bool)
        if kind == "same":
            has_stayed = old[["source", "file", "line"]] == new[["source", "file", "line"]]
            self.moved += int(np.count_nonzero(~has_stayed))

        # The examples are each source's first records, and those that moved come before those that did not.
        columns = (rows["source"], has_stayed, rows["first_shard"], rows["file"], rows["line"])
        order = np.lexsort(columns[::-1])
        sources, firsts, counts = np.unique(rows["source"][order], return_index=True, return_counts=True)
        for source, first, count in zip(sources.tolist(), firsts.tolist(), counts.tolist(), strict=True):
            self.by_source[kind][source] += count
            candidates = self._candidates[kind][source]
            for index in order[first : first + min(count, MOST_EXAMPLES)]:
                example = Example(old[index].copy() if len(old) else None, new[index].copy() if len(new) else None)
                candidates.append(_Candidate(tuple(int(column[index]) for column in columns[1:]), example))
            candidates.sort(key=_order_of)
            del candidates[MOST_EXAMPLES:]

    def total(self, kind: Kind) -> int:
        return self.by_source[kind].total()

    def new_names(self, old_names: Collection[str], new_names: Collection[str]) -> dict[str, str]:
        """Return the new name of each source that is in both stores. A renamed one is known by its records."""
        gone = {name_hash(name): name for name in old_names if name not in new_names}
        come = {name_hash(name): name for name in new_names if name not in old_names}
        names = {name: name for name in old_names if name in new_names}
        for (old, new), _ in self.pairs_by_sources.most_common():
            if old in gone and new in come:
                names[gone.pop(old)] = come.pop(new)
        return names

    def examples(self, kind: Kind, most: int = MOST_EXAMPLES) -> list[Example]:
        """Return examples in the order of the input. The sources take turns in giving them."""
        lists = sorted(self._candidates[kind].values(), key=lambda candidates: candidates[0].order)
        in_turns = [candidate for turn in zip_longest(*lists) for candidate in turn if candidate]
        return [candidate.example for candidate in sorted(in_turns[:most], key=_order_of)]


def _order_of(candidate: _Candidate) -> tuple[int, ...]:
    return candidate.order
