"""The reply that a record keeps beside its list of messages: a text, more messages, or a provider's whole response.

A response wraps its message in envelopes, as in `{"choices": [{"message": ...}]}`. They are opened here, and a response
that did not finish is refused.
"""

from typing import Any

from raysft.errors import Skip
from raysft.formats.chat.endings import outermost_ending, unfinished_endings
from raysft.formats.chat.turns import parse_message_list
from raysft.formats.context import Context
from raysft.formats.values import Row, answer_text, holds_messages, take_first
from raysft.reading.spellings import squeezed
from raysft.types import Message

REPLY_KEYS = ("completion", "response", "output", "model_output", "choices", "candidates", "assistant", "reply")
_ALTERNATIVES_KEYS = ("choices", "candidates")
_ENVELOPE_KEYS = ("body", "output_body_json", *_ALTERNATIVES_KEYS, "output", "message")
_TURN_OR_ENVELOPE_KEYS = frozenset(["role", "from", "type", "content", "outputBodyJson", *_ENVELOPE_KEYS])
_MESSAGE_KEYS = ("content", "text", "value", "tool_calls", "type")
_ECHOED_KEYS = {"tools": "tools", "instructions": "system", "output_text": "output_text"}
"""OpenAI's response repeats its request's tools and instructions, and its own text. The values are the row's keys."""


def take_reply(row: Row, context: Context) -> list[Message]:
    """Return the messages of the record's reply, or an empty list if it has none.

    An `answer` beside a prompt alone is no reply: in data for reinforcement learning it is what a grader checks.
    """
    keys: tuple[str, ...] = REPLY_KEYS
    if isinstance(row.get("result"), dict) and isinstance(row["result"].get("message"), dict):  # Anthropic's batches
        keys = (*REPLY_KEYS, "result")
    for key in keys:
        reply = row.get(key, "")
        if isinstance(reply, str | int | float) and reply != "" and key not in _ALTERNATIVES_KEYS:
            check_finished(key, row, context)
            return [Message("assistant", answer_text(row, key), -1)]
        if key == "completion" and _is_list_of_texts(reply):
            check_finished(key, row, context)
            row[key] = reply[0]
            context.ledger.unread("response", {"other_answers": [text for text in reply if text != reply[0]]})
            return [Message("assistant", answer_text(row, key), -1)]
        if isinstance(reply, list | dict) and reply and _is_turn_or_envelope(reply):
            return _take_response(key, row, context)
    return []


def continues_last(row: Row) -> bool:
    """Return whether the reply is Anthropic's or Bedrock's, which continues a last message of the assistant's."""
    objects = {key: value for key, value in row.items() if isinstance(value, dict)}
    ending = outermost_ending(objects)
    return ending is not None and squeezed(ending.key) == "stopreason"


def check_finished(key: str, row: Row, context: Context) -> None:
    """Raise Skip if the response under `key` failed, was filtered or was cut off."""
    signs = [sign for sign in unfinished_endings(row, key) if not context.ledger.ignores(sign.key)]
    if signs:
        keys = ", ".join(dict.fromkeys(sign.key for sign in signs))
        raise Skip(
            "cut_off",
            f"its response did not finish (`{signs[0].key}` is {signs[0].reason!s:.60}), and would teach the model to "
            f"stop there. `ignore_keys: [{keys}]` trains it as it is.",
        )


def _is_list_of_texts(reply: Any) -> bool:
    return isinstance(reply, list) and len(reply) > 0 and all(isinstance(text, str) for text in reply)


def _is_turn_or_envelope(reply: Any) -> bool:
    first = reply[0] if isinstance(reply, list) else reply
    return isinstance(first, dict) and not _TURN_OR_ENVELOPE_KEYS.isdisjoint(first)


def _take_response(key: str, row: Row, context: Context) -> list[Message]:
    original_row = dict(row)
    turns = _open_envelopes(key, row.pop(key), row, context)
    check_finished(key, original_row, context)
    messages = parse_message_list(key, turns, context)
    output_text = row.get("output_text")
    if messages and output_text and output_text == "".join(message.content for message in messages):
        del row["output_text"]
    return messages


def _open_envelopes(key: str, response: Any, row: Row, context: Context) -> list[Any]:
    """Return the turns within a response. Of several choices the first is read, and the others are noted as unread."""
    while True:
        if key in _ALTERNATIVES_KEYS and isinstance(response, list) and response:
            context.ledger.unread("response", {f"other_{key}": response[1:]})
            response = response[0]
        if isinstance(response, list):
            return response
        if not isinstance(response, dict):
            return [response]
        # A response's `user` is the id of whoever asked, and does not make it an exchange.
        if holds_messages([response]) and not isinstance(response.get("output"), list):
            return [response]

        envelope = context.respelled_inner(response)
        key, inner = take_first(envelope, *_ENVELOPE_KEYS)
        if not key and isinstance(envelope.get("content"), dict):
            key = "content"
            inner = _gemini_turn(envelope.pop("content"), context)
        holds_plain_text = isinstance(inner, str) and not inner.startswith('{"')
        holds_nothing = not key and envelope.keys().isdisjoint(_MESSAGE_KEYS)
        if holds_plain_text or holds_nothing or envelope.get("type") == "error":
            raise Skip("no_reply", f"its response holds no message of the assistant's: {response!r:.200}")
        if not key:  # it is the message itself, without a role
            return [{"role": "assistant"} | response]
        _take_echoes(envelope, row)
        context.ledger.unread("response", envelope)
        response = inner


def _gemini_turn(content: Row, context: Context) -> Row | str:
    """Return the turn of one of Gemini's candidates, or an empty string if it has nothing but a role."""
    turn = context.respelled_inner(content)
    if turn.keys() <= {"role"}:
        return ""
    return {"role": "model"} | turn


def _take_echoes(envelope: Row, row: Row) -> None:
    """Move what a response repeats to the row, or drop it if the row has the same."""
    for key, row_key in _ECHOED_KEYS.items():
        if envelope.get(key) and not row.get(row_key):
            row[row_key] = envelope.pop(key)
        elif key in envelope and _comparable(envelope[key]) == _comparable(row.get(row_key)):
            del envelope[key]


def _comparable(echo: Any) -> Any:
    """Reduce a list of tools to their names, since a response fills in their defaults."""
    if not isinstance(echo, list):
        return echo
    names = []
    for tool in echo:
        if isinstance(tool, dict) and tool.get("name"):
            names.append(tool["name"])
        else:
            names.append(tool)
    return names
