"""Read one entry of the `mapping` in ChatGPT's export as turns.

The export has no spec. The lists are from the sample exports of sanand0/openai-conversations (commit e97c741) and from
the types of pionxzh/chatgpt-exporter (commit b6466b3).
"""

from contextlib import suppress
from typing import Any

from raysft.errors import Reject
from raysft.formats.chat.endings import is_finished_reason
from raysft.formats.context import Context
from raysft.formats.sessions.events import note_status, note_unread, object_under, objects_under
from raysft.formats.sessions.known import KnownFields, field_gaps
from raysft.formats.sessions.turns import Gap, Turn, make_turn, text_part
from raysft.formats.sessions.unknown import unknown_kind_gaps
from raysft.formats.values import Row, as_items, structure

_ENTRY = KnownFields("message parent children", unreported="id")
_MESSAGE = KnownFields(
    "author content metadata recipient weight channel status end_turn", unreported="id create_time update_time"
)
_REQUEST_METADATA = KnownFields(
    "attachments user_context_message_data targeted_reply",
    # The last two are written after the answer, which they sum up.
    unreported="""parent_id serialization_metadata targeted_reply_label request_id timestamp_ message_type
    message_source is_visually_hidden_from_conversation is_user_system_message turn_summary summarized_turn_messages""",
)
"""The metadata of an answer or a result has no list, because it only says how to show the message on the screen."""
_THOUGHT = KnownFields("content", unreported="summary chunks")
_TRANSCRIPTION = KnownFields("content_type text")


class _ContentKind:
    """A `content_type`. The texts under `text_keys` are joined in that order."""

    def __init__(self, *text_keys: str, unreported: str = "") -> None:
        self.text_keys = text_keys
        self.fields = KnownFields(" ".join(["content_type", *text_keys]), unreported=unreported)


_CONTENT_KINDS = {
    "text": _ContentKind("parts"),
    "multimodal_text": _ContentKind("parts"),
    "code": _ContentKind("text", unreported="language response_format_name"),
    "execution_output": _ContentKind("text"),
    "system_error": _ContentKind("name", "text"),
    "tether_quote": _ContentKind("title", "url", "text", unreported="domain tether_id"),
    "tether_browsing_display": _ContentKind("result", "summary", unreported="assets tether_id"),
    "user_editable_context": _ContentKind("user_profile", "user_instructions"),
    "model_editable_context": _ContentKind("model_set_context"),
    "thoughts": _ContentKind("thoughts"),
    "reasoning_recap": _ContentKind(unreported="content"),  # "Thought for 4 seconds"
}
_SYSTEM_PROMPT_KINDS = ("user_editable_context", "model_editable_context")
_AUDIO_PARTS = ("audio_asset_pointer", "real_time_user_audio_video_asset_pointer")
_REASONING_AUTHOR = "a8km123"
"""The export has o1's reasoning as the message of a tool with this name."""
_CITATION_MARKS = ("\ue200", "†source】", "oaicite")


def mapping_entry_turns(entry: Row, context: Context) -> list[Turn]:
    gaps = field_gaps("an entry", entry, _ENTRY, context)
    message = object_under(entry, "message")
    if not message:
        return [*gaps]
    gaps += field_gaps("a message", message, _MESSAGE, context)
    content = object_under(message, "content")
    kind = str(content.get("content_type", "text"))
    if kind not in _CONTENT_KINDS:
        return [*gaps, *unknown_kind_gaps("a message", kind, content | {"content_type": None}, context)]
    gaps += field_gaps("a message's content", content, _CONTENT_KINDS[kind].fields, context)
    parts = _read_content(content, kind, gaps, context)
    return [*gaps, *_message_turns(message, kind, parts, context)]


def _read_content(content: Row, kind: str, gaps: list[Gap], context: Context) -> list[Row]:
    """Return a message's content as typed parts, and add to `gaps` what is missing or unknown."""
    text_keys = _CONTENT_KINDS[kind].text_keys
    if "parts" in text_keys:
        return _read_parts(as_items("parts", content.get("parts")), gaps, context)
    if kind == "thoughts":
        texts = []
        for thought in objects_under(content, "thoughts"):
            gaps += field_gaps("a thought", thought, _THOUGHT, context)
            texts.append(thought.get("content"))
    else:
        texts = [content.get(key) for key in text_keys]
    joined = "\n\n".join(str(text) for text in texts if text)
    return [text_part(joined)] if joined else []


def _read_parts(logged_parts: list[Any], gaps: list[Gap], context: Context) -> list[Row]:
    parts = []
    for part in logged_parts:
        if not part:
            continue
        if not isinstance(part, dict):
            parts.append(text_part(str(part)))
            continue
        kind = part.get("content_type")
        if kind == "audio_transcription":
            gaps += field_gaps("a part", part, _TRANSCRIPTION, context)
            parts.append(text_part(str(part.get("text") or "")))
        elif kind in _AUDIO_PARTS:
            parts.append({"type": "audio"})
        elif kind == "image_asset_pointer":
            gaps.append(Gap("the export has only a pointer to an image that the model saw"))
        else:
            gaps += unknown_kind_gaps("a part", kind, part | {"content_type": None}, context)
    return parts


def _message_turns(message: Row, kind: str, parts: list[Row], context: Context) -> list[Turn]:
    author = object_under(message, "author")
    metadata = object_under(message, "metadata")
    role = str(author.get("role"))
    if role in ("user", "system"):
        return _request_turns(role, kind, parts, metadata, context)
    note_unread(metadata, ("finish_details", "is_complete"), context)
    text = "".join(part.get("text", "") for part in parts)
    recipient = message.get("recipient") or "all"

    if kind == "thoughts" or author.get("name") == _REASONING_AUTHOR:
        if not text.strip():
            return []
        return [{"role": "assistant", "channel": "analysis", "content": text}]
    if role == "assistant" and recipient != "all":
        call = {"name": recipient, "arguments": _call_arguments(text, kind)}
        return _answer_turns({"role": "assistant", "tool_calls": [call]}, text, message, context)
    if role == "tool" and (parts or kind == "execution_output"):
        return [make_turn(role, parts or [text_part("")], name=author.get("name"))]
    if role == "tool" and (recipient == "assistant" or metadata.get("search_result_groups")):
        return [Gap("the export lacks the result of a search")]
    if not parts:
        note_status(kind, object_under(message, "content"), context)
        return []
    if kind in _SYSTEM_PROMPT_KINDS:
        return [make_turn("system", parts)]
    answer = make_turn(role, parts)
    if role == "assistant" and message.get("channel") == "commentary" and not message.get("end_turn"):
        answer["channel"] = "commentary"
    return _answer_turns(answer, text, message, context)


def _request_turns(role: str, kind: str, parts: list[Row], metadata: Row, context: Context) -> list[Turn]:
    """Return the turns of a message from the user or the system."""
    turns: list[Turn] = [*field_gaps("a message's metadata", metadata, _REQUEST_METADATA, context)]
    if metadata.get("attachments"):
        turns.append(Gap("the export lacks a file that the user attached"))
    if not parts:  # older exports have custom instructions only in the metadata
        instructions = object_under(metadata, "user_context_message_data")
        texts = [text for text in instructions.values() if text and isinstance(text, str)]
        if texts:
            turns.append(make_turn("system", [text_part("\n\n".join(texts))]))
        return turns
    if metadata.get("targeted_reply"):  # the part of an answer that the user replies to
        parts = [text_part(f"> {metadata['targeted_reply']}\n\n"), *parts]
    if kind in _SYSTEM_PROMPT_KINDS:
        role = "system"
    turns.append(make_turn(role, parts))
    return turns


def _answer_turns(answer: Row, text: str, message: Row, context: Context) -> list[Turn]:
    """Return an answer or a call with its weight, after a gap if it cites sources."""
    if _is_cut_off(message):
        context.ledger.problems.add("turn_cut_off")
        answer["weight"] = 0
    if message.get("weight") == 0:
        answer["weight"] = 0
    if any(mark in text for mark in _CITATION_MARKS):
        return [Gap("an answer cites sources that the export lacks"), answer]
    return [answer]


def _is_cut_off(message: Row) -> bool:
    metadata = object_under(message, "metadata")
    if message.get("status") not in (None, "finished_successfully") or metadata.get("is_complete") is False:
        return True
    return not is_finished_reason(object_under(metadata, "finish_details").get("type"))


def _call_arguments(text: str, kind: str) -> Row:
    """Return the arguments of a message to a tool, which is JSON or free text such as Python code."""
    if text.lstrip().startswith("{"):
        with suppress(Reject):
            arguments = structure("arguments", text)
            if isinstance(arguments, dict):
                return arguments
    if kind == "code":
        return {"code": text}
    return {"input": text}
