"""Read the messages of a traced call, which may be in any provider's shape, and keep only what is known of them.

The lists are from opentelemetry-util-genai 1.3b0, openinference-semantic-conventions 0.1.48, and the sample traces
of langfuse/langfuse (commit 6275144614). Names are compared in any spelling.
"""

from typing import Any

from raysft.formats.context import Context
from raysft.formats.sessions.events import object_under, without
from raysft.formats.sessions.known import KnownFields, name_set, read_fields
from raysft.formats.sessions.turns import NO_SUMMARY, Gap
from raysft.formats.sessions.unknown import unknown_kind_gaps
from raysft.formats.values import Row
from raysft.reading.spellings import ROLES, WEIGHT_KEYS, squeezed

_MESSAGE = KnownFields(
    f"""role type content parts text name refusal reasoning reasoning_content thinking tool_calls function_call
    tool_call_id call_id id images arguments input output summary action results code outputs queries operation tools
    channel recipient {" ".join(WEIGHT_KEYS)}""",
    unreported="""finish_reason stop_reason status annotations response_metadata usage usage_metadata tool_call_chunks
    provider_specific_fields provider_options thinking_blocks reasoning_details encrypted_content parsed artifact""",
    any_spelling=True,
)
_PART = KnownFields(
    """type text content value refusal thinking reasoning thought id name arguments args input tool_call_id tool_use_id
    tool_name response result output image image_url url uri data source modality mime_type media_type file_id title
    context function function_call function_response inline_data file_data executable_code code_execution_result
    tool_use tool_result tool_call tool_response reasoning_content guard_content server_tool_call
    server_tool_call_response audio input_audio video file document""",
    unreported="""signature thought_signature reasoning_signature encrypted_content annotations citations logprobs
    provider_options provider_metadata parsed cache_point cache_control""",
    any_spelling=True,
)
_TOOL_CALL = KnownFields(
    "id call_id tool_call_id type function custom name arguments args input",
    unreported="reasoning_signature provider_specific_fields extra_content",
    any_spelling=True,
)
_PART_KINDS = name_set(
    """text input_text output_text refusal reasoning thinking reasoning_text summary_text redacted_thinking tool_call
    tool_use function_call server_tool_use mcp_tool_use tool_result image image_url input_image blob uri file input_file
    document search_result audio input_audio video compaction""",
    any_spelling=True,
)
_RENAMED_KINDS = {
    "tool_call_response": "tool_result",
    "server_tool_call_response": "tool_result",
    "server_tool_call": "tool_call",
    "Microsoft.Extensions.AI.TextReasoningContent": "reasoning",
}
_RENAMED_FIELDS = {"server_tool_call": "arguments", "server_tool_call_response": "response", "toolName": "name"}


def read_messages(messages: list[Any], gaps: list[Gap], context: Context) -> list[Any]:
    """Return the messages with only the fields and parts that are read, and add to `gaps` those that are unknown.

    A value of the wrong type is passed on as it is, for the parser of chats to refuse.
    """
    turns = []
    called_tools: list[Any] = []
    for message in messages:
        if not isinstance(message, dict):
            turns.append(message)
            continue
        turn = read_fields("a message", _flatten(message), _MESSAGE, gaps, context)
        if isinstance(turn.get("content"), list) and not _is_json_result(turn):
            turn["content"] = _read_parts(turn["content"], gaps, context) or ""
        if isinstance(turn.get("parts"), list):
            turn["parts"] = _read_parts(turn["parts"], gaps, context) or ""
        if isinstance(turn.get("tool_calls"), list):
            turn["tool_calls"] = [_read_tool_call(call, gaps, context) for call in turn["tool_calls"]]
            called_tools += map(_tool_name, turn["tool_calls"])
        # LangChain's integration for JavaScript gives a result its tool's name as its role.
        role = turn.get("role")
        if role and role in called_tools and squeezed(str(role)) not in ROLES:
            turn |= {"role": "tool", "name": role}
        turns.append(turn)
    return turns


def is_known_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kind = str(part.get("type"))
    return kind in _RENAMED_KINDS or squeezed(kind) in _PART_KINDS or kind.endswith("_tool_result")


def _flatten(message: Row) -> Row:
    """Return a copy of a message in which what LangChain and OpenInference keep apart is under the usual keys."""
    flat = without(message, {"additional_kwargs"})
    for key, value in object_under(message, "additional_kwargs").items():
        if not flat.get(key):
            flat[key] = value
    if flat.get("type") in ("AIMessage", "AIMessageChunk"):
        flat |= {"type": None, "role": "assistant"}
    if "function_call_name" in flat:
        arguments = flat.pop("function_call_arguments_json", None)
        flat["function_call"] = {"name": flat.pop("function_call_name"), "arguments": arguments}
    return flat


def _is_json_result(turn: Row) -> bool:
    """Return whether a list under `content` is a tool's own JSON, and not a list of parts."""
    return turn.get("role") == "tool" and not all(map(is_known_part, turn["content"]))


def _read_parts(parts: list[Any], gaps: list[Gap], context: Context) -> list[Any]:
    kept = []
    for part in parts:
        if not isinstance(part, dict):
            kept.append(part)
            continue
        kind = part.get("type")
        if kind and not is_known_part(part):
            gaps += unknown_kind_gaps("a part", kind, part | {"type": None}, context)
        elif kind == "compaction" and not part.get("content"):
            gaps.append(NO_SUMMARY)
        elif not _is_hidden_reasoning(part):
            fields = read_fields("a part", part, _PART, gaps, context)
            if fields:
                kept.append(_as_usual_part(fields))
    return kept


def _is_hidden_reasoning(part: Row) -> bool:
    if part.get("type") == "reasoning":
        return not (part.get("text") or part.get("content") or part.get("reasoning"))
    return part.get("type") == "redacted_thinking"


def _as_usual_part(fields: Row) -> Row:
    """Return a part under the names that the parser of chats knows."""
    kind = fields.get("type")
    part = {_RENAMED_FIELDS.get(key, key): value for key, value in fields.items()}
    if kind in _RENAMED_KINDS:
        part["type"] = _RENAMED_KINDS[kind]
    if kind in ("blob", "uri") and part.get("modality"):
        part["type"] = part.pop("modality")
    if part.get("type") == "reasoning" and isinstance(part.get("content"), dict):
        part["content"] = part["content"].get("text") or ""
    return part


def _read_tool_call(call: Any, gaps: list[Gap], context: Context) -> Any:
    if not isinstance(call, dict):
        return call
    fields = read_fields("a call", call, _TOOL_CALL, gaps, context)
    if isinstance(fields.get("function"), dict):
        fields["function"] = read_fields("a call", fields["function"], _TOOL_CALL, gaps, context)
    return fields


def _tool_name(call: Any) -> Any:
    if not isinstance(call, dict):
        return None
    if isinstance(call.get("function"), dict):
        return call["function"].get("name")
    return call.get("name")
