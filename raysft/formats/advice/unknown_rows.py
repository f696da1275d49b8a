"""Advice for rows that no format reads. `formats/entries.py` adds it to the message that rejects them.

It is the first of these that fits: to gather the rows, to map their keys, or to write a transform.
"""

from raysft.errors import Reject, Skip
from raysft.formats.advice.mappings import advise_mapping
from raysft.formats.advice.transforms import advise_transform, session_key
from raysft.formats.context import Context, context_of
from raysft.formats.row_parser import parse_alone
from raysft.formats.sessions.logs import is_event
from raysft.formats.values import Row
from raysft.reading.gathering.kinds import BY_FILE
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source


def advise_on_row(rejected_row: Row, first_rows: list[Row], source: Source, recipe: Recipe) -> str:
    """Return what to do about rows that have this one's keys, given the first rows of its file."""
    context = context_of(source, recipe)
    readable_rows = [row for row in first_rows if _is_readable(row, context)]
    if 2 * len(readable_rows) > len(first_rows):
        return ""  # the file is fine, and this row is merely damaged
    similar_rows = [row for row in first_rows if row.keys() == rejected_row.keys()] or [rejected_row]
    example = context.keys.respelled(similar_rows[0])
    if is_event(example):
        key = session_key(similar_rows) or BY_FILE
        return f'It is one event of a session. Give --group-by {key}; a transform then gets {{"rows": [...]}}.'
    return advise_mapping(example, similar_rows, source, recipe) or advise_transform(similar_rows, source, recipe)


def _is_readable(row: Row, context: Context) -> bool:
    try:
        parse_alone(row, context)
    except Skip:
        return True
    except Reject:
        return False
    return True
