"""A probe is a tiny made-up chat. raysft renders probes to learn how a template behaves.

A probe is described by the kind of each of its messages, such as `[USER, CALL, RESULT]`. Each of its texts is unlike
the others, so a search of the rendering shows whether and where the template wrote it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from raysft.rendering.branch import Branch
from raysft.types import Message

TOOL_NAME = "probe_function"
TOOL_DESCRIPTION = "Probe description"
PARAMETER_DESCRIPTION = "Probe parameter"
PROBE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": TOOL_DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {"query": {"type": "string", "description": PARAMETER_DESCRIPTION}},
            "required": ["query"],
        },
    },
}

_MAX_UNSHORTENED_MESSAGES = 12


class ProbeKind(NamedTuple):
    """A message's kind is its role and, for an assistant turn, which parts it has."""

    role: str
    has_content: bool = True
    has_reasoning: bool = False
    call_count: int = 0
    """This is 0, 1 or 2. Two calls stand for any larger number."""


SYSTEM = ProbeKind("system")
USER = ProbeKind("user")
RESULT = ProbeKind("tool")
ANSWER = ProbeKind("assistant")
REASONED_ANSWER = ProbeKind("assistant", has_reasoning=True)
CALL = ProbeKind("assistant", has_content=False, call_count=1)
TWO_CALLS = ProbeKind("assistant", has_content=False, call_count=2)
REASONED_CALL = ProbeKind("assistant", has_content=False, has_reasoning=True, call_count=1)
REASONED_CALL_WITH_CONTENT = ProbeKind("assistant", has_reasoning=True, call_count=1)

_OTHER_ROLE = ProbeKind("other")
_KINDS_BY_ROLE = {kind.role: kind for kind in (SYSTEM, USER, RESULT)}


def kind_of_turn(turn: Message) -> ProbeKind:
    if turn.content and not turn.reasoning and not turn.tool_calls:
        return ANSWER  # This is the usual turn, so it is worth not making an object.
    call_count = min(len(turn.tool_calls or ()), 2)
    return ProbeKind("assistant", bool(turn.content), bool(turn.reasoning), call_count)


def probe_kinds_for(messages: list[Message]) -> tuple[ProbeKind, ...]:
    """Return the kinds of a short probe that stands for a chat of these messages."""
    kinds = []
    for message in messages:
        if message.role == "assistant":
            kinds.append(kind_of_turn(message))
        else:
            kinds.append(_KINDS_BY_ROLE.get(message.role, _OTHER_ROLE))
    if len(kinds) <= _MAX_UNSHORTENED_MESSAGES:
        return tuple(kinds)
    return _without_repeats(kinds)


def _without_repeats(kinds: Sequence[ProbeKind]) -> tuple[ProbeKind, ...]:
    """Shorten a sequence, keeping its start, its end, and every triple of neighbours that it has."""
    short: list[ProbeKind] = []
    seen_triples = set()
    repeats_start = 0  # Every triple from here on also occurs earlier.
    for kind in kinds:
        short.append(kind)
        triple = tuple(short[-3:])
        if triple not in seen_triples:
            seen_triples.add(triple)
            repeats_start = len(short) - 2
            continue
        # If the last pair has occurred among the repeats, then all that came after it there adds nothing.
        last_pair = short[-2:]
        for start in reversed(range(repeats_start, len(short) - 2)):
            if short[start : start + 2] == last_pair:
                del short[start + 2 :]
                break
    return tuple(short)


def make_probe(kinds: Sequence[ProbeKind], has_tools: bool = False, variables: dict | None = None) -> Branch:
    """Return a chat with messages of these kinds, in which every assistant turn is trained."""
    messages: list[Message] = []
    open_call_ids: list[str] = []
    for position, kind in enumerate(kinds):
        message = Message(kind.role, content="", parent=position - 1)
        if kind.has_content:
            message.content = f"Probe{position}text"
        if kind.has_reasoning:
            message.reasoning = f"Probe{position}thought"
        if kind.role == "assistant":
            open_call_ids = [f"call{position:04}{index}" for index in range(kind.call_count)]
            function = {"name": TOOL_NAME, "arguments": {"query": f"Probe{position}argument"}}
            calls = [{"id": call_id, "type": "function", "function": function} for call_id in open_call_ids]
            message.tool_calls = calls or None
        else:
            # Any other message uses up a call, so a result that comes after a user has spoken answers none.
            call_id = open_call_ids.pop(0) if open_call_ids else "probecall"
            if kind.role == "tool":
                message.extra = {"tool_call_id": call_id, "name": TOOL_NAME}
        messages.append(message)
    weights = [float(message.role == "assistant") for message in messages]
    tools = [PROBE_TOOL] if has_tools else None
    return Branch(messages, weights, numbers=range(len(messages)), tools=tools, variables=variables)
