"""Align the tokens of two samples, by the bytes that they stand for."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any

from raysft.inspecting.vocabulary import Spelling

_MOST_ALIGNED_TOKENS = 500
"""Aligning tokens takes quadratic time. So lines are aligned first, and longer lines that differ are one difference."""


def align(old: list[Spelling], new: list[Spelling]) -> Iterator[tuple[bool, range, range]]:
    """Cut both lists into stretches, and yield whether each pair of them is equal."""
    old_bounds = _line_bounds(old)
    new_bounds = _line_bounds(new)
    old_lines = [tuple(old[start:end]) for start, end in pairwise(old_bounds)]
    new_lines = [tuple(new[start:end]) for start, end in pairwise(new_bounds)]
    for _, old_from, old_to, new_from, new_to in SequenceMatcher(None, old_lines, new_lines).get_opcodes():
        old_range = range(old_bounds[old_from], old_bounds[old_to])
        yield from _align_tokens(old, new, old_range, range(new_bounds[new_from], new_bounds[new_to]))


def _line_bounds(spellings: list[Spelling]) -> list[int]:
    line_ends = [index + 1 for index, spelling in enumerate(spellings) if b"\n" in spelling.data]
    return sorted({0, *line_ends, len(spellings)})


def _align_tokens(
    old: list[Spelling], new: list[Spelling], old_range: range, new_range: range
) -> Iterator[tuple[bool, range, range]]:
    old_part = old[old_range.start : old_range.stop]
    new_part = new[new_range.start : new_range.stop]
    head = shared_length(old_part, new_part)
    tail = shared_length(old_part[head:][::-1], new_part[head:][::-1])
    old_middle = old_range[head : len(old_range) - tail]
    new_middle = new_range[head : len(new_range) - tail]

    yield True, old_range[:head], new_range[:head]
    if max(len(old_middle), len(new_middle)) > _MOST_ALIGNED_TOKENS:
        yield False, old_middle, new_middle
    else:
        old_part = old[old_middle.start : old_middle.stop]
        new_part = new[new_middle.start : new_middle.stop]
        matcher = SequenceMatcher(None, old_part, new_part, autojunk=False)
        for change, old_from, old_to, new_from, new_to in matcher.get_opcodes():
            yield change == "equal", old_middle[old_from:old_to], new_middle[new_from:new_to]
    yield True, range(old_middle.stop, old_range.stop), range(new_middle.stop, new_range.stop)


def shared_length(left: Sequence[Any], right: Sequence[Any]) -> int:
    """Return the length of the common prefix."""
    for index, (left_item, right_item) in enumerate(zip(left, right, strict=False)):
        if left_item != right_item:
            return index
    return min(len(left), len(right))
