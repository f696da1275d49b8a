"""The answer beside a list of messages: a text, messages, or the body of a provider's response."""

from typing import Any

from raysft.formats.context import Context
from raysft.formats.turns import thread
from raysft.formats.values import Row, answer_text, holds_messages, take
from raysft.types import Message

_REPLY_KEYS = ("completion", "response", "output", "model_output", "choices", "candidates", "assistant", "reply")
_ENVELOPES = ("body", "output_body_json", "choices", "candidates", "output", "message")


def take_reply(row: Row, context: Context) -> list[Message]:
    """The messages of the record's reply, which is taken out of `row`. Empty where it has none.

    An `answer` beside a prompt alone is not one: in data for reinforcement learning it is what a grader checks.
    """
    for key in _REPLY_KEYS:
        value = row.get(key, "")
        if isinstance(value, str | int | float) and value != "" and key not in ("choices", "candidates"):
            return [Message("assistant", answer_text(row, key), -1)]
        if isinstance(value, list | dict) and value and _holds_turn(value):
            return thread(key, _turns(key, row.pop(key), context), context)
    return []


def _holds_turn(value: Any) -> bool:
    first = value[0] if isinstance(value, list) else value
    known = {"role", "from", "type", "content", "outputBodyJson", *_ENVELOPES}
    return isinstance(first, dict) and not known.isdisjoint(first)


def _turns(key: str, value: Any, context: Context) -> list[Any]:
    """The turns within a response's envelopes. Of several choices the first is read, and the others are noted."""
    while True:
        if key in ("choices", "candidates") and isinstance(value, list) and value:
            context.ledger.unread("response", {key: value[1:]})
            value = value[0]
        if not isinstance(value, dict) or holds_messages([value]):
            return value if isinstance(value, list) else [value]
        body = context.inner(value)
        key, inner = take(body, *_ENVELOPES)
        if not key and isinstance(body.get("content"), dict):  # a candidate of Gemini's
            key, inner = "content", {"role": "model"} | body.pop("content")
        if not key:
            return [{"role": "assistant"} | value]
        context.ledger.unread("response", body)
        value = inner
