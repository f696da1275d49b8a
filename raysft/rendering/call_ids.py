"""Mistral's models and some templates need an id of nine letters and digits on each tool call and on its result.

This file supplies those ids. A new id is a hash of its call, so the same record always gets the same tokens.
"""

import json
import re
from dataclasses import replace
from typing import Any

import xxhash

from raysft.types import Message

_ID_LENGTH = 9
_VALID_ID = re.compile(f"[A-Za-z0-9]{{{_ID_LENGTH}}}")


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Return the messages with a valid id on each call, and with the call's id and name on each result."""
    rewritten = []
    # These two lists describe the calls that have no result yet: as they are now, and the ids that they came with.
    open_calls: list[dict[str, Any]] = []
    original_ids: list[Any] = []
    for message in messages:
        if message.tool_calls:
            calls = [_with_valid_id(call, message.parent, index) for index, call in enumerate(message.tool_calls)]
            open_calls = calls.copy()
            original_ids = [call.get("id") for call in message.tool_calls]
            message = replace(message, tool_calls=calls)
        elif message.role == "tool" and open_calls:
            extra = message.extra or {}
            # A result that names no open call answers the first of them.
            answered_id = extra.get("tool_call_id")
            index = original_ids.index(answered_id) if answered_id in original_ids else 0
            del original_ids[index]
            call = open_calls.pop(index)
            message = replace(message, extra={"name": call["function"]["name"], **extra, "tool_call_id": call["id"]})
        rewritten.append(message)
    return rewritten


def _with_valid_id(call: dict[str, Any], parent: int, index: int) -> dict[str, Any]:
    call_id = call.get("id")
    if not _VALID_ID.fullmatch(str(call_id)):
        call_id = xxhash.xxh3_64_hexdigest(json.dumps([call, parent, index]).encode())[:_ID_LENGTH]
    return {**call, "id": call_id}
