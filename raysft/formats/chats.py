"""A list of messages: OpenAI's `messages`, ShareGPT's `conversations`, Gemini's `contents`, or an agent's trace."""

from raysft.formats.chat_keys import chat_of
from raysft.formats.context import Context
from raysft.formats.replies import take_reply
from raysft.formats.turns import joined, thread
from raysft.formats.values import Row, first_key, holds_messages, items
from raysft.formats.weights import take_listed
from raysft.reading.spellings import TRACE_KEYS
from raysft.types import Chat, Message


def is_messages(row: Row) -> bool:
    return row.get("messages", "") != "" or row.get("interactions", "") != ""


def is_sharegpt(row: Row) -> bool:
    return row.get("conversations", "") != "" or row.get("conversation", "") != ""


def is_gemini(row: Row) -> bool:
    return holds_messages(row.get("contents"))


def is_trace(row: Row) -> bool:
    return any(holds_messages(row.get(key)) for key in TRACE_KEYS)


def parse_messages(row: Row, context: Context) -> Chat:
    return chat_under(first_key(row, "messages", "interactions", "conversations", "conversation"), row, context)


def parse_sharegpt(row: Row, context: Context) -> Chat:
    return chat_under(first_key(row, "conversations", "conversation", "messages"), row, context)


def parse_gemini(row: Row, context: Context) -> Chat:
    """A turn with no role is the user's."""
    turns = items("contents", row[first_key(row, "contents")])
    row["contents"] = [turn | {"role": turn.get("role") or "user"} if _lacks_role(turn) else turn for turn in turns]
    return chat_under("contents", row, context)


def _lacks_role(turn: object) -> bool:
    return isinstance(turn, dict) and "parts" in turn and not turn.get("role") and "Role" not in turn


def parse_trace(row: Row, context: Context) -> Chat:
    key = next((key for key in TRACE_KEYS if holds_messages(row.get(key))), None)
    return chat_under(key or first_key(row, *TRACE_KEYS), row, context)


def chat_under(key: str, row: Row, context: Context) -> Chat:
    """The chat of the list under `key`, and of the reply beside it, if its last message waits for one."""
    turns = items(key, row.pop(key))
    messages = thread(key, turns, context, take_listed(row, len(turns)))
    if messages and messages[-1].role != "assistant" and (reply := take_reply(row, context)):
        messages = joined(messages, reply)
    return chat_of(_without_empty_system(messages, context), row, context)


def _without_empty_system(messages: list[Message], context: Context) -> list[Message]:
    """Harmony's system message holds only settings of the template, which leaves it with no text."""
    if context.shared.keys() <= {"tools"}:
        return messages
    return joined([message for message in messages if message.role != "system" or message.content])
