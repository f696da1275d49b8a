"""Read the content of a message or a tool's result in OpenHands' SDK as typed parts.

It follows the version that `openhands_sdk.py` names.
"""

from typing import Any

from raysft.formats.context import Context
from raysft.formats.sessions.events import object_under, objects_under
from raysft.formats.sessions.known import KnownFields, field_gaps
from raysft.formats.sessions.openhands_steps import command_result
from raysft.formats.sessions.turns import Gap, text_part
from raysft.formats.sessions.unknown import unknown_kind_gaps
from raysft.formats.values import Row, as_items


def _observation_fields(read: str = "", *, unreported: str = "") -> KnownFields:
    return KnownFields(f"kind content is_error output {read}", unreported=unreported)


_PART = KnownFields("type text image_urls", unreported="cache_prompt")
_ANY_OBSERVATION = _observation_fields()
_TERMINAL = _observation_fields("metadata", unreported="command exit_code timeout full_output_save_dir")
_EDIT = _observation_fields(unreported="command path file_path old_content new_content")
_OBSERVATIONS = {
    "TerminalObservation": _TERMINAL,
    "ExecuteBashObservation": _TERMINAL,
    "BrowserObservation": _observation_fields("screenshot_data", unreported="full_output_save_dir"),
    "TaskObservation": _observation_fields("task_id subagent status"),
    "FinishObservation": _observation_fields("message"),
    # Of the others, the model gets only the `content`.
    "FileEditorObservation": _EDIT,
    "StrReplaceEditorObservation": _EDIT,
    "PlanningFileEditorObservation": _EDIT,
    "EditObservation": _EDIT,
    "WriteFileObservation": _EDIT,
    "ReadFileObservation": _observation_fields(unreported="file_path file_content"),
    "ListDirectoryObservation": _observation_fields(unreported="dir_path entries"),
    "ApplyPatchObservation": _observation_fields(unreported="message commit"),
    "GlobObservation": _observation_fields(unreported="files pattern search_path"),
    "GrepObservation": _observation_fields(unreported="matches pattern search_path include_pattern"),
    "TaskTrackerObservation": _observation_fields(unreported="command task_list"),
    "DelegateObservation": _observation_fields(unreported="command"),
    "WorkflowObservation": _observation_fields(unreported="name status"),
    "StartChildConversationObservation": _observation_fields(unreported="parent_conversation_id title url workspace"),
    "VisionInspectObservation": _observation_fields(unreported="question answer profile_name"),
    "SwitchLLMObservation": _observation_fields(unreported="profile_name reason"),
    "ClassifyAndSwitchLLMObservation": _observation_fields(unreported="chosen_class"),
    "InvokeSkillObservation": _observation_fields(unreported="skill_name"),
    "MCPToolObservation": _observation_fields(unreported="tool_name"),
    "ThinkObservation": _ANY_OBSERVATION,
    "AskOracleObservation": _ANY_OBSERVATION,
    "ClientToolObservation": _ANY_OBSERVATION,
}
"""The results of the tools that come with the SDK. Only the fields that are read or may hold text are listed."""
_TASK_LABELS = {"task_id": "Task ID", "subagent": "Subagent", "status": "Status"}


def read_sdk_parts(content: Any, gaps: list[Gap], context: Context) -> list[Row]:
    """Return a text or a list of the SDK's parts as typed parts, and add to `gaps` what is unknown."""
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for part in objects_under({"content": content}, "content"):
        kind = part.get("type", "text")
        if kind not in ("text", "image"):
            gaps += unknown_kind_gaps("a part", kind, part | {"type": None}, context)
            continue
        gaps += field_gaps("a part", part, _PART, context)
        if part.get("text"):
            parts.append(text_part(str(part["text"])))
        parts += [{"type": "image", "url": url} for url in as_items("image_urls", part.get("image_urls"))]
    return parts


def read_observation(observation: Row, gaps: list[Gap], context: Context) -> list[Row]:
    """Return a tool's result as the model got it, and add to `gaps` what is unknown."""
    kind = str(observation.get("kind"))
    content = observation.get("content") or observation.get("output")
    if not content and kind == "FinishObservation":
        content = observation.get("message")
    parts = read_sdk_parts(content, gaps, context)
    if kind in _OBSERVATIONS or parts:
        gaps += field_gaps("an observation", observation, _OBSERVATIONS.get(kind, _ANY_OBSERVATION), context)
    else:
        # A user's own tool may word its result from any field, even a number. With its name as the body, it is a gap.
        gaps += unknown_kind_gaps("an observation", kind, body=kind, context=context)

    if kind in ("TerminalObservation", "ExecuteBashObservation"):
        output = "".join(part.get("text", "") for part in parts)
        parts = [text_part(command_result(output, object_under(observation, "metadata"), gaps, context))]
    if kind == "BrowserObservation" and observation.get("screenshot_data"):
        parts.append({"type": "image", "data": observation["screenshot_data"]})
    if observation.get("is_error"):
        parts.insert(0, text_part("[An error occurred during execution.]\n"))
    if kind == "TaskObservation":
        header = "\n".join(f"{label}: {observation.get(key)}" for key, label in _TASK_LABELS.items())
        parts.insert(0, text_part(header))
    return parts


def join_texts(parts: list[Row]) -> list[Row] | str:
    """Join neighbouring texts with a line break, as the SDK does. Return an empty text for no parts."""
    joined = parts[:1]
    for part in parts[1:]:
        if "text" in part and "text" in joined[-1]:
            joined[-1] = text_part(f"{joined[-1]['text']}\n{part['text']}")
        else:
            joined.append(part)
    return joined or ""
