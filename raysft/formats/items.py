"""Entries of a chat's list that are not plain messages: exchanges, items of OpenAI's Responses API, and Harmony's."""

from typing import Any

from raysft.errors import Reject
from raysft.formats.advice import advice_on_turn
from raysft.formats.context import Context
from raysft.formats.parts import text_of
from raysft.formats.values import Row, take, take_text, wrong_type
from raysft.reading.spellings import squeezed

OPENS = "\0opens"
"""The key of a turn that holds only the start of the assistant's: the next turn goes on with it."""

_ASKS = ("user", "human", "prompt", "input", "instruction", "question", "query")
_ANSWERS = ("assistant", "gpt", "bot", "completion", "output", "response", "answer")
_CALL_KEYS = ("name", "arguments", "input", "call_id")


def turns_in(given: Any, context: Context) -> list[Row]:
    """The turns that one entry stands for, each a respelled copy with a `role`."""
    if isinstance(given, list) and len(given) == 2 and not any(isinstance(said, list | dict) for said in given):
        given = {"user": given[0], "assistant": given[1]}
    if not isinstance(given, dict):
        raise wrong_type("message", given, "an object with `role` and `content`")
    turn = dict(context.keys.respelled(given))
    if isinstance(turn.get("author"), dict):
        turn = context.keys.respelled(turn.pop("author")) | turn
    kind = squeezed(turn["type"]) if isinstance(turn.get("type"), str) else ""
    if kind == "message":
        del turn["type"]
    if "role" in turn or "from" in turn:
        turn["role"] = take(turn, "role", "from")[1]
        is_harmony = "channel" in turn or "recipient" in turn or str(turn["role"]).startswith("functions.")
        return [_harmony(turn, context) if is_harmony else turn]
    if kind in ("functioncall", "customtoolcall", "functioncalloutput", "customtoolcalloutput", "reasoning"):
        return [_item(turn, kind, context)]
    if not turn.keys().isdisjoint(_ASKS) and not turn.keys().isdisjoint(_ANSWERS):
        return _exchange(turn)
    if kind.endswith("call"):
        raise Reject(
            "unknown_part", f"an item has the type {turn['type']!r:.40}, a built-in tool's. Remove such items."
        )
    if not (role := take(turn, "speaker", "author", "type")[1]):
        raise Reject("missing_field", f"it has no `role`. {advice_on_turn(turn)}")
    turn["role"] = role
    return [turn]


def _exchange(turn: Row) -> list[Row]:
    """A prompt with its answer. The entry's other keys, such as a weight, are the answer's."""
    system, ask = take_text(turn, "system"), take_text(turn, *_ASKS)
    answer = take_text(turn, *_ANSWERS)
    turns = [{"role": "user", "content": ask}, turn | {"role": "assistant", "content": answer}]
    return [{"role": "system", "content": system}, *turns] if system else turns


def _item(turn: Row, kind: str, context: Context) -> Row:
    del turn["type"]
    if kind.endswith("output"):
        output = turn.pop("output", "")
        return turn | {"role": "tool", "content": output}
    if kind == "reasoning":
        key = "content" if turn.get("content") else "summary"
        thought = text_of(key, turn.pop(key, []), context, "\n\n")
        return turn | {"role": "assistant", "reasoning_content": thought, "content": "", OPENS: True}
    call = {key: turn.pop(key) for key in _CALL_KEYS if key in turn}
    return turn | {"role": "function_call", "tool_calls": [call]}


def _harmony(turn: Row, context: Context) -> Row:
    """Reasoning is a message on the `analysis` channel, and a call is one with a recipient."""
    role = str(turn["role"])
    if role.startswith("functions."):
        turn |= {"role": "tool", "name": role}
    if turn["role"] not in ("assistant", "tool") or turn.get("channel", "final") not in (
        "analysis",
        "commentary",
        "final",
    ):
        return turn
    channel, recipient = turn.pop("channel", "final"), take_text(turn, "recipient")
    if turn["role"] == "tool":
        turn["name"] = take_text(turn, "name").removeprefix("functions.")
        return turn
    if recipient not in ("", "all", "user"):
        turn.pop("content_type", None)
        call = {
            "name": recipient.removeprefix("functions."),
            "arguments": text_of("content", turn.pop("content", ""), context),
        }
        return turn | {"role": "function_call", "tool_calls": [call]}
    if channel == "analysis":
        thought = text_of("content", turn.pop("content", ""), context)
        return turn | {"reasoning_content": thought, "content": "", OPENS: True}
    return turn
