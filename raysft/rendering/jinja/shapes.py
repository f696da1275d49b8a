"""This file takes a branch apart into its shape and its texts, and makes messages with placeholders from a shape.

A shape keeps all that a template may react to: the roles, the template's own markers, and the white space around them.
So the shape of " <think>why</think>Yes" is " <think>TEXT</think>TEXT", and its texts are "why" and "Yes". In a shape
the placeholders have no numbers yet, so that equal messages have equal shapes wherever they stand.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import orjson

from raysft.rendering.branch import Branch
from raysft.rendering.jinja.watch import FIRST_PLACEHOLDER, PLACEHOLDER, JsonPlaceholder
from raysft.rendering.renderer import Unsure
from raysft.tokenizing.specials import Finder
from raysft.types import Message

TEXT_PLACEHOLDER = "\U0010fffe"
"""This stands in a shape for a text."""
_OBJECT = "\U0010ffff"
"""This stands in a shape for an object, which the template gets as a JsonPlaceholder."""

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_ONLY_JSON_TYPES = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS


class CallShape(NamedTuple):
    id: str | None
    name: str
    arguments: str
    """This is TEXT_PLACEHOLDER, _OBJECT, or the JSON of the real arguments."""


class MessageShape(NamedTuple):
    role: str
    content: str = TEXT_PLACEHOLDER
    reasoning: str | None = None
    calls: tuple[CallShape, ...] = ()
    extra: tuple[tuple[str, str], ...] = ()
    """Each extra key of the message, with the shape of its value."""

    def count_texts(self) -> int:
        parts = [self.content, self.reasoning or ""]
        for call in self.calls:
            parts += [call.id or "", call.name, call.arguments]
        for key, value in self.extra:
            parts += [key, value]
        return count_placeholders(parts)


def count_placeholders(shapes: Sequence[str]) -> int:
    return len(PLACEHOLDER.findall("".join(shapes)))


_PLAIN_SHAPES = {role: MessageShape(role) for role in ("system", "user", "assistant")}


# Most messages share a few shapes, so this saves making the objects again.
@lru_cache(maxsize=1000)
def _cached_shape(role: str, content: str, reasoning: str | None, calls: tuple, extra: tuple) -> MessageShape:
    return MessageShape(_verbatim(role), content, reasoning, tuple(map(CallShape._make, calls)), extra)


class ShapeAndTexts(NamedTuple):
    """This is a branch that is taken apart: the shapes of its tools and of its messages, and its texts."""

    tools: tuple[str, ...]
    messages: tuple[MessageShape, ...]
    texts: list[str]
    """The texts are in the order of their placeholders: first those of the tools, and then those of each message."""


def spaced_json(value: Any) -> str:
    """Return what a template's `tojson` writes for a value, but faster."""
    try:
        compact = orjson.dumps(value, option=_ONLY_JSON_TYPES)
    except TypeError:
        return json.dumps(value, ensure_ascii=False)
    # orjson writes null for NaN, and differs from `json` on numbers that may have an exponent.
    zeroed = compact.translate(_DIGITS_TO_ZERO)
    if b"0e" in zeroed or b"0.0000" in zeroed or b"null" in zeroed:
        return json.dumps(value, ensure_ascii=False)
    return msgspec.json.format(compact, indent=0).decode()


class ShapeSplitter:
    """This takes branches apart. Each method that returns a shape appends the texts that it took out to `texts`.

    With `keeps_tools`, the tools, calls and results stay in the shape as they are, for a template that looks into them.
    """

    def __init__(self, markers: Finder, arguments_as_text: bool, keeps_tools: bool) -> None:
        self.markers = markers
        self._find_marker = markers.find
        self._split_at_markers = re.compile(f"({markers.pattern.pattern})").split
        self._arguments_placeholder = TEXT_PLACEHOLDER if arguments_as_text else _OBJECT
        self._keeps_tools = keeps_tools

    def take_apart(self, branch: Branch) -> ShapeAndTexts:
        texts: list[str] = []
        tools: tuple[str, ...] = ()
        if branch.tools:
            tools = tuple([self._shape_of_tool(tool, texts) for tool in branch.tools])
        shapes = []
        for message in branch.messages:
            text = message.content
            has_only_content = not (message.tool_calls or message.reasoning or message.extra)
            is_plain = has_only_content and message.role in _PLAIN_SHAPES
            # Most messages are one plain text, and this shortcut saves two calls for each.
            if is_plain and text and text == text.strip() and not self._find_marker(text):
                texts.append(text)
                shapes.append(_PLAIN_SHAPES[message.role])
            else:
                shapes.append(self._shape_of_message(message, texts))
        return ShapeAndTexts(tools, tuple(shapes), texts)

    def shape_of_text(self, text: str, texts: list[str]) -> str:
        """Return the text's markers and the white space around them, with a placeholder for each text between."""
        parts = self._split_at_markers(text)
        for index in range(0, len(parts), 2):  # The parts at odd indices are the markers.
            part = parts[index]
            stripped = part.strip()
            if stripped:
                texts.append(stripped)
                start = part.index(stripped[0])
                parts[index] = part[:start] + TEXT_PLACEHOLDER + part[start + len(stripped) :]
        return "".join(parts)

    def _shape_of_message(self, message: Message, texts: list[str]) -> MessageShape:
        keeps_tools = self._keeps_tools
        content = self._shape_of_field(message.content, texts, keep=keeps_tools and message.role == "tool")
        reasoning = None
        if message.reasoning:
            reasoning = self._shape_of_field(message.reasoning, texts, keep=False)
        calls = []
        for call in message.tool_calls or ():
            call_id = None
            if "id" in call:
                call_id = self._shape_of_field(call["id"], texts, keep=keeps_tools)
            name = self._shape_of_field(call["function"]["name"], texts, keep=keeps_tools)
            arguments = self._shape_of_object(call["function"]["arguments"], texts, self._arguments_placeholder)
            calls.append((call_id, name, arguments))
        extra = []
        if message.extra:
            for key, value in message.extra.items():
                extra.append((key, self._shape_of_field(value, texts, keep=keeps_tools)))
        return _cached_shape(message.role, content, reasoning, tuple(calls), tuple(extra))

    def _shape_of_field(self, value: Any, texts: list[str], keep: bool) -> str:
        if not isinstance(value, str):
            raise Unsure
        if keep:
            return _verbatim(value)
        if value and value == value.strip() and not self._find_marker(value):
            texts.append(value)
            return TEXT_PLACEHOLDER
        return self.shape_of_text(value, texts)

    def _shape_of_tool(self, tool: dict[str, Any], texts: list[str]) -> str:
        if list(tool) != ["type", "function"] or tool["type"] != "function":
            raise Unsure
        return self._shape_of_object(tool["function"], texts, _OBJECT)

    def _shape_of_object(self, value: Any, texts: list[str], placeholder: str) -> str:
        """Return the placeholder if one can stand for this value, and otherwise the value's JSON."""
        text = spaced_json(value)
        if self._keeps_tools or not isinstance(value, dict) or not value or self._find_marker(text):
            return _verbatim(text)
        texts.append(text)
        return placeholder


def _verbatim(text: str) -> str:
    """Return a text that stays in a shape. Raise Unsure if one of its characters would be taken for a placeholder."""
    if PLACEHOLDER.search(text):
        raise Unsure
    return text


def placeholder_tools(shapes: Sequence[str], numbers: Iterator[int]) -> list[dict[str, Any]] | None:
    """Return tools of these shapes. Each placeholder gets the next of the numbers."""
    if not shapes:
        return None
    return [{"type": "function", "function": _numbered_object(shape, numbers)} for shape in shapes]


def placeholder_message(shape: MessageShape, numbers: Iterator[int]) -> Message:
    """Return a message of this shape. Each placeholder gets the next of the numbers, in the order of its texts."""
    message = Message(shape.role, _numbered_text(shape.content, numbers), parent=-1)
    if shape.reasoning:
        message.reasoning = _numbered_text(shape.reasoning, numbers)
    if shape.calls:
        message.tool_calls = [_numbered_call(call, numbers) for call in shape.calls]
    if shape.extra:
        message.extra = {key: _numbered_text(value, numbers) for key, value in shape.extra}
    return message


def _numbered_call(shape: CallShape, numbers: Iterator[int]) -> dict[str, Any]:
    call: dict[str, Any] = {}
    if shape.id is not None:
        call["id"] = _numbered_text(shape.id, numbers)
    call["type"] = "function"
    call["function"] = {
        "name": _numbered_text(shape.name, numbers),
        "arguments": _numbered_object(shape.arguments, numbers),
    }
    return call


def _numbered_object(shape: str, numbers: Iterator[int]) -> Any:
    if shape == _OBJECT:
        return JsonPlaceholder(_numbered_text(shape, numbers))
    if shape == TEXT_PLACEHOLDER:
        return _numbered_text(shape, numbers)
    return json.loads(shape)


def _numbered_text(shape: str, numbers: Iterator[int]) -> str:
    return PLACEHOLDER.sub(lambda _: chr(FIRST_PLACEHOLDER + next(numbers)), shape)
