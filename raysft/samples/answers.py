"""Counting how many assistant turns are trained, and how many of them hold reasoning, for a split's tally."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from raysft.formats.chat.reasoning import holds_reasoning, may_have_tags
from raysft.formats.columns.chats import Cell, ChatColumns
from raysft.ragged import Flags, flags_of, repeated, starts_of
from raysft.recipe.schema import Recipe
from raysft.types import Chat, Record, trained_turns


def answers_in_records(records: Iterable[Record], recipe: Recipe) -> Counter[str]:
    """Return the counts `answers` and `reasoning_answers`."""
    keeps_reasoning_field = recipe.reasoning != "drop"
    trains_last = recipe.train_on == "last"
    answers = 0
    reasoning_answers = 0
    for record in records:
        if not isinstance(record, Chat):
            continue
        for index in trained_turns(record, trains_last):
            message = record.messages[index]
            has_reasoning_field = keeps_reasoning_field and message.reasoning and not message.reasoning.isspace()
            answers += 1
            if has_reasoning_field or holds_reasoning(message.content):
                reasoning_answers += 1
    return Counter(answers=answers, reasoning_answers=reasoning_answers)


def answers_in_columns(chats: ChatColumns, is_kept: Flags, recipe: Recipe) -> Counter[str]:
    """Return the same counts for the chats whose flag is set. This is the fast twin of `answers_in_records`."""
    if not is_kept.any():
        return Counter()
    trains_last = recipe.train_on == "last"
    cells_by_skeleton = [skeleton.answer_cells[trains_last] for skeleton in chats.skeletons]
    # For each answer, the index of its content: first among its chat's cells, and then among all the cells.
    answer_cells, answer_counts = repeated(cells_by_skeleton, chats.skeleton_numbers[is_kept])
    answer_cells += np.repeat(starts_of(chats.cell_counts)[is_kept], answer_counts)

    has_reasoning = np.zeros(len(chats.cells), bool)
    if recipe.reasoning != "drop":
        reasoning_cells = np.flatnonzero(chats.cell_kinds == Cell.REASONING)
        content_cells = reasoning_cells - 1  # a turn's reasoning is the cell after its content
        has_reasoning[content_cells] = ~flags_of(map(str.isspace, chats.cells[reasoning_cells]))
    tagged_cells = answer_cells[may_have_tags(chats.cells[answer_cells])]
    has_reasoning[tagged_cells] |= flags_of(map(holds_reasoning, chats.cells[tagged_cells]))
    return Counter(answers=len(answer_cells), reasoning_answers=int(has_reasoning[answer_cells].sum()))
