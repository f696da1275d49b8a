"""Messages in any spelling: roles, typed parts, reasoning, tool calls and weights."""

import json
import re
from typing import Any

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.tools import calls_of, tools_of
from raysft.formats.values import Row, flag, items, maybe_flag, number, structure, text, wrong_type
from raysft.types import Chat, Message

MEDIA_KEYS = frozenset(["image", "images", "audio", "audios", "video", "videos"])
_MEDIA_PART = re.compile("image|audio|video|file|document|binary")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THINKING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_CHAT_KEYS = frozenset(
    ["system", "system_prompt", "tools", "available_tools", "functions", "only_last", "chat_template_kwargs"]
)


def check_no_media(row: Row) -> None:
    for key in sorted(MEDIA_KEYS.intersection(row)):
        if row[key] and row[key] != "[]":
            raise _media(f"`{key}`")


def _media(what: str) -> Reject:
    return Reject("unsupported_media", f"it has {what}, and raysft prepares text alone. Remove such records or parts.")


def check_depth(turns: int, context: Context) -> None:
    if turns > (most := context.recipe.limits.depth):
        raise Reject("too_deep", f"it has more than {most:,} turns in a row. `limits.depth` allows more.")


def thread(key: str, given: Any, context: Context) -> list[Message]:
    """A list of messages, each the answer to the one before."""
    turns = given if type(given) is list else items(key, given)
    check_depth(len(turns), context)
    roles, mapped = context.plain_roles, context.keys.maps_names
    role_key, text_key = (
        ("from", "value") if turns and type(turns[0]) is dict and "from" in turns[0] else ("role", "content")
    )
    messages: list[Message] = []
    for turn in turns:
        try:
            role, content = roles[turn[role_key]], turn[text_key]
            if len(turn) == 2 and type(content) is str and not mapped:
                messages.append(Message(role, content, len(messages) - 1))
                continue
        except (KeyError, TypeError):
            pass
        if isinstance(turn, str) and all(isinstance(other, str) for other in turns):
            return thread(key, _from_strings(key, turns), context)
        try:
            _add(messages, turn, context)
        except Reject as refusal:
            at = next(at for at, other in enumerate(turns, 1) if other is turn)
            raise Reject(refusal.reason, f"message {at}: {refusal.detail}") from None
    return messages


def _from_strings(key: str, turns: list[str]) -> list[Any]:
    """Each is a message as JSON, or the text of turns that alternate."""
    if all(turn.startswith('{"') for turn in turns):
        return [structure(key, turn) for turn in turns]
    return [{"role": "assistant" if at % 2 else "user", "content": turn} for at, turn in enumerate(turns)]


def _add(messages: list[Message], given: Any, context: Context) -> None:
    if not isinstance(given, dict):
        raise wrong_type("message", given, "an object with `role` and `content`")
    turn = context.keys.respelled(given)
    role = context.role(turn.get("role", turn.get("from")), bool(messages) and messages[-1].role == "user")
    parts = turn.get("content")
    if role == "user" and isinstance(parts, list) and any(map(_is_result, parts)):
        for part in filter(_is_result, parts):
            result = {"content": part.get("content", ""), "tool_call_id": part.get("tool_use_id") or ""}
            messages.append(message_of(result, "tool", len(messages) - 1))
        turn = turn | {"content": [part for part in parts if not _is_result(part)]}
        if not turn["content"]:
            return
    message = message_of(turn, role, len(messages) - 1)
    last = messages[-1] if messages else None
    # ShareGPT writes a call as a turn of its own, also after the assistant's text or another call.
    joins = role == "function_call" and last and last.role == "assistant" and not message.reasoning
    if joins and last and last.weight == message.weight:
        last.tool_calls = [*(last.tool_calls or []), *(message.tool_calls or [])]
    else:
        messages.append(message)


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def message_of(turn: Row, role: str, parent: int) -> Message:
    """One message whose keys are respelled already."""
    check_no_media(turn)
    key = next((key for key in ("content", "text", "value", "refusal") if key in turn), None)
    message = Message(role, "", parent, _weight(turn))
    message.reasoning = text(turn, "reasoning_content") or text(turn, "reasoning") or text(turn, "thinking") or None
    for calls in ("tool_calls", "function_call"):
        if turn.get(calls):
            _add_calls(message, calls, turn[calls])
    if key and role == "function_call":
        _read_call(message, turn[key])
    elif key:
        _read_content(message, turn, key)
    elif not message.tool_calls and not message.reasoning:
        raise Reject("missing_field", "its `content` is missing or null. Fill it in, or map its name in `field_names`.")
    message.role = "assistant" if role == "function_call" else role
    if message.tool_calls and message.role != "assistant":
        raise Reject("invalid_tool_call", f"only the assistant calls tools, and this is a {role} message.")
    message.extra = {name: text(turn, name) for name in ("name", "tool_call_id") if turn.get(name, "") != ""} or None
    return message


def _weight(turn: Row) -> float | None:
    key = next((key for key in ("weight", "loss_weight", "loss", "train") if turn.get(key, "") != ""), None)
    if key is None:
        return None
    truth = maybe_flag(turn[key])
    weight = number(key, turn[key]) if truth is None else float(truth)
    if not 0 <= weight < 1e30:
        raise wrong_type(key, turn[key], "a loss weight of 0 or more")
    return weight


def _add_calls(message: Message, key: str, calls: Any) -> None:
    message.tool_calls = [*(message.tool_calls or []), *calls_of(key, calls)] or None


def _read_call(message: Message, value: Any) -> None:
    if isinstance(value, str) and (thought := _THINKING.match(value)):
        message.reasoning, value = thought[1].strip(), value[thought.end() :]
    _add_calls(message, "function_call", value)
    if not message.tool_calls:
        raise Reject("invalid_tool_call", "a `function_call` turn holds no call.")


def _read_content(message: Message, turn: Row, key: str) -> None:
    content = turn[key]
    parts = content if isinstance(content, list) else [content]
    if not isinstance(content, list | dict | bool):
        message.content = text(turn, key)
    elif message.role == "tool" and not (parts and all(map(_is_typed, parts))):
        message.content = json.dumps(content, ensure_ascii=False)
    else:
        message.content = "".join([_read_part(message, part) for part in parts])


def _is_typed(part: Any) -> bool:
    """A tool's result may be any JSON, and may have a `type` of its own."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in _TEXT_PARTS:
        return "text" in part or "value" in part
    return kind in ("image", "image_url", "input_image", "audio", "input_audio", "video")


def _read_part(message: Message, part: Any) -> str:
    """The part's text. Reasoning and calls go to the message."""
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise wrong_type("content", part, "a string or a list of typed parts")
    part = {str(key).lower(): value for key, value in part.items() if value is not None}
    kind = str(part.get("type") or next(iter(part), "")).strip().lower()
    key = next((key for key in ("text", "value", "content", kind) if key in part), "")
    if _MEDIA_PART.search(kind):
        raise _media(f"a part of type {kind!r:.40}")
    if kind in ("tool_call", "function_call", "tool_use"):
        _add_calls(message, kind, part[key] if key and "name" not in part else part)
    elif kind not in (*_TEXT_PARTS, "reasoning", "thinking"):
        raise Reject("unknown_part", f"a part has the type {kind!r:.40}; text, reasoning and tool_call are known.")
    elif not key:
        raise Reject("missing_field", f"a part of type {kind!r} has no `text`.")
    elif kind in _TEXT_PARTS:
        return text(part, key)
    else:
        message.reasoning = (message.reasoning or "") + text(part, key) or None
    return ""


def chat_of(messages: list[Message], row: Row, context: Context) -> Chat:
    """The messages with what their record says of all of them: system prompt, tools and options."""
    if not messages:
        raise Reject("no_messages", "its list of messages is empty.")
    if _CHAT_KEYS.isdisjoint(row):
        return Chat(messages)
    chat = Chat(messages, tools_of(row), flag(row, "only_last"))
    if chat.only_last is None and chat.tools and not context.recipe.dynamic_chunk_fn_call:
        chat.only_last = True
    chat.variables = structure("chat_template_kwargs", row.get("chat_template_kwargs")) or None
    if not isinstance(chat.variables, dict | None):
        raise wrong_type("chat_template_kwargs", chat.variables, "an object")
    system = text(row, "system") or text(row, "system_prompt")
    if system and messages[0].role != "system":
        for message in messages:
            message.parent += 1
        messages.insert(0, Message("system", system, -1))
    elif system and system != messages[0].content:
        chat.left_out = [("second_system", "`system` is left out, since the messages open with a system prompt.")]
    return chat


def as_context(messages: list[Message]) -> list[Message]:
    for message in messages:
        if message.role == "assistant":
            message.weight = 0.0
    return messages


def joined(*threads: list[Message]) -> list[Message]:
    messages = [message for one in threads for message in one]
    for parent, message in enumerate(messages, -1):
        message.parent = parent
    return messages
