"""This module cuts a whole file into excerpts, by handing it to the module for its container."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import pyarrow as pa

from raysft.reading.containers.arrays import as_lines
from raysft.reading.containers.detect import Container, data_start, detect_container
from raysft.reading.containers.documents import cut_documents
from raysft.reading.containers.headers import NoHeader, find_header, known_names
from raysft.reading.containers.lines import cut_lines
from raysft.reading.containers.tables import cut_table
from raysft.reading.containers.tars import cut_tar
from raysft.reading.containers.wrappers import find_wrapper
from raysft.reading.excerpts import Cut, Excerpt, first_rows, outline_head
from raysft.reading.listing import suffix
from raysft.reading.refusals import too_large_unpacked
from raysft.reading.spellings import Spellings
from raysft.reading.streams import Content
from raysft.recipe.reading import Limits


def cut_file(
    name: str, raw: pa.NativeFile, content: Content, spellings: Spellings, size: int, limits: Limits
) -> Iterator[Cut]:
    """Cut a file into excerpts of about `size` bytes. `content` is what `open_content` made of `raw`."""
    container = detect_container(name, content)
    if container in ("parquet", "arrow", "workbook"):
        return _add_heads(_cut_seekable(name, raw, content, spellings, size, limits), limits)
    file_size = max(1, raw.size())
    excerpts = _cut_sequential(name, container, content, spellings, size, limits)
    return _add_heads((Cut(excerpt, raw.tell() / file_size) for excerpt in excerpts), limits)


def _cut_sequential(
    name: str, container: Container, content: Content, spellings: Spellings, size: int, limits: Limits
) -> Iterator[Excerpt]:
    """Cut a container that is read once, from its start to its end."""
    if container == "lines":
        return cut_lines(name, content.blocks, size, limits)
    if container == "tar":
        return cut_tar(name, content.blocks, size, limits)
    if container == "prose" and not _is_table_saved_as_text(name, content.first_bytes, spellings):
        return cut_documents(name, content.blocks, limits)
    if container in ("table", "prose"):
        header = find_header(name, content.first_bytes, spellings, any_names=True)
        return cut_table(name, content.blocks, header, size, limits)
    return _cut_json(name, container, content, size, limits)


def _cut_json(name: str, container: Container, content: Content, size: int, limits: Limits) -> Iterator[Excerpt]:
    """Cut JSON that does not have one record on each line."""
    start = data_start(content)
    wrapper = find_wrapper(content.first_bytes, start) if container == "wrapped" else None
    if wrapper:
        start = wrapper.list_start
    blocks = chain([next(content.blocks)[start:]], content.blocks)
    lines = as_lines(name, blocks, in_array=container != "objects", wrapper=wrapper)
    excerpts = cut_lines(name, lines, size, limits)
    return map(wrapper.add_shared_texts, excerpts) if wrapper else excerpts


def _cut_seekable(
    name: str, raw: pa.NativeFile, content: Content, spellings: Spellings, size: int, limits: Limits
) -> Iterator[Cut]:
    """Cut a container that is read from its end. Its library is imported only when it is needed."""
    with _seekable_file(name, raw, content, limits) as file:
        if content.binary == "workbook":
            from raysft.reading.containers.sheets import cut_workbook

            for excerpt in cut_workbook(name, file, spellings, size, limits):
                yield Cut(excerpt, progress=1.0)
        else:
            from raysft.reading.containers.columns import cut_arrow, cut_parquet

            if content.binary == "parquet":
                yield from cut_parquet(name, file, size)
            else:
                yield from cut_arrow(name, file, size)


@contextmanager
def _seekable_file(name: str, raw: pa.NativeFile, content: Content, limits: Limits) -> Iterator[pa.NativeFile]:
    """Give the file itself, or if it is compressed, a temporary copy that is unpacked."""
    if content.is_verbatim:
        yield raw
        return
    with tempfile.NamedTemporaryFile() as copy:
        for block in content.blocks:
            copy.write(block)
            if copy.tell() > limits.unpacked_bytes:
                raise too_large_unpacked(name, limits, "Unpack it, and give that file")
        copy.flush()
        with pa.OSFile(copy.name) as unpacked:
            yield unpacked


def _is_table_saved_as_text(name: str, first_bytes: bytes, spellings: Spellings) -> bool:
    """Return whether a .txt file has a header with two known columns, as a sheet that is saved as text has."""
    try:
        header = find_header(name, first_bytes, spellings)
    except NoHeader:
        return False
    known_columns = len(known_names(header))
    return suffix(name) == "txt" and known_columns > 1 and (header.line == 1 or known_columns == len(header.names))


def _add_heads(cuts: Iterator[Cut], limits: Limits) -> Iterator[Cut]:
    """Outline the first excerpt that has rows, and give that head to every excerpt after it."""
    for first in cuts:
        yield first
        if first.excerpt.kind != "refusal":
            break
    head = None
    for excerpt, progress in cuts:
        if head is None:  # a file of one excerpt never needs it
            head = outline_head(first_rows([first.excerpt], limits))
        yield Cut(replace(excerpt, head=head), progress)
