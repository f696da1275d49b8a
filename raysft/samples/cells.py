"""Taking the cells of chats in columns apart into texts and patterns, for the column builder.

A cell is one value of a chat, such as a message's content. Most cells are one plain text, which a template can only
copy. But a template may react to white space at an end, to an empty cell, or to one of its own markers. Such a cell is
irregular: it is split into its plain texts and a pattern that keeps the rest. With `T` for a text, the cell
`"<think>why</think> so"` has the pattern `"<think>T</think> T"` and the texts `"why"` and `"so"`.
"""

from collections import defaultdict
from itertools import count
from operator import is_not
from typing import Any, NamedTuple

import numpy as np

from raysft.formats.columns.chats import Cell, ChatColumns, Skeleton
from raysft.ragged import Indices, Objects, flags_of, objects, owners_of, spread, starts_of, sums_of
from raysft.rendering.jinja.shapes import TEXT_PLACEHOLDER, ShapeSplitter, spaced_json
from raysft.rendering.jinja.watch import FIRST_PLACEHOLDER
from raysft.types import Chat

Patterns = tuple[tuple[int, str], ...]
"""The number and the pattern of each irregular cell of one chat."""

_EMPTY_OBJECT = "{}"


class CellTexts(NamedTuple):
    texts: Objects
    """The plain texts of all the chats, end to end."""
    counts: Indices
    """How many texts each chat has."""
    patterns: dict[int, Patterns]
    """The patterns, by the number of each chat that has any."""


class PlaceholderChat(NamedTuple):
    """A chat with a placeholder for each text. It stands for every chat of its skeleton and patterns."""

    chat: Chat
    text_numbers: dict[str, int]
    """For each placeholder, the number of the text that it stands for."""


def split_cells(chats: ChatColumns, splitter: ShapeSplitter) -> CellTexts:
    """Return the chats' texts and patterns. An object counts as the text of its JSON, and a score has no text."""
    strings = chats.cells.copy()
    is_object = chats.cell_kinds == Cell.OBJECT
    is_score = chats.cell_kinds == Cell.SCORE
    strings[is_object] = objects(map(spaced_json, strings[is_object]))
    strings[is_score] = "0"  # any plain text will do

    string_list = strings.tolist()
    # `strip` returns the very same object if there is nothing to strip.
    has_outer_space = flags_of(map(is_not, map(str.strip, string_list), string_list))
    is_irregular = has_outer_space | ~flags_of(string_list) | splitter.markers.occurs_in(string_list)
    is_irregular[is_object] |= strings[is_object] == _EMPTY_OBJECT

    # Only the irregular cells are looked at one by one.
    irregular = np.flatnonzero(is_irregular)
    chat_numbers = owners_of(chats.cell_counts)[irregular]
    cell_numbers = irregular - starts_of(chats.cell_counts)[chat_numbers]
    irregular_texts: list[str] = []
    irregular_counts = []
    patterns = defaultdict(list)
    for chat_number, cell_number, string, is_json in zip(
        chat_numbers.tolist(), cell_numbers.tolist(), strings[irregular], is_object[irregular], strict=True
    ):
        texts_before = len(irregular_texts)
        pattern = string if is_json else splitter.shape_of_text(string, irregular_texts)
        patterns[chat_number].append((cell_number, pattern))
        irregular_counts.append(len(irregular_texts) - texts_before)

    texts_by_cell = np.where(is_score, 0, 1)
    texts_by_cell[irregular] = irregular_counts
    texts = np.repeat(strings, texts_by_cell)
    texts[spread(starts_of(texts_by_cell)[irregular], texts_by_cell[irregular])] = objects(irregular_texts)
    return CellTexts(
        texts=texts,
        counts=sums_of(texts_by_cell, chats.cell_counts),
        patterns={number: tuple(chat_patterns) for number, chat_patterns in patterns.items()},
    )


def placeholder_chat(skeleton: Skeleton, patterns: Patterns) -> PlaceholderChat | None:
    """Return the chat that stands for this skeleton and these patterns, or None if an object holds a marker."""
    patterns_by_cell = dict(patterns)
    placeholders = map(chr, count(FIRST_PLACEHOLDER))
    texts: list[str] = []
    cells: list[Any] = []
    for number, kind in enumerate(skeleton.cells.tolist()):
        pattern = patterns_by_cell.get(number, TEXT_PLACEHOLDER)
        if kind == Cell.SCORE:
            cells.append(0.0)
        elif kind != Cell.OBJECT:
            cell, *literals = pattern.split(TEXT_PLACEHOLDER)
            for literal in literals:
                placeholder = next(placeholders)
                texts.append(placeholder)
                cell += placeholder + literal
            cells.append(cell)
        elif pattern == _EMPTY_OBJECT:
            cells.append({})
        elif number in patterns_by_cell:
            return None
        else:
            placeholder_object = {"name": next(placeholders)}
            texts.append(spaced_json(placeholder_object))
            cells.append(placeholder_object)
    return PlaceholderChat(skeleton.chat(cells), {text: number for number, text in enumerate(texts)})
