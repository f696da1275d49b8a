"""A split is what one task parses, tokenizes and packs: about `split_bytes` of rows, in one excerpt or more.

This module reads a unit as splits. Their boundaries and digests depend on the input alone, and name a store's files.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import xxhash

from raysft.reading.containers.cutting import cut_file
from raysft.reading.containers.lines import cut_range
from raysft.reading.excerpts import Cut, Excerpt, first_rows, outline_head
from raysft.reading.gathering.kinds import Grouping
from raysft.reading.gathering.records import cut_groups
from raysft.reading.gathering.scored_rows import PromptKeys, cut_by_prompt
from raysft.reading.opening import changed_error, open_input, open_inputs, refusing_changes
from raysft.reading.spellings import Spellings
from raysft.reading.streams import PEEK_BYTES, open_content
from raysft.reading.units import Unit
from raysft.recipe.reading import Limits, ReadOptions
from raysft.recipe.source import Source

_MAX_OVERSHOOT = 1.25
"""A split may be this many times its intended size, if that lets another excerpt in."""


@dataclass(frozen=True)
class Split:
    index: int
    """This is the split's position in its unit."""
    digest: str
    """The digest covers the split's rows, their files' names and their lines."""
    size: int
    """This is the split's part of its unit's size, for progress."""
    excerpts: tuple[Excerpt, ...]
    is_transformed: bool = False
    """The rows have already been through their source's transform."""


def make_split(index: int, excerpts: Sequence[Excerpt], size: int) -> Split:
    digest = xxhash.xxh3_128()
    for excerpt in excerpts:
        digest.update(ascii((excerpt.name, excerpt.kind, excerpt.first_line, excerpt.head, len(excerpt.data))).encode())
        digest.update(excerpt.data)
    return Split(index, digest.hexdigest(), size, tuple(excerpts))


def read_splits(unit: Unit, recipe: ReadOptions) -> Iterator[Split]:
    """Read a unit lazily, a split at a time."""
    if unit.fetch:
        return iter([unit.fetch()])
    if unit.split_bytes:
        recipe = recipe.model_copy(update={"split_bytes": unit.split_bytes})
    if unit.kind == "bytes":
        cuts = _cut_byte_range(unit, recipe.limits)
    elif unit.kind == "row_groups":
        cuts = _cut_row_groups(unit, recipe.split_bytes)
    else:
        cuts = _cut_whole_files(unit, recipe)
    return build_splits(cuts, unit.size, unit.source, recipe, unit.grouping, unit.prompt_keys)


def build_splits(
    cuts: Iterable[Cut],
    total_size: int,
    source: Source,
    recipe: ReadOptions,
    grouping: Grouping | None = None,
    prompt_keys: PromptKeys | None = None,
) -> Iterator[Split]:
    """Turn excerpts into splits, whose sizes add up to `total_size`. Files and rows from Python all come through here.

    With a `grouping`, the rows of a record stay together. With `prompt_keys`, so do the answers to a prompt.
    """
    if grouping:
        spellings = Spellings(recipe.for_source(source).field_names)
        cuts = cut_groups((cut.excerpt for cut in cuts), grouping, spellings, recipe.split_bytes, recipe.limits)
        if not source.group_by:  # a tree holds all its answers, and a log has no scores
            prompt_keys = None
    if prompt_keys:
        return _splits_by_prompt(cuts, total_size, recipe.split_bytes, prompt_keys)
    return _splits_in_order(cuts, total_size, recipe.split_bytes)


def _splits_in_order(cuts: Iterable[Cut], total_size: int, split_bytes: int) -> Iterator[Split]:
    """Collect consecutive excerpts into splits. The last split gets whatever is left of `total_size`."""
    excerpts: list[Excerpt] = []
    excerpt_bytes = 0
    index = 0
    size_assigned = 0
    size_read = 0
    for excerpt, progress in cuts:
        if excerpts and excerpt_bytes + len(excerpt.data) > split_bytes * _MAX_OVERSHOOT:
            yield make_split(index, excerpts, size_read - size_assigned)
            excerpts = []
            excerpt_bytes = 0
            index += 1
            size_assigned = size_read
        excerpts.append(excerpt)
        excerpt_bytes += len(excerpt.data)
        size_read = min(total_size, max(size_read, int(progress * total_size)))
    if excerpts:
        yield make_split(index, excerpts, total_size - size_assigned)


def _splits_by_prompt(
    cuts: Iterable[Cut], total_size: int, split_bytes: int, prompt_keys: PromptKeys
) -> Iterator[Split]:
    """Yield splits that never part the answers to a prompt.

    Most data sets are pairs throughout, so rows are gathered only from the first excerpt that has any other row.
    """
    leading_cuts = _LeadingCuts(cuts, prompt_keys.holds_whole_groups)
    index = 0
    size_left = total_size
    for split in _splits_in_order(leading_cuts, total_size, split_bytes):
        if leading_cuts.has_stopped():  # this split got all the size that was left, and the later ones need theirs
            split = replace(split, size=0)
        yield split
        index += 1
        size_left -= split.size

    size_assigned = 0
    for excerpts, progress in cut_by_prompt(leading_cuts.later_excerpts(), prompt_keys, split_bytes):
        size_read = int(progress * size_left)
        yield replace(make_split(index, excerpts, size_read - size_assigned), is_transformed=True)
        index += 1
        size_assigned = size_read


class _LeadingCuts:
    """This iterates over the cuts before the first whose excerpt fails a test, and keeps the others for later."""

    def __init__(self, cuts: Iterable[Cut], test: Callable[[Excerpt], bool]) -> None:
        self._unread = iter(cuts)
        self._test = test
        self._failed: list[Cut] = []

    def __iter__(self) -> Iterator[Cut]:
        for cut in self._unread:
            if not self._test(cut.excerpt):
                self._failed.append(cut)
                return
            yield cut

    def has_stopped(self) -> bool:
        return bool(self._failed)

    def later_excerpts(self) -> Iterator[Excerpt]:
        return (cut.excerpt for cut in chain(self._failed, self._unread))


def _cut_whole_files(unit: Unit, recipe: ReadOptions) -> Iterator[Cut]:
    options = recipe.for_source(unit.source)
    spellings = Spellings(options.field_names)
    size_before = 0
    for file, raw in zip(unit.files, open_inputs(unit.files), strict=True):
        with raw, refusing_changes(file):
            content = open_content(file.name, raw, options.encoding)
            for excerpt, progress in cut_file(file.name, raw, content, spellings, recipe.split_bytes, recipe.limits):
                yield Cut(excerpt, (size_before + progress * file.size) / max(1, unit.size))
        size_before += file.size


def _cut_byte_range(unit: Unit, limits: Limits) -> Iterator[Cut]:
    file = unit.files[0]
    with refusing_changes(file), open_input(file) as raw:
        if raw.size() != file.size:
            raise changed_error(file)
        first_bytes = raw.read(PEEK_BYTES)
        first_lines = Excerpt(file.name, "lines", first_bytes[: first_bytes.rfind(b"\n") + 1], first_line=1)
        head = outline_head(first_rows([first_lines], limits))
        for excerpt in cut_range(file.name, raw, unit.start, unit.end, unit.first_line, limits):
            yield Cut(replace(excerpt, head=head), progress=1.0)


def _cut_row_groups(unit: Unit, split_bytes: int) -> Iterator[Cut]:
    """Cut a part of a Parquet file. All its rows have the same columns, so an excerpt needs no head."""
    from raysft.reading.containers.columns import cut_parquet

    file = unit.files[0]
    with refusing_changes(file), open_input(file) as raw:
        yield from cut_parquet(file.name, raw, split_bytes, range(unit.start, unit.end), unit.first_line)
