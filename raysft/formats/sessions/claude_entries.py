"""Read one entry of a Claude Code session as a turn.

The lists are those of Claude Code 2.1.112 and 2.1.310, with what 2.1.358 adds, and of the Agent SDK 0.3.358 for the
streamed form.
"""

from typing import Any

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.sessions.claude_attachments import attachment_text
from raysft.formats.sessions.events import note_status, note_unread, object_under, without
from raysft.formats.sessions.known import KnownFields, field_gaps, name_set, read_parts
from raysft.formats.sessions.turns import Gap, make_turn, text_part
from raysft.formats.sessions.unknown import unknown_kind_gaps, unknown_status_gaps
from raysft.formats.values import Row, as_items
from raysft.reading.decode import to_json

REMINDER = "reminder"
"""An attachment's text has this role until it is joined to the request or the result that it came with."""

_LINKS = name_set("type subtype uuid parentUuid parent_tool_use_id")
_ENVELOPE = _LINKS | name_set(
    """logicalParentUuid sessionId session_id agentId agent_id timestamp
    isSidechain userType entrypoint cwd version gitBranch slug sessionKind teamName agentName promptId forkedFrom"""
)
_UNSEEN_ENTRIES = name_set(
    """progress summary custom-title ai-title tag last-prompt queue-operation file-history-snapshot file-history-delta
    attribution-snapshot agent-name agent-color agent-setting mode permission-mode memory-mode pr-link frame-link
    bridge-session worktree-state cost-state relocated continued-in ended-by-model observer-ref history-suppression
    isolation-latch atis-latch dev-mods artifact-comment-monitor artifact-autoreact-ledger tools-used
    api-request api-request-shape api-request-blob api-request-route content-replacement fork-context-ref
    result stream_event tool_progress tool_use_summary auth_status rate_limit_event prompt_suggestion active_goal"""
)
"""The `api-request` kinds repeat the entries. `content-replacement` and `fork-context-ref` are read with the tree."""
_UNSEEN_SYSTEM = name_set(
    """informational api_error api_retry api_refusal turn_duration stop_hook_summary away_summary bridge_status
    bridge_state permission_retry permission_denied memory_saved agents_killed thinking thinking_tokens file_snapshot
    scheduled_task_fire read_divider microcompact_boundary rewind_stand_in model_fallback model_consent_fallback
    model_refusal_fallback model_refusal_no_fallback init status notification local_command_output commands_changed
    task_started task_progress task_updated task_notification task_summary post_turn_summary background_tasks_changed
    session_state_changed session_title_changed files_persisted plugin_install elicitation_complete"""
)
_ENTRIES = {
    "user": KnownFields(
        "message isMeta isVirtual isCompactSummary isSynthetic",
        unseen="""toolUseResult tool_use_result tool_result_meta sourceToolAssistantUUID sourceToolUseID mcpMeta origin
        todos planContent thinkingMetadata permissionMode permissionDecision promptSource imagePasteIds pasted_content
        inline_pastes isVisibleInTranscriptOnly summarizeMetadata modelOnlyText classifierMetaLines userFeedback
        serverClassifierContext hostClassifierContext toolResultRemedy sandboxViolations stackedOriginalInput
        interruptedMessageId textAuthors toolLimits subagent_type task_description""",
    ),
    "assistant": KnownFields(
        """message isVirtual isApiErrorMessage error isAbortedMidStream aborted truncatedAfterOutput supersedes
        supersedesUuids""",
        unseen="""requestId request_id errorDetails apiError apiErrorParams quotaLimits effort wireToolInputs
        wireIngestContext attributionAgent attributionPlugin attributionSkill attributionMcpServer attributionMcpTool
        resume_reason resumed_from_incomplete_thinking subagent_type task_description context_usage usage_report""",
    ),
    "attachment": KnownFields(
        "attachment rendered", unseen="renderedInHumanTurn renderedRole renderedBesideToolResult"
    ),
    "local_command": KnownFields("content", unseen="level isMeta contextUsage commandRun usageReport commandOutcome"),
    "compact_boundary": KnownFields("compactMetadata", unseen="compact_metadata content level isMeta"),
}
"""The fields that each kind of entry has beside those of `_ENVELOPE`."""
_MESSAGE = KnownFields(
    "type role content id model stop_reason",
    unseen="usage stop_sequence stop_details container context_management diagnostics",
)
_QUEUED_COMMAND = KnownFields(
    "type prompt renderedByBatchHead", unseen="commandMode origin source_uuid isMeta timestamp usage imagePasteIds"
)
_PROMPT_SNAPSHOT = KnownFields("type systemPrompt cliPrefix tools")
_RESULT_PARTS = {
    "text": KnownFields("type text", unseen="cache_control citations"),
    "image": KnownFields("type source", unseen="cache_control"),
    "document": KnownFields("type source title context", unseen="cache_control citations"),
    "search_result": KnownFields("type source title content", unseen="cache_control citations"),
    "tool_reference": KnownFields("type tool_name", unseen="cache_control"),
}
_PARTS = _RESULT_PARTS | {
    "thinking": KnownFields("type thinking", unseen="signature"),
    "redacted_thinking": KnownFields("type", unseen="data"),
    "fallback": KnownFields("type", unseen="from to"),
    "tool_use": KnownFields("type id name input", unseen="caller cache_control"),
    "tool_result": KnownFields("type tool_use_id content", unseen="is_error cache_control"),
}
_PROMPT_DIVIDER = "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__"


def read_entry(entry: Row, gaps: list[Gap], context: Context) -> Row | None:
    """Return the turn that an entry adds to the model's context, if any, and add to `gaps` what is unknown of it."""
    kind = str(entry.get("type"))
    is_system = kind == "system"
    if is_system:
        kind = str(entry.get("subtype", "informational"))
        is_unseen = kind in _UNSEEN_SYSTEM or kind.startswith("hook")
    else:
        is_unseen = kind in _UNSEEN_ENTRIES
    if is_unseen or entry.get("isVirtual") or is_api_error(entry):
        note_status(kind, entry, context)
        return None

    body = without(entry, _ENVELOPE)
    if kind not in _ENTRIES:
        if "parentUuid" in entry and not is_system:
            gaps += unknown_kind_gaps("an entry", kind, body, context)
        else:
            gaps += unknown_status_gaps("an entry", kind, body, context)
        return None
    note_unread(entry, [*body, *_LINKS], context)
    gaps += field_gaps(f"an entry `{kind}`", body, _ENTRIES[kind], context)

    if kind == "compact_boundary":
        return None
    if kind == "local_command":
        return _read_turn("user", entry.get("content"), gaps, context)
    if kind == "attachment":
        return _read_attachment(entry, gaps, context)
    message = object_under(entry, "message")
    if not message:
        raise Reject("missing_field", f"an entry of the type `{kind}` has no `message`. Mend or remove it.")
    gaps += field_gaps("a message", message, _MESSAGE, context)
    return _read_turn(kind, message.get("content"), gaps, context)


def is_api_error(entry: Row) -> bool:
    """Return whether an entry is an error that is logged in the model's name, and is never sent to the model."""
    if entry.get("type") != "assistant":
        return False
    if entry.get("isApiErrorMessage"):
        return True
    return bool(entry.get("error")) and is_synthetic(entry)


def is_synthetic(entry: Row) -> bool:
    """Return whether Claude Code wrote an answer itself."""
    return object_under(entry, "message").get("model") == "<synthetic>"


def _read_turn(role: str, content: Any, gaps: list[Gap], context: Context) -> Row:
    parts = []
    for part in read_parts(content, _PARTS, gaps, context):
        if part["type"] == "tool_result":
            result_parts = read_parts(part.get("content") or "", _RESULT_PARTS, gaps, context)
            part["content"] = list(map(_reference_as_text, result_parts)) or [text_part("")]
        if part["type"] not in ("redacted_thinking", "fallback"):
            parts.append(part)
    return make_turn(role, parts)


def _reference_as_text(part: Row) -> Row:
    if part["type"] == "tool_reference":
        return text_part(to_json(part).decode())
    return part


def _read_attachment(entry: Row, gaps: list[Gap], context: Context) -> Row | None:
    attachment = object_under(entry, "attachment")
    if attachment.get("type") == "prompt_snapshot":
        sections = as_items("systemPrompt", attachment.get("systemPrompt"))
        prompt = "\n\n".join(str(section) for section in sections if section and section != _PROMPT_DIVIDER)
        gaps += field_gaps("`prompt_snapshot`", attachment, _PROMPT_SNAPSHOT, context)
        return make_turn("system", prompt)

    if attachment.get("type") == "queued_command":  # the user typed it while the agent was at work
        gaps += field_gaps("`queued_command`", attachment, _QUEUED_COMMAND, context)
        if attachment.get("renderedByBatchHead"):
            return None
        content = attachment.get("prompt")
        if entry.get("rendered"):
            content = attachment_text(entry, gaps, context)
        return _read_turn("user", content, gaps, context)

    text = attachment_text(entry, gaps, context)
    return make_turn(REMINDER, text) if text else None
