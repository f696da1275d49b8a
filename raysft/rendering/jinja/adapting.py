"""Adapting rewrites a branch so that its template writes all of it. It comes before both the slow and the fast path.

For example, it moves a think block from a turn's text into its reasoning, and turns parallel calls into successive
ones. Where the template would still drop a message from the history, the branch is truncated there.
"""

from dataclasses import replace
from typing import NamedTuple

from raysft.errors import Skip
from raysft.formats.chat.calls.tagged import TOOL_LIST, split_calls, split_reasoning, split_results
from raysft.formats.chat.calls.tools import is_broken
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.abilities import Abilities, Handling
from raysft.rendering.jinja.probes import CALL, REASONED_CALL, REASONED_CALL_WITH_CONTENT, ProbeKind, kind_of_turn
from raysft.rendering.outcome import Outcome
from raysft.types import Message

CALL_TAGS = ("</tool_call>", "</tool_response>", "<tools>")
"""Adapting parses the text next to these tags."""
ADAPTED_TAGS = ("<think>", "</think>", *CALL_TAGS)
"""A text with none of these tags is adapted in the same way whatever it says."""


class AdaptedBranch(NamedTuple):
    branch: Branch
    original_positions: list[int]
    """For each message, its position in the original branch."""
    skips: dict[int, Skip]
    """Why each trained turn that was truncated away is lost, by its position in the original branch."""


class _Traced(NamedTuple):
    """This is a message, with the position in the original branch of the message that it comes from."""

    message: Message
    origin: int


class _DroppedPart(NamedTuple):
    """The template leaves this part of a message out of the history."""

    position: int
    description: str


def needs_adapting(branch: Branch) -> bool:
    """Return False for the usual chat: at most one system prompt, and then exchanges of text with no tags."""
    for message in branch.messages:
        if message.role == "assistant":
            if message.tool_calls:
                return True
            text = message.content
            # A think block opens a text and a call ends it. The first test is the quickest.
            if ">" in text and ("<think>" in text[:16] or "tool_call>" in text[-16:]):
                return True
        elif message.role == "system":
            if message is not branch.messages[0]:
                return True
        elif message.role != "user":
            return True
    return False


def adapt_branch(branch: Branch, abilities: Abilities, moves_reasoning: bool, outcome: Outcome) -> AdaptedBranch:
    """Rewrite a branch for a template. With `moves_reasoning`, a think block in a text becomes the turn's reasoning."""
    messages = [_Traced(message, position) for position, message in enumerate(branch.messages)]
    messages, tools = _parse_hermes_tags(messages, branch.tools, abilities)
    has_tools = bool(tools)
    for position, (message, origin) in enumerate(messages):
        if message.role == "assistant":
            messages[position] = _Traced(_fit_turn(message, abilities, has_tools, moves_reasoning), origin)
    messages = _join_system_prompts(messages, abilities)
    messages = _split_parallel_calls(messages, abilities, has_tools, outcome)

    skips: dict[int, Skip] = {}
    dropped = _first_dropped_part(messages, abilities, has_tools)
    if dropped:
        skips = _skips_after(branch, messages[dropped.position].origin, dropped.description)
        messages = messages[: dropped.position + 1]
        while messages and not branch.weights[messages[-1].origin]:
            messages.pop()

    origins = [traced.origin for traced in messages]
    adapted = replace(
        branch,
        messages=[traced.message for traced in messages],
        weights=[branch.weights[origin] for origin in origins],
        numbers=[branch.numbers[origin] for origin in origins],
        tools=tools,
    )
    return AdaptedBranch(adapted, origins, skips)


def _parse_hermes_tags(
    messages: list[_Traced], tools: list | None, abilities: Abilities
) -> tuple[list[_Traced], list | None]:
    """Return the messages and the tools, with what Hermes' format writes into the text taken out of it.

    That format lists the tools in the system prompt, and puts calls and results between tags. A template that writes
    calls by itself must get them apart from the text. In any case, the tools must not be listed twice.
    """
    first = messages[0].message
    tool_list = TOOL_LIST.search(first.content) if first.role == "system" else None
    prompt_lists_tools = tool_list is not None and all(tool["function"]["name"] in tool_list[0] for tool in tools or ())
    uses_tools = tools or tool_list or any(message.role == "tool" for message, _ in messages)
    if not uses_tools or abilities.handling_of_calls(CALL, bool(tools)) is not Handling.WRITTEN:
        if prompt_lists_tools:
            return messages, None
        return messages, tools

    if prompt_lists_tools and abilities.writes_tagged_calls:
        tools = None
    elif prompt_lists_tools and tools:
        system_prompt = replace(first, content=TOOL_LIST.sub("", first.content, count=1))
        messages = [_Traced(system_prompt, 0), *messages[1:]]
    return _parse_calls_and_results(messages, abilities), tools


def _parse_calls_and_results(messages: list[_Traced], abilities: Abilities) -> list[_Traced]:
    parsed = []
    for message, origin in messages:
        if message.role == "tool":
            results = split_results(message.content)
            if results:
                parsed += [_Traced(replace(message, content=result), origin) for result in results]
                continue
        may_have_tagged_calls = message.role == "assistant" and not message.tool_calls and not message.parts
        # A template that writes the same tags gets the text as it is.
        if may_have_tagged_calls and not abilities.writes_tagged_calls:
            message = _with_parsed_calls(message)
        parsed.append(_Traced(message, origin))
    return parsed


def _with_parsed_calls(turn: Message) -> Message:
    text_and_functions = split_calls(turn.content)
    if not text_and_functions:
        return turn
    content, functions = text_and_functions
    calls = [{"type": "function", "function": function} for function in functions]
    return replace(turn, content=content, tool_calls=calls)


def _fit_turn(turn: Message, abilities: Abilities, has_tools: bool, moves_reasoning: bool) -> Message:
    """Return an assistant turn with its reasoning and its arguments in the form that the template takes."""
    if moves_reasoning and not turn.reasoning and not turn.parts and not abilities.finds_reasoning_in_content:
        turn = _move_think_block(turn, abilities, has_tools)
    if not turn.tool_calls:
        return turn
    if any(map(is_broken, turn.tool_calls)) and not abilities.writes_string_arguments:
        turn = replace(turn, tool_calls=list(map(_with_object_arguments, turn.tool_calls)))
    if turn.content and turn.reasoning and not turn.parts:
        # gpt-oss takes either text or reasoning beside a call, and writes either as reasoning.
        refuses_both = abilities.handling_of_calls(REASONED_CALL_WITH_CONTENT, has_tools) is Handling.REFUSED
        if refuses_both and abilities.handling_of_calls(REASONED_CALL, has_tools) is Handling.WRITTEN:
            return replace(turn, content="", reasoning=f"{turn.reasoning}\n\n{turn.content}")
    return turn


def _move_think_block(turn: Message, abilities: Abilities, has_tools: bool) -> Message:
    """Make the think block that opens a turn's text its reasoning, if the template writes reasoning."""
    reasoning_and_content = split_reasoning(turn.content)
    if not reasoning_and_content:
        return turn
    reasoning, content = reasoning_and_content
    kind = ProbeKind("assistant", has_content=bool(content), has_reasoning=True)
    if turn.tool_calls:
        kind = REASONED_CALL  # One call stands for several, which some templates refuse.
    would_be_empty = not (content or reasoning or turn.tool_calls)
    if would_be_empty or not abilities.writes_reasoning(kind, has_tools):
        return turn
    return replace(turn, reasoning=reasoning or None, content=content)


def _with_object_arguments(call: dict) -> dict:
    """Wrap arguments that are a string into an object."""
    if not is_broken(call):
        return call
    function = call["function"]
    return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}


def _join_system_prompts(messages: list[_Traced], abilities: Abilities) -> list[_Traced]:
    """Join the system messages that open a chat with a blank line, if the template takes only one."""
    count = 0
    while count < len(messages) and messages[count].message.role == "system":
        count += 1
    if count < 2 or abilities.writes_second_system_prompt:
        return messages
    content = "\n\n".join(message.content for message, _ in messages[:count] if message.content)
    return [_Traced(replace(messages[0].message, content=content), 0), *messages[count:]]


def _split_parallel_calls(
    messages: list[_Traced], abilities: Abilities, has_tools: bool, outcome: Outcome
) -> list[_Traced]:
    """Give each call a turn of its own, followed by its result, if the template writes only one call in a turn."""
    rewritten: list[_Traced] = []
    remaining = messages[::-1]  # This is a stack, with the next message on top.
    while remaining:
        traced = remaining.pop()
        calls = traced.message.tool_calls or []
        if len(calls) < 2 or not _writes_only_one_call(traced.message, abilities, has_tools):
            rewritten.append(traced)
            continue
        outcome.notes.append("calls_in_turn")
        call_ids = [call.get("id") for call in calls]
        for turn, call_id in zip(_one_turn_per_call(traced.message, calls), call_ids, strict=True):
            rewritten.append(_Traced(turn, traced.origin))
            if remaining and _may_answer(remaining[-1].message, call_id, call_ids):
                rewritten.append(remaining.pop())
    return rewritten


def _writes_only_one_call(turn: Message, abilities: Abilities, has_tools: bool) -> bool:
    kind = kind_of_turn(turn)
    if abilities.handling_of_calls(kind, has_tools) is Handling.WRITTEN:
        return False
    return abilities.handling_of_calls(kind._replace(call_count=1), has_tools) is Handling.WRITTEN


def _one_turn_per_call(turn: Message, calls: list[dict]) -> list[Message]:
    """Split a turn by its calls. The first new turn keeps the text and the reasoning."""
    turns = [replace(turn, tool_calls=calls[:1])]
    for call in calls[1:]:
        later_turn = Message("assistant", "", turn.parent, tool_calls=[call])
        if turn.parts:  # The calls came after the text, so all of a later turn has the weight of what follows the text.
            later_turn.parts = turn.parts._replace(before=turn.parts.after, text=[])
        turns.append(later_turn)
    return turns


def _may_answer(message: Message, call_id: str | None, call_ids: list[str | None]) -> bool:
    """Return whether a message is a result that does not name another of the turn's calls."""
    if message.role != "tool":
        return False
    answered_id = (message.extra or {}).get("tool_call_id")
    return answered_id is None or answered_id == call_id or answered_id not in call_ids


def _first_dropped_part(messages: list[_Traced], abilities: Abilities, has_tools: bool) -> _DroppedPart | None:
    """Find the first message that the template silently leaves out of the history, in whole or in part."""
    calling_turn = CALL
    in_system_prompt = True
    for position, (message, _) in enumerate(messages):
        if message.role != "system":
            in_system_prompt = False
        if message.tool_calls:
            calling_turn = kind_of_turn(message)
            if abilities.handling_of_calls(calling_turn, has_tools) is Handling.DROPPED:
                return _DroppedPart(position, "the tool calls")
            if calling_turn.call_count > 1:  # A result is probed after a single call.
                calling_turn = calling_turn._replace(call_count=1)
        elif message.role == "tool":
            if abilities.handling_of_result(calling_turn, has_tools) is Handling.DROPPED:
                return _DroppedPart(position, "the tool result")
        elif message.role not in ("user", "assistant") and not in_system_prompt:
            handling = abilities.handling_of_role(message.role)
            if handling is Handling.DROPPED:
                return _DroppedPart(position, f"the {message.role:.40} text")
    return None


def _skips_after(branch: Branch, position: int, dropped_part: str) -> dict[int, Skip]:
    """Return a skip for each trained turn after the message at this position, of which the template drops a part."""
    skip = Skip(
        "history_dropped",
        f"the chat template does not write {dropped_part} of message {branch.numbers[position] + 1}, so this turn "
        "would be trained without it. Use a --chat-template that does, such as Qwen3's.",
    )
    return {later: skip for later in range(position + 1, len(branch.weights)) if branch.weights[later]}
