"""A prompt and its completion: as messages, as strings, as raw text or as token ids. Only the completion is trained."""

import re
from typing import Any

from raysft.errors import Reject, Skip
from raysft.formats.alpaca import ANSWERS, ASKS, ask_of, history_of
from raysft.formats.context import Context
from raysft.formats.turns import as_context, chat_of, check_depth, joined, thread
from raysft.formats.values import Row, first_key, items, text, without_eos, wrong_type
from raysft.types import Chat, Document, Message, Passage, Span, Tokens

_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


def is_prompt_completion(row: Row) -> bool:
    """Beside an instruction, `prompt` is often the whole record rendered, with its answer."""
    answered = any(key in row for key in ANSWERS) and not any(key in row for key in ASKS)
    return "prompt" in row and ("completion" in row or answered)


def is_tokens(row: Row) -> bool:
    prompt = row.get("prompt")
    return "prompt_ids" in row or (type(prompt) is list and bool(prompt) and type(prompt[0]) is int)


def parse_prompt_completion(row: Row, context: Context) -> Chat:
    first_key(row, "prompt", "input", *ASKS)
    key = first_key(row, "completion", *ANSWERS)
    return exchange(prompt_of(row, context), turns_of(row, key, "assistant", context), row, context)


def prompt_of(row: Row, context: Context) -> list[Message]:
    if holds_messages(row.get("prompt")):
        return turns_of(row, "prompt", "user", context)
    ask = text(row, "prompt") if "prompt" in row else ask_of(row)
    return [*(history_of(row, context) if "history" in row else ()), Message("user", ask, -1)]


def exchange(prompt: list[Message], reply: list[Message], row: Row, context: Context) -> Chat:
    if not any(message.role == "assistant" for message in reply):
        raise Skip("no_reply", "its completion has no assistant message.")
    check_depth(len(prompt) + len(reply), context)
    return chat_of(joined(as_context(prompt), reply), row, context)


def holds_messages(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) is not None)


def turns_of(row: Row, key: str, role: str, context: Context) -> list[Message]:
    """A list of messages, one message, or the text of one turn of `role`."""
    value = row[key]
    if not holds_messages(value):
        return [Message(role, without_eos(text(row, key)) if role == "assistant" else text(row, key), -1)]
    if isinstance(value, list) and any(isinstance(turn, str) and not turn.startswith('{"') for turn in value):
        raise wrong_type(key, value, "a string, or messages with `role` and `content`")
    return thread(key, [value] if isinstance(value, dict) else value, context)


def parse_completion(row: Row, context: Context) -> Document:
    prompt = text(row, first_key(row, "prompt"))
    completion = without_eos(text(row, first_key(row, "completion", *ANSWERS)))
    return Document([Passage([Span(prompt), Span(completion, 1.0, eos=True)])], prompt)


def parse_tokens(row: Row, context: Context) -> Tokens:
    prompt, completion = (_ids(row, first_key(row, f"{key}_ids", key)) for key in ("prompt", "completion"))
    return Tokens(prompt, completion)


def _ids(row: Row, key: str) -> list[int]:
    ids = items(key, row[key])
    if ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= 2**31):
        raise Reject("wrong_type", f"`{key}` should be a list of token ids: whole numbers, 0 or more.")
    return ids
