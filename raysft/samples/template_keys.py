"""Passing on the keys of a record that no format reads, but that the chat template does.

The template gets them as it would from `apply_chat_template`. Notes tell the user which keys were passed on, and which
of the record's variables the template ignores.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raysft.accounting.notes import TEMPLATE_IGNORES, TEMPLATE_READS
from raysft.formats.values import plain_json
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import ReadKeys
from raysft.types import Chat, Message, Record

_OUR_MESSAGE_KEYS = frozenset(["role", "content", "tool_calls", "reasoning", "reasoning_content", "thinking", "get"])
"""The renderer supplies these names on each message, so the data's own are never passed on."""
_OF_THE_RECORD = -1

PassedKey = tuple[int, str, Any]
"""The index of a message or `_OF_THE_RECORD`, a key, and its value. It is serialized into a record's hash."""


def with_template_keys(chat: Chat, read_keys: ReadKeys, outcome: Outcome) -> Chat:
    """Return the chat with the unread keys that the template reads moved into `variables` and `extra`."""
    notes = set()
    for key in chat.variables or ():
        if key in read_keys.variables:
            continue
        if key == "documents":
            notes.add("documents_dropped")
        else:
            notes.add(f"{TEMPLATE_IGNORES}:record:{key}")

    passed = {key: value for key, value in (chat.unread or {}).items() if key in read_keys.variables}
    if passed:
        notes.update(f"{TEMPLATE_READS}:record:{key}" for key in passed)
        chat = replace(chat, variables=plain_json("variables", passed) | (chat.variables or {}))

    for message in chat.messages:
        if message.unread or (message.extra and message.role != "tool"):
            chat = replace(chat, messages=[_with_message_keys(each, read_keys, notes) for each in chat.messages])
            break
    outcome.notes += sorted(notes)
    return chat


def _with_message_keys(message: Message, read_keys: ReadKeys, notes: set[str]) -> Message:
    if message.role != "tool" and "name" in (message.extra or ()) and "name" not in read_keys.message_keys:
        notes.add(f"{TEMPLATE_IGNORES}:message:name")
    keys = read_keys.message_keys.intersection(message.unread or ()) - _OUR_MESSAGE_KEYS
    if not keys:
        return message
    notes.update(f"{TEMPLATE_READS}:message:{key}" for key in keys)
    passed = {key: value for key, value in (message.unread or {}).items() if key in keys}
    return replace(message, extra=plain_json("message", passed) | (message.extra or {}))


def passed_keys(records: Sequence[Record], read_keys: ReadKeys) -> dict[int, list[PassedKey]]:
    """Return the unread keys that the template would get, by the index of each record that has any."""
    message_keys = read_keys.message_keys - _OUR_MESSAGE_KEYS
    if not read_keys.variables and not message_keys:
        return {}
    passed_by_record: dict[int, list[PassedKey]] = {}
    for number, record in enumerate(records):
        if type(record) is not Chat:
            continue
        if record.unread:
            for key in sorted(read_keys.variables & record.unread.keys()):
                passed_by_record.setdefault(number, []).append((_OF_THE_RECORD, key, record.unread[key]))
        if not message_keys:
            continue
        for index, message in enumerate(record.messages):
            if message.unread:
                for key in sorted(message_keys & message.unread.keys()):
                    passed_by_record.setdefault(number, []).append((index, key, message.unread[key]))
    return passed_by_record
