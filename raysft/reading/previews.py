"""A preview is what the start of a file shows about how to read it. `units` plans a source's tasks from previews."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import NamedTuple

from raysft import files
from raysft.reading.containers.cutting import cut_file
from raysft.reading.containers.detect import detect_container
from raysft.reading.gathering.choosing import choose_grouping
from raysft.reading.gathering.kinds import Grouping
from raysft.reading.listing import COMPRESSED, InputFile
from raysft.reading.opening import THREADS
from raysft.reading.spellings import Spellings
from raysft.reading.streams import PEEK_BYTES, open_content
from raysft.recipe.reading import ReadOptions
from raysft.recipe.source import Source

_SAMPLED_FILES = 64
_PREVIEW_BYTES = 2_000_000


class RowGroup(NamedTuple):
    rows: int
    uncompressed_bytes: int


@dataclass(frozen=True)
class Preview:
    grouping: Grouping | None = None
    is_plain_jsonl: bool = False
    """The file is uncompressed JSONL in UTF-8, so any byte range of it can be read alone."""
    row_groups: Sequence[RowGroup] = ()
    """These are listed only for a Parquet file that is large enough to divide."""


def preview_files(source: Source, inputs: Sequence[InputFile], recipe: ReadOptions) -> dict[InputFile, Preview]:
    """Preview the large files, and a sample of the others. If any of those needs gathering, preview them all."""
    step = ceil(len(inputs) / _SAMPLED_FILES)
    chosen = [file for index, file in enumerate(inputs) if index % step == 0 or _may_be_divided(file, recipe)]
    preview = partial(_preview_file, source=source, recipe=recipe)
    with ThreadPoolExecutor(THREADS) as pool:
        previews = dict(zip(chosen, pool.map(preview, chosen), strict=True))
        if files_by_grouping(chosen, previews):
            others = [file for file in inputs if file not in previews]
            previews.update(zip(others, pool.map(preview, others), strict=True))
    return previews


def files_by_grouping(
    inputs: Sequence[InputFile], previews: Mapping[InputFile, Preview]
) -> dict[Grouping, list[InputFile]]:
    """Return the files whose rows are gathered. A grouping that needs a repeat counts if another file has one."""
    groupings = {file: preview.grouping for file, preview in previews.items() if preview.grouping}
    confirmed = {grouping for grouping in groupings.values() if not grouping.needs_repeat}
    gathered = defaultdict(list)
    for file in inputs:
        if file in groupings:
            grouping = replace(groupings[file], needs_repeat=False)
            if grouping in confirmed:
                gathered[grouping].append(file)
    return gathered


def _may_be_divided(file: InputFile, recipe: ReadOptions) -> bool:
    return file.unpacked_size > recipe.split_bytes and not COMPRESSED.search(file.name)


def _preview_file(file: InputFile, source: Source, recipe: ReadOptions) -> Preview:
    options = recipe.for_source(source)
    with files.open_read(file.location) as raw:
        content = open_content(file.name, raw, options.encoding, block_bytes=PEEK_BYTES)
        container = detect_container(file.name, content)
        row_groups = []
        if container == "parquet" and content.is_verbatim and file.unpacked_size > recipe.split_bytes:
            from raysft.reading.containers.columns import read_row_groups

            row_groups = [RowGroup(group.num_rows, group.total_byte_size) for group in read_row_groups(file.name, raw)]
        cuts = cut_file(file.name, raw, content, Spellings(options.field_names), PEEK_BYTES // 2, recipe.limits)
        grouping = choose_grouping((cut.excerpt for cut in cuts), source, recipe, max_bytes=_PREVIEW_BYTES)
    return Preview(grouping, is_plain_jsonl=container == "lines" and content.is_verbatim, row_groups=row_groups)
