"""A list of messages: OpenAI's `messages`, ShareGPT's `conversations`, Gemini's `contents`, or an agent's trace."""

from raysft.errors import Skip
from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.replies import REPLY_KEYS, continues_last, take_reply
from raysft.formats.chat.turns import joined, thread
from raysft.formats.chat.weights import take_listed
from raysft.formats.columns.row import Guard, RowKeys
from raysft.formats.context import Context
from raysft.formats.records.completions import with_prefill
from raysft.formats.values import Row, first_key, holds_messages, items, opens_as_messages
from raysft.reading.spellings import TRACE_KEYS
from raysft.types import Chat, Message

_LIST_KEYS = ("messages", "interactions", "conversations", "conversation")


def is_messages(row: Row) -> bool:
    return row.get("messages", "") != "" or row.get("interactions", "") != ""


def is_sharegpt(row: Row) -> bool:
    return row.get("conversations", "") != "" or (row.get("conversation", "") != "" and not names_conversation(row))


def names_conversation(row: Row) -> bool:
    """Whether `conversation` is the id of one that OpenAI keeps."""
    given = row.get("conversation")
    given = given.get("id") if isinstance(given, dict) else given
    return "input" in row and isinstance(given, str) and given.startswith("conv_")


def is_gemini(row: Row) -> bool:
    given = row.get("contents")
    if isinstance(given, str) and isinstance(response := row.get("response"), dict):
        return "candidates" in response
    return holds_messages(given)


def is_trace(row: Row) -> bool:
    return any(holds_messages(row.get(key)) for key in TRACE_KEYS)


def parse_messages(row: Row, context: Context) -> Chat:
    return chat_under(first_key(row, *_LIST_KEYS), row, context)


def parse_sharegpt(row: Row, context: Context) -> Chat:
    return chat_under(first_key(row, "conversations", "conversation", "messages", "interactions"), row, context)


def map_chat(example: Row, context: Context) -> RowKeys | None:
    keys = [key for key in _LIST_KEYS if key in example]
    if len(keys) != 1 or not isinstance(example[keys[0]], list):
        return None
    guards: dict[str, Guard] = {}
    if not example.keys().isdisjoint((*REPLY_KEYS, "result")):  # an object may say that a reply goes on with the chat
        guards = dict.fromkeys(example.keys() - set(keys), _is_an_object)
    return RowKeys(messages=keys[0], guards=guards)


def _is_an_object(value: object) -> bool:
    return isinstance(value, dict)


def parse_gemini(row: Row, context: Context) -> Chat:
    """A turn with no role is the user's."""
    given = row[first_key(row, "contents")]
    is_text = isinstance(given, str) and not opens_as_messages(given)
    turns = [{"parts": given}] if is_text else items("contents", given)
    if isinstance(row.get("config"), dict):  # where the SDK keeps them
        config = row["config"] = dict(context.keys.respelled(row["config"]))
        row.update({key: config.pop(key) for key in ("system_instruction", "tools") if key in config.keys() - row})
    row["contents"] = [turn | {"role": turn.get("role") or "user"} if _lacks_role(turn) else turn for turn in turns]
    return chat_under("contents", row, context)


def _lacks_role(turn: object) -> bool:
    return isinstance(turn, dict) and "parts" in turn and not turn.get("role") and "Role" not in turn


def parse_trace(row: Row, context: Context) -> Chat:
    key = next((key for key in TRACE_KEYS if holds_messages(row.get(key))), None)
    return chat_under(key or first_key(row, *TRACE_KEYS), row, context)


def chat_under(key: str, row: Row, context: Context, system_stands_first: bool = False) -> Chat:
    """The chat of the list under `key`, and of the reply beside it, if its last message waits for one.

    With `system_stands_first`, the record's system prompt comes before one that the messages have, and both are kept.
    """
    turns = items(key, row.pop(key, None))
    messages = thread(key, turns, context, take_listed(row, len(turns)))
    if not messages or messages[-1].role != "assistant":
        reply = take_reply(row, context)
        if reply and not messages and not any(message.role == "user" for message in reply):
            raise Skip(
                "empty_prompt", f"its `{key}` is empty, so its answer answers nothing. Fill it in, or remove it."
            )
        messages = joined(messages, reply) if reply else messages
    elif row and continues_last(row) and (reply := take_reply(row, context)):
        is_copy = (reply[-1].content, reply[-1].tool_calls) == (messages[-1].content, messages[-1].tool_calls)
        messages = messages if is_copy else joined(*with_prefill(messages, reply))
    if system_stands_first and messages and messages[0].role == "system":
        system = row.get("system")
        if isinstance(system, str) and system not in ("", messages[0].content):
            messages = joined([Message("system", row.pop("system"), -1)], messages)
    return chat_of(_without_empty_system(messages, context), row, context)


def _without_empty_system(messages: list[Message], context: Context) -> list[Message]:
    """Harmony's system message holds only settings of the template, which leaves it with no text."""
    if context.shared.keys() <= {"tools"}:
        return messages
    return joined([message for message in messages if message.role != "system" or message.content])
