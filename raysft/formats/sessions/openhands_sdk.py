"""Read the events of OpenHands' SDK, which have a `kind` and make a tree by `parent_id`.

The lists are those of openhands-sdk and openhands-tools 1.58.2. The wording is that of their `to_llm_message`.
"""

import re
from itertools import pairwise
from typing import Any

from raysft.formats.context import Context
from raysft.formats.sessions.events import LogEvent, note_status, object_under, objects_under, without
from raysft.formats.sessions.known import KnownFields, field_gaps, name_set
from raysft.formats.sessions.openhands_sdk_parts import join_texts, read_observation, read_sdk_parts
from raysft.formats.sessions.openhands_steps import CONDENSATION_FIELDS, OpenHandsStep
from raysft.formats.sessions.turns import Gap, Turn, make_turn, text_part
from raysft.formats.sessions.unknown import unknown_kind_gaps
from raysft.formats.values import Row, as_items

_ENVELOPE = "kind id parent_id timestamp source"
_RESULT_ENVELOPE = f"{_ENVELOPE} tool_name tool_call_id action_id"
_EVENTS = {
    "SystemPromptEvent": KnownFields("system_prompt dynamic_context tools", unreported=_ENVELOPE),
    "MessageEvent": KnownFields(
        "llm_message extended_content",
        unreported=f"{_ENVELOPE} llm_response_id activated_skills activated_microagents sender critic_result",
    ),
    "ActionEvent": KnownFields(
        "thought reasoning_content thinking_blocks responses_reasoning_item tool_call llm_response_id",
        unreported=f"{_ENVELOPE} action tool_name tool_call_id security_risk critic_result summary",
    ),
    "ObservationEvent": KnownFields("observation extended_content", unreported=_RESULT_ENVELOPE),
    "UserRejectObservation": KnownFields("rejection_reason", unreported=f"{_RESULT_ENVELOPE} rejection_source"),
    "AgentErrorEvent": KnownFields("error", unreported=f"{_RESULT_ENVELOPE} classification"),
    "CondensationSummaryEvent": KnownFields("summary", unreported=_ENVELOPE),
    "Condensation": KnownFields(CONDENSATION_FIELDS, unreported=f"{_ENVELOPE} llm_response_id"),
}
_UNSEEN_EVENTS = name_set(
    """CondensationRequest ConversationErrorEvent ConversationStateUpdateEvent HookExecutionEvent InterruptEvent
    LLMCompletionLogEvent PauseEvent SecurityAnalysisEvent StreamingDeltaEvent TokenEvent"""
)
_MESSAGE = KnownFields(
    "role content tool_calls tool_call_id name reasoning_content thinking_blocks responses_reasoning_item"
)
_CALL = KnownFields("id name arguments function", unreported="type origin responses_item_id")

_ROOT_ID = "__root__"
_RESPONSE_ID = "llm_response_id"
"""An action's turn has this key until `join_as_the_sdk_does` has joined the actions of each response."""
_NUMBER_IN_FILE_NAME = re.compile(r"event-(\d+)-")


def sdk_steps(events: list[LogEvent], context: Context) -> list[OpenHandsStep]:
    """Return a step for each event. One that names no parent goes on from the event before it."""
    indices_by_id = {str(event.row.get("id")): index for index, event in enumerate(events)}
    prompt_indices = [index for index, event in enumerate(events) if event.row.get("kind") == "SystemPromptEvent"]
    session_starts = {0, *prompt_indices[1:]}  # a session has one system prompt
    steps = []
    for index, event in enumerate(events):
        step = _read_step(event, context)
        parent_id = event.row.get("parent_id")
        if parent_id is None:
            if index not in session_starts:
                step.parent = index - 1
                step.turns = [*_missing_file_gaps(events[index - 1], event), *step.turns]
        elif str(parent_id) in indices_by_id:
            step.parent = indices_by_id[str(parent_id)]
        elif parent_id != _ROOT_ID:
            step.turns.insert(0, Gap("an event's parent is not in the log"))
        steps.append(step)
    return steps


def _missing_file_gaps(previous: LogEvent, event: LogEvent) -> list[Gap]:
    """Return a gap if a file between these events is lost, empty or broken, which shows in the files' numbers."""
    previous_number = _file_number(previous)
    event_number = _file_number(event)
    if previous_number is None or event_number is None or event_number <= previous_number + 1:
        return []
    return [Gap(f"the file of event {previous_number + 1} is missing or cannot be read")]


def _file_number(event: LogEvent) -> int | None:
    match = _NUMBER_IN_FILE_NAME.match(event.file.rpartition("/")[2])
    return int(match[1]) if match else None


def _read_step(event: LogEvent, context: Context) -> OpenHandsStep:
    row = event.row
    kind = str(row.get("kind"))
    step = OpenHandsStep(event)
    if kind in _UNSEEN_EVENTS:
        note_status(kind, row, context)
        return step
    if kind == "ACPToolCallEvent":
        step.turns.append(Gap("another agent ran a tool, and the log has only what was shown of it on the screen"))
        return step
    if kind not in _EVENTS:
        step.turns += unknown_kind_gaps("an event", kind, without(row, name_set(_ENVELOPE)), context)
        return step

    gaps = field_gaps(f"a {kind}", row, _EVENTS[kind], context)
    if kind == "Condensation":
        step.condensation = row
        step.turns += gaps
        return step
    turn = _read_turn(kind, row, gaps, context)
    step.turns = [*gaps, turn]
    if kind == "SystemPromptEvent":
        # Since version 1.0 a tool is logged without its parameters. A list that lacks some tools would be wrong.
        tools = objects_under(row, "tools")
        if all("function" in tool or "name" in tool for tool in tools):
            step.tools = tools
    return step


def _read_turn(kind: str, row: Row, gaps: list[Gap], context: Context) -> Row:
    """Return an event's message, and add to `gaps` what is unknown of it."""
    if kind == "SystemPromptEvent":
        sections = [object_under(row, key) for key in ("system_prompt", "dynamic_context") if row.get(key)]
        return make_turn("system", join_texts(read_sdk_parts(sections, gaps, context)))
    if kind == "CondensationSummaryEvent":
        return make_turn("user", row.get("summary"))
    if kind == "ActionEvent":
        return _read_action(row, gaps, context)
    extended_parts = read_sdk_parts(row.get("extended_content"), gaps, context)
    if kind == "MessageEvent":
        return _read_message(object_under(row, "llm_message"), extended_parts, gaps, context)

    content: Any
    if kind == "UserRejectObservation":
        content = f"Action rejected: {row.get('rejection_reason') or 'User rejected the action'}"
    elif kind == "AgentErrorEvent":
        content = row.get("error")
    else:
        content = join_texts(read_observation(object_under(row, "observation"), gaps, context) + extended_parts)
    return make_turn("tool", content, tool_call_id=row.get("tool_call_id"), name=row.get("tool_name"))


def _read_action(row: Row, gaps: list[Gap], context: Context) -> Row:
    logged_call = object_under(row, "tool_call")
    gaps += field_gaps("a call", logged_call, _CALL, context)
    call = {key: logged_call[key] for key in ("id", "name", "arguments", "function") if key in logged_call}
    thought = join_texts(read_sdk_parts(row.get("thought"), gaps, context))
    turn = make_turn("assistant", thought, reasoning_content=_reasoning_of(row), tool_calls=[call])
    turn[_RESPONSE_ID] = row.get(_RESPONSE_ID)
    return turn


def _read_message(message: Row, extended_parts: list[Row], gaps: list[Gap], context: Context) -> Row:
    gaps += field_gaps("a message", message, _MESSAGE, context)
    turn = {key: message.get(key) for key in ("role", "tool_calls", "tool_call_id", "name")}
    turn["content"] = join_texts(read_sdk_parts(message.get("content"), gaps, context) + extended_parts)
    turn["reasoning_content"] = _reasoning_of(message)
    return turn


def _reasoning_of(message: Row) -> Any:
    """Return the reasoning as a text, from wherever the model's provider has it."""
    texts = [block["thinking"] for block in objects_under(message, "thinking_blocks") if block.get("thinking")]
    item = object_under(message, "responses_reasoning_item")
    if not texts:
        texts = as_items("content", item.get("content")) or as_items("summary", item.get("summary"))
    return message.get("reasoning_content") or "\n\n".join(map(str, texts))


def join_as_the_sdk_does(turns: list[Turn]) -> list[Turn]:
    """Make one turn of the calls of one response, and of the user's messages that follow each other."""
    joined = turns[:1]
    for previous, turn in pairwise(turns):
        last = joined[-1]  # it is `previous`, with whatever that was joined to
        if isinstance(previous, Gap) or isinstance(last, Gap) or isinstance(turn, Gap):
            joined.append(turn)
        elif turn.get(_RESPONSE_ID) and turn[_RESPONSE_ID] == previous.get(_RESPONSE_ID):
            joined[-1] = last | {"tool_calls": last["tool_calls"] + turn["tool_calls"]}
        elif turn.get("role") == "user" and previous.get("role") == "user":
            joined[-1] = last | {"content": join_texts([*_as_parts(last["content"]), *_as_parts(turn["content"])])}
        else:
            joined.append(turn)
    return [turn if isinstance(turn, Gap) else turn | {_RESPONSE_ID: None} for turn in joined]


def _as_parts(content: Any) -> list[Row]:
    if isinstance(content, list):
        return content
    if not content:
        return []
    return [text_part(str(content))]
