"""The cells of chats as the texts that a plan is filled with, and the patterns that those stand in."""

from collections import defaultdict
from itertools import count
from operator import is_not
from typing import Any, NamedTuple

import numpy as np

from raysft.formats.columns.chats import Cell, ChatColumns, Skeleton
from raysft.ragged import Indices, Objects, flags_of, objects, owners_of, spread, starts_of, sums_of
from raysft.rendering.jinja.shapes import TEXT, Parter, spaced_json
from raysft.rendering.jinja.watch import FIRST_BLANK
from raysft.types import Chat

Patterns = tuple[tuple[int, str], ...]
"""For each cell of a chat that is more or less than one plain text: its number, and its shape."""

_EMPTY_OBJECT = "{}"


class CellTexts(NamedTuple):
    texts: Objects
    counts: Indices
    """How many each chat has."""
    patterns: dict[int, Patterns]
    """By the number of each chat that has any."""


def cell_texts(chats: ChatColumns, parter: Parter) -> CellTexts:
    """A cell is one text, unless it is empty, has white space at an end, or holds one of the parter's markers."""
    kinds = chats.cell_kinds
    strings = chats.cells.copy()
    is_object = kinds == Cell.OBJECT
    strings[is_object] = objects(map(spaced_json, strings[is_object]))
    is_score = kinds == Cell.SCORE
    strings[is_score] = "0"
    listed = strings.tolist()
    is_odd = flags_of(map(is_not, map(str.strip, listed), listed)) | ~flags_of(listed)
    is_odd |= parter.markers.is_in_each(listed)
    is_odd[is_object] |= strings[is_object] == _EMPTY_OBJECT

    odd = np.flatnonzero(is_odd)
    owners = owners_of(chats.cell_counts)[odd]
    numbers = odd - starts_of(chats.cell_counts)[owners]
    odd_texts: list[str] = []
    odd_counts = []
    patterns = defaultdict(list)
    for owner, number, text, is_json in zip(
        owners.tolist(), numbers.tolist(), strings[odd], is_object[odd], strict=True
    ):
        before = len(odd_texts)
        patterns[owner].append((number, text if is_json else parter.shape_of_text(text, odd_texts)))
        odd_counts.append(len(odd_texts) - before)

    counts = (~is_score).astype(np.int64)
    counts[odd] = odd_counts
    texts = np.repeat(strings, counts)
    texts[spread(starts_of(counts)[odd], counts[odd])] = objects(odd_texts)
    return CellTexts(texts, sums_of(counts, chats.cell_counts), {at: tuple(own) for at, own in patterns.items()})


def with_blanks(skeleton: Skeleton, patterns: Patterns) -> tuple[Chat, dict[str, int]] | None:
    """A chat with a blank for each text, and the number of the text that each blank stands for.

    None where an object holds a marker.
    """
    shapes = dict(patterns)
    blanks = map(chr, count(FIRST_BLANK))
    texts: list[str] = []
    cells: list[Any] = []
    for number, kind in enumerate(skeleton.cells.tolist()):
        shape = shapes.get(number, TEXT)
        if kind == Cell.SCORE:
            cells.append(0.0)
        elif kind != Cell.OBJECT:
            first, *others = shape.split(TEXT)
            own = [next(blanks) for _ in others]
            cells.append(first + "".join(blank + after for blank, after in zip(own, others, strict=True)))
            texts += own
        elif shape == _EMPTY_OBJECT:
            cells.append({})
        elif number in shapes:
            return None
        else:
            cells.append({"name": next(blanks)})
            texts.append(spaced_json(cells[-1]))
    return skeleton.chat(cells), {text: number for number, text in enumerate(texts)}
