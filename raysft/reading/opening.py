"""This module opens a source's files for a task, and notices a file that changes while it is read."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa

from raysft import files
from raysft.errors import RaysftError
from raysft.reading.listing import InputFile
from raysft.reading.streams import BLOCK_BYTES

THREADS = 16
"""This many files are opened at once."""
_MAX_BYTES_FETCHED_WHOLE = 4 * BLOCK_BYTES


def open_input(file: InputFile) -> pa.NativeFile:
    try:
        if _is_fetched_whole(file):
            return pa.BufferReader(files.read_bytes(file.location))
        return files.open_read(file.location)
    except OSError as error:
        cause = files.redact(str(error))
        raise RaysftError(f"{file.name} cannot be read ({cause}). Check that it is there for every node.") from None


def open_inputs(inputs: Sequence[InputFile]) -> Iterator[pa.NativeFile]:
    """Open the files in order. Remote ones are opened ahead, since a small one costs a round trip and little else."""
    if len(inputs) == 1 or not files.is_url(inputs[0].location):
        yield from map(open_input, inputs)
        return
    with ThreadPoolExecutor(THREADS) as pool:
        pending: deque[Future[pa.NativeFile]] = deque()
        for file in inputs:
            pending.append(pool.submit(open_input, file))
            if len(pending) > THREADS:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


@contextmanager
def refusing_changes(file: InputFile) -> Iterator[None]:
    """Raise if the file changes during the block.

    The file is compared with this node's own earlier look, since the driver's copy may have another time.
    """
    before = None if _is_fetched_whole(file) else files.info(file.location)
    yield
    if before and files.info(file.location) != before:
        raise changed_error(file)


def changed_error(file: InputFile) -> RaysftError:
    return RaysftError(f"{file.name} changed while it was read. Run again once it is written.")


def _is_fetched_whole(file: InputFile) -> bool:
    return file.size <= _MAX_BYTES_FETCHED_WHOLE and files.is_url(file.location)
