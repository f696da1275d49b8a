"""The empty think block that a template's generation prompt ends with when thinking is off.

The server supplies that block, so the model never writes it. A model that is trained to write it stops thinking when
thinking is on. It is found by trial: each variable that the template reads is switched in turn.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

from jinja2 import nodes

from raysft.errors import Reject
from raysft.rendering.branch import Branch
from raysft.rendering.framing import EmptyThought
from raysft.rendering.jinja.probes import ANSWER, REASONED_ANSWER
from raysft.rendering.jinja.sandbox import Jinja, syntax_of

_USUAL_TAGS = ("<think>", "</think>")
_NO_SWITCHES = frozenset(["messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"])
_NAMES_A_LEVEL = re.compile("think|reason|effort|mode", re.IGNORECASE)


class Probed(Protocol):
    """What the trials need of a template."""

    jinja: Jinja
    marker: re.Pattern[str]

    def sample_chat(self, shape: str, tools: bool = False, variables: dict | None = None) -> Branch: ...

    def render(self, branch: Branch, count: int | None = None, prompt: bool = False) -> str: ...


def learn_empty_thought(template: Probed, end_of_turn: str) -> EmptyThought | None:
    """None where no generation prompt closes the reasoning, since the model then has to close it by itself."""
    opening, closing = _tags_around_reasoning(template)
    if closing == end_of_turn or closing not in template.jinja.source:
        return None
    for variables in _settings(template.jinja.source):
        chat = template.sample_chat(f"u{ANSWER}", variables=variables)
        with suppress(Reject):
            prompt = template.render(chat, len(chat.messages) - 1, prompt=True)
            if prompt.rstrip().endswith(closing):
                return EmptyThought(opening, closing, prompt.rpartition(closing)[2])
    return None


def _tags_around_reasoning(template: Probed) -> tuple[str, str]:
    """What it writes before and after a turn's reasoning. One that has no field for that finds it in the text."""
    chat = template.sample_chat(f"u{REASONED_ANSWER}")
    request = chat.messages[-2]
    answer = chat.messages[-1]
    try:
        turn = template.render(chat).partition(request.content)[2].rpartition(answer.content)[0]
    except Reject:
        return _USUAL_TAGS
    before, _, after = turn.partition(answer.reasoning or "")
    openings = list(template.marker.finditer(before))
    closing = template.marker.search(after)
    if not openings or not closing:
        return _USUAL_TAGS
    return before[openings[-1].start() :].strip(), closing[0]


def _settings(source: str) -> Iterator[dict[str, Any]]:
    """No variable, and then each one as a flag. One that may be a level is also given each word of the template."""
    syntax, variables = syntax_of(source)
    constants = {node.value for node in syntax.find_all(nodes.Const) if isinstance(node.value, str)}
    words = sorted(filter(str.isidentifier, constants))
    yield {}
    for name in sorted(variables - _NO_SWITCHES):
        yield {name: False}
        yield {name: True}
        if _NAMES_A_LEVEL.search(name):
            yield from ({name: word} for word in words)
