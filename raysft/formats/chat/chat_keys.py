"""The keys of a record that apply to its whole chat: the system prompt, tools, reasoning and template variables.

Every chat format ends by calling `chat_of` with the messages that it has parsed.
"""

from typing import Any

from raysft.errors import Reject
from raysft.formats.chat.calls.tools import TOOL_KEYS, tools_of
from raysft.formats.chat.calls.traces import mask_broken_calls
from raysft.formats.chat.parts import text_of
from raysft.formats.chat.reasoning import THINK_CLOSE, THINK_OPEN
from raysft.formats.chat.tree import insert_root
from raysft.formats.context import Context
from raysft.formats.nulls import drop_added_nulls
from raysft.formats.values import Row, flag, maybe_flag, plain_json, structure, take_first, take_text, wrong_type
from raysft.reading.spellings import REASONING_KEYS, SYSTEM_KEYS, VARIABLE_KEYS
from raysft.types import Chat, Message

CHAT_KEYS = frozenset(
    [*SYSTEM_KEYS, *TOOL_KEYS, *REASONING_KEYS, *VARIABLE_KEYS, "tool_config", "only_last", "chat_template_kwargs"]
)
_REASONING_SETTINGS = ("on", "off", "low", "medium", "high", "none", "auto")
_SHORTEST_COPY = 40
"""Reasoning with fewer characters may stand in the answer by chance, and so is not taken for a copy."""


def chat_of(messages: list[Message], row: Row, context: Context) -> Chat:
    """Return the chat of these messages, and take the keys that apply to all of it out of `row`."""
    if not messages:
        raise Reject("no_messages", "its list of messages is empty.")
    chat = Chat(messages)
    if context.shared or not CHAT_KEYS.isdisjoint(row):
        chat.tools = _take_tools(row, context)
        chat.only_last = flag(row, "only_last")
        row.pop("only_last", None)
        if chat.only_last is None and chat.tools and not context.recipe.dynamic_chunk_fn_call:
            chat.only_last = True
        chat.variables = _take_variables(row, context)
        _take_reasoning(messages[-1], row)
        _take_system(messages, row, context)
    if chat.tools:
        drop_added_nulls(chat)
    for message in messages:
        if message.tool_calls:
            chat.left_out = mask_broken_calls(messages) or None
            break
    return chat


def _take_tools(row: Row, context: Context) -> list[dict[str, Any]] | None:
    """Return the record's tools, followed by those that only its messages declare."""
    tools = []
    for key in TOOL_KEYS:
        if row.get(key) and not context.ledger.ignores(key):
            tools = tools_of(key, row.pop(key), context)
            break

    config = row.get("tool_config")
    if isinstance(config, dict) and "tools" in config:
        del row["tool_config"]
        context.ledger.unread("record", {key: value for key, value in config.items() if key != "tools"})
        tools += tools_of("toolConfig", config["tools"], context)

    tools += [tool for tool in context.shared.pop("tools", []) if tool not in tools]
    return tools or None


def _take_variables(row: Row, context: Context) -> dict[str, Any] | None:
    """Return the template's variables. `chat_template_kwargs` wins over columns, and columns over messages."""
    template_kwargs = structure("chat_template_kwargs", row.pop("chat_template_kwargs", None)) or {}
    if not isinstance(template_kwargs, dict):
        raise wrong_type("chat_template_kwargs", template_kwargs, "an object")
    variables = context.shared
    context.shared = {}
    for key in VARIABLE_KEYS:
        if key in template_kwargs:
            continue
        value = row.pop(key, "")
        if value not in ("", []):
            variables[key] = _parse_variable(key, value)
    return plain_json("chat_template_kwargs", variables | template_kwargs) or None


def _parse_variable(key: str, value: Any) -> Any:
    """Parse a boolean or a list, which a table holds as text."""
    if key == "enable_thinking":
        return flag({key: value}, key)
    if isinstance(value, str) and value.startswith(("[{", '["', "['", "[]")):
        return structure(key, value)
    return value


def _take_reasoning(last: Message, row: Row) -> None:
    """Give a column of reasoning to the last message. A setting, such as `reasoning: on`, is left unread."""
    if last.role != "assistant" or last.reasoning or last.content.lstrip().startswith(THINK_OPEN):
        return
    for key in REASONING_KEYS:
        reasoning = row.get(key)
        if isinstance(reasoning, list) and all(isinstance(step, str) for step in reasoning):
            reasoning = "\n".join(reasoning)
        if not isinstance(reasoning, str) or _is_empty_or_a_setting(reasoning):
            continue
        del row[key]
        is_in_answer = len(reasoning) >= _SHORTEST_COPY and reasoning.strip() in last.content
        if not is_in_answer:
            last.reasoning = reasoning.strip().removeprefix(THINK_OPEN).removesuffix(THINK_CLOSE).strip() or None
        return


def _is_empty_or_a_setting(text: str) -> bool:
    return text.strip().lower() in ("", *_REASONING_SETTINGS) or maybe_flag(text) is not None


def _take_system(messages: list[Message], row: Row, context: Context) -> None:
    """Put a column's system prompt before the messages. If they have another, only a mapped column is added to it."""
    system = _take_system_text(row, context)
    if not system:
        return
    if messages[0].role != "system":
        insert_root(messages, Message("system", system, -1))
    elif system.strip() not in messages[0].content:
        if context.keys.is_mapped_to("system"):
            messages[0].content += f"\n\n{system}"
        else:
            context.ledger.problems.add("second_system")


def _take_system_text(row: Row, context: Context) -> str:
    """Return the system prompt, which may be a text, typed parts or a whole message."""
    key, system = take_first(row, *SYSTEM_KEYS)
    if isinstance(system, dict) and ("parts" in system or "content" in system):
        message = {name: value for name, value in system.items() if name != "role"}
        _, content = take_first(message, "parts", "content")
        context.ledger.unread("message", message)
        system = content or []
    if isinstance(system, list | dict):
        return text_of(key, system, context, separator="\n\n")
    return take_text({key: system or ""}, key)
