"""Made-up chats, from which a template's ways are learned.

A chat's shape is a letter for each message: `s` system, `u` user, `t` tool result, `o` another role, and for the
assistant the digit 0 to 7 or the letter A to H, by what the turn holds.
"""

from typing import Any

from raysft.rendering.branch import Branch
from raysft.types import Message

TOOL_NAME = "probe_function"
TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": "Probe description",
            "parameters": {
                "type": "object",
                "properties": {"query": {"type": "string", "description": "Probe parameter"}},
                "required": ["query"],
            },
        },
    }
]
LETTERS = {"system": "s", "user": "u", "tool": "t"}
_ROLES = {letter: role for role, letter in LETTERS.items()} | {"o": "other"}
_CONTENT, _REASONING, _CALL = 1, 2, 4
_ONE_CALL, _MANY_CALLS = "01234567", "ABCDEFGH"
ANSWER, CALL, TWO_CALLS = _ONE_CALL[_CONTENT], _ONE_CALL[_CALL], _MANY_CALLS[_CALL]
REASONED_ANSWER = _ONE_CALL[_CONTENT + _REASONING]
_EXACT_UP_TO = 12


def assistant_letter(message: Message) -> str:
    holds = _CONTENT * bool(message.content) + _REASONING * bool(message.reasoning) + _CALL * bool(message.tool_calls)
    return (_MANY_CALLS if len(message.tool_calls or ()) > 1 else _ONE_CALL)[holds]


def shape_of(messages: list[Message]) -> str:
    """For a long chat, a short shape with the same start, the same end, and every run of three letters."""
    shape = "".join(
        assistant_letter(one) if one.role == "assistant" else LETTERS.get(one.role, "o") for one in messages
    )
    if len(shape) <= _EXACT_UP_TO:
        return shape
    short = ""
    for letter in shape:
        short += letter
        loop = short.rfind(short[-2:], 0, len(short) - 1)
        if loop >= 0 and all(short[at : at + 3] in short[: loop + 2] for at in range(loop, len(short) - 2)):
            short = short[: loop + 2]
    return short


def probe(shape: str, tools: bool = False, variables: dict | None = None, edge: str = "") -> Branch:
    """A chat of this shape with every assistant turn trained. Each text is unlike the rest, and has `edge` around."""
    messages: list[Message] = []
    waiting: list[str] = []
    for at, letter in enumerate(shape):
        text = f"{edge}Probe{at}text{edge[::-1]}"
        if letter in _ROLES:
            extra = {"tool_call_id": waiting.pop(0) if waiting else "probecall", "name": TOOL_NAME}
            messages.append(Message(_ROLES[letter], text, at - 1, extra=extra if letter == "t" else None))
            continue
        holds = (_ONE_CALL + _MANY_CALLS).index(letter) % 8
        count = 0 if not holds & _CALL else 2 if letter in _MANY_CALLS else 1
        waiting = [f"call{at:04}{number}" for number in range(count)]
        function = {"name": TOOL_NAME, "arguments": {"query": f"Probe{at}argument"}}
        calls = [{"id": call, "type": "function", "function": function} for call in waiting]
        reasoning = f"{edge}Probe{at}thought{edge[::-1]}" if holds & _REASONING else None
        messages.append(Message("assistant", text if holds & _CONTENT else "", at - 1, None, reasoning, calls or None))
    weights = [float(message.role == "assistant") for message in messages]
    return Branch(messages, weights, range(len(shape)), TOOLS if tools else None, variables)
