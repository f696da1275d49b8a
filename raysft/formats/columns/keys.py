"""This works out, from examples of a file's rows, what each of its keys holds and what type it must have.

The format's `map_keys` names the keys of the prompt and the answer. This file adds those that any format may have, and
the keys of messages. Types are the way to leave a row to the row parser: a key whose type is None must be null, so a
row that uses it is not decoded. A key whose type is Any is metadata.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from raysft.formats.chat.chat_keys import CHAT_KEYS
from raysft.formats.chat.endings import is_reason_key, may_be_cut_off
from raysft.formats.chat.weights import MASK_KEYS
from raysft.formats.columns.decoding import StructType
from raysft.formats.columns.row import RowKeys
from raysft.formats.context import Context
from raysft.formats.meanings import looks_like_link, looks_like_mask
from raysft.formats.registry import FORMATS, MARKER_KEYS, RARE_KEYS, Format, MapKeys
from raysft.formats.schemas import schemas_of
from raysft.formats.scored.judged import may_be_judged
from raysft.formats.sessions.logs import LOG_KEYS
from raysft.formats.values import Row
from raysft.reading.spellings import RECORD_KEYS, SYSTEM_KEYS

_MOST_KEYS = 100
"""Some files use ids as keys."""
_READ_IN_ANY_FORMAT = (RARE_KEYS | MASK_KEYS | CHAT_KEYS | {"objects"}) - MARKER_KEYS
_READ_IN_A_MESSAGE = frozenset([*RECORD_KEYS, "id", "tool_use_id", "refusal"])


@dataclass(frozen=True)
class MessageKeys:
    """The key that holds each part of a file's messages."""

    struct_type: StructType
    role: str
    content: str
    details: dict[str, str]
    """The key for each of `weight`, `reasoning`, `tool_calls`, `name` and `tool_call_id` that the file has."""
    metadata: list[str]


@dataclass(frozen=True)
class FileKeys:
    """All that the column parser must know of a file's keys."""

    row: RowKeys
    struct_type: StructType
    message_lists: frozenset[str]
    """These keys hold lists of messages. The other keys of a prompt or an answer hold texts."""
    messages: MessageKeys | None
    metadata: list[str]


class KeyExamples:
    """The keys that a file's rows have had so far, as the file spells them."""

    def __init__(self) -> None:
        self.values: Row = {}
        """The first value under each key that was not null, if there was one."""
        self.inner_keys: dict[str, dict[str, None]] = {}
        """For each key that holds lists, the keys of the objects in them, as an ordered set."""

    def add(self, row: Any) -> bool:
        """Take in a row, and return whether it showed anything new."""
        if type(row) is not dict or len(self.values) + len(row) > 2 * _MOST_KEYS:
            return False
        is_new = False
        for key, value in row.items():
            if key not in self.values or (self.values[key] is None and value is not None):
                self.values[key] = value
                is_new = True
            if type(value) is list and self._add_inner_keys(key, value):
                is_new = True
        return is_new

    def _add_inner_keys(self, key: str, elements: list[Any]) -> bool:
        inner_keys = self.inner_keys.setdefault(key, {})
        count_before = len(inner_keys)
        for element in elements:
            if type(element) is dict and len(inner_keys) <= _MOST_KEYS:
                inner_keys.update(dict.fromkeys(element))
        return len(inner_keys) > count_before


def map_file_keys(examples: KeyExamples, map_keys: MapKeys, context: Context) -> FileKeys | None:
    """Return what the keys hold, or None if all rows with these keys must be left to the row parser."""
    spellings = _spellings(examples.values, context)
    if spellings is None:
        return None
    ignored_keys = [key for key in spellings if context.ledger.ignores(key)]
    if _may_hold_a_log(examples.values, ignored_keys):
        return None
    if any(schema.renames for schema in schemas_of(tuple(examples.values))):
        return None
    example = {}
    for key, file_key in spellings.items():
        if key not in ignored_keys and examples.values[file_key] is not None:
            example[key] = examples.values[file_key]

    row_keys = map_keys(example, context)
    if row_keys is None or (row_keys.rejected and may_be_judged(example)):
        return None
    row_keys = _with_keys_of_any_format(row_keys, example)

    keys_of_turns = (row_keys.messages, row_keys.answer, row_keys.rejected, row_keys.copy)
    message_lists = frozenset(key for key in keys_of_turns if key and isinstance(example[key], list))
    message_keys = None
    if message_lists:
        inner_keys = [inner_key for key in message_lists for inner_key in examples.inner_keys[spellings[key]]]
        message_keys = _map_message_keys(inner_keys, context)
        if message_keys is None:
            return None

    # Each line overrides those before it.
    types: dict[str, Any] = dict.fromkeys(spellings, None)  # a key that has been null so far must be so still
    types |= dict.fromkeys([*ignored_keys, *(example.keys() - row_keys.refused)], Any)
    types |= dict.fromkeys(row_keys.keys_to_read(), str | None)
    types |= dict.fromkeys(row_keys.scores, float | None)
    if row_keys.tools:
        types[row_keys.tools] = list | str | None
    if message_keys:
        message_struct = message_keys.struct_type.struct
        types |= dict.fromkeys(message_lists, list[message_struct] | None)  # type: ignore[valid-type]
    metadata = [key for key in example if types[key] is Any]
    return FileKeys(row_keys, StructType(types, spellings), message_lists, message_keys, metadata)


def _spellings(file_keys: Collection[str], context: Context) -> dict[str, str] | None:
    """Return the file's key for each of raysft's, or None if two stand for the same or a struct cannot have one."""
    if len(file_keys) > _MOST_KEYS or not all(map(_can_name_a_field, file_keys)):
        return None
    spellings = {context.keys.known(file_key) or file_key: file_key for file_key in file_keys}
    if len(spellings) < len(file_keys):
        return None
    return spellings


def _can_name_a_field(key: Any) -> bool:
    # msgspec takes no name that JSON would escape.
    return type(key) is str and key.isprintable() and '"' not in key and "\\" not in key


def _may_hold_a_log(file_keys: Collection[str], ignored_keys: list[str]) -> bool:
    if LOG_KEYS.intersection(file_keys) - {"history"}:
        return True
    # Many Alpaca files have an empty `history`, so a guard looks at each row's. An ignored key gets no guard, and yet
    # it may hold a log, whatever the recipe says.
    return "history" in file_keys and "history" in ignored_keys


def _with_keys_of_any_format(row_keys: RowKeys, example: Row) -> RowKeys:
    """Add the keys that the row parser reads whatever the format is."""
    guards = dict(row_keys.guards)
    for other_format in FORMATS.values():
        if other_format.marker_key and other_format.marker_key in example:
            guards[other_format.marker_key] = partial(_marks_as, other_format, example)
    if "history" in example:
        guards["history"] = lambda history: history not in ([], "")
    for key in filter(is_reason_key, example):
        guards[key] = may_be_cut_off
    link_keys = frozenset(filter(looks_like_link, example))
    return replace(
        row_keys,
        system=_first_in(example, *SYSTEM_KEYS),
        tools=_first_in(example, "tools"),
        refused=(row_keys.refused | _READ_IN_ANY_FORMAT | link_keys) - {"history"},
        guards=guards,
    )


def _marks_as(other_format: Format, example: Row, marker: Any) -> bool:
    """Return whether this value of a format's `marker_key` may make a row one of that format."""
    assert other_format.marker_key and other_format.claims_row
    return isinstance(marker, dict) or other_format.claims_row(example | {other_format.marker_key: marker})


def _map_message_keys(file_keys: list[str], context: Context) -> MessageKeys | None:
    spellings = _spellings(dict.fromkeys(file_keys), context) or {}
    role = _first_in(spellings, "role", "from")
    content = _first_in(spellings, "content", "text", "value")
    if role is None or content is None:
        return None
    details: dict[str, str] = {key: key for key in ("weight", "tool_calls", "name", "tool_call_id") if key in spellings}
    reasoning = _first_in(spellings, "reasoning_content", "reasoning", "thinking")
    if reasoning:
        details["reasoning"] = reasoning
    details = {detail: key for detail, key in details.items() if not context.ledger.ignores(key)}

    types: dict[str, Any] = dict.fromkeys(spellings, Any)
    types |= dict.fromkeys(filter(_may_be_read_in_a_message, spellings), None)
    types |= dict.fromkeys([role, content, *details.values()], str | None)
    if "weight" in details:
        types["weight"] = float | None
    if "tool_calls" in details:
        types["tool_calls"] = list | None
    metadata = [key for key in spellings if types[key] is Any and not context.ledger.ignores(key)]
    return MessageKeys(StructType(types, spellings), role, content, details, metadata)


def _may_be_read_in_a_message(key: str) -> bool:
    return key in _READ_IN_A_MESSAGE or looks_like_mask(key) or looks_like_link(key) or is_reason_key(key)


def _first_in(keys: Collection[str], *wanted: str) -> str | None:
    return next((key for key in wanted if key in keys), None)
