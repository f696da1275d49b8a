"""This file finds the empty think block that ends a template's generation prompt when thinking is off.

The server supplies that block, so the model never writes it. A model that is trained to write it stops thinking when
thinking is on. Templates have no common switch for thinking, so each variable that the template reads is tried in turn.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from jinja2 import nodes

from raysft.errors import Reject
from raysft.rendering.branch import Branch
from raysft.rendering.framing import EmptyThought
from raysft.rendering.jinja.probes import ANSWER, REASONED_ANSWER, USER, ProbeKind
from raysft.rendering.jinja.sandbox import SUPPLIED_VARIABLES, Jinja, parse_template

_USUAL_TAGS = ("<think>", "</think>")
_NAME_OF_A_LEVEL = re.compile("think|reason|effort|mode", re.IGNORECASE)


class _Template(Protocol):
    """This is the part of `Template` that is used here. That class imports this file, so it cannot be imported."""

    jinja: Jinja
    marker_pattern: re.Pattern[str]

    def probe(self, kinds: Sequence[ProbeKind], has_tools: bool = False, variables: dict | None = None) -> Branch: ...

    def render(self, branch: Branch, count: int | None = None, add_prompt: bool = False) -> str: ...


def learn_empty_thought(template: _Template, end_of_turn: str) -> EmptyThought | None:
    """Return the block, or None if no generation prompt closes the reasoning. The model must then close it itself."""
    opening, closing = _tags_around_reasoning(template)
    if closing == end_of_turn or closing not in template.jinja.source:
        return None
    for variables in _settings_to_try(template.jinja.source):
        probe = template.probe([USER, ANSWER], variables=variables)
        try:
            prompt = template.render(probe, len(probe.messages) - 1, add_prompt=True)
        except Reject:
            continue
        if prompt.rstrip().endswith(closing):
            return EmptyThought(opening, closing, space=prompt.rpartition(closing)[2])
    return None


def _tags_around_reasoning(template: _Template) -> tuple[str, str]:
    """Return what the template writes before a turn's reasoning, and what it writes after.

    A template that has no field for reasoning gets the usual tags, since it finds the reasoning in the text.
    """
    probe = template.probe([USER, REASONED_ANSWER])
    question, answer = probe.messages[-2:]
    try:
        text = template.render(probe)
    except Reject:
        return _USUAL_TAGS
    after_question = text.partition(question.content)[2]
    before_answer = after_question.rpartition(answer.content)[0]
    before_reasoning, _, after_reasoning = before_answer.partition(answer.reasoning or "")
    markers_before = list(template.marker_pattern.finditer(before_reasoning))
    closing = template.marker_pattern.search(after_reasoning)
    if not markers_before or not closing:
        return _USUAL_TAGS
    opening = before_reasoning[markers_before[-1].start() :].strip()
    return opening, closing[0]


def _settings_to_try(source: str) -> Iterator[dict[str, Any]]:
    """Yield no variables, and then each variable as a flag.

    A variable that may be a level, such as `reasoning_effort`, is also given each word that the template holds.
    """
    syntax = parse_template(source)
    strings = {node.value for node in syntax.tree.find_all(nodes.Const) if isinstance(node.value, str)}
    words = sorted(filter(str.isidentifier, strings))
    yield {}
    for name in sorted(syntax.variables - SUPPLIED_VARIABLES):
        yield {name: False}
        yield {name: True}
        if _NAME_OF_A_LEVEL.search(name):
            for word in words:
                yield {name: word}
