"""Decide what becomes of the events, parts and fields that a log's reader does not know.

Each is listed among the unread keys. If it may have reached the model it is also a gap, and the turns after it are not
trained. In each function, `what` names the object in the message for the user, as "an event" does.
"""

from typing import Any

from raysft.formats.context import Context
from raysft.formats.sessions.turns import Gap
from raysft.formats.values import Row, strings_in
from raysft.reading.spellings import words, yaml_key

_LONGEST_ID = 80
_LINK_WORDS = frozenset(["parent", "previous", "history", "fork", "forked", "inherited", "continued", "resumed"])
"""A field with one of these in its name may point at history that is logged elsewhere."""
_TEXT_WORDS = frozenset(["text", "content", "prompt", "summary", "instructions"])
"""A field whose name ends in one of these holds text, even if that is a single word."""


def unknown_kind_gaps(what: str, kind: Any, body: Any, context: Context) -> list[Gap]:
    """Return a gap if an event or a part of an unknown kind holds any string. `body` is it without ids and times."""
    name = str(kind)
    if context.ledger.ignores(name):
        return []
    context.ledger.unread("status event", {name: body or True})  # the ledger would pass over an empty body
    if not _filled_strings(body):
        return []
    return [_gap_for(f"{what} of the unknown kind `{name:.60}`", name)]


def unknown_status_gaps(what: str, kind: Any, body: Row, context: Context) -> list[Gap]:
    """Return a gap if an unknown event that stands beside the chat holds more than ids and labels."""
    suspect_fields = {key: value for key, value in body.items() if _may_be_context(str(key), value)}
    return unknown_kind_gaps(what, kind, suspect_fields, context)


def unknown_field_gaps(what: str, fields: Row, context: Context) -> list[Gap]:
    """Return a gap for each of these unknown fields that holds text or a link to other history.

    Other fields make no gap, because tools add ids, flags and labels with each version.
    """
    gaps = []
    for key, value in fields.items():
        name = str(key)
        if context.ledger.ignores(name):
            continue
        context.ledger.unread("log entry", {name: value})
        if _may_be_context(name, value):
            gaps.append(_gap_for(f"the unknown field `{name:.60}` of {what}", name))
    return gaps


def _gap_for(subject: str, name: str) -> Gap:
    remedy = f"If the model never saw it, give `ignore_keys: [{yaml_key(name[:200])}]`"
    return Gap(f"{subject} may have reached the model", remedy)


def _may_be_context(name: str, value: Any) -> bool:
    name_words = words(name)
    if value and not _LINK_WORDS.isdisjoint(name_words):
        return True
    strings = _filled_strings(value)
    if strings and name_words and name_words[-1] in _TEXT_WORDS:
        return True
    return any(map(_is_text, strings))


def _filled_strings(value: Any) -> list[str]:
    return [string for string in strings_in(value) if string.strip()]


def _is_text(string: str) -> bool:
    """Return whether a string is more than an id or a label."""
    return len(string.split()) > 1 or not string.isascii() or len(string) > _LONGEST_ID
