"""Read one item of a Codex history as turns. An item is a message, reasoning, a call or a result of the Responses API.

The lists are those of `ResponseItem` in openai/codex's protocol crate at 06b2369, with what Codex 0.177.4 adds.
"""

import re
from typing import Any

from raysft.formats.context import Context
from raysft.formats.sessions.events import note_status, note_unread, without
from raysft.formats.sessions.known import KnownFields, field_gaps, name_set, read_parts
from raysft.formats.sessions.turns import Gap, Turn, make_turn, text_part
from raysft.formats.sessions.unknown import unknown_kind_gaps
from raysft.formats.values import Row
from raysft.reading.decode import to_json

CUT_OFF = "\0cut off"
"""This key marks an item of an answer that did not end, until `codex_answers.py` puts the answer together."""

_ENVELOPE = name_set("type id metadata internal_chat_message_metadata_passthrough")
_UNSEEN_ITEMS = name_set("ghost_snapshot compaction_trigger configuration_update other")
_ENCRYPTED_SUMMARY = Gap("the history was compacted, and its summary is encrypted")
_GAP_ITEMS = {
    "compaction": _ENCRYPTED_SUMMARY,
    "compaction_summary": _ENCRYPTED_SUMMARY,
    "context_compaction": _ENCRYPTED_SUMMARY,
    "web_search_call": Gap("the log lacks the results of a web search"),
    "image_generation_call": Gap("the model made an image, which an answer cannot hold"),
}
_ITEMS = {
    "message": KnownFields("type role content phase status", unseen="end_turn"),
    "agent_message": KnownFields("type content", unseen="author recipient source_call_id"),
    "reasoning": KnownFields("type summary content", unseen="encrypted_content status"),
    "function_call": KnownFields("type name namespace arguments call_id status"),
    "custom_tool_call": KnownFields("type name namespace input call_id status"),
    "local_shell_call": KnownFields("type action call_id status"),
    "tool_search_call": KnownFields("type arguments call_id status", unseen="execution"),
    "function_call_output": KnownFields("type output call_id", unseen="name namespace status"),
    "custom_tool_call_output": KnownFields("type output call_id", unseen="name status"),
    "tool_search_output": KnownFields("type tools call_id", unseen="execution status"),
}
_PARTS = {
    "input_text": KnownFields("type text"),
    "output_text": KnownFields("type text", unseen="annotations logprobs"),
    "text": KnownFields("type text"),
    "summary_text": KnownFields("type text"),
    "reasoning_text": KnownFields("type text"),
    "input_image": KnownFields("type image_url", unseen="detail"),
    "encrypted_content": KnownFields("type", unseen="encrypted_content"),
}
_WRITTEN_BY_CODEX = (
    "<environment_context>",
    "<user_instructions>",
    "<turn_aborted>",
    "<skill>",
    "# AGENTS.md",
    "<subagent_notification>",
    "<user_shell_command>",
    "<recommended_plugins>",
    "<hook_prompt",
)
"""A message of the role `user` that opens with one of these is no request of the user's."""
_IMAGE_TAG = re.compile("</?image(?: name=(?P<name>.+))?>")


def item_turns(item: Row, context: Context) -> list[Turn]:
    kind = str(item.get("type"))
    if kind in _UNSEEN_ITEMS:
        note_status(kind, item, context)
        return []
    if kind in _GAP_ITEMS:
        note_status(kind, item, context)
        return [_GAP_ITEMS[kind]]
    body = without(item, _ENVELOPE)
    if kind not in _ITEMS:
        return [*unknown_kind_gaps("an item", kind, body, context)]

    known = _ITEMS[kind]
    note_unread(item, [*body, "type"], context)
    gaps = field_gaps(f"an item `{kind}`", body, known, context)
    turn = {key: value for key, value in item.items() if key in known.read}
    if "content" in known.read:
        turn["content"] = _read_content(turn.get("content"), gaps, context)
    for key in ("summary", "output"):
        if isinstance(turn.get(key), list):
            turn[key] = _read_content(turn[key], gaps, context)
    if turn.pop("status", None) in ("incomplete", "in_progress"):
        turn[CUT_OFF] = True
    return [*gaps, _as_usual_item(turn)]


def first_text(turn: Turn) -> str:
    """Return the text that a turn opens with, or an empty one."""
    if isinstance(turn, Gap):
        return ""
    content = turn.get("content")
    if isinstance(content, list) and content:
        content = content[0].get("text")
    return content.lstrip() if isinstance(content, str) else ""


def is_request(turn: Turn) -> bool:
    return isinstance(turn, dict) and turn.get("role") == "user" and not first_text(turn).startswith(_WRITTEN_BY_CODEX)


def _read_content(content: Any, gaps: list[Gap], context: Context) -> list[Row]:
    parts = read_parts(content, _PARTS, gaps, context)
    readable = [part for part in parts if part["type"] != "encrypted_content"]
    if len(readable) < len(parts):
        gaps.append(Gap("a message between agents is encrypted"))
    return _without_image_tags(readable)


def _without_image_tags(parts: list[Row]) -> list[Row]:
    """Drop the tags that Codex wraps an image in, since a template has its own. The image's name stays."""
    if not any(part["type"] == "input_image" for part in parts):
        return parts
    kept = []
    for part in parts:
        tag = _IMAGE_TAG.fullmatch(str(part.get("text")))
        if not tag:
            kept.append(part)
        elif tag["name"]:
            kept.append(text_part(tag["name"]))
    return kept


def _as_usual_item(item: Row) -> Row:
    """Return one of Codex's own kinds of item as a kind that the parser of chats knows."""
    kind = item["type"]
    namespace = item.pop("namespace", None)
    if namespace:
        item["name"] = f"{namespace}.{item.get('name')}"
    if kind == "agent_message":  # what another agent writes is a request, and no answer of this one's
        return make_turn("user", item.get("content"))
    if kind == "custom_tool_call":  # a patch is free text, and goes under `input` where the tool is a function
        return without(item, {"input"}) | {"type": "function_call", "arguments": {"input": item.get("input")}}
    if kind == "tool_search_output":  # these are only some of the session's tools, so they are not declared
        tools = to_json(item.get("tools")).decode()
        return {"type": "function_call_output", "call_id": item.get("call_id"), "output": tools}
    if item.get("role") == "developer":
        return item | {"role": "system"}
    return item
