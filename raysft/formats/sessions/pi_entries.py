"""Read one entry of a pi session as turns.

The lists and the wording are those of @earendil-works/pi-coding-agent 1.11.0 and its pi-ai: `session-manager`,
`messages` and `transform-messages`.
"""

from raysft.formats.context import Context
from raysft.formats.sessions.events import note_status, note_unread, object_under, without
from raysft.formats.sessions.known import KnownFields, field_gaps, name_set, read_parts
from raysft.formats.sessions.turns import NO_SUMMARY, Gap, Turn, as_cut_off, make_turn
from raysft.formats.sessions.unknown import unknown_kind_gaps
from raysft.formats.values import Row

_ENVELOPE = name_set("type id parentId timestamp")
_UNSEEN_ENTRIES = name_set("thinking_level_change model_change usage custom label session_info")
_ENTRIES = {
    "session": KnownFields("version", unseen="cwd parentSession branchedFrom provider modelId thinkingLevel"),
    "message": KnownFields("message"),
    "custom_message": KnownFields("content", unseen="customType display details"),
    "branch_summary": KnownFields("summary", unseen="fromId details usage fromHook"),
    "compaction": KnownFields(
        "summary firstKeptEntryId firstKeptEntryIndex systemMessage", unseen="tokensBefore details usage fromHook"
    ),
    "context_edit": KnownFields("targetId replacement"),
}
"""The fields that each kind of entry has beside those of `_ENVELOPE`."""
_MESSAGES = {
    "system": KnownFields("type role content sections toolsAdded toolsRemoved", unseen="timestamp"),
    "user": KnownFields("type role content", unseen="timestamp"),
    "assistant": KnownFields(
        "type role content stopReason",
        unseen="""timestamp api provider model responseModel responseId providerThinkingLevel thinkingLevel diagnostics
        usage deferred errorMessage rawStopReason endTurn durationMs""",
    ),
    "toolResult": KnownFields(
        "type role content toolCallId toolName", unseen="timestamp details usage nestedCalls isError durationMs"
    ),
    "bashExecution": KnownFields(
        "type role command output exitCode cancelled truncated fullOutputPath excludeFromContext",
        unseen="timestamp fullOutputError",
    ),
    "custom": KnownFields("type role content", unseen="timestamp customType display details"),
    "hookMessage": KnownFields("type role content", unseen="timestamp customType display details"),
}
_PARTS = {
    "text": KnownFields("type text", unseen="textSignature index"),
    "thinking": KnownFields("type thinking redacted", unseen="thinkingSignature index"),
    "image": KnownFields("type data mimeType"),
    "toolCall": KnownFields(
        "type id name arguments", unseen="thoughtSignature namespace argumentsError partialJson partialArgs index"
    ),
}
_REPLACEMENT = KnownFields("type content")
_FAILED_ANSWERS_WITHHELD_SINCE = 1_768_834_518_000
"""19 January 2026, in milliseconds: commit 2d27a2c of pi-mono. Until then pi sent failed answers back to the model."""
_SUMMARY_OPENINGS = {
    "compaction": "The conversation history before this point was compacted into the following summary:",
    "branch_summary": "The following is a summary of a branch that this conversation came back from:",
}


def entry_turns(entry: Row, context: Context) -> list[Turn]:
    kind = str(entry.get("type"))
    if kind in _UNSEEN_ENTRIES:
        note_status(kind, entry, context)
        return []
    body = without(entry, _ENVELOPE)
    if kind not in _ENTRIES:
        return [*unknown_kind_gaps("an entry", kind, body, context)]
    note_unread(entry, [*body, "type", "id", "parentId"], context)
    turns: list[Turn] = [*field_gaps(f"an entry `{kind}`", body, _ENTRIES[kind], context)]
    if kind == "message":
        turns += _message_turns(object_under(entry, "message"), context)
    elif kind == "custom_message":
        turns += _message_turns(make_turn("custom", entry.get("content")), context)
    elif kind in _SUMMARY_OPENINGS and entry.get("summary"):
        if entry.get("systemMessage"):
            turns += _message_turns(object_under(entry, "systemMessage"), context)
        turns.append(make_turn("user", f"{_SUMMARY_OPENINGS[kind]}\n\n<summary>\n{entry['summary']}\n</summary>"))
    elif kind == "compaction":
        turns.append(NO_SUMMARY)
    return turns


def edited_turns(turns: list[Turn], edit: Row, context: Context) -> list[Turn]:
    """Return an entry's turns with the content that a `context_edit` gives them. An edit without any removes them."""
    replacement = object_under(edit, "replacement")
    if not replacement:
        return []
    gaps: list[Gap] = []
    parts = read_parts(replacement.get("content"), _PARTS, gaps, context)
    gaps += field_gaps("a replacement", replacement, _REPLACEMENT, context)
    content = list(map(_as_usual_part, parts))
    return [*gaps, *(turn | {"content": content} for turn in turns if isinstance(turn, dict))]


def _message_turns(message: Row, context: Context) -> list[Turn]:
    role = str(message.get("role"))
    if role not in _MESSAGES:
        return [*unknown_kind_gaps("a message", role, without(message, {"role", "timestamp"}), context)]
    if _is_withheld(message):
        note_status(f"{role} {message.get('stopReason', 'excluded')}", message, context)
        return []
    gaps: list[Gap] = []
    parts = []
    for part in read_parts(message.get("content"), _PARTS, gaps, context):
        is_redacted = part.pop("redacted", False)  # for reasoning that the provider encrypted, pi logs words of its own
        if not is_redacted:
            parts.append(_as_usual_part(part))
    gaps += field_gaps(f"a message `{role}`", message, _MESSAGES[role], context)

    if role == "assistant":
        return [*gaps, *_answer_turns(message, parts, context)]
    if role == "system":
        turn = message | {"content": parts}
    elif role == "toolResult":
        turn = make_turn("tool", parts or "", tool_call_id=message.get("toolCallId"), name=message.get("toolName"))
    elif role == "bashExecution":
        turn = make_turn("user", _command_text(message))
    else:
        turn = make_turn("user", parts)
    return [*gaps, turn]


def _answer_turns(message: Row, parts: list[Row], context: Context) -> list[Turn]:
    if not parts:
        return []
    answer = make_turn("assistant", parts)
    is_only_reasoning = all(part["type"] == "thinking" for part in parts)
    if is_only_reasoning or message.get("stopReason") not in (None, "stop", "toolUse"):
        return as_cut_off([answer], context)
    return [answer]


def _is_withheld(message: Row) -> bool:
    """Return whether pi leaves a message out of later requests."""
    if message.get("stopReason") not in ("aborted", "error"):
        return bool(message.get("excludeFromContext"))
    timestamp = message.get("timestamp")
    return not isinstance(timestamp, int) or timestamp >= _FAILED_ANSWERS_WITHHELD_SINCE


def _as_usual_part(part: Row) -> Row:
    if part["type"] != "image":
        return part
    return {"type": "image", "source": {"type": "base64", "media_type": part.get("mimeType"), "data": part.get("data")}}


def _command_text(message: Row) -> str:
    """Return the words in which pi tells the model of a command that the user ran."""
    text = f"Ran `{message.get('command')}`\n"
    if message.get("output"):
        text += f"```\n{message['output']}\n```"
    else:
        text += "(no output)"
    if message.get("cancelled"):
        text += "\n\n(command cancelled)"
    elif message.get("exitCode"):
        text += f"\n\nCommand exited with code {message['exitCode']}"
    if message.get("truncated") and message.get("fullOutputPath"):
        text += f"\n\n[Output truncated. Full output: {message['fullOutputPath']}]"
    elif message.get("truncated"):
        text += "\n\n[Output truncated]"
    return text
