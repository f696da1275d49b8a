"""A list of messages: OpenAI's `messages`, Mistral's `interactions` and ShareGPT's `conversations`."""

from raysft.formats.context import Context
from raysft.formats.turns import chat_of, thread
from raysft.formats.values import Row, first_key
from raysft.types import Chat


def is_messages(row: Row) -> bool:
    return row.get("messages", "") != "" or row.get("interactions", "") != ""


def is_sharegpt(row: Row) -> bool:
    return row.get("conversations", "") != "" or row.get("conversation", "") != ""


def parse_messages(row: Row, context: Context) -> Chat:
    key = first_key(row, "messages", "interactions", "conversations", "conversation")
    return chat_of(thread(key, row[key], context), row, context)


def parse_sharegpt(row: Row, context: Context) -> Chat:
    key = first_key(row, "conversations", "conversation", "messages")
    return chat_of(thread(key, row[key], context), row, context)
