"""Read what Claude Code attaches to a request or to a tool's result: files, reminders and the output of hooks.

Newer versions log the text that the model got, as `rendered`, and that is read for any kind. Older ones log only the
facts, which are put into sentences here. The lists are those of `normalizeAttachmentForAPI` in Claude Code 2.1.112
and 2.1.310.
"""

from string import Formatter
from typing import Any

from raysft.formats.context import Context
from raysft.formats.sessions.events import note_status, note_unread, object_under, objects_under, without
from raysft.formats.sessions.known import KnownFields, field_gaps, name_set, read_parts
from raysft.formats.sessions.turns import Gap
from raysft.formats.sessions.unknown import unknown_kind_gaps
from raysft.formats.values import Row
from raysft.reading.decode import to_json

_UNSEEN_KINDS = name_set(
    """already_read_file command_permissions edited_image_file hook_cancelled hook_error_during_execution
    hook_non_blocking_error hook_system_message hook_permission_decision hook_deferred_tool structured_output
    max_turns_reached current_session_memory teammate_shutdown_batch dynamic_skill context_efficiency attention_budget
    withheld_memory prompt_render_point thinking_stripped advisor_stripped thinking_drop credential_org
    deferred_tools_record tool_host_result_lines async_hook_response_batch batching_reminder_sent
    secondary_reminder_sent goal_status session_cron_carry projects_thread_ask autocheckpointing
    background_task_status todo task_progress ultramemory compaction_reminder thinking_reminder companion_intro"""
)
_SENTENCES = {
    "file": ["Called the Read tool on {filename}", "Result of calling the Read tool:\n{content}"],
    "directory": ["The files in {path}:\n{content}"],
    "edited_text_file": ["{filename} was changed by the user or by a linter.", "The changes:\n{snippet}"],
    "compact_file_reference": ["{filename} was read before the summary, and is too large to repeat."],
    "pdf_reference": ["{filename} is a PDF of {pageCount} pages, too large to read at once."],
    "selected_lines_in_ide": ["The user selected the lines {lineStart} to {lineEnd} from {filename}:\n{content}"],
    "opened_file_in_ide": ["The user opened {filename} in the IDE."],
    "nested_memory": ["Contents of {path}:\n\n{content}"],
    "relevant_memories": ["Memories that may be relevant:\n{memories}"],
    "mcp_resource": ["The resource {uri} of {server}:\n{content}"],
    "diagnostics": ["New diagnostics:\n{files}"],
    "skill_listing": ["Skills for the Skill tool:\n\n{content}"],
    "invoked_skills": ["Skills that were invoked in this session, and still apply:\n{skills}"],
    "agent_mention": ["The user wants the agent {agentType} to be invoked."],
    "agent_listing_delta": ["Agents for the Agent tool:\n{addedLines}", "Agents that are gone:\n{removedTypes}"],
    "deferred_tools_delta": ["Tools to load with ToolSearch:\n{addedLines}", "Tools that are gone:\n{removedNames}"],
    "mcp_instructions_delta": ["Instructions of MCP servers:\n\n{addedBlocks}", "Disconnected:\n{removedNames}"],
    "todo_reminder": ["The TodoWrite tool has not been used recently.", "The list:\n{content}"],
    "task_reminder": ["The task tools have not been used recently.", "The tasks:\n{content}"],
    "task_status": ["The task {taskId} ({description}) is {status}.", "{deltaSummary}", "Output: {outputFilePath}"],
    "plan_mode": ["Plan mode is active: plan, and change nothing else.", "The plan's file is {planFilePath}."],
    "plan_mode_reentry": ["Plan mode is active again.", "The earlier plan is in {planFilePath}."],
    "plan_mode_exit": ["Plan mode has ended: edits and tools are allowed.", "The plan's file is {planFilePath}."],
    "plan_file_reference": ["The plan in {planFilePath}:\n\n{planContent}"],
    "auto_mode": ["Auto mode is active: work on without asking."],
    "auto_mode_exit": ["Auto mode has ended: ask where the way is not clear."],
    "ultra_effort_enter": ["Ultracode is on: use the Workflow tool, and be exhaustive."],
    "ultra_effort_exit": ["Ultracode is off."],
    "ultrathink_effort": ["The user asks for the reasoning effort {level}."],
    "output_style": ["The output style {style} is active."],
    "date_change": ["Today's date is now {newDate}."],
    "token_usage": ["Tokens: {used} of {total} are used, and {remaining} remain."],
    "budget_usd": ["Budget: ${used} of ${total} is used, and ${remaining} remains."],
    "hook_success": ["{hookName} hook success: {content}"],
    "hook_additional_context": ["{hookName} hook additional context: {content}"],
    "hook_blocking_error": ["{hookName} hook blocking error: {blockingError}"],
    "hook_stopped_continuation": ["{hookName} hook stopped continuation: {message}"],
    "async_hook_response": ["{response}"],
    "critical_system_reminder": ["{content}"],
    "read_truncation_notice": ["{banner}"],
    "total_tokens_reminder": ["{text}"],
    "silent_turn_reminder": ["{text}"],
}
"""The sentences of each kind's text. A sentence is left out where its last field is empty."""
_UNSEEN_FIELDS = """displayPath truncated fileSize ideName isNew isInitial skillCount names itemCount addedNames
    addedTypes readdedNames pendingMcpServers needsAuthMcpServers showConcurrencyNote taskType reminderType isSubAgent
    planExists hookName hookEvent toolUseID command stdout stderr exitCode durationMs processId name description"""
_SHOWN_HOOKS = ("SessionStart", "UserPromptSubmit", "UserPromptExpansion")
"""The model sees the output of a hook that succeeded only for these events."""
_RENDERED_MESSAGE = KnownFields("content")
_RENDERED_PARTS = {"text": KnownFields("type text", unseen="cache_control citations")}


def _keys_in(sentence: str) -> list[str]:
    return [key for _, key, _, _ in Formatter().parse(sentence) if key]


_FIELDS = {
    kind: KnownFields(" ".join(["type", *_keys_in("".join(sentences))]), unseen=_UNSEEN_FIELDS)
    for kind, sentences in _SENTENCES.items()
}


def attachment_text(entry: Row, gaps: list[Gap], context: Context) -> str:
    """Return what an attachment tells the model, which may be nothing, and add to `gaps` what is unknown of it."""
    attachment = object_under(entry, "attachment")
    kind = str(attachment.get("type"))
    if entry.get("rendered"):
        text = _rendered_text(objects_under(entry, "rendered"), gaps, context)
        keys_in_text = [key for key, value in attachment.items() if _as_text(value) in text]
        note_unread(attachment, ["type", *keys_in_text], context)
        return text
    is_silent_hook = kind == "hook_success" and attachment.get("hookEvent") not in _SHOWN_HOOKS
    if kind in _UNSEEN_KINDS or is_silent_hook:
        note_status(kind, attachment, context)
        return ""
    if kind not in _SENTENCES:
        gaps += unknown_kind_gaps("an attachment", kind, without(attachment, {"type"}), context)
        return ""
    if kind == "file" and object_under(attachment, "content").get("type") not in ("text", "notebook"):
        gaps.append(Gap("an attached file is no text"))
        return ""
    text = _facts_as_text(kind, attachment)
    gaps += field_gaps(f"an attachment `{kind}`", attachment, _FIELDS[kind], context)
    return text


def _rendered_text(messages: list[Row], gaps: list[Gap], context: Context) -> str:
    texts = []
    for message in messages:
        parts = read_parts(message.get("content"), _RENDERED_PARTS, gaps, context)
        texts += [str(part.get("text")) for part in parts]
        gaps += field_gaps("a rendered attachment", message, _RENDERED_MESSAGE, context)
    return "\n".join(texts)


def _facts_as_text(kind: str, attachment: Row) -> str:
    lines = []
    for sentence in _SENTENCES[kind]:
        keys = _keys_in(sentence)
        texts = {key: _field_text(kind, key, attachment) for key in keys}
        if not keys or texts[keys[-1]]:
            lines.append(sentence.format_map(texts))
    if not lines:
        return ""
    return "\n".join(["<system-reminder>", *lines, "</system-reminder>"])


def _field_text(kind: str, key: str, attachment: Row) -> str:
    value = attachment.get(key)
    if kind == "file" and key == "content":
        return _file_text(object_under(object_under(attachment, key), "file"))
    if kind == "nested_memory" and isinstance(value, dict):
        return _as_text(value.get("content"))
    if kind == "async_hook_response":
        response = object_under(attachment, key)
        hook_output = object_under(response, "hookSpecificOutput")
        return _as_text([response.get("systemMessage"), hook_output.get("additionalContext")])
    return _as_text(value)


def _file_text(file: Row) -> str:
    """Return a text file with its lines numbered, as the Read tool gives it, or a notebook's cells."""
    if not isinstance(file.get("content"), str):
        return _as_text(file)
    first_number = file.get("startLine")
    if not isinstance(first_number, int):
        first_number = 1
    lines = file["content"].split("\n")
    return "\n".join(f"{number}\t{line}" for number, line in enumerate(lines, first_number))


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(text for text in map(_as_text, value) if text)
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_as_text(nested)}" for key, nested in value.items())
    return to_json(value).decode()
