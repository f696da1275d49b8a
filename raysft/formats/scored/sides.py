"""Parse the sides of a pair into messages. A side is what stands under `chosen` or `rejected`.

It may be a text, a message, a list of answers, a whole chat, or any of these as JSON in a table's cell. It may also be
a transcript, which is one text with `Human:` and `Assistant:` before its turns, as in Anthropic's HH-RLHF.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raysft.errors import Reject, Skip
from raysft.formats.chat.endings import pass_on_ending
from raysft.formats.chat.prompts import ASKS, OTHER_ASKS, parse_message_column
from raysft.formats.chat.rendered import opens_with_marker, read_back
from raysft.formats.chat.turns import parse_message_list
from raysft.formats.context import Context
from raysft.formats.values import Row, answer_text, first_key, holds_messages, opens_as_messages, structure
from raysft.types import Message

PROMPT_KEYS = ("prompt", "input", *ASKS, *OTHER_ASKS)
MESSAGES_KEYS = ("messages", "conversations", "conversation", "interactions")
_ANSWER_TEXT_KEYS = ("response", "completion", "answer", "output", "text", "content", "messages", "value")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_END_OF_PROMPT = re.compile(r"\n|\?\s|？")
_FEWEST_PROMPT_WORDS = 3
"""Two answers may well open with the same word or two, and have no prompt."""


def take_sides(row: Row, keys: list[str], context: Context) -> dict[str, list[list[Message]]]:
    """Return the answers or chats under each key. A prompt that they hold as text is moved to the row's `prompt`."""
    _unwrap_objects(row, keys, context)
    if all(isinstance(row[key], str) for key in keys):
        _separate_prompt(row, keys)
    # One side that looks like messages is text. A table makes text of the messages of both.
    text_is_json = all(opens_as_messages(row[key]) for key in keys) and (len(keys) > 1 or "prompt" not in row)
    return {key: parse_side(key, row.pop(key), context, text_is_json=text_is_json) for key in keys}


def _unwrap_objects(row: Row, keys: list[str], context: Context) -> None:
    """If each side is a message or a whole record, perhaps as JSON text, put its messages in its place."""
    sides = [row[key] for key in keys]
    if isinstance(sides[0], list) or (isinstance(sides[0], str) and not sides[0].startswith("{")):
        return
    with suppress(Reject):
        sides = [structure("chosen", side) for side in sides]
    if not all(isinstance(side, dict) for side in sides):
        return
    if all(side.get("role") == "assistant" for side in sides):
        row.update(zip(keys, sides, strict=True))
        return
    if not all(holds_messages(side.get("messages")) for side in sides):
        return
    # Beside a prompt, a text that is a record as JSON may be just what was asked for.
    if not _has_prompt(row) or all(isinstance(row[key], dict) for key in keys):
        row.update({key: side["messages"] for key, side in zip(keys, sides, strict=True)})
        _lift_shared_keys(row, [context.keys.respelled(side) for side in sides], context)


def _lift_shared_keys(row: Row, sides: list[Row], context: Context) -> None:
    """Give the row each key, such as `tools`, that has the same value in all sides."""
    keys = dict.fromkeys(key for side in sides for key in side if key != "messages")
    for key in keys:
        values = [side.get(key) for side in sides]
        if values.count(values[0]) == len(values) and key not in row:
            row[key] = values[0]
        elif key in ("tools", "system") and values.count(row.get(key)) < len(values):
            raise Skip("different_prompts", f"its sides differ in their `{key}`. Give them the same.")
        else:
            context.ledger.unread("response", {key: values})


def _has_prompt(row: Row) -> bool:
    return any(row.get(key) for key in (*PROMPT_KEYS, *MESSAGES_KEYS, "context"))


def _separate_prompt(row: Row, keys: list[str]) -> None:
    """Where the sides are texts, put the boundary between the prompt and the answers where it belongs."""
    prompt = row.get("prompt", "")
    texts = [row[key] for key in keys]
    if any(map(is_transcript, texts)) or any(map(opens_as_messages, texts)):
        return
    if is_transcript(prompt) and _SPEAKER.findall(prompt)[-1] == "Assistant":
        # The prompt was cut from the transcripts, perhaps within the answer, so they are put together again.
        row.update({key: prompt + row[key] for key in keys})
        del row["prompt"]
    elif isinstance(prompt, str) and prompt.strip() and all(text.startswith(prompt) for text in texts):
        # The sides repeat the prompt.
        answers = {key: row[key].removeprefix(prompt) for key in keys}
        splits_a_word = prompt[-1].isalnum() and any(answer[:1].isalnum() for answer in answers.values())
        if not splits_a_word:
            row.update({key: answer.lstrip() for key, answer in answers.items()})
    elif len(keys) > 1 and not _has_prompt(row):
        _separate_implicit_prompt(row, keys)


def _separate_implicit_prompt(row: Row, keys: list[str]) -> None:
    """Make a prompt of what the sides share: up to its last line break or question mark, or else its last space."""
    texts = [row[key] for key in keys]
    if all(map(opens_with_marker, texts)):
        chats = [read_back(text) for text in texts]
        if all(chats):
            row.update(zip(keys, chats, strict=True))
            return

    # Any other text of the record may be the prompt, under a name that is not known.
    other_values = [value for key, value in row.items() if key not in keys]
    if any(isinstance(value, list) or " " in str(value).strip() for value in other_values):
        return
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    ends = [match.end() for match in _END_OF_PROMPT.finditer(shared)]
    end = ends[-1] if ends else shared.rfind(" ") + 1
    prompt = shared[:end].rstrip()
    if len(prompt.split()) >= _FEWEST_PROMPT_WORDS or prompt.endswith(("?", "？")):
        row.update({key: row[key][end:].lstrip() for key in keys})
        row["prompt"] = prompt


def parse_side(key: str, side: Any, context: Context, *, text_is_json: bool = False) -> list[list[Message]]:
    """Return the messages of each answer or chat that a side holds. Most sides hold one.

    With `text_is_json`, a string is a list of messages as a table saves it, and not an answer's text.
    """
    if is_transcript(side):
        return [parse_transcript(key, side, context)]
    if isinstance(side, list) and side:
        if all(isinstance(entry, Message) for entry in side):  # it has been parsed already
            return [side]
        if not holds_messages(side) and not str(side[0]).startswith('{"'):  # it is a list of several answers
            return [messages for answer in side for messages in parse_side(key, answer, context)]
    if isinstance(side, dict) and not holds_messages([side]) and not isinstance(side.get("role"), list):
        return [parse_answer_object(dict(context.keys.respelled(side)), context)]
    if not text_is_json and not isinstance(side, list | dict):
        return [[Message("assistant", answer_text({key: side}, key), -1)]]

    messages = parse_message_column(key, side, context)
    if len(messages) > 1 and all(map(_is_plain_answer, messages)):  # they are alternatives, and no chat
        return [[replace(message, parent=-1)] for message in messages]
    return [messages]


def _is_plain_answer(message: Message) -> bool:
    return message.role == "assistant" and message.content != "" and not message.tool_calls


def parse_answer_object(answer: Row, context: Context) -> list[Message]:
    """Return the messages of an answer that is an object: a message, or a text beside keys such as `model`."""
    if "role" in answer or "tool_calls" in answer:
        return parse_message_column("answer", {"role": "assistant"} | answer, context)
    key = first_key(answer, *_ANSWER_TEXT_KEYS)
    if isinstance(answer[key], list | dict):
        messages = parse_message_column(key, answer.pop(key), context)
    else:
        messages = [Message("assistant", answer_text(answer, key), -1)]
    unread = context.ledger.unread("response", answer)
    if unread and messages:
        pass_on_ending(unread, messages[-1])
    return messages


def is_transcript(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    opening = _SPEAKER.match(value)
    return opening is not None and opening[1] == "Human"


def parse_transcript(key: str, transcript: str, context: Context) -> list[Message]:
    _, *pieces = _SPEAKER.split(transcript)  # each speaker, and then that speaker's text
    turns = [{"role": speaker, "content": text} for speaker, text in zip(pieces[::2], pieces[1::2], strict=True)]
    return parse_message_list(key, turns, context)


def may_be_a_chat(text: str) -> bool:
    """Return whether a side or a prompt that is a text may stand for messages. The fast path leaves such rows alone."""
    return text.startswith("{") or is_transcript(text) or opens_as_messages(text)
