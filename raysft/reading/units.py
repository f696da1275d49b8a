"""A unit is what one task reads: whole files, a range of one file, or some rows of a Dataset.

This module plans a source's units. The plan depends on the input alone, never on the cluster, so that any cluster
writes the same store. A bundle is a run of small files that make one unit.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import xxhash

from raysft import files
from raysft.reading.containers.lines import count_newlines
from raysft.reading.gathering.kinds import Grouping
from raysft.reading.gathering.scored_rows import PromptKeys
from raysft.reading.listing import InputFile
from raysft.reading.previews import Preview, RowGroup, files_by_grouping, preview_files
from raysft.reading.streams import BLOCK_BYTES
from raysft.recipe.reading import ReadOptions
from raysft.recipe.source import Source

_MAX_UNBUNDLED_FILES = 64
"""Up to this many small files are a unit each."""
_MEAN_BUNDLE_FILES = 128
"""A bundle of very small files has this many, on average."""


@dataclass(frozen=True)
class Unit:
    """A unit holds one split or more."""

    source: Source
    files: tuple[InputFile, ...]
    size: int
    """This counts input bytes, for progress."""
    start: int = 0
    end: int = 0
    """`start` and `end` are a range of bytes or of Parquet row groups. Both are 0 where the files are read whole."""
    first_line: int = 1
    """This is the line that holds byte `start`, or the number of the first row."""
    streamed: bool = False
    """The unit is large and cannot be divided: one task reads it, and its splits travel to other tasks."""
    kind: Literal["files", "bytes", "row_groups", "dataset"] = "files"
    fetch: Callable[[], Any] | None = None
    """For a Dataset, this returns the unit's one split."""
    grouping: Grouping | None = None
    """This is set where each row is only a part of a record."""
    prompt_keys: PromptKeys | None = None
    """This is set where a row may score a single answer, and so must be brought to the others of its prompt."""
    split_bytes: int | None = None
    """This overrides the recipe's `split_bytes`."""

    @property
    def unpacked_size(self) -> int:
        """Estimate how many bytes of rows the unit holds once it is decompressed."""
        return self.size * max((file.unpacked_size // max(1, file.size) for file in self.files), default=1)

    @property
    def is_byte_range(self) -> bool:
        """Return whether this is a byte range, whose `first_line` is unknown until the ranges before it are counted."""
        return self.kind == "bytes"


def plan_units(
    source: Source, inputs: Sequence[InputFile], recipe: ReadOptions, prompt_keys: PromptKeys | None = None
) -> list[Unit]:
    """Return a source's units in file order. Adding a file changes no unit but the one that it joins."""
    size = recipe.split_bytes
    previews = preview_files(source, inputs, recipe)
    units = []
    gathered_files = set()
    for grouping, members in files_by_grouping(inputs, previews).items():
        units.append(_gathering_unit(source, members, size, grouping, prompt_keys))
        gathered_files.update(members)
    others = [file for file in inputs if file not in gathered_files]
    if prompt_keys and others and not _fit_one_split(others, previews, size):
        units.append(_gathering_unit(source, others, size, None, prompt_keys))
    else:
        units += _units_of_files(source, others, previews, size)
    file_order = {file: index for index, file in enumerate(inputs)}
    return sorted(units, key=lambda unit: file_order[unit.files[0]])


def _fit_one_split(inputs: Sequence[InputFile], previews: Mapping[InputFile, Preview], size: int) -> bool:
    """Return whether the files are sure to make a single split, in which all the answers to a prompt meet anyway."""
    file = inputs[0]
    return len(inputs) == 1 and file.unpacked_size <= size and previews.get(file, Preview()).is_plain_jsonl


def _gathering_unit(
    source: Source, inputs: Sequence[InputFile], size: int, grouping: Grouping | None, prompt_keys: PromptKeys | None
) -> Unit:
    """Return one unit for files whose rows must be brought together."""
    total_size = sum(file.size for file in inputs)
    streamed = sum(file.unpacked_size for file in inputs) > size
    return Unit(source, tuple(inputs), total_size, streamed=streamed, grouping=grouping, prompt_keys=prompt_keys)


def _units_of_files(
    source: Source, inputs: Sequence[InputFile], previews: Mapping[InputFile, Preview], size: int
) -> Iterator[Unit]:
    """Yield the units of files whose rows are whole records. Many small files are bundled, and large ones divided."""
    to_bundle = {file for file in inputs if file.unpacked_size < size // 4}
    if len(to_bundle) <= _MAX_UNBUNDLED_FILES:
        to_bundle.clear()
    bundle: list[InputFile] = []
    for file in inputs:
        if file in to_bundle:
            bundle.append(file)
        if bundle and (file not in to_bundle or _ends_bundle(file, size) or file is inputs[-1]):
            yield Unit(source, tuple(bundle), sum(member.size for member in bundle))
            bundle = []
        if file not in to_bundle:
            yield from _units_of_file(source, file, previews.get(file, Preview()), size)


def _ends_bundle(file: InputFile, size: int) -> bool:
    """Decide from this file alone, with a chance that makes the mean bundle about one split."""
    draw = xxhash.xxh3_64_intdigest(file.name.encode(errors="surrogateescape")) / 2**64
    return draw < max(1 / _MEAN_BUNDLE_FILES, file.unpacked_size / size)


def _units_of_file(source: Source, file: InputFile, preview: Preview, size: int) -> Iterator[Unit]:
    if preview.is_plain_jsonl and file.size > size:
        for start in range(0, file.size, size):
            end = min(file.size, start + size)
            yield Unit(source, (file,), end - start, start=start, end=end, kind="bytes")
    elif preview.row_groups:
        yield from _units_of_row_groups(source, file, preview.row_groups, size)
    else:
        yield Unit(source, (file,), file.size, streamed=file.unpacked_size > size)


def _units_of_row_groups(source: Source, file: InputFile, groups: Sequence[RowGroup], size: int) -> Iterator[Unit]:
    """Yield runs of row groups that fit in `size` bytes. Their sizes go by their rows, and add up to the file's."""
    total_rows = max(1, sum(group.rows for group in groups))
    start = 0
    rows_before = 0
    rows_so_far = 0
    unit_bytes = 0
    for end, group in enumerate(groups, 1):
        rows_so_far += group.rows
        unit_bytes += group.uncompressed_bytes
        if end < len(groups) and unit_bytes + groups[end].uncompressed_bytes <= size:
            continue
        yield Unit(
            source,
            (file,),
            size=file.size * rows_so_far // total_rows - file.size * rows_before // total_rows,
            start=start,
            end=end,
            first_line=rows_before + 1,
            streamed=unit_bytes > 2 * size,
            kind="row_groups",
        )
        start = end
        rows_before = rows_so_far
        unit_bytes = 0


def count_lines(unit: Unit) -> int:
    """Count the newlines in a unit that is a byte range."""
    location = unit.files[0].location
    # A small block stays in the CPU's cache, and its memory is used again with no page faults.
    block_bytes = 16 * BLOCK_BYTES if files.is_url(location) else 1 << 16
    with files.open_read(location) as raw:
        raw.seek(unit.start)
        offsets = range(unit.start, unit.end, block_bytes)
        return sum(count_newlines(raw.read(min(block_bytes, unit.end - offset))) for offset in offsets)


def with_first_lines(units: Iterable[Unit], counts: Iterable[int]) -> Iterator[Unit]:
    """Yield the units with their first lines filled in. `counts` has `count_lines` of each byte range, in order."""
    counts = iter(counts)
    line = 1
    for unit in units:
        if unit.start == 0:
            line = 1
        if unit.is_byte_range:
            yield replace(unit, first_line=line)
            line += next(counts)
        else:
            yield unit
