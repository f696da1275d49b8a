"""Read OpenHands' trajectories, in which each event is an action with `args` or an observation with `extras`.

The lists are those of openhands-ai 0.62.0, with the fields of 0.20. They name only the fields that are read or may hold
text. The wording is that of its `ConversationMemory`. An event's `message` is a line for the screen, such as "Running
command", and is never read.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from raysft.formats.chat.endings import is_finished_reason
from raysft.formats.context import Context
from raysft.formats.sessions.events import LogEvent, note_status, object_under, objects_under, without
from raysft.formats.sessions.known import KnownFields, field_gaps, name_set
from raysft.formats.sessions.openhands_steps import CONDENSATION_FIELDS, OpenHandsStep, command_result
from raysft.formats.sessions.turns import Gap, Turn, make_turn
from raysft.formats.sessions.unknown import unknown_kind_gaps
from raysft.formats.values import Row, text

_ENVELOPE = "action observation id timestamp source message cause llm_metrics timeout success"
_EVENT = KnownFields("args content extras tool_call_metadata", unreported=_ENVELOPE)

_UNSEEN_ACTIONS = name_set(
    "null start pause resume stop change_agent_state recall condensation_request loop_recovery reject push send_pr"
)
_TOOL_ACTIONS = name_set(
    "run run_ipython read write edit browse_interactive call_tool_mcp delegate think finish task_tracking"
)
_TOOL_ARGS = """thought command is_input blocking cwd code kernel_init_code path view_range content file_text old_str
    new_str translated_ipython_code url browser_actions browsergym_send_msg_to_user name arguments agent inputs outputs
    final_thought task_list"""
"""These are made from the call. They are read only where the log lacks the response that has it as it was written."""
_SCREENSHOTS = "screenshot set_of_marks"
_ARGS = {
    "system": KnownFields("content tools", unreported="openhands_version agent_class"),
    "message": KnownFields("content image_urls images_urls", unreported="file_urls wait_for_response"),
    "condensation": KnownFields(CONDENSATION_FIELDS, unreported="llm_response_id"),
    **dict.fromkeys(_TOOL_ACTIONS, KnownFields(_TOOL_ARGS)),
    "browse": KnownFields(_TOOL_ARGS, unreported=_SCREENSHOTS),
}
_RESPONSE = KnownFields(
    "content tool_calls reasoning_content", unreported="role thinking_blocks provider_specific_fields annotations"
)

_UNSEEN_OBSERVATIONS = name_set("null agent_state_changed loop_detection")
_RECALL_SECTIONS = {
    "REPOSITORY_INFO": "repo_name repo_directory repo_branch",
    "REPOSITORY_INSTRUCTIONS": "repo_instructions",
    "RUNTIME_INFORMATION": "working_dir runtime_hosts additional_agent_instructions custom_secrets_descriptions date",
    "CONVERSATION_INSTRUCTIONS": "conversation_instructions",
}
"""The tags under which the model gets a `recall`, each with its `extras`."""
_PAGE_EXTRAS = """url trigger_by_action screenshot_path goal_image_urls open_pages_urls dom_object axtree_object
    extra_element_properties last_browser_action last_browser_action_error"""
_PAGE_AFTER_INTERACTION = KnownFields(unreported=_PAGE_EXTRAS)
"""After an interaction a model with vision may be shown a screenshot, so this list lacks those."""
_EXTRAS = {
    "run": KnownFields("metadata exit_code", unreported="command"),
    "run_ipython": KnownFields("image_urls", unreported="code"),
    "read": KnownFields(unreported="path"),
    "write": KnownFields(unreported="path"),
    "edit": KnownFields("formatted_output_and_error", unreported="path old_content new_content diff _diff_cache"),
    "browse": KnownFields(unreported=f"{_PAGE_EXTRAS} {_SCREENSHOTS}"),
    "delegate": KnownFields("outputs"),
    "mcp": KnownFields(unreported="name arguments"),
    "task_tracking": KnownFields(unreported="command task_list"),
    "download": KnownFields(unreported="file_path"),
    "error": KnownFields(unreported="error_id"),
    "think": KnownFields(),
    "condense": KnownFields(),
    "user_rejected": KnownFields(),
    "recall": KnownFields(" ".join(["microagent_knowledge", *_RECALL_SECTIONS.values()]), unreported="recall_type"),
}
_MICROAGENT = KnownFields("name content", unreported="trigger")
_NO_FIELDS = KnownFields()


@dataclass
class _SeenSoFar:
    """What the model has had in this session, and does not get a second time."""

    call_ids: set[str] = field(default_factory=set)
    microagents: set[str] = field(default_factory=set)


def trajectory_steps(events: list[LogEvent], context: Context) -> list[OpenHandsStep]:
    """Return the steps, each going on from the last. A delegate's steps, which its parent never sees, get a root."""
    steps: list[OpenHandsStep] = []
    seen = _SeenSoFar()
    open_delegations: list[int] = []
    last_index = None
    for previous, event in pairwise([events[0], *events]):
        if _begins_new_session(event, previous, events[0]):
            seen = _SeenSoFar()
            open_delegations = []
            last_index = None
        step = _read_step(event, seen, context)
        if step is None:
            continue
        opens_a_chat = event.row.get("action") in ("system", "message")
        if opens_a_chat and last_index is not None and steps[last_index].event.row.get("action") == "delegate":
            open_delegations.append(last_index)
        elif open_delegations and event.row.get("observation") == "delegate":
            step.parent = open_delegations.pop()
        else:
            step.parent = last_index
        last_index = len(steps)
        steps.append(step)
    return steps


def _begins_new_session(event: LogEvent, previous: LogEvent, first: LogEvent) -> bool:
    """Return whether the ids fall back to where they began, as they do where two sessions are in one file."""
    event_id = event.row.get("id")
    previous_id = previous.row.get("id")
    first_id = first.row.get("id")
    if not (isinstance(event_id, int) and isinstance(previous_id, int) and isinstance(first_id, int)):
        return False
    return 0 <= event_id <= first_id < previous_id


def _read_step(event: LogEvent, seen: _SeenSoFar, context: Context) -> OpenHandsStep | None:
    """Return an event's step, or None if the model never sees the event."""
    row = event.row
    is_action = bool(row.get("action"))
    if is_action:
        kind = str(row["action"])
        fields = object_under(row, "args")
        known = _ARGS.get(kind)
        is_unseen = kind in _UNSEEN_ACTIONS
    else:
        kind = str(row.get("observation"))
        fields = object_under(row, "extras")
        known = _EXTRAS.get(kind)
        is_unseen = kind in _UNSEEN_OBSERVATIONS
        if kind == "browse" and fields.get("trigger_by_action") == "browse_interactive":
            known = _PAGE_AFTER_INTERACTION

    step = OpenHandsStep(event)
    if is_unseen or fields.get("hidden") is True:
        if not row.get("tool_call_metadata"):  # the model does see its own call, and the result of that
            note_status(kind, row, context)
            return None
    elif known is None:
        step.turns += unknown_kind_gaps("an event", kind, without(row, name_set(_ENVELOPE)), context)
        return step

    step.turns += field_gaps("an event", row, _EVENT, context)
    step.turns += field_gaps(f"a `{kind}` event", fields, known or _NO_FIELDS, context)
    if not is_action:
        step.turns += _observation_turns(kind, row, fields, seen, context)
    elif kind == "condensation":
        step.condensation = fields
    else:
        step.turns += _action_turns(kind, row, fields, seen, context)
    if kind == "system":
        step.tools = objects_under(fields, "tools")
    return step


def _action_turns(kind: str, row: Row, args: Row, seen: _SeenSoFar, context: Context) -> list[Turn]:
    source = row.get("source")
    if kind == "system":
        return [make_turn("system", args.get("content"))]
    if kind == "message":
        role = "user" if source == "user" else "assistant"
        turn = make_turn(role, args.get("content"), images=args.get("image_urls") or args.get("images_urls"))
        if source == "environment":
            turn["weight"] = 0
        return [turn]
    if source == "agent":
        return _tool_call_turns(row, args, seen, context)
    if kind != "run":
        return [Gap(f"the user's own `{kind}` was shown to the model in words that the log lacks")]
    if source == "user":
        return [make_turn("user", f"User executed the command:\n{args.get('command')}")]
    return []


def _tool_call_turns(row: Row, args: Row, seen: _SeenSoFar, context: Context) -> list[Turn]:
    """Return the response that an action came from, unless an earlier action came from it too."""
    metadata = object_under(row, "tool_call_metadata")
    choices = objects_under(object_under(metadata, "model_response"), "choices")
    call_id = str(metadata.get("tool_call_id") or row.get("id"))
    gaps: list[Gap] = []
    if choices:
        answer = _read_choice(choices[0], gaps, context)
    else:
        name = metadata.get("function_name") or row["action"]
        call = {"id": call_id, "name": name, "arguments": without(args, {"thought"})}
        answer = make_turn("assistant", args.get("thought") or "", tool_calls=[call])

    turns: list[Turn] = [*gaps]
    if call_id not in seen.call_ids:
        turns.append(answer)
    seen.call_ids.update(str(call.get("id")) for call in objects_under(answer, "tool_calls"))
    if row["action"] == "finish":  # nothing answers it, but a template needs a result before the user goes on
        turns.append(make_turn("tool", "", tool_call_id=call_id, name="finish"))
    return turns


def _read_choice(choice: Row, gaps: list[Gap], context: Context) -> Row:
    message = object_under(choice, "message")
    gaps += field_gaps("a response", message, _RESPONSE, context)
    answer = make_turn(
        "assistant",
        message.get("content"),
        tool_calls=message.get("tool_calls"),
        reasoning_content=message.get("reasoning_content"),
    )
    if not is_finished_reason(choice.get("finish_reason")):
        context.ledger.problems.add("turn_cut_off")
        answer["weight"] = 0
    return answer


def _observation_turns(kind: str, row: Row, extras: Row, seen: _SeenSoFar, context: Context) -> list[Turn]:
    """Return an observation as the result of its call, or as a turn of the user's if it answers no call."""
    if kind == "recall":
        return _recall_turns(extras, seen, context)
    call_id = object_under(row, "tool_call_metadata").get("tool_call_id")
    if call_id is None and str(row.get("cause")) in seen.call_ids:
        call_id = row["cause"]
    gaps: list[Gap] = []
    content = _observation_text(kind, row, extras, gaps, context)
    images = extras.get("image_urls")
    if call_id is not None:
        return [*gaps, make_turn("tool", content, tool_call_id=str(call_id), images=images)]
    if kind == "run":
        content = f"\nObserved result of command executed by user:\n{content}"
    return [*gaps, make_turn("user", content, images=images)]


def _observation_text(kind: str, row: Row, extras: Row, gaps: list[Gap], context: Context) -> Any:
    content = "" if row.get("content") is None else text(row, "content")
    if kind == "run":
        metadata = object_under(extras, "metadata") or {"exit_code": extras.get("exit_code")}
        return command_result(content, metadata, gaps, context)
    if kind == "edit":
        return extras.get("formatted_output_and_error") or content
    if kind == "delegate":
        return object_under(extras, "outputs").get("content", content)
    if kind == "error":
        return f"{content}\n[Error occurred in processing last action]"
    if kind == "user_rejected":
        return f"OBSERVATION:\n{content}\n[Last action has been rejected by the user]"
    return content


def _recall_turns(extras: Row, seen: _SeenSoFar, context: Context) -> list[Turn]:
    """Return what was recalled, under OpenHands' tags. The log lacks the sentences that its template adds."""
    turns: list[Turn] = []
    sections = []
    for tag, keys in _RECALL_SECTIONS.items():
        lines = [_recall_line(key, extras[key]) for key in keys.split() if extras.get(key)]
        if lines:
            sections.append("\n".join([f"<{tag}>", *lines, f"</{tag}>"]))
    for microagent in objects_under(extras, "microagent_knowledge"):
        turns += field_gaps("a microagent", microagent, _MICROAGENT, context)
        name = str(microagent.get("name"))
        if name not in seen.microagents:
            seen.microagents.add(name)
            sections.append(f"<EXTRA_INFO>\n{microagent.get('content')}\n</EXTRA_INFO>")
    if sections:
        turns.append(make_turn("user", "\n".join(sections)))
    return turns


def _recall_line(key: str, value: Any) -> str:
    if key.endswith("instructions"):
        return str(value)
    return f"{key}: {value}"
