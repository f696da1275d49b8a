"""Pair the records of two stores. Each round brings together the rows that share a hash, and tries its rules on them.

A rule pairs rows that are equal in some fields, and that no earlier rule has paired. What is left at the end was
removed or added.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.curation.sorted_hashes import opens_group
from raysft.curation.words import HashArray
from raysft.inspecting.diff.buckets import Buckets
from raysft.inspecting.diff.hashes import RECORD, has_prompt, mixed
from raysft.ragged import Flags, Indices, sizes_of, starts_of

Kind = Literal["same", "added", "removed", "changed"]
KINDS: tuple[Kind, ...] = ("same", "added", "removed", "changed")

_NO_ROWS = np.zeros(0, RECORD)


class Matches(NamedTuple):
    """These are some records of one kind. The rows of a pair have the same index in `old` and `new`."""

    kind: Kind
    old: NDArray
    new: NDArray
    is_by_line_alone: bool = False


class _Rule(NamedTuple):
    kind: Kind
    fields: tuple[str, ...]
    applies_to: Callable[[NDArray], Flags] | None = None


class _Round(NamedTuple):
    fields: tuple[str, ...]
    """The fields by which rows are put into buckets. Rows that a rule could pair are equal in these."""
    rules: tuple[_Rule, ...]
    needs_unique: bool = False
    """Whether a value counts only if no other record of either store has it. Many records may answer `Yes`."""


_PLACE = ("file", "line")
_ROUNDS = (
    _Round(
        ("tokens",),
        (
            # Of several copies of a record, the one that went is the one whose line or source has none now.
            _Rule("same", ("content", "source", *_PLACE)),
            _Rule("same", ("content", "source")),
            _Rule("same", ("content",)),
            _Rule("changed", ("tokens", *_PLACE)),
            _Rule("changed", ("tokens",)),
        ),
    ),
    _Round(("prompt",), (_Rule("changed", ("prompt",)),), needs_unique=True),
    _Round(("answer",), (_Rule("changed", ("answer",)),), needs_unique=True),
    _Round(("ending",), (_Rule("changed", ("ending",)),), needs_unique=True),
)


def match(rows: Iterable[NDArray], most_rows: int, folder: str, sources_by_line: Sequence[int]) -> Iterator[Matches]:
    """Yield each row of two stores once. In `sources_by_line`, records on one line pair with nothing in common."""
    hashes = np.array(sources_by_line, np.uint64)
    rules_on_one_line = (
        _Rule("changed", ("prompt", *_PLACE), applies_to=has_prompt),
        _Rule("changed", _PLACE, applies_to=lambda batch: np.isin(batch["source"], hashes)),
    )
    for current in (*_ROUNDS, _Round(_PLACE, rules_on_one_line)):
        buckets = Buckets(folder, RECORD, most_rows)
        passed_on = Buckets(folder, RECORD, most_rows)
        stores_left: set[bool] = set()  # the values of `is_new` among the rows that stay unpaired
        for batch in rows:
            takes_part = _takes_part(batch, current)
            buckets.add(batch.compress(takes_part), _keys(batch, current.fields)[takes_part])
            stores_left |= _pass_on(batch.compress(~takes_part), passed_on)
        for batch in map(_in_input_order, buckets.drain()):
            for rule in current.rules:
                yield _pair(batch, rule, current.needs_unique)
            stores_left |= _pass_on(batch, passed_on)
        rows = passed_on.drain()
        if len(stores_left) < 2:
            break

    for batch in rows:
        unpaired = batch[~batch["is_paired"]]
        yield Matches("removed", unpaired[~unpaired["is_new"]], _NO_ROWS)
        yield Matches("added", _NO_ROWS, unpaired[unpaired["is_new"]])


def _in_input_order(rows: NDArray) -> NDArray:
    return rows.take(np.lexsort([rows[field] for field in ("line", "file", "first_shard")]))


def _takes_part(rows: NDArray, current: _Round) -> Flags:
    if not current.needs_unique:
        return ~rows["is_paired"]
    # Two rows show that a value is not unique. A million rows with one value would all go into one bucket.
    return _ranks(_keys(rows, (*current.fields, "is_new"))) < 2


def _pass_on(rows: NDArray, passed_on: Buckets) -> set[bool]:
    """Keep the rows for the next round. Return the values of `is_new` among those that are not paired."""
    passed_on.add(rows, _keys(rows, _PLACE))
    return set(np.unique(rows["is_new"][~rows["is_paired"]]).tolist())


def _pair(rows: NDArray, rule: _Rule, needs_unique: bool) -> Matches:
    """Pair the first old row of each value with the first new one, and so on. Mark them in `rows`."""
    values = _keys(rows, rule.fields)
    is_candidate = ~rows["is_paired"]
    if rule.applies_to:
        is_candidate &= rule.applies_to(rows)

    indices = []
    keys = []
    for is_new in (False, True):
        in_store = np.flatnonzero(rows["is_new"] == is_new)
        if needs_unique:
            _, firsts, counts = np.unique(values[in_store], return_index=True, return_counts=True)
            in_store = in_store[firsts[counts == 1]]
        candidates = in_store[is_candidate[in_store]]
        indices.append(candidates)
        keys.append(mixed(values[candidates], _ranks(values[candidates])))

    _, in_old, in_new = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
    old = indices[0][in_old]
    new = indices[1][in_new]
    rows["is_paired"][old] = True
    rows["is_paired"][new] = True
    return Matches(rule.kind, rows.take(old), rows.take(new), is_by_line_alone=rule.fields == _PLACE)


def _keys(rows: NDArray, fields: tuple[str, ...]) -> HashArray:
    return mixed(*(rows[field] for field in fields))


def _ranks(values: HashArray) -> Indices:
    """Return for each value how many equal ones stand before it."""
    order = np.argsort(values, kind="stable")
    sizes = sizes_of(opens_group(values[order]))
    ranks = np.empty(len(values), np.int64)
    ranks[order] = np.arange(len(values)) - np.repeat(starts_of(sizes), sizes)
    return ranks
