"""This module cuts JSONL, or any other text, into excerpts at line ends.

It works on whole blocks of bytes, and never makes an object for a line.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from raysft.reading.excerpts import Excerpt, refusal_excerpt
from raysft.reading.refusals import too_large
from raysft.reading.streams import BLOCK_BYTES, PEEK_BYTES
from raysft.recipe.reading import Limits

_NEWLINE = ord("\n")


def count_newlines(data: bytes | memoryview) -> int:
    """Count newlines several times as fast as `bytes.count`. It goes in small steps, which stay in the CPU's cache."""
    text = np.frombuffer(data, np.uint8)
    starts = range(0, len(text), BLOCK_BYTES)
    return sum(int(np.count_nonzero(text[start : start + BLOCK_BYTES] == _NEWLINE)) for start in starts)


@dataclass
class _Pending:
    """These are the bytes that have been read and are not yet in an excerpt."""

    parts: list[memoryview] = field(default_factory=list)
    size: int = 0
    newlines: int = 0
    open_line_size: int = 0
    """This many bytes follow the last newline."""

    def add(self, block: bytes, start: int, end: int) -> None:
        part = memoryview(block)[start:end]
        self.parts.append(part)
        self.size += len(part)
        self.newlines += count_newlines(part)
        last_newline = block.rfind(b"\n", start, end)
        if last_newline < 0:
            self.open_line_size += len(part)
        else:
            self.open_line_size = end - last_newline - 1


def cut_lines(
    name: str, blocks: Iterable[bytes], size: int, limits: Limits, line: int = 1, skip: int = 0
) -> Iterator[Excerpt]:
    """Cut text into excerpts, each of which ends with the line that takes it to `size` bytes.

    The text starts on line `line`, `skip` bytes into the first block. A line over the limit is refused, and is dropped
    as it comes, so that it is never in memory whole.
    """
    pending = _Pending()
    is_dropping = False
    for block in blocks:
        start = skip
        skip = 0
        if is_dropping:
            if b"\n" not in block:
                continue
            start = block.index(b"\n") + 1
            is_dropping = False
        while (newline := block.find(b"\n", start + max(0, size - pending.size - 1))) >= 0:
            pending.add(block, start, newline + 1)
            yield Excerpt(name, "lines", b"".join(pending.parts), line)
            line += pending.newlines
            pending = _Pending()
            start = newline + 1
        pending.add(block, start, len(block))
        if pending.open_line_size > limits.record_bytes:
            if pending.newlines:
                yield Excerpt(name, "lines", b"".join(pending.parts)[: -pending.open_line_size], line)
            yield refusal_excerpt(name, line + pending.newlines, too_large(limits))
            line += pending.newlines + 1
            pending = _Pending()
            is_dropping = True
    if pending.size:
        yield Excerpt(name, "lines", b"".join(pending.parts), line)


def cut_range(name: str, raw: pa.NativeFile, start: int, end: int, line: int, limits: Limits) -> Iterator[Excerpt]:
    """Cut out the lines that start within a byte range. `line` is the line that holds byte `start`."""
    read_start = max(0, start - 1)  # the byte before the range shows whether a line starts right at `start`
    raw.seek(read_start)
    data = raw.read(end - read_start)
    skip = 0
    if start:
        skip = data.find(b"\n") + 1
        if skip in (0, len(data)):  # no line starts within the range
            return iter(())
        if skip > 1:  # the line that holds `start` belongs to the range before
            line += 1
    return cut_lines(name, _read_to_line_end(data, raw), len(data) + 1, limits, line=line, skip=skip)


def _read_to_line_end(block: bytes, raw: pa.NativeFile) -> Iterator[bytes]:
    """Yield the block, and then the rest of its last line, in reads that grow."""
    read_size = PEEK_BYTES
    yield block
    while block and not block.endswith(b"\n"):
        rest_of_line, newline, _ = raw.read(read_size).partition(b"\n")
        block = rest_of_line + newline
        read_size = min(2 * read_size, 8 * BLOCK_BYTES)
        yield block
