"""A branch taken apart into its shape and its texts, and put together again with blanks for the texts.

A shape keeps all that a template may react to: roles, the template's own markers, and the space around them.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import orjson

from raysft.rendering.branch import Branch
from raysft.rendering.jinja.watch import BLANK, FIRST_BLANK, JsonBlank
from raysft.rendering.renderer import Unsure
from raysft.tokenizing.specials import Finder
from raysft.types import Message

TEXT, OBJECT = "\U0010fffe", "\U0010ffff"
"""What stands in a shape for a text, and for an object's JSON."""
_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_ONLY_JSON = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS


class Shape(NamedTuple):
    """Of one message. Its calls are each an id, a name and the arguments."""

    role: str
    content: str = TEXT
    reasoning: str | None = None
    calls: tuple[tuple[str | None, str, str], ...] = ()
    extra: tuple[tuple[str, str], ...] = ()

    def blanks(self) -> int:
        parts = [self.content, self.reasoning, *(part for group in (*self.calls, *self.extra) for part in group)]
        return len(BLANK.findall("".join(filter(None, parts))))


@lru_cache(maxsize=1000)
def _shape(role: str, *rest: Any) -> Shape:
    return Shape(_as_it_is(role), *rest)


_PLAIN = {role: Shape(role) for role in ("system", "user", "assistant")}


class Parted(NamedTuple):
    tools: tuple[str, ...]
    messages: tuple[Shape, ...]
    texts: list[str]
    """In the order of their blanks: those of the tools, and then those of each message."""


def spaced_json(value: Any) -> str:
    """The fast twin of `tojson`, which is left to write NaN, and numbers that may have an exponent."""
    try:
        data = orjson.dumps(value, option=_ONLY_JSON)
    except TypeError:
        return json.dumps(value, ensure_ascii=False)
    outline = data.translate(_DIGITS)
    if b"0e" in outline or b"0.0000" in outline or b"null" in outline:
        return json.dumps(value, ensure_ascii=False)
    return msgspec.json.format(data, indent=0).decode()


class Parter:
    """`keeps_tools` leaves tools, calls and results in the shape, for a template that looks into them."""

    def __init__(self, markers: Finder, arguments_as_text: bool, keeps_tools: bool) -> None:
        self.markers = markers
        self._find, self._split = markers.find, re.compile(f"({markers.pattern.pattern})").split
        self._as_text, self.keeps_tools = arguments_as_text, keeps_tools

    def __call__(self, branch: Branch) -> Parted:
        texts: list[str] = []
        tools = tuple([self._tool(tool, texts) for tool in branch.tools]) if branch.tools else ()
        shapes, find = [], self._find
        for one in branch.messages:
            text = one.content
            is_plain = one.role in _PLAIN and not (one.tool_calls or one.reasoning or one.extra)
            if is_plain and text and text == text.strip() and not find(text):
                texts.append(text)
                shapes.append(_PLAIN[one.role])
            else:
                shapes.append(self._shape(one, texts))
        return Parted(tools, tuple(shapes), texts)

    def _shape(self, one: Message, texts: list[str]) -> Shape:
        keep = self.keeps_tools
        content = self._text(one.content, texts, keep and one.role == "tool")
        reasoning = self._text(one.reasoning, texts, False) if one.reasoning else None
        calls = []
        for call in one.tool_calls or ():
            call_id = self._text(call["id"], texts, keep) if "id" in call else None
            name = self._text(call["function"]["name"], texts, keep)
            calls.append((call_id, name, self._object(call["function"]["arguments"], texts)))
        extra = tuple([(key, self._text(value, texts, keep)) for key, value in one.extra.items()]) if one.extra else ()
        return _shape(one.role, content, reasoning, tuple(calls), extra)

    def _text(self, text: str, texts: list[str], keep: bool) -> str:
        if keep or not isinstance(text, str):
            return _as_it_is(text)
        if text and text == text.strip() and not self._find(text):
            texts.append(text)
            return TEXT
        return self.shape_of_text(text, texts)

    def shape_of_text(self, text: str, texts: list[str]) -> str:
        """Its markers and the white space around them. What stands between those is added to `texts`."""
        parts = self._split(text)
        for at in range(0, len(parts), 2):
            part = parts[at]
            if core := part.strip():
                texts.append(core)
                start = part.index(core[0])
                parts[at] = part[:start] + TEXT + part[start + len(core) :]
        return "".join(parts)

    def _tool(self, tool: dict[str, Any], texts: list[str]) -> str:
        if list(tool) != ["type", "function"] or tool["type"] != "function":
            raise Unsure
        return self._object(tool["function"], texts, as_text=False)

    def _object(self, value: Any, texts: list[str], as_text: bool = True) -> str:
        text = spaced_json(value)
        if self.keeps_tools or not (value and isinstance(value, dict)) or self._find(text):
            return _as_it_is(text)
        texts.append(text)
        return TEXT if as_text and self._as_text else OBJECT


def _as_it_is(text: Any) -> str:
    if not isinstance(text, str) or BLANK.search(text):
        raise Unsure
    return text


def with_blanks(tools: Sequence[str], shapes: Sequence[Shape], numbers: Iterator[int]) -> tuple[Any, list[Message]]:
    """The tools and the messages of these shapes. Each blank gets the next of `numbers`."""

    def text(shape: str) -> str:
        return BLANK.sub(lambda _: chr(FIRST_BLANK + next(numbers)), shape)

    def value(shape: str) -> Any:
        return JsonBlank(text(shape)) if shape == OBJECT else text(shape) if shape == TEXT else json.loads(shape)

    made_tools, messages = [{"type": "function", "function": value(tool)} for tool in tools], []
    for shape in shapes:
        message = Message(shape.role, text(shape.content), -1, None, shape.reasoning and text(shape.reasoning))
        for call_id, name, arguments in shape.calls:
            call: dict[str, Any] = {} if call_id is None else {"id": text(call_id)}
            call |= {"type": "function", "function": {"name": text(name), "arguments": value(arguments)}}
            message.tool_calls = [*(message.tool_calls or ()), call]
        message.extra = {key: text(given) for key, given in shape.extra} or None
        messages.append(message)
    return made_tools or None, messages
