"""The formats that hold a list of messages: OpenAI's `messages`, ShareGPT, Gemini's `contents` and agents' traces.

They differ in little but the key of the list. `chat_under` reads it for all of them, with the functions of `chat/`.
"""

from dataclasses import dataclass

from raysft.errors import Skip
from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.replies import REPLY_KEYS, continues_last, take_reply
from raysft.formats.chat.tree import join_chains
from raysft.formats.chat.turns import parse_message_list
from raysft.formats.chat.weights import take_weight_list
from raysft.formats.columns.row import Guard, RowKeys
from raysft.formats.context import Context
from raysft.formats.records.completions import with_prefill
from raysft.formats.values import Row, as_items, first_key, holds_messages, opens_as_messages
from raysft.reading.spellings import TRACE_KEYS
from raysft.types import Chat, Message


@dataclass(frozen=True)
class ListFormat:
    """A format whose messages are a plain list. It states its keys once, for the row parser and the column parser."""

    keys: tuple[str, ...]
    """The list is under the first of these keys that the row has."""

    def parse(self, row: Row, context: Context) -> Chat:
        return chat_under(first_key(row, *self.keys), row, context)

    def map_keys(self, example: Row, context: Context) -> RowKeys | None:
        list_keys = [key for key in self.keys if key in example]
        if len(list_keys) != 1 or not isinstance(example[list_keys[0]], list):
            return None
        guards: dict[str, Guard] = {}
        if not example.keys().isdisjoint((*REPLY_KEYS, "result")):  # an object may say that a reply continues the chat
            guards = dict.fromkeys(example.keys() - set(list_keys), _is_an_object)
        return RowKeys(messages=list_keys[0], guards=guards)


def _is_an_object(value: object) -> bool:
    return isinstance(value, dict)


MESSAGES = ListFormat(("messages", "interactions", "conversations", "conversation"))
SHAREGPT = ListFormat(("conversations", "conversation", "messages", "interactions"))


def is_messages(row: Row) -> bool:
    return row.get("messages", "") != "" or row.get("interactions", "") != ""


def is_sharegpt(row: Row) -> bool:
    if row.get("conversations", "") != "":
        return True
    return row.get("conversation", "") != "" and not names_stored_conversation(row)


def names_stored_conversation(row: Row) -> bool:
    """Return whether `conversation` is no list of messages, but the id of a conversation that OpenAI keeps."""
    conversation = row.get("conversation")
    if isinstance(conversation, dict):
        conversation = conversation.get("id")
    return "input" in row and isinstance(conversation, str) and conversation.startswith("conv_")


def is_gemini(row: Row) -> bool:
    contents = row.get("contents")
    if isinstance(contents, str) and isinstance(row.get("response"), dict):
        return "candidates" in row["response"]
    return holds_messages(contents)


def parse_gemini(row: Row, context: Context) -> Chat:
    contents = row[first_key(row, "contents")]
    if isinstance(contents, str) and not opens_as_messages(contents):
        turns = [{"parts": contents}]
    else:
        turns = as_items("contents", contents)
    if isinstance(row.get("config"), dict):  # Google's SDK keeps the system prompt and the tools there
        config = row["config"] = dict(context.keys.respelled(row["config"]))
        for key in ("system_instruction", "tools"):
            if key in config and key not in row:
                row[key] = config.pop(key)
    row["contents"] = list(map(_with_default_role, turns))
    return chat_under("contents", row, context)


def _with_default_role(turn: object) -> object:
    """Return a turn of Gemini's with a role. One that has none is the user's."""
    if isinstance(turn, dict) and "parts" in turn and not turn.get("role") and "Role" not in turn:
        return turn | {"role": "user"}
    return turn


def is_trace(row: Row) -> bool:
    return any(holds_messages(row.get(key)) for key in TRACE_KEYS)


def parse_trace(row: Row, context: Context) -> Chat:
    for key in TRACE_KEYS:
        if holds_messages(row.get(key)):
            return chat_under(key, row, context)
    return chat_under(first_key(row, *TRACE_KEYS), row, context)


def chat_under(key: str, row: Row, context: Context, *, keeps_both_systems: bool = False) -> Chat:
    """Return the chat of the list under `key`, with the reply that another key of the row may hold.

    With `keeps_both_systems`, the row's system prompt goes in front of one that the messages open with.
    """
    turns = as_items(key, row.pop(key, None))
    weights = take_weight_list(row, len(turns))
    messages = parse_message_list(key, turns, context, weights)
    if not messages or messages[-1].role != "assistant":
        messages = _with_reply(messages, key, row, context)
    elif row and continues_last(row):
        messages = _with_last_answer_continued(messages, row, context)
    if keeps_both_systems and messages and messages[0].role == "system":
        system = row.get("system")
        if isinstance(system, str) and system not in ("", messages[0].content):
            messages = join_chains([Message("system", row.pop("system"), -1)], messages)
    if context.shared.keys() - {"tools"}:
        # Harmony's system message holds only settings of the template, which leaves it with no text.
        messages = join_chains([message for message in messages if message.role != "system" or message.content])
    return chat_of(messages, row, context)


def _with_reply(messages: list[Message], key: str, row: Row, context: Context) -> list[Message]:
    """Add the row's reply, if it has one, to messages that wait for an answer."""
    reply = take_reply(row, context)
    if not reply:
        return messages
    if not messages and not any(message.role == "user" for message in reply):
        raise Skip("empty_prompt", f"its `{key}` is empty, so its answer answers nothing. Fill it in, or remove it.")
    return join_chains(messages, reply)


def _with_last_answer_continued(messages: list[Message], row: Row, context: Context) -> list[Message]:
    """Add the row's reply to messages that end with the start of that answer."""
    reply = take_reply(row, context)
    if not reply:
        return messages
    if reply[-1].content == messages[-1].content and reply[-1].tool_calls == messages[-1].tool_calls:
        return messages  # the messages have the whole reply already
    return join_chains(*with_prefill(messages, reply))
