"""This module rewrites a JSON array, or a series of indented objects, as one record a line.

One task does this for a whole file, so it is done in numpy, a block at a time: quotes give the strings, and the
brackets outside them give the depth. A mark is a bracket, a comma or a newline outside any string. The records
themselves are parsed later, in parallel.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.errors import RaysftError
from raysft.reading.containers.wrappers import Wrapper

_NEWLINE = ord("\n")
_RETURN = ord("\r")
_SPACE = ord(" ")
_QUOTE = ord('"')
_COMMA = ord(",")
_BACKSLASH = ord("\\")
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
_BLOCKS_AFTER_LIST = 4
"""If more blocks than this follow a wrapped list, they are taken to hold another list."""


@dataclass
class _ScanState:
    """One block leaves this state to the next."""

    is_escaped: bool = False
    in_string: bool = False
    depth: int = 0
    record_number: int = 1


class _Marks(NamedTuple):
    """These are the marks of one block. Each array has an element for each mark."""

    offsets: NDArray[np.intp]
    characters: NDArray[np.uint8]
    depths: NDArray[np.int32]
    """This is the depth just after the mark."""
    first_fault: int
    """This is the offset of the first stray bracket or newline in a string, or the block's length if it has none."""


def as_lines(name: str, blocks: Iterator[bytes], in_array: bool, wrapper: Wrapper | None = None) -> Iterator[bytes]:
    """Yield the blocks with each record on a line. The records are in an array, or else follow each other.

    An array inside a wrapper ends at its closing bracket, and what follows it is only checked.
    """
    state = _ScanState()
    blocks = filter(None, blocks)
    for block in blocks:
        text = np.frombuffer(block, np.uint8).copy()
        marks = _find_marks(text, state)
        # These brackets each close a value at the top level.
        closings = marks.offsets[(marks.depths == 0) & (_DEPTH_CHANGE[marks.characters] < 0)]
        ends_wrapped_list = wrapper is not None and len(closings) > 0
        stop = int(closings[0]) + 1 if ends_wrapped_list else len(text)

        text[marks.offsets[marks.characters == _NEWLINE]] = _RETURN
        is_comma = marks.characters == _COMMA
        if in_array:
            record_ends = np.sort(np.concatenate([closings, marks.offsets[is_comma & (marks.depths == 1)]]))
            text[marks.offsets[(marks.characters == ord("[")) & (marks.depths == 1)]] = _SPACE
            text[record_ends] = _NEWLINE
        else:
            record_ends = closings
            text[marks.offsets[is_comma & (marks.depths == 0)]] = _SPACE
            text = np.insert(text, record_ends + 1, _NEWLINE)

        if marks.first_fault < stop:
            record_number = state.record_number + int(np.searchsorted(record_ends, marks.first_fault))
            raise RaysftError(
                f"{name}: record {record_number:,} has a stray quote or bracket, or a line break inside a string, "
                'so the records after it cannot be told apart. Mend it: in a string, write \\" and \\n.'
            )
        state.record_number += len(record_ends)
        if wrapper and ends_wrapped_list:
            yield text[:stop].tobytes()
            _check_after_list(name, block[stop:], blocks, wrapper)
            return
        yield text.tobytes()
    if state.depth or state.in_string:
        raise RaysftError(
            f"{name}: the JSON is never closed. The file is cut off, or record {state.record_number:,} lacks a quote "
            "or a bracket. Copy it again, or mend that record."
        )


def _find_marks(text: NDArray[np.uint8], state: _ScanState) -> _Marks:
    """Find the marks of a block, and move `state` on to its end."""
    folded = text | 0x20  # this turns square brackets into curly ones
    is_bracket = (folded == ord("{")) | (folded == ord("}"))
    is_candidate = is_bracket | (text == _QUOTE) | (text == _COMMA) | (text == _NEWLINE)
    escaped = _find_escaped(text, state)
    is_candidate[escaped[text[escaped] == _QUOTE]] = False

    offsets = np.flatnonzero(is_candidate)
    characters = text[offsets]
    is_quote = characters == _QUOTE
    in_string = np.logical_xor.accumulate(is_quote) ^ state.in_string
    faults = offsets[in_string & (characters == _NEWLINE)][:1].tolist()
    if len(offsets):
        state.in_string = bool(in_string[-1])

    outside = np.flatnonzero(~(in_string | is_quote))
    offsets = offsets[outside]
    characters = characters[outside]
    depths = np.cumsum(_DEPTH_CHANGE[characters], dtype=np.int32) + state.depth
    faults += offsets[depths < 0][:1].tolist()
    if len(offsets):
        state.depth = int(depths[-1])
    return _Marks(offsets, characters, depths, first_fault=min(faults, default=len(text)))


def _find_escaped(text: NDArray[np.uint8], state: _ScanState) -> NDArray[np.intp]:
    """Return the offsets of the bytes that a backslash escapes. Note in `state` if the next block starts with one."""
    backslashes = np.flatnonzero(text == _BACKSLASH)
    if state.is_escaped:
        backslashes = np.concatenate([[-1], backslashes])
    # In a run of backslashes, the first, third and so on escape the next byte.
    indices = np.arange(len(backslashes))
    starts_run = np.diff(backslashes, prepend=-3) > 1
    index_in_run = indices - np.maximum.accumulate(np.where(starts_run, indices, 0))
    escaped = backslashes[index_in_run & 1 == 0] + 1
    state.is_escaped = bool(len(escaped) and escaped[-1] == len(text))
    return escaped[:-1] if state.is_escaped else escaped


def _check_after_list(name: str, rest_of_block: bytes, blocks: Iterator[bytes], wrapper: Wrapper) -> None:
    """Raise unless what follows a wrapped list only closes its wrapper, with nothing that the records would need."""
    rest = b"".join(chain([rest_of_block], islice(blocks, _BLOCKS_AFTER_LIST))).rstrip().removesuffix(b"```")
    if re.search(rb"\[\s*\{", rest) or next(blocks, None):
        raise RaysftError(f"{name} holds more than one list of records. Save each list to a file of its own.")
    if not rest.rstrip().endswith(b"}"):
        raise RaysftError(f"{name}: the JSON is never closed. The file is cut off: copy it again.")
    wrapper.check_end(name, rest)
