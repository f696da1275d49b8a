"""Make turns of one entry in a chat's list. A turn is a dict under raysft's keys that has a `role`.

Most entries are one turn already. The others are exchanges, which hold a prompt with its answer, the typed items of
OpenAI's Responses API, and Harmony's messages on channels. `turns.py` calls this for each entry that is not plain.
"""

from typing import Any

from raysft.errors import Reject
from raysft.formats.chat.calls.builtin_tools import turns_of_call
from raysft.formats.chat.parts import add_tools, text_of, unsupported_media
from raysft.formats.context import Context
from raysft.formats.values import TURN_ANSWERS, TURN_ASKS, Row, as_items, is_exchange, take_first, take_text, wrong_type
from raysft.reading.spellings import squeezed

REASONING_ONLY = "\0reasoning only"
"""This key is set on a turn that holds only reasoning, and whose answer is the next turn. No data has such a key."""

# The types of items, squeezed.
_TOOL_LISTS = ("mcplisttools", "additionaltools", "toolsearchoutput")
_WITHOUT_TEXT = ("mcpapprovalrequest", "mcpapprovalresponse", "compactiontrigger")
_CONTEXT_NOT_LOGGED = ("itemreference", "compaction")
_OTHER_ITEMS = ("reasoning", *_WITHOUT_TEXT, *_CONTEXT_NOT_LOGGED)

_MESSAGE_KEYS = ("speaker", "author", "content", "text", "value", "parts", "tool_calls")
_HARMONY_CHANNELS = ("analysis", "commentary", "final")


def turns_in(entry: Any, context: Context) -> list[Row]:
    """Return the turns that one entry stands for. They are copies, from which the caller may take keys."""
    if not isinstance(entry, dict):
        entry = _pair_as_exchange(entry)
    turn = dict(context.keys.respelled(entry))
    if isinstance(turn.get("author"), dict):
        turn = context.keys.respelled(turn.pop("author")) | turn
    kind = squeezed(turn["type"]) if isinstance(turn.get("type"), str) else ""
    if kind == "message":
        del turn["type"]

    if kind in _TOOL_LISTS:
        return _turns_of_tool_list(turn, kind, context)
    if "role" in turn or "from" in turn:
        _, role = take_first(turn, "role", "from")
        turn["role"] = role
        if "channel" in turn or "recipient" in turn or str(role).startswith("functions."):
            return [_from_harmony(turn, context)]
        return [turn]
    if kind.endswith(("call", "calloutput")) or kind in _OTHER_ITEMS:
        return _turns_of_item(turn, kind, context)
    if is_exchange(turn):
        return _turns_of_exchange(turn)
    return [_with_role_from_other_key(turn, kind, context)]


def _pair_as_exchange(entry: Any) -> Row:
    """Return `[prompt, answer]` as an exchange. Raises Reject for any other entry that is no object."""
    if isinstance(entry, list):
        if len(entry) == 2 and not any(isinstance(text, list | dict) for text in entry):
            return {"user": entry[0], "assistant": entry[1]}
        if entry and isinstance(entry[0], dict):
            raise Reject("wrong_type", "it is a list of messages itself. Give each such list a record of its own.")
    raise wrong_type("message", entry, "an object with `role` and `content`")


def _with_role_from_other_key(turn: Row, kind: str, context: Context) -> Row:
    """Return a turn whose role is given as its `speaker`, its `author` or its `type`."""
    if kind and isinstance(turn.get("data"), dict):  # LangChain keeps the message under `data`
        turn = context.keys.respelled(turn.pop("data")) | turn
    if kind and turn.keys().isdisjoint(_MESSAGE_KEYS):
        raise Reject(
            "unknown_part",
            f"an item has the type {turn['type']!r:.40} and no `content`. Remove it, or map its text's name to "
            "`content` in `field_names`.",
        )
    _, role = take_first(turn, "speaker", "author", "type")
    if not role:
        raise Reject("missing_field", f"it has no `role`. Its keys are {', '.join(map(str, turn)):.200}.")
    turn["role"] = role
    return turn


def _turns_of_exchange(exchange: Row) -> list[Row]:
    """Return the turns of a prompt with its answer. The other keys, such as a weight, go to the answer."""
    system = take_text(exchange, "system")
    instruction = take_text(exchange, "instruction", "instructions")
    input_text = take_text(exchange, "input")
    question = take_text(exchange, *TURN_ASKS)
    answer = take_text(exchange, *TURN_ANSWERS)

    paragraphs = [text for text in (instruction, input_text) if text not in question]
    if question:
        paragraphs.append(question)
    turns: list[Row] = []
    if system:
        turns.append({"role": "system", "content": system})
    turns.append({"role": "user", "content": "\n\n".join(paragraphs)})
    turns.append(exchange | {"role": "assistant", "content": answer})
    return turns


def _turns_of_item(item: Row, kind: str, context: Context) -> list[Row]:
    """Return the turns of an item of the Responses API: a call, its output, reasoning, or one that holds no text."""
    if kind.startswith(("image", "video")):
        raise unsupported_media(f"an item of type {item['type']!r:.40}")
    if kind.endswith("call"):
        return turns_of_call(item, context)
    type_name = item.pop("type")
    if kind.endswith("output"):
        if kind == "applypatchcalloutput" and "output" not in item:
            output = item.pop("status", "")
        else:
            output = item.pop("output", "")
        return [item | {"role": "tool", "content": output}]
    if kind == "reasoning":
        key = "content" if item.get("content") else "summary"
        reasoning = text_of(key, item.pop(key, []), context, separator="\n\n")
        return [item | {"role": "assistant", "reasoning_content": reasoning, "content": "", REASONING_ONLY: True}]
    if kind in _CONTEXT_NOT_LOGGED:
        context.ledger.problems.add("context_not_logged")
    context.ledger.unread("part", {type_name: item})
    return []


def _turns_of_tool_list(item: Row, kind: str, context: Context) -> list[Row]:
    """Add the tools that an item declares to the record's. A search for tools also gets their names as its result."""
    tools = as_items("tools", item.pop("tools", None))
    add_tools("tools", tools, context)
    other_keys = {key: value for key, value in item.items() if key not in ("type", "role")}
    if kind == "toolsearchoutput":
        names = [tool.get("name") for tool in tools if isinstance(tool, dict)]
        return [other_keys | {"role": "tool", "content": names}]
    context.ledger.unread("message", other_keys)
    return []


def _from_harmony(turn: Row, context: Context) -> Row:
    """Return a Harmony message as a plain turn. Reasoning is on the `analysis` channel, and a call has a recipient."""
    role = str(turn["role"])
    if role.startswith("functions."):
        turn |= {"role": "tool", "name": role}
    if turn["role"] not in ("assistant", "tool") or turn.get("channel", "final") not in _HARMONY_CHANNELS:
        return turn

    channel = turn.pop("channel", "final")
    recipient = take_text(turn, "recipient")
    if turn["role"] == "tool":
        turn["name"] = take_text(turn, "name").removeprefix("functions.")
        return turn
    if recipient not in ("", "all", "user"):
        turn.pop("content_type", None)
        arguments = text_of("content", turn.pop("content", ""), context)
        call = {"name": recipient.removeprefix("functions."), "arguments": arguments}
        return turn | {"role": "function_call", "tool_calls": [call]}
    if channel == "analysis":
        reasoning = text_of("content", turn.pop("content", ""), context)
        return turn | {"reasoning_content": reasoning, "content": "", REASONING_ONLY: True}
    return turn
