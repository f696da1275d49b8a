"""A stencil: cutting one from the drafts of a chat whose texts are numbered blanks, and filling it in."""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count
from operator import itemgetter
from typing import Any

import msgspec
import orjson

from raysft.rendering.jinja import probes
from raysft.rendering.renderer import Branch, Outcome, Unsure
from raysft.tokenizing.joint import Joint, joint_of
from raysft.tokenizing.tokenizer import Draft

Render = Callable[[Branch, Outcome], list[Draft]]

_BLANK = re.compile(r'(\{"Qblank\d+q": 0\}|Qblank\d+q)')
_BY_THE_TEXT = frozenset(["reasoning_dropped", "content_dropped", "outside_marks", "calls_in_turn"])
"""Notes that another chat of the same shape might not get, or not with the same drafts."""
_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_ONLY_JSON = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS


def spaced_json(value: Any) -> str:
    """The fast twin of `tojson`, which is left to write NaN, and numbers that may have an exponent."""
    try:
        outline = (data := orjson.dumps(value, option=_ONLY_JSON)).translate(_DIGITS)
        if not (b"0e" in outline or b"0.0000" in outline or b"null" in outline):
            return msgspec.json.format(data, indent=0).decode()
    except TypeError:
        pass
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Sheet:
    """One draft. Its parts are picked from the chat's texts and the stencil's constants."""

    pick: Callable[[list[str]], Sequence[str]]
    targets: list[tuple[int, int, int]]
    """How many parts stand before a target's start and before its end, and the position of its message."""
    turns: list[int]

    def fill(self, texts: list[str], weights: list[float]) -> Draft:
        parts = self.pick(texts)
        places = [0, *accumulate(map(len, parts))]
        targets = [(places[start], places[end], weights[at]) for start, end, at in self.targets]
        return Draft("".join(parts), targets, self.turns)


@dataclass(frozen=True, slots=True)
class Stencil:
    constants: list[str]
    sheets: list[Sheet]
    joint: tuple[Sheet, Sequence[int]] | None
    """The sheet and the counts of their joint draft, if they have one."""
    notes: list[str]
    between_tools: str
    stripped: Sequence[int] = ()
    """The texts that the template strips."""

    def complete(self, branch: Branch, texts: list[str]) -> list[str]:
        """Make a chat's texts what the template writes of them, and add that of its tools."""
        for at in self.stripped:
            texts[at] = texts[at].strip()
        if branch.tools:
            texts.append(self.between_tools.join(map(spaced_json, branch.tools)))
        return texts

    def drafts(self, branch: Branch, texts: list[str]) -> list[Draft]:
        texts = texts + self.constants
        return [sheet.fill(texts, branch.weights) for sheet in self.sheets]

    def joint_draft(self, branch: Branch, texts: list[str]) -> Joint | None:
        return self.joint and (self.joint[0].fill(texts + self.constants, branch.weights), self.joint[1])


def shape_and_texts(branch: Branch) -> tuple[list[Hashable], list[str]] | None:
    """A key for each message, and all that a stencil takes from them. None if it has more than a probe would."""
    shape: list[Hashable] = []
    texts = []
    for message in branch.messages:
        if not (message.tool_calls or message.extra or message.reasoning or message.structured):
            shape.append(message.role)
            texts.append(message.content)
            continue
        if message.structured or message.parts or not probes.KEYS.issuperset(message.extra or ()):
            return None
        calls = message.tool_calls or ()
        shape.append((message.role, bool(message.content or not calls), bool(message.reasoning), len(calls)))
        if message.content or not calls:
            texts.append(message.content)
        if message.reasoning:
            texts.append(message.reasoning)
        for call in calls:
            function = call["function"]
            if type(function["arguments"]) is not dict:
                return None
            texts += (function["name"], spaced_json(function["arguments"]))
    return shape, texts


def has_keys(message: Any) -> bool:
    """Whether a message of its shape may have `extra` keys."""
    return bool(message.extra or message.tool_calls or message.reasoning)


def _blank(like: Branch) -> tuple[Branch, list[str]]:
    """A chat whose texts are numbered in the order in which a stencil takes them, and the JSON of its two tools."""
    blanks: Iterator[str] = (f"Qblank{number}q" for number in count())
    messages, waiting = [], list[str]()
    for at, one in enumerate(like.messages):
        content = next(blanks) if one.content or not one.tool_calls else ""
        reasoning = next(blanks) if one.reasoning else None
        extra = {"tool_call_id": waiting.pop(0)} if one.role == "tool" and waiting and has_keys(one) else None
        if one.tool_calls:
            waiting = [f"call{at:02}{number:03}" for number in range(len(one.tool_calls))]
        calls = [
            {"id": call, "type": "function", "function": {"name": next(blanks), "arguments": {next(blanks): 0}}}
            for call in waiting * bool(one.tool_calls)
        ]
        messages.append(replace(one, content=content, reasoning=reasoning, tool_calls=calls or None, extra=extra))
    tools = [{"type": "function", "function": probes.TOOLS[0]["function"] | {"name": name}} for name in ("Qa", "Qb")]
    return replace(like, messages=messages, tools=tools if like.tools else None), list(map(spaced_json, tools))


def cut(like: Branch, render: Render, stop: str) -> Stencil:
    """Raises Unsure for a shape that has none. `stop` is the marker that ends a turn."""
    (chat, tools), outcome = _blank(like), Outcome()
    drafts = render(chat, outcome)
    if outcome.dropped or not drafts or not _BY_THE_TEXT.isdisjoint(outcome.notes):
        raise Unsure
    numbers = {text: at for at, text in enumerate((shape_and_texts(chat) or ([], []))[1])}
    between = drafts[-1].text.partition(tools[0])[2].partition(tools[1])[0]
    blank = _BLANK
    if chat.tools:
        numbers[listed := between.join(tools)] = len(numbers)
        blank = re.compile(f"({re.escape(listed)}|{_BLANK.pattern[1:]}")
    given = len(numbers)

    def sheet(draft: Draft) -> Sheet:
        parts: list[str] = []
        counts, start = {}, 0
        for end in sorted({*(place for target in draft.targets for place in target[:2]), len(draft.text)}):
            parts += filter(None, blank.split(draft.text[start:end]))
            counts[end], start = len(parts), end
        picks = [numbers.setdefault(part, len(numbers)) for part in (*parts, "")]
        targets = [(counts[one[0]], counts[one[1]], at) for one, at in zip(draft.targets, draft.turns, strict=False)]
        return Sheet(itemgetter(*picks), targets, draft.turns)

    sheets, joint = list(map(sheet, drafts)), joint_of(drafts, stop)
    together = joint and (sheet(joint[0]), joint[1])
    return Stencil(list(numbers)[given:], sheets, together, outcome.notes, between)
