"""A template's abilities are what it can write: calls, results, reasoning and unusual roles.

Each is found by rendering a probe, and is then cached. `adapting` uses them to rewrite a chat for its template.
"""

import re
from dataclasses import replace
from enum import Enum, auto
from functools import cache, cached_property, lru_cache

from raysft.errors import Reject
from raysft.reading.decode import from_json
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.probes import (
    ANSWER,
    CALL,
    PARAMETER_DESCRIPTION,
    RESULT,
    SYSTEM,
    TOOL_DESCRIPTION,
    USER,
    ProbeKind,
    make_probe,
)
from raysft.rendering.jinja.template import Template

_LOOKS_FOR_THINK_TAG = re.compile(
    r"""</think>[^'"]*['"]\s*(not\s+)?in\b"""  # as in `'</think>' in content`
    r"""|(split|partition|find|replace|with)\(['"][^'"]*</think>"""  # as in `content.split('</think>')`
)
_TAGGED_PROBE_CALL = re.compile(r'<tool_call>\s*\{"name": "probe')
_HARM_OF_DROPPED_ROLE = {"system": "system_dropped", "tool": "results_dropped"}


class Handling(Enum):
    """This is what a template does with a part of a chat."""

    WRITTEN = auto()
    DROPPED = auto()
    """The template renders the chat, and silently leaves that part out."""
    REFUSED = auto()
    """The template raises an error."""


class Abilities:
    def __init__(self, template: Template) -> None:
        self._template = template
        self.handling_of_calls = cache(self._handling_of_calls)
        self.handling_of_result = cache(self._handling_of_result)
        self.handling_of_role = cache(self._handling_of_role)
        self.writes_reasoning = cache(self._writes_reasoning)
        self.omission_harms = lru_cache(maxsize=20_000)(self._omission_harms)

    def _handling_of_calls(self, turn: ProbeKind, has_tools: bool) -> Handling:
        """Find out whether all the calls of such a turn are written once it is history."""
        results = [RESULT] * turn.call_count
        probe = self._template.probe([USER, turn, *results], has_tools)
        calls = [call for message in probe.messages for call in message.tool_calls or ()]
        names = [f"probe_call_{index}" for index in range(len(calls))]
        for call, name in zip(calls, names, strict=True):
            call["function"] = call["function"] | {"name": name}
        return self._handling(probe, names)

    def _handling_of_result(self, turn: ProbeKind, has_tools: bool) -> Handling:
        """Find out whether a tool's result is written after such a turn."""
        probe = self._template.probe([USER, turn, RESULT], has_tools)
        return self._handling(probe, [probe.messages[-1].content])

    def _handling_of_role(self, role: str) -> Handling:
        """Find out whether a message of this role is written in the middle of a chat."""
        probe = self._template.probe([USER, ANSWER, SYSTEM, USER])
        probe.messages[-2] = replace(probe.messages[-2], role=role)
        return self._handling(probe, [probe.messages[-2].content])

    def _writes_reasoning(self, turn: ProbeKind, has_tools: bool) -> bool:
        """Find out whether the reasoning of such a turn is written when the turn is the last."""
        probe = self._template.probe([USER, turn], has_tools)
        reasoning = probe.messages[-1].reasoning or ""
        return self._handling(probe, [reasoning], add_prompt=False) is Handling.WRITTEN

    @cached_property
    def writes_second_system_prompt(self) -> bool:
        probe = make_probe([SYSTEM, SYSTEM, USER], self._template.needs_tools)
        return self._handling(probe, [probe.messages[1].content]) is Handling.WRITTEN

    @cached_property
    def writes_string_arguments(self) -> bool:
        """Whether the template writes a call whose arguments are a string and no JSON object."""
        probe = self._template.probe([USER, CALL, RESULT], has_tools=True)
        [call] = probe.messages[-2].tool_calls or []
        arguments = "Probe broken"
        call["function"] = call["function"] | {"arguments": arguments}
        return self._handling(probe, [arguments]) is Handling.WRITTEN

    @cached_property
    def writes_tagged_calls(self) -> bool:
        """Whether the template writes a call as Hermes does, as JSON between `<tool_call>` tags."""
        text = self._try_render(self._template.probe([USER, CALL, RESULT], has_tools=True), add_prompt=True)
        return text is not None and _TAGGED_PROBE_CALL.search(text) is not None

    @cached_property
    def finds_reasoning_in_content(self) -> bool:
        """Whether the template itself looks for a think block in a message's text."""
        return _LOOKS_FOR_THINK_TAG.search(self._template.jinja.source) is not None

    def _omission_harms(self, kinds: tuple[ProbeKind, ...], has_tools: bool, variables: bytes) -> tuple[str, ...]:
        """Return a harm for each part that the template leaves out of such a chat. The variables are JSON."""
        probe = make_probe(kinds, has_tools, from_json(variables))
        text = self._try_render(probe, add_prompt=False)
        if text is None:
            return ()
        harms = []
        for role, harm in _HARM_OF_DROPPED_ROLE.items():
            contents = [message.content for message in probe.messages if message.role == role]
            # A template may hide old results on purpose, so it is a harm only if all are missing.
            if contents and not any(content in text for content in contents):
                harms.append(harm)
        if has_tools and PARAMETER_DESCRIPTION not in text and TOOL_DESCRIPTION not in text:
            harms.append("tools_dropped")
        return tuple(harms)

    def _handling(self, probe: Branch, expected_texts: list[str], add_prompt: bool = True) -> Handling:
        text = self._try_render(probe, add_prompt)
        if text is None:
            return Handling.REFUSED
        if all(expected in text for expected in expected_texts):
            return Handling.WRITTEN
        return Handling.DROPPED

    def _try_render(self, probe: Branch, add_prompt: bool) -> str | None:
        try:
            return self._template.render(probe, add_prompt=add_prompt)
        except Reject:
            return None
