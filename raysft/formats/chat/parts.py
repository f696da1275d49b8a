"""The typed parts of a message's content, as OpenAI, Anthropic, Gemini, Bedrock and Harmony write them.

Each becomes a `ContentPart` of text, reasoning, calls or a tool's result, and `message.py` joins those into messages.
An image becomes text that holds its mark. Any other media, and a type that is not known, make the record a Reject.
"""

import json
import re
from typing import Any, Literal, NamedTuple

from raysft.errors import Reject
from raysft.formats.chat.calls.builtin_tools import code_call, code_result, named_by_type, without_ciphertext
from raysft.formats.chat.calls.tools import calls_of, tools_of
from raysft.formats.chat.images import is_image_part, mark_image_part
from raysft.formats.chat.weights import take_weight
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, plain_json, take_first, take_text, wrong_type
from raysft.reading.spellings import squeezed
from raysft.types import Message

MEDIA_KEYS = frozenset(["audio", "audios", "video", "videos"])
_TEXT_KEYS = ("text", "value", "content")

# The types of parts, squeezed. The code calls a squeezed type a `kind`.
_TEXTS = ("text", "inputtext", "outputtext", "refusal")
_REASONINGS = ("reasoning", "thinking", "reasoningtext", "summarytext")
_TEXTS_AND_REASONINGS = (*_TEXTS, *_REASONINGS)
_CALLS = ("toolcall", "functioncall", "tooluse", "servertooluse", "mcptooluse", "executablecode")
_RESULTS = ("toolresult", "toolresponse", "functionresponse", "codeexecutionresult")
_DOCUMENTS = ("document", "searchresult", "compaction")
_MEDIA = re.compile("audio|video|file|document|binary|inlinedata")
_WRAPPERS = ("reasoningcontent", "guardcontent")
_OPAQUE = ("cachepoint", "redactedthinking", "redactedcontent")
_WITHOUT_TEXT = (*_OPAQUE, "thoughtsignature", "thought")
_HARMONY_SETTINGS = ("systemcontent", "developercontent", "modelidentity", "instructions")
"""These are Harmony's two types, and the keys that open them where a dump has no type."""
_KEYS_THAT_NAME_A_TYPE = frozenset([*_TEXTS_AND_REASONINGS, *_CALLS, *_RESULTS, *_WRAPPERS, *_OPAQUE])


class ContentPart(NamedTuple):
    kind: Literal["text", "reasoning", "calls", "result"]
    value: Any
    """It is a string for text and reasoning, a list for calls, and the tool's `Message` for a result."""
    weight: float | None = None


def check_no_media(row: Row, context: Context) -> None:
    """Take the keys for audio and video out of a record or a turn. Raises Reject if one holds anything."""
    for key in sorted(MEDIA_KEYS.intersection(row)):
        media = row.pop(key)
        if media and media != "[]" and not context.ledger.ignores(key):
            raise unsupported_media(f"`{key}`", f" If it is no such thing, give `ignore_keys: [{key}]`.")


def unsupported_media(what: str, other_remedy: str = "") -> Reject:
    detail = f"it has {what}, and raysft prepares text and images alone. Remove such records or parts."
    return Reject("unsupported_media", detail + other_remedy)


def parse_content(content: Any, context: Context) -> list[ContentPart]:
    """Return the parts of a string, of one typed part, or of a list of either."""
    if not isinstance(content, list):
        content = [content]
    parts = []
    for raw_part in content:
        if isinstance(raw_part, str):
            parts.append(ContentPart("text", raw_part))
            continue
        if not isinstance(raw_part, dict):
            raise wrong_type("content", raw_part, "a string or a list of typed parts")
        part = _parse_part(raw_part, context)
        if part is not None:
            parts.append(part)
    return parts


def text_of(key: str, content: Any, context: Context, separator: str = "") -> str:
    """Return the text of some content. Raises Reject if it also has calls, results or a weight other than 0."""
    parts = parse_content(content, context)
    if any(part.kind not in ("text", "reasoning") or part.weight not in (None, 0) for part in parts):
        raise wrong_type(key, content, "text alone")
    return separator.join(part.value for part in parts)


def _parse_part(raw_part: Row, context: Context) -> ContentPart | None:
    """Return one typed part, or None if the model sees nothing of it. The keys that are left go to the ledger."""
    fields = context.respelled_inner(raw_part)
    weight = take_weight(fields, context)
    type_name = _take_type(fields)
    kind = squeezed(type_name)
    # A part may keep its value under the name of its type, as in {"type": "thinking", "thinking": "..."}.
    value_key = next((key for key in fields if squeezed(str(key)) == kind), "")
    value = fields.get(value_key)
    if kind == "thought" and (isinstance(value, str) or not fields.keys().isdisjoint(_TEXT_KEYS)):
        kind = "reasoning"
    document = _take_document(fields, context) if kind in _DOCUMENTS else None

    if document is not None:
        part = ContentPart("text", document, weight)
    elif is_image_part(kind, fields):
        return ContentPart("text", mark_image_part(fields, context))
    elif _MEDIA.search(kind) or kind == "containerupload":
        raise unsupported_media(f"a part of type {type_name!r:.40}")
    elif kind in _WRAPPERS or (kind in _TEXTS_AND_REASONINGS and isinstance(value, dict | list)):
        text = text_of(type_name, fields.pop(value_key, []), context)
        is_reasoning = kind.startswith(("reasoning", "thinking"))
        part = ContentPart("reasoning" if is_reasoning else "text", text, weight)
    elif kind in _TEXTS_AND_REASONINGS:
        if value_key not in fields and fields.keys().isdisjoint(_TEXT_KEYS):
            raise Reject("missing_field", f"a part of type {type_name!r} has no `text`.")
        is_reasoning = kind in _REASONINGS
        if isinstance(fields.get("thought"), bool):  # Gemini flags a text as reasoning
            is_reasoning = fields.pop("thought")
        text = take_text(fields, *_TEXT_KEYS, value_key)
        part = ContentPart("reasoning" if is_reasoning else "text", text, weight)
    elif kind in _CALLS:
        call = _take_call(fields, kind, value_key, context)
        part = ContentPart("calls", calls_of(type_name, call, context), weight)
    elif kind in _RESULTS or kind.endswith("toolresult"):
        if isinstance(value, dict):
            fields = context.respelled_inner(fields.pop(value_key)) | fields
        fields = code_result(fields) if kind == "codeexecutionresult" else named_by_type(fields)
        part = ContentPart("result", take_result(fields, context))
    elif kind in _HARMONY_SETTINGS:
        part = ContentPart("text", take_text(fields, "instructions"))
        _take_harmony_settings(fields, context)
    elif kind in _WITHOUT_TEXT:
        context.ledger.unread("part", {value_key or type_name: raw_part})
        return None
    else:
        raise Reject(
            "unknown_part",
            f"a part has the type {type_name!r:.40}. Text, reasoning, tool calls and results are known. "
            'Make it `{"type": "text", "text": ...}`, or remove it.',
        )
    context.ledger.unread("part", fields)
    return part


def _take_type(fields: Row) -> str:
    """Return a part's type in lower case. Gemini and Bedrock give none: the key that holds the value says it."""
    type_name = fields.get("type")
    if not type_name:
        first_key = next(iter(fields), "")
        type_name = next((key for key in fields if squeezed(str(key)) in _KEYS_THAT_NAME_A_TYPE), first_key)
    fields.pop("type", None)
    return str(type_name).strip().lower()


def _take_call(fields: Row, kind: str, value_key: str, context: Context) -> Any:
    """Take the call out of a part. It is either under one key, or it is all of the part's keys."""
    if "name" not in fields:
        key, call = take_first(fields, *_TEXT_KEYS, value_key)
        if isinstance(call, dict):
            call = context.respelled_inner(call)
            return code_call(call) if kind == "executablecode" else named_by_type(call)
        if key:
            return call
    call = dict(fields)
    fields.clear()
    return call


def _take_document(fields: Row, context: Context) -> str | None:
    """Return Anthropic's document, search result or summary as a paragraph of text. Return None if it is no text."""
    source = fields
    if isinstance(fields.get("source"), dict):
        source = context.respelled_inner(fields.pop("source"))
        if source.pop("type", None) not in ("text", "content"):
            return None
    key, body = take_first(source, "data", "content")
    if not key:
        return None
    lines = [take_text(fields, name) for name in ("title", "source", "context")]
    if source is not fields:
        context.ledger.unread("part", source)
    lines.append(text_of(key, body, context, separator="\n"))
    return "\n".join(filter(None, lines)) + "\n\n"


def _take_harmony_settings(fields: Row, context: Context) -> None:
    """Give the record the template variables and the tools of Harmony's system or developer content."""
    model_identity = take_text(fields, "model_identity")
    if model_identity:
        context.shared["model_identity"] = model_identity
    reasoning_effort = take_text(fields, "reasoning_effort")
    if reasoning_effort:
        context.shared["reasoning_effort"] = reasoning_effort.lower()

    if not isinstance(fields.get("tools"), dict):
        return
    namespaces = dict(fields.pop("tools"))
    if isinstance(namespaces.get("functions"), dict):
        functions = dict(namespaces.pop("functions"))
        add_tools("tools", as_items("tools", functions.pop("tools", None)), context)
        functions.pop("name", None)
        context.ledger.unread("tool", functions)
    builtin_tools = []
    for name in ("browser", "python"):  # the template has its own descriptions of these two
        if namespaces.pop(name, None):
            builtin_tools.append(name)
    if builtin_tools:
        context.shared["builtin_tools"] = builtin_tools
    context.ledger.unread("tool", namespaces)


def add_tools(key: str, tools: Any, context: Context) -> None:
    """Add the tools that a message declares to those of its record."""
    if not context.ledger.ignores(key):
        context.shared.setdefault("tools", []).extend(tools_of(key, tools, context))


def take_result(fields: Row, context: Context) -> Message:
    """Return a tool's message, from the keys that any provider gives a result."""
    key, result = take_first(fields, "content", "response", "output", "result", "text", "value")
    if key == "content" and "tool_use_id" in fields:  # Anthropic's or Bedrock's
        result = without_ciphertext(result, context)
        if isinstance(result, list):
            result = [_with_type(without_ciphertext(block, context)) for block in result]
    extra = {
        "name": take_text(fields, "name"),
        "tool_call_id": take_text(fields, "tool_call_id", "tool_use_id", "call_id", "id"),
    }
    content = result_text(result, context) if key else ""
    message = Message("tool", content, -1)
    message.extra = {name: text for name, text in extra.items() if text} or None
    message.structured = key == "response" and isinstance(result, dict)
    return message


def _with_type(block: Any) -> Any:
    """Return a block of one of Bedrock's results, which has no type, as a typed part."""
    if not isinstance(block, dict) or "type" in block:
        return block
    if "json" in block:
        other_keys = {key: value for key, value in block.items() if key != "json"}
        text = json.dumps(plain_json("json", block["json"]), ensure_ascii=False)
        return other_keys | {"type": "text", "text": text}
    for key in ("text", "image", "video"):
        if key in block:
            return block | {"type": key}
    return block


def result_text(result: Any, context: Context) -> str:
    """Return the text of a tool's result, which may be a string, typed parts, or any JSON."""
    if not isinstance(result, list | dict | bool):
        return take_text({"content": result}, "content")
    blocks = result if isinstance(result, list) else [result]
    if blocks and all(map(_is_typed_part, blocks)):
        return text_of("content", blocks, context)
    return json.dumps(plain_json("content", result), ensure_ascii=False)


def _is_typed_part(block: Any) -> bool:
    """Return whether a block is a provider's part. A tool's own JSON may have a `type` too."""
    if not isinstance(block, dict):
        return False
    type_name = block.get("type")
    if type_name in ("text", "input_text", "output_text", "refusal"):
        return "text" in block or "value" in block
    if type_name in ("document", "search_result"):
        return isinstance(block.get("source"), dict) or isinstance(block.get("content"), list)
    if type_name in ("image", "image_url", "input_image", "computer_screenshot"):
        return True
    return type_name in ("audio", "input_audio", "video", "input_file")
