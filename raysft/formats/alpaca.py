"""Alpaca: an instruction and its output, with optional `input`, `system` and `history`."""

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.turns import chat_of, joined, thread
from raysft.formats.values import Row, first_key, items, text, without_eos
from raysft.types import Chat, Message

ASKS = ("instruction", "question")
ANSWERS = ("output", "response", "answer")


def is_alpaca(row: Row) -> bool:
    asks = "instruction" in row or "question" in row or "input" in row
    return asks and ("output" in row or "response" in row or "answer" in row)


def parse_alpaca(row: Row, context: Context) -> Chat:
    messages = [
        Message("user", ask_of(row), -1),
        Message("assistant", without_eos(text(row, first_key(row, *ANSWERS))), 0),
    ]
    return chat_of(joined(history_of(row, context), messages) if "history" in row else messages, row, context)


def ask_of(row: Row) -> str:
    """Every part of the request that the record has, with a blank line between them."""
    first_key(row, *ASKS, "input")
    parts = [text(row, key) for key in ("instruction", "input", "context", "question") if key in row]
    return "\n\n".join(filter(None, parts))


def history_of(row: Row, context: Context) -> list[Message]:
    """Earlier exchanges, as pairs of strings or as messages."""
    history = items("history", row.get("history"))
    if all(isinstance(turn, dict) for turn in history):
        return thread("history", history, context)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Reject("wrong_type", "`history` should be a list of [prompt, answer] pairs.")
    turns = [
        {"role": role, "content": said}
        for pair in history
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]
    return thread("history", turns, context)
