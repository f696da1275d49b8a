"""A branch, rewritten so that its template writes all of it, and cut short where the template would drop history."""

from dataclasses import replace
from typing import NamedTuple

from raysft.errors import Skip
from raysft.formats.chat.calls.tagged import TOOL_LIST, split_calls, split_results, split_thought
from raysft.formats.chat.calls.tools import is_broken
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.abilities import Abilities
from raysft.rendering.jinja.probes import CALL, assistant_letter
from raysft.rendering.outcome import Outcome
from raysft.types import Message

CALL_TAGS = ("</tool_call>", "</tool_response>", "<tools>")
"""Adapting reads what stands between these."""
TAGS = ("<think>", "</think>", *CALL_TAGS)
"""How a text is adapted depends on nothing else in it."""


class Placed(NamedTuple):
    message: Message
    at: int
    """The position in the original branch of the message that it comes from."""


class Adapted(NamedTuple):
    branch: Branch
    positions: list[int]
    """For each message, its position in the original branch."""
    untrained: list[tuple[int, Skip]]
    """The positions in the original branch that follow history which the template drops, and why."""


def is_plain(branch: Branch) -> bool:
    """Whether it is a system prompt and exchanges of text with no tags, which need no adapting."""
    for message in branch.messages:
        if message.role == "assistant":
            text = message.content
            if message.tool_calls or (">" in text and ("<think>" in text[:16] or "tool_call>" in text[-16:])):
                return False
        elif message.role != "user" and (message.role != "system" or message is not branch.messages[0]):
            return False
    return True


def adapted(branch: Branch, can: Abilities, move_thoughts: bool, outcome: Outcome) -> Adapted:
    turns, tools = _from_tags([Placed(message, at) for at, message in enumerate(branch.messages)], branch.tools, can)
    has_tools = bool(tools)
    turns = [Placed(_fitted(message, can, has_tools, move_thoughts), at) for message, at in turns]
    turns = _one_call_a_turn(_one_system_prompt(turns, can), can, has_tools, outcome)
    untrained: list[tuple[int, Skip]] = []
    if lost := _first_lost(turns, can, has_tools):
        last, what = turns[lost[0]].at, lost[1]
        skip = Skip(
            "history_dropped",
            f"the chat template does not write {what} of message {branch.numbers[last] + 1}, so this turn would be "
            "trained without it. Use a --chat-template that does, such as Qwen3's.",
        )
        untrained = [(at, skip) for at in range(last + 1, len(branch.weights)) if branch.weights[at]]
        turns = turns[: lost[0] + 1]
        while turns and not branch.weights[turns[-1].at]:
            turns.pop()
    positions = [at for _, at in turns]
    weights, numbers = [branch.weights[at] for at in positions], [branch.numbers[at] for at in positions]
    made = replace(branch, messages=[one.message for one in turns], weights=weights, numbers=numbers, tools=tools)
    return Adapted(made, positions, untrained)


def _from_tags(turns: list[Placed], tools: list | None, can: Abilities) -> tuple[list[Placed], list | None]:
    """Hermes writes tools, calls and results into the text. A template that writes them itself gets them apart."""
    first = turns[0].message
    listed = TOOL_LIST.search(first.content) if first.role == "system" else None
    in_prompt = listed is not None and all(tool["function"]["name"] in listed[0] for tool in tools or ())
    has_results = any(message.role == "tool" for message, _ in turns)
    if not (tools or listed or has_results) or not can.writes_calls(CALL, bool(tools)):
        return turns, None if in_prompt else tools
    if in_prompt and can.tags_calls:
        tools = None
    elif in_prompt and tools:
        turns = [Placed(replace(first, content=TOOL_LIST.sub("", first.content, 1)), 0), *turns[1:]]
    made = []
    for message, at in turns:
        if message.role == "tool" and (results := split_results(message.content)):
            made += [Placed(replace(message, content=result), at) for result in results]
            continue
        # A template that writes the same tags gets the text as it is.
        as_text = message.role != "assistant" or message.tool_calls or message.parts or can.tags_calls
        if not as_text and (found := split_calls(message.content)):
            calls = [{"type": "function", "function": function} for function in found[1]]
            message = replace(message, content=found[0], tool_calls=calls)
        made.append(Placed(message, at))
    return made, tools


def _fitted(message: Message, can: Abilities, tools: bool, move_thoughts: bool) -> Message:
    """An assistant's message with its reasoning and its arguments where, and as, the template takes them."""
    if message.role != "assistant":
        return message
    movable = move_thoughts and not (message.reasoning or message.parts or can.splits_thoughts)
    if movable and (found := split_thought(message.content)):
        moved = replace(message, reasoning=found[0] or None, content=found[1])
        # One call stands for several, which some templates refuse.
        like = replace(moved, reasoning="reasoning", tool_calls=(message.tool_calls or [])[:1])
        if can.writes_reasoning(assistant_letter(replace(like, content="") if like.tool_calls else like), tools):
            message = moved if moved.content or moved.reasoning or moved.tool_calls else message
    if not message.tool_calls:
        return message
    if any(map(is_broken, message.tool_calls)) and not can.takes_text_arguments:
        message = replace(
            message, tool_calls=[_wrapped(call) if is_broken(call) else call for call in message.tool_calls]
        )
    # gpt-oss takes text or reasoning beside a call, and writes either as reasoning.
    if (
        message.content
        and message.reasoning
        and not message.parts
        and can.writes_calls("7", tools) is None
        and can.writes_calls("6", tools)
    ):
        return replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.content}")
    return message


def _wrapped(call: dict) -> dict:
    return call | {"function": call["function"] | {"arguments": {"arguments": call["function"]["arguments"]}}}


def _one_system_prompt(turns: list[Placed], can: Abilities) -> list[Placed]:
    """The system messages that open a chat, joined by a blank line where the template takes only one."""
    count = next((at for at, (message, _) in enumerate(turns) if message.role != "system"), len(turns))
    if count < 2 or can.writes_role("system", True):
        return turns
    text = "\n\n".join(message.content for message, _ in turns[:count] if message.content)
    return [Placed(replace(turns[0].message, content=text), 0), *turns[count:]]


def _one_call_a_turn(turns: list[Placed], can: Abilities, tools: bool, outcome: Outcome) -> list[Placed]:
    """Where the template writes one call a turn, parallel calls become successive ones, each with its result."""
    made: list[Placed] = []
    waiting = turns[::-1]
    while waiting:
        message, at = waiting.pop()
        calls = message.tool_calls or []
        first = replace(message, tool_calls=calls[:1]) if len(calls) > 1 else message
        if (
            first is message
            or can.writes_calls(assistant_letter(message), tools)
            or not can.writes_calls(assistant_letter(first), tools)
        ):
            made.append(Placed(message, at))
            continue
        outcome.notes.append("calls_in_turn")
        ids = [call.get("id") for call in calls]
        for number, call in enumerate(calls):
            later = Message("assistant", "", message.parent, tool_calls=[call])
            if message.parts:
                later.parts = message.parts._replace(before=message.parts.after, text=[])
            made.append(Placed(later if number else first, at))
            if waiting and (result := waiting[-1].message).role == "tool":
                answers = (result.extra or {}).get("tool_call_id")
                if answers is None or answers == ids[number] or answers not in ids:
                    made.append(waiting.pop())
    return made


def _first_lost(turns: list[Placed], can: Abilities, tools: bool) -> tuple[int, str] | None:
    """The first message that the template leaves out of the history, in whole or in part, and what is left out."""
    letter, opening = CALL, True
    for at, (message, _) in enumerate(turns):
        opening &= message.role == "system"
        if message.tool_calls:
            letter = assistant_letter(replace(message, tool_calls=message.tool_calls[:1]))
            if can.writes_calls(assistant_letter(message), tools) is False:
                return at, "the tool calls"
        elif message.role == "tool":
            if can.writes_results(letter, tools) is False:
                return at, "the tool result"
        elif (
            message.role not in ("user", "assistant") and not opening and can.writes_role(message.role, False) is False
        ):
            return at, f"the {message.role:.40} text"
    return None
