"""Keys that only a template can know: it gets those that it reads, and the user hears of those that it does not."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raysft.accounting.notes import TEMPLATE_IGNORES, TEMPLATE_READS
from raysft.formats.values import plain_json
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import ReadKeys
from raysft.types import Chat, Message, Record

_OUR_MESSAGE_KEYS = frozenset(["role", "content", "tool_calls", "reasoning", "reasoning_content", "thinking", "get"])


def with_template_keys(chat: Chat, reads: ReadKeys, outcome: Outcome) -> Chat:
    """The chat with its unread keys passed on where the template reads them, as `apply_chat_template` would."""
    notes = {f"{TEMPLATE_IGNORES}:record:{key}" for key in chat.variables or () if key not in reads.variables}
    if f"{TEMPLATE_IGNORES}:record:documents" in notes:
        notes ^= {f"{TEMPLATE_IGNORES}:record:documents", "documents_dropped"}
    if passed := {key: value for key, value in (chat.unread or {}).items() if key in reads.variables}:
        notes.update(f"{TEMPLATE_READS}:record:{key}" for key in passed)
        chat = replace(chat, variables=plain_json("variables", passed) | (chat.variables or {}))
    for message in chat.messages:
        if message.unread or (message.extra and message.role != "tool"):
            chat = replace(chat, messages=[_with_keys(one, reads, notes) for one in chat.messages])
            break
    outcome.notes += sorted(notes)
    return chat


def passed_keys(records: Sequence[Record], reads: ReadKeys) -> dict[int, list[tuple[int, str, Any]]]:
    """The unread keys that the template gets, by the record's index: a message's index or -1, the key and its value."""
    found: dict[int, list[tuple[int, str, Any]]] = {}
    of_messages = reads.of_messages - _OUR_MESSAGE_KEYS
    for number, record in enumerate(records if reads.variables or of_messages else ()):
        if type(record) is not Chat:
            continue
        if record.unread:
            found[number] = [(-1, key, record.unread[key]) for key in sorted(reads.variables & record.unread.keys())]
        for at, message in enumerate(record.messages if of_messages else ()):
            if message.unread and (keys := of_messages & message.unread.keys()):
                found.setdefault(number, []).extend((at, key, message.unread[key]) for key in sorted(keys))
    return {number: keys for number, keys in found.items() if keys}


def _with_keys(message: Message, reads: ReadKeys, notes: set[str]) -> Message:
    if message.role != "tool" and "name" in (message.extra or ()) and "name" not in reads.of_messages:
        notes.add(f"{TEMPLATE_IGNORES}:message:name")
    wanted = reads.of_messages.intersection(message.unread or ()) - _OUR_MESSAGE_KEYS
    if not wanted:
        return message
    notes.update(f"{TEMPLATE_READS}:message:{key}" for key in wanted)
    passed = {key: value for key, value in (message.unread or {}).items() if key in wanted}
    return replace(message, extra=plain_json("message", passed) | (message.extra or {}))
