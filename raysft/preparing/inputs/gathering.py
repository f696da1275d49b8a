"""How the rows of a preference source are brought together by their context, once they are transformed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_digest

from raysft.curation.steps import Step, row_edit, steps_of
from raysft.errors import RaysftError, Reject
from raysft.formats.context import context_of
from raysft.formats.entries import parse_record
from raysft.formats.registry import FORMATS
from raysft.formats.scored.rows import SIDES, context_of_one_answer, holds_whole_group, reads_sides
from raysft.objectives import OBJECTIVES
from raysft.reading.arrow_rows import are_all_filled
from raysft.reading.decode import to_json
from raysft.reading.excerpts import Excerpt, rows_of
from raysft.reading.gathering.scored_rows import Gather
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source


def gather_of(source: Source, recipe: Recipe) -> Gather | None:
    """None where the objective makes no groups of rows."""
    if not OBJECTIVES[recipe.objective].compares:
        return None
    transforms = [step for step in steps_of(source, recipe) if step.name == "transform"]
    bare = recipe.model_copy(update={"sources": [], "eval": []})  # tasks must not get the user's Datasets
    return _ByContext(source.for_tasks(), bare, transforms)


@dataclass(frozen=True, eq=False)
class _ByContext:
    source: Source
    recipe: Recipe
    transforms: list[Step]

    def is_whole(self, excerpt: Excerpt) -> bool:
        if self.transforms or not reads_sides(context_of(self.source, self.recipe)):
            return False
        if excerpt.kind == "arrow":
            return are_all_filled(excerpt.data, SIDES)
        return all(isinstance(row, Reject) or holds_whole_group(row) for _, row in rows_of(excerpt, self.recipe.limits))

    def __call__(self, excerpt: Excerpt) -> Iterator[tuple[int, Any, bytes | None]]:
        context, edit = context_of(self.source, self.recipe), row_edit(self.transforms)
        rows, named = rows_of(excerpt, self.recipe.limits), FORMATS.get(context.format or "")
        has_sides = reads_sides(context)
        for line, row in edit(excerpt.name, rows) if edit else rows:
            messages = None
            if isinstance(row, dict | list) and not (has_sides and holds_whole_group(row)):
                try:
                    messages = context_of_one_answer(parse_record(row, named, context))
                except RaysftError:
                    raise
                except Exception:  # its own task parses it again, and accounts for it
                    messages = None
            yield (
                line,
                row,
                xxh3_128_digest(to_json([(one.role, one.content) for one in messages])) if messages else None,
            )
