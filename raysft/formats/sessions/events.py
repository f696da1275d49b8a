"""An event is one row of a log. Every reader uses these functions to get at its values, and to report the rest."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from raysft.formats.context import Context
from raysft.formats.values import Row, structure, wrong_type


class LogEvent(NamedTuple):
    file: str
    line: int
    row: Row


def object_under(row: Row, key: str) -> Row:
    """Return the object under a key, which may be saved as text. It is empty where there is none."""
    value = structure(key, row.get(key))
    if value is not None and not isinstance(value, dict):
        raise wrong_type(key, value, "an object")
    return value or {}


def objects_under(row: Row, key: str) -> list[Row]:
    """Return the list of objects under a key, which may be saved as text. It is empty where there is none."""
    value = structure(key, row.get(key)) or []
    if not isinstance(value, list) or not all(isinstance(element, dict) for element in value):
        raise wrong_type(key, value, "a list of objects")
    return value


def without(row: Row, keys: Collection[str]) -> Row:
    return {key: value for key, value in row.items() if key not in keys}


def note_status(kind: Any, row: Row, context: Context) -> None:
    """List a status event, which is no part of the chat, among the unread keys."""
    context.ledger.unread("status event", {str(kind): row})


def note_unread(row: Row, read: Iterable[str], context: Context) -> None:
    """List among the unread keys each key of `row` that is not in `read`."""
    context.ledger.unread("log entry", without(row, set(read)))
