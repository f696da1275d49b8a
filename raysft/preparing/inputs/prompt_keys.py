"""This module finds the prompt of each row of a preference source, so that reading can gather a prompt's answers.

A row is transformed and parsed for that, and its key is a hash of the messages before its answer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_digest

from raysft.curation.steps import Step, row_edit, steps_of
from raysft.errors import RaysftError, Reject
from raysft.formats.context import Context, context_of
from raysft.formats.registry import FORMATS, Format
from raysft.formats.row_parser import parse_record
from raysft.formats.scored.groups import SIDES, holds_whole_group, prompt_of_single_answer, reads_sides
from raysft.objectives import OBJECTIVES
from raysft.reading.arrow_rows import are_all_filled
from raysft.reading.decode import to_json
from raysft.reading.excerpts import Excerpt, edited_rows_of, rows_of
from raysft.reading.gathering.scored_rows import PromptKeys
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source


def prompt_keys_of(source: Source, recipe: Recipe) -> PromptKeys | None:
    """Return what finds the prompts of a source's rows, or None if the objective compares no answers."""
    if not OBJECTIVES[recipe.objective].compares:
        return None
    transforms = [step for step in steps_of(source, recipe) if step.name == "transform"]
    recipe_for_tasks = recipe.model_copy(update={"sources": [], "eval": []})  # tasks must not get the user's Datasets
    return _ParsedPromptKeys(source.for_tasks(), recipe_for_tasks, transforms)


@dataclass(frozen=True, eq=False)
class _ParsedPromptKeys:
    source: Source
    recipe: Recipe
    transforms: list[Step]

    def holds_whole_groups(self, excerpt: Excerpt) -> bool:
        if self.transforms or not reads_sides(context_of(self.source, self.recipe)):
            return False
        if excerpt.kind == "arrow":
            return are_all_filled(excerpt.data, SIDES)
        return all(isinstance(row, Reject) or holds_whole_group(row) for _, row in rows_of(excerpt, self.recipe.limits))

    def keyed_rows(self, excerpt: Excerpt) -> Iterator[tuple[int, Any, bytes | None]]:
        context = context_of(self.source, self.recipe)
        named_format = FORMATS.get(context.format or "")
        may_be_pairs = reads_sides(context)
        for line, row in edited_rows_of(excerpt, self.recipe.limits, row_edit(self.transforms)):
            if not isinstance(row, dict | list) or (may_be_pairs and holds_whole_group(row)):
                yield line, row, None
            else:
                yield line, row, _prompt_key(row, named_format, context)


def _prompt_key(row: Any, named_format: Format | None, context: Context) -> bytes | None:
    """Return a hash of the messages before a row's one answer, or None for any other row."""
    try:
        messages = prompt_of_single_answer(parse_record(row, named_format, context))
    except RaysftError:
        raise
    except Exception:  # the row's own task parses it again, and accounts for it
        return None
    if not messages:
        return None
    return xxh3_128_digest(to_json([(message.role, message.content) for message in messages]))
