"""The lists in which a log's reader names the fields and the parts that it knows.

A reader checks each object of its log against such a list. Whatever the list lacks goes to `unknown.py`.
"""

from collections.abc import Mapping
from typing import Any

from raysft.formats.context import Context
from raysft.formats.sessions.events import without
from raysft.formats.sessions.turns import Gap, text_part
from raysft.formats.sessions.unknown import unknown_field_gaps, unknown_kind_gaps
from raysft.formats.values import Row, wrong_type
from raysft.reading.spellings import squeezed


def name_set(names: str, *, any_spelling: bool = False) -> frozenset[str]:
    """Return the names that a text lists. With `any_spelling`, a name is to be squeezed before it is looked up."""
    if any_spelling:
        return frozenset(map(squeezed, names.split()))
    return frozenset(names.split())


class KnownFields:
    """The fields of one kind of object in a log. Each list is a text of names with spaces between them.

    The reader uses the fields in `read`. The model is never shown those in `unseen` and `unreported`. The two differ
    only in that `unseen` fields are listed among the unread keys.
    """

    def __init__(self, read: str = "", *, unseen: str = "", unreported: str = "", any_spelling: bool = False) -> None:
        self.any_spelling = any_spelling
        self.read = name_set(read, any_spelling=any_spelling)
        self.unseen = name_set(unseen, any_spelling=any_spelling)
        self.read_or_unreported = self.read | name_set(unreported, any_spelling=any_spelling)


def field_gaps(what: str, row: Row, known: KnownFields, context: Context) -> list[Gap]:
    """Return the gaps for the unknown fields of `row`, and report its unread ones. `what` names it in a message."""
    if row.keys() <= known.read_or_unreported:
        return []
    unseen = {}
    unknown = {}
    for key, value in row.items():
        name = squeezed(str(key)) if known.any_spelling else key
        if name in known.read_or_unreported:
            continue
        if name in known.unseen:
            unseen[key] = value
        else:
            unknown[key] = value
    context.ledger.unread("log entry", unseen)
    return unknown_field_gaps(what, unknown, context)


def read_fields(what: str, row: Row, known: KnownFields, gaps: list[Gap], context: Context) -> Row:
    """Return the fields of `row` that are read, and add to `gaps` those that are unknown."""
    if known.any_spelling:
        fields = {key: value for key, value in row.items() if squeezed(str(key)) in known.read}
    else:
        fields = {key: value for key, value in row.items() if key in known.read}
    if len(fields) < len(row):
        gaps += field_gaps(what, row, known, context)
    return fields


def read_parts(content: Any, kinds: Mapping[str, KnownFields], gaps: list[Gap], context: Context) -> list[Row]:
    """Return a message's content as typed parts of these kinds, and add to `gaps` what is unknown."""
    if not isinstance(content, list):
        content = [content]
    parts = []
    for part in content:
        if part is None:
            continue
        if isinstance(part, str):
            parts.append(text_part(part))
            continue
        if not isinstance(part, dict):
            raise wrong_type("content", part, "a string or a list of typed parts")
        kind = str(part.get("type"))
        if kind in kinds:
            parts.append(read_fields(f"a part `{kind}`", part, kinds[kind], gaps, context))
        else:
            gaps += unknown_kind_gaps("a part", kind, without(part, {"type"}), context)
    return parts
