"""The `system` step, which gives a source's system prompt to each chat that has none."""

from dataclasses import fields, replace
from operator import attrgetter

from raysft.errors import Reject
from raysft.types import Chat, Entry, Message, Record

_field_values = attrgetter(*(field.name for field in fields(Message)))
"""This reads every field of a message, to copy it. `dataclasses.replace` takes five times as long."""


def add_system_prompt(prompt: str, entries: list[Entry]) -> list[Record | Reject]:
    """Return each entry's record, with the prompt in front if it is a chat that does not open with a system message."""
    results = []
    for entry in entries:
        record = entry.record
        if isinstance(record, Chat) and record.messages[0].role != "system":
            messages = [Message("system", prompt, parent=-1)]
            for message in record.messages:
                moved = Message(*_field_values(message))
                moved.parent += 1
                messages.append(moved)
            record = replace(record, messages=messages, rendered=None)
        results.append(record)
    return results
