"""The prompt of a pair or a ranking whose answers stand alone, without the messages before them.

It may be a transcript, a list of messages, or any of the columns that `chat/prompts.py` reads.
"""

from dataclasses import replace

from raysft.errors import Reject
from raysft.formats.chat.prompts import map_prompt, take_prompt
from raysft.formats.chat.turns import parse_message_list
from raysft.formats.columns.row import RowKeys
from raysft.formats.context import Context
from raysft.formats.records.chats import is_messages, is_sharegpt
from raysft.formats.scored.sides import MESSAGES_KEYS, PROMPT_KEYS, is_transcript, may_be_a_chat, parse_transcript
from raysft.formats.values import Row, first_key, holds_messages, opens_as_messages
from raysft.types import Message


def prompt_is_messages(row: Row) -> bool:
    return isinstance(row.get("prompt"), list | dict) or opens_as_messages(row.get("prompt"))


def take_shared_prompt(row: Row, context: Context) -> list[Message]:
    """Return the messages that all of a record's answers follow."""
    if is_transcript(row.get("prompt")):
        return _without_last_answer(parse_transcript("prompt", row.pop("prompt"), context))
    if not prompt_is_messages(row) and (is_messages(row) or is_sharegpt(row)):
        key = first_key(row, *MESSAGES_KEYS)
        return _without_last_answer(parse_message_list(key, row.pop(key), context))
    if row.keys().isdisjoint(PROMPT_KEYS):
        row["prompt"] = row.pop(_other_prompt_key(row))
    return take_prompt(row, context)


def map_shared_prompt(example: Row) -> RowKeys | None:
    """Return the keys that `take_shared_prompt` would read, for the fast path."""
    keys = map_prompt(example)
    if keys is None:
        return None
    guards = {"prompt": may_be_a_chat} if keys.asks == ("prompt",) else {}
    return replace(keys, refused=keys.refused.union(MESSAGES_KEYS, ["input"]), guards=guards)


def _without_last_answer(messages: list[Message]) -> list[Message]:
    """Drop an answer that ends a chat, since the record's own answers take its place."""
    if len(messages) > 1 and messages[-1].role == "assistant":
        return messages[:-1]
    return messages


def _other_prompt_key(row: Row) -> str:
    """Return the key of a prompt that has none of the usual names: the only key with messages, or else `context`."""
    chat_keys = [key for key, value in row.items() if holds_messages(value)]
    if len(chat_keys) == 1:
        return chat_keys[0]
    if not isinstance(row.get("context"), str):
        raise Reject("missing_field", "its answers stand alone, and the record has no `prompt`.")
    return "context"
