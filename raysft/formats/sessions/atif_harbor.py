"""Recognize the habits of Harbor's agents, which write most ATIF trajectories.

Harbor converts each agent's own log, and writes words of its own where that log does not fit the format. Those must
not be trained as the model's. The texts are those of Harbor 0.26.0, unless another version is named.
"""

from raysft.formats.values import Row

HOW_TO_LOG_CONTEXT = (
    "Harbor logs it with `trajectory_config`: `linear_history` for Terminus, and `raw_content` for OpenHands"
)
UNANSWERED_TOOL = "mark_task_complete"
"""A call of this tool never gets a result."""

_CONTEXT_REMARKS = ("Performed context summarization", "Context compact", "Added workspace context")
_PI_SUMMARIES = ("compaction", "branch_summary")
_FILLERS = (
    "(tool use)",
    "(tool calls)",
    "[tool call]",
    "Tool call",
    "Agent response",
    "[empty response]",
    "(no assistant text)",
    "(no assistant text in JSON output)",
    "{names} result",
    "[tool call: {names}]",
    "Executed {names}",
    "Executed {names} {ids}",
    "Executed {names} (no result)",
    "Calling {names}",
    "Calling tools: {names}",
)


def changes_context_unlogged(step: Row, extra: Row) -> bool:
    """Return whether a step only remarks that the context changed, and the trajectory lacks the new context."""
    if step.get("source") == "system" and str(step.get("message")).startswith(_CONTEXT_REMARKS):
        return True
    return extra.get("pi_event_type") in _PI_SUMMARIES


def is_misplaced_event(step: Row, extra: Row) -> bool:
    """Return whether an agent's step is really a result whose call is lost, or an event that Harbor could not read."""
    if step.get("source") != "agent" or step.get("tool_calls"):
        return False
    return "source_call_id" in extra or "copilot_parse_error" in extra


def has_filler_message(step: Row, calls: list[Row]) -> bool:
    """Return whether Harbor 0.3.0 or 0.26.0 filled in a step's `message`, which it must have, for lack of any text."""
    names = ", ".join(str(call["name"]) for call in calls)
    ids = ", ".join(str(call["id"]) for call in calls)
    message = step.get("message")
    return any(message == filler.format(names=names, ids=ids) for filler in _FILLERS)


def has_error_message(step: Row) -> bool:
    """Return whether the call of the model failed, and Harbor gave the error as the agent's `message`."""
    return str(step.get("message")).startswith(("[error] ", "(error) "))


def is_lost_image(part: Row) -> bool:
    return str(part.get("text")).startswith(("[image omitted]", "[image: "))
