"""Stencils: what a template writes around the texts of a short chat, so that filling them in needs no Jinja.

A stencil is cut from the slow way's drafts of a chat of the same shape, whose texts are numbered blanks. It is kept
only if it also gives the slow way's drafts on awkward texts, and is never used on a text that the template looks for.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import count, product
from typing import Any

from raysft.errors import Reject
from raysft.rendering.jinja.adapting import TAGS
from raysft.rendering.jinja.cutting import Render, Stencil, cut, has_keys, shape_and_texts
from raysft.rendering.jinja.literals import Literals
from raysft.rendering.renderer import Branch, Outcome, Unsure
from raysft.tokenizing.specials import Finder
from raysft.tokenizing.tokenizer import Draft

Edges = tuple[bool, bool]
"""Something that holds for the context's texts, and for the assistant's."""

MOST_MESSAGES = 13
_MOST_STENCILS, _LONGEST_PROBE = 20_000, 100_000
_AWKWARD = ["MiXed case", "'a' \"b\" \\n \\", "é中😀", "<b> & %s {0} {{x}}", "a\nb\n\n\nc\r\n\td  e", "1.50, [x]: #_*"]


class Stencils:
    def __init__(self, literals: Literals, triggers: Finder, stop: str) -> None:
        self.sought, self._stop = Finder([*triggers.strings, *literals.searched_by_name, *TAGS]), stop
        self._compared = literals.compared | {""}
        self._longest = max(map(len, self._compared))
        parts = [part for part in (*_AWKWARD, *sorted(literals.strings)) if not self.sought.find(part)]
        awkward = "".join(f"{part}\u00b7" for part in parts if len(part) < 200).replace("\0", "")
        self._awkward = awkward * (1 + min(literals.largest, _LONGEST_PROBE) // len(awkward))
        self._usable = literals.largest < _LONGEST_PROBE
        self._known: dict[Hashable, Stencil | None] = {}

    def drafts(self, branch: Branch, outcome: Outcome, render: Render, purpose: Hashable = None) -> list[Draft] | None:
        """What `render` would give, or None where no stencil is shown to. `purpose` tells one `render` from another."""
        if not (found := self.match(branch, render, purpose, self.sought)):
            return None
        outcome.notes += found[0].notes
        return found[0].drafts(branch, found[1])

    def match(
        self, branch: Branch, render: Render, purpose: Hashable, sought: Finder
    ) -> tuple[Stencil, list[str]] | None:
        """The branch's stencil, and the texts to fill it with. None if one of those holds anything that is `sought`."""
        if len(branch.messages) > MOST_MESSAGES or branch.escaped or not (found := shape_and_texts(branch)):
            return None
        shape, texts = found
        stripped, edges = list(map(str.strip, texts)), None
        if min(map(len, stripped)) <= self._longest and not self._compared.isdisjoint(stripped):
            return None
        if stripped != texts:
            edged = {own for own, text, bare in zip(_owners(branch), texts, stripped, strict=True) if text != bare}
            edges = (False in edged, True in edged, None in edged)
        variables = branch.variables and tuple(branch.variables.items())
        if variables and not all(type(value) is bool for _, value in variables):
            return None
        key = (purpose, bool(branch.tools), variables or None, edges, *shape, *map(bool, branch.weights))
        try:
            stencil = self._known[key]
        except KeyError:
            if len(self._known) > _MOST_STENCILS:
                self._known.clear()
            stencil = self._known[key] = self._learn(branch, render, edges)
        if stencil is None or (stencil.notes and "prompt_not_prefix" in stencil.notes and not _open_plainly(branch)):
            return None
        if sought.is_in(stencil.complete(branch, texts)) or (branch.tools and self._names_a_tool(branch.tools)):
            return None
        return stencil, texts

    def _names_a_tool(self, tools: list[dict[str, Any]]) -> bool:
        return any(tool["type"] != "function" or tool["function"]["name"] in self._compared for tool in tools)

    def _learn(self, like: Branch, render: Render, edges: tuple[bool, ...] | None) -> Stencil | None:
        if not self._usable or (edges and edges[2]):
            return None
        numbers, long = count(), self._awkward
        nested = {"b": [1.5, None, True, {"c": long}], "a": "é"}
        described = {"description": long, "parameters": {"type": "object", "properties": {"é": {"enum": [1, "a"]}}}}
        awkward = _filled(like, lambda _: f"Q{next(numbers)}{long}q", nested, [described, {}, described], None)
        alike = _filled(like, lambda _: "Zq", {}, [{}], "otherid00")
        try:
            stencil = cut(like, render, self._stop)
            if not (_agrees(stencil, awkward, render) and _agrees(stencil, alike, render)):
                return None
            return self._for_edges(stencil, like, render, (edges[0], edges[1])) if edges else stencil
        except (Reject, Unsure):
            return None

    def _for_edges(self, stencil: Stencil, like: Branch, render: Render, edges: Edges) -> Stencil | None:
        """The stencil that keeps or strips the white space around texts as the template does, if either is right."""
        owners = _owners(like)
        spaces = ("\n\n", " \t\u3000\r\n ")
        chats = [
            _filled(like, lambda own, space=space: f"{space}Zq{space}" if edges[own] else "Zq", {}, [{}], None)  # type: ignore[misc]
            for space in spaces
        ]
        for strips in product((False, True), repeat=2):
            tried = replace(stencil, stripped=[at for at, own in enumerate(owners) if own is not None and strips[own]])
            if all(_agrees(tried, chat, render) for chat in chats):
                return tried
        return None


def _owners(branch: Branch) -> list[bool | None]:
    """For each text, whether it is the assistant's. None for a part of a call."""
    owners: list[bool | None] = []
    for one in branch.messages:
        owners += [one.role == "assistant"] * (bool(one.content or not one.tool_calls) + bool(one.reasoning))
        owners += [None, None] * len(one.tool_calls or ())
    return owners


def _open_plainly(branch: Branch) -> bool:
    """Where a turn parts from its generation prompt may depend on its first character, if that is a sign."""
    texts = [
        text for one in branch.messages if one.role == "assistant" for text in (one.content, one.reasoning) if text
    ]
    return all(text[0].isalnum() and not text[0].islower() for text in texts)


def _filled(
    like: Branch, text: Callable[[bool], str], arguments: Any, tools: list[dict[str, Any]], call_id: str | None
) -> Branch:
    """A chat of the same shape, with other texts. Its calls and results all have `call_id`, or no keys at all."""
    messages, ids = [], {"id": call_id} if call_id else {}
    for one in like.messages:
        own = one.role == "assistant"
        content = text(own) if one.content or not one.tool_calls else ""
        reasoning = text(own) if one.reasoning else None
        calls = [
            {**ids, "type": "function", "function": {"name": f"Zq_{at}.f", "arguments": arguments}}
            for at in range(len(one.tool_calls or ()))
        ]
        extra = {"name": "Qname", "tool_call_id": call_id} if call_id and has_keys(one) else None
        messages.append(replace(one, content=content, reasoning=reasoning, tool_calls=calls or None, extra=extra))
    listed = [{"type": "function", "function": {"name": f"Zq_{at}.f", **tool}} for at, tool in enumerate(tools)]
    return replace(like, messages=messages, tools=listed if like.tools else None)


def _agrees(stencil: Stencil, chat: Branch, render: Render) -> bool:
    found, outcome = shape_and_texts(chat), Outcome()
    assert found
    drafts = stencil.drafts(chat, stencil.complete(chat, found[1]))
    return render(chat, outcome) == drafts and outcome == Outcome(notes=stencil.notes)
