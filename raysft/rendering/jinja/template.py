"""A `Template` is a compiled chat template, with what probes have shown of how it opens and ends an assistant turn.

Both the definition and the fast path render through it. An *unasked prompt* is a generation prompt that a template
writes although `add_generation_prompt` is off. Some always do that, and some do it when the chat has tools.
"""

import datetime
import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raysft.errors import Reject
from raysft.rendering.branch import Branch
from raysft.rendering.framing import Framing
from raysft.rendering.jinja.dialect import learn_dialect
from raysft.rendering.jinja.probes import ANSWER, CALL, RESULT, SYSTEM, TWO_CALLS, USER, ProbeKind, make_probe
from raysft.rendering.jinja.sandbox import Jinja
from raysft.rendering.jinja.thinking import learn_empty_thought
from raysft.rendering.jinja.watch import Watch
from raysft.tokenizing.specials import Finder
from raysft.tokenizing.tokenizer import common_prefix_length

_LOOKS_LIKE_A_MARKER = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]"
_MAX_PROMPT_CHARACTERS = 500


@dataclass(frozen=True)
class TurnEnding:
    """This says how a template ends an assistant turn."""

    stop: str = ""
    """The end-of-turn token of a plain answer. It is empty if the template has none."""
    trailer: str = ""
    """What the template writes after that token at the end of a chat. It is not trained."""
    turn_opening: str = ""
    """What the template writes between the user's end-of-turn token and an answer."""
    borrowed: str = ""
    """If the template closes no turn, the opening of the next message stops the model. The turn borrows that text."""
    borrowed_after_call: str = ""
    """What a turn of tool calls borrows, which is the opening of a result."""


class Template:
    def __init__(
        self, source: str, variables: Mapping[str, Any], today: datetime.date, added_tokens: Sequence[str]
    ) -> None:
        self._variables = variables
        self._today = today
        self._eos = str(variables.get("eos_token") or "")
        self.jinja = Jinja(source, variables, today)
        self.dialect = learn_dialect(self.jinja)
        self.marker_pattern = _marker_pattern(source, added_tokens, self._eos)

        # Some templates render no chat that lacks a system prompt, and some render none that lacks tools.
        takes_bare_chat = self._renders([USER, ANSWER])
        self.needs_system_prompt = not takes_bare_chat and self._renders([SYSTEM, USER, ANSWER])
        self.needs_tools = not takes_bare_chat and not self.needs_system_prompt

        self.ending = self._learn_ending()
        self.markers = Finder([*self.marker_pattern.findall(source), self.ending.stop])
        """The markers that the template writes or looks for. They stay in a chat's shape."""
        self.empty_thought = learn_empty_thought(self, self.ending.stop)

    @cached_property
    def watched(self) -> "Template":
        """Return a copy of this template that runs under the watch, and so can be given placeholders."""
        watched = copy(self)
        watched.jinja = Jinja(self.jinja.source, self._variables, self._today, Watch)
        return watched

    def probe(self, kinds: Sequence[ProbeKind], has_tools: bool = False, variables: dict | None = None) -> Branch:
        """Return a probe of these kinds, with a system prompt or tools added if the template needs them."""
        if self.needs_system_prompt:
            kinds = [SYSTEM, *kinds]
        return make_probe(kinds, has_tools or self.needs_tools, variables)

    def render(self, branch: Branch, count: int | None = None, add_prompt: bool = False) -> str:
        """Return the text of the branch's first `count` messages, or of all of them."""
        views = self.dialect.views(branch.messages[:count], branch.images)
        return self.jinja.render(views, branch.tools, branch.variables, add_prompt)

    def render_history(self, branch: Branch, count: int) -> str:
        """Return the text of the branch's first `count` messages with no generation prompt, even an unasked one."""
        text = self.render(branch, count)
        return text.removesuffix(self.unasked_prompt(text))

    def unasked_prompt(self, text: str) -> str:
        """Return the unasked prompt at the end of a rendering, or "" if there is none.

        It opens as a turn does, and goes on with nothing but markers, such as those of an empty think block.
        """
        if not self.ending.stop:
            return ""
        _, stop, after_stop = text[-_MAX_PROMPT_CHARACTERS:].rpartition(self.ending.stop)
        prompt = after_stop.lstrip()
        if not stop or not prompt:
            return ""
        opening = self.ending.turn_opening
        if opening.startswith(prompt.rstrip()):
            return prompt
        first_marker = self.marker_pattern.match(prompt)
        if not first_marker or not opening.startswith(first_marker[0]):
            return ""
        prompt_words = self.marker_pattern.sub("", prompt).strip()
        opening_words = self.marker_pattern.sub("", opening)
        return prompt if opening_words.startswith(prompt_words) else ""

    def close_turn(self, text: str, has_calls: bool) -> tuple[str, int]:
        """Take a rendering that ends with an assistant turn. Return its sample's text, and where its target ends."""
        ending = self.ending
        if ending.borrowed:
            text += ending.borrowed_after_call if has_calls else ending.borrowed
        if not ending.stop:
            return text, len(text)
        untrained_length = len(self.unasked_prompt(text))
        if text.endswith(ending.trailer):
            untrained_length = max(untrained_length, len(ending.trailer))
        end = len(text) - untrained_length
        while end and text[end - 1].isspace():
            end -= 1
        return text, end

    def stop_markers(self) -> list[str]:
        """Return the markers that end an answer and a turn of tool calls."""
        stops = [self.ending.stop]
        # Two calls are tried first, since what ends a lone call may only be what parts it from a next one.
        for turn in (TWO_CALLS, CALL):
            try:
                rendering = self.render(self.probe([USER, turn], has_tools=True))
            except Reject:
                continue
            text, end = self.close_turn(rendering, has_calls=True)
            stops += [marker[0] for marker in self.marker_pattern.finditer(text) if marker.end() == end]
            break
        return [stop for stop in dict.fromkeys(stops) if stop]

    def framing(self) -> Framing | None:
        """Return what the template writes around a plain answer, or None unless markers both open it and end it."""
        probe = self.probe([USER, ANSWER, USER])
        question, answer, _ = (message.content for message in probe.messages[-3:])
        text = self.render(probe)
        before_answer = text.partition(question)[2].partition(answer)[0]
        prompt = self.render(probe, len(probe.messages) - 2, add_prompt=True).partition(question)[2]
        header = before_answer[: common_prefix_length(before_answer, prompt)]
        # What closes the user's turn is no part of the header, since a tool's result may stand there.
        header = header.removeprefix(self.ending.stop).lstrip()
        if not self.ending.stop or not self.marker_pattern.search(header):
            return None
        return Framing(header, self.ending.stop, self.marker_pattern.findall(text), self.empty_thought)

    def _renders(self, kinds: Sequence[ProbeKind]) -> bool:
        try:
            return bool(self.render(make_probe(kinds)))
        except Reject:
            return False

    def _learn_ending(self) -> TurnEnding:
        """Compare what follows an answer at the end of a chat with what follows it when the chat goes on."""
        probe = self.probe([USER, ANSWER, USER])
        question, answer, next_question = (message.content for message in probe.messages[-3:])
        up_to_answer = self.render(probe, len(probe.messages) - 1)
        at_end = _text_after(up_to_answer, answer)
        try:
            mid_chat = _text_between(self.render(probe), answer, next_question)
        except Reject:  # The template takes only a single exchange.
            mid_chat = at_end
        if not self.marker_pattern.search(at_end):
            return self._learn_borrowed_ending(at_end, mid_chat)

        before_answer = _text_between(up_to_answer, question, answer)
        stop = self._find_stop(at_end, mid_chat, before_answer)
        turn_opening = before_answer.partition(stop[0])[2].lstrip()
        return TurnEnding(stop=stop[0], trailer=at_end[stop.end() :], turn_opening=turn_opening)

    def _find_stop(self, at_end: str, mid_chat: str, before_answer: str) -> re.Match[str]:
        """Return the end-of-turn token among the markers that follow the last answer of a chat."""
        first, *others = self.marker_pattern.finditer(at_end)
        # The turn's closing is what stays when the chat goes on. If none of it stays, the first marker closes it.
        staying_length = common_prefix_length(at_end, mid_chat)
        # A template may open the next turn unasked. Markers that also open this turn are no part of its closing.
        opening_markers = self.marker_pattern.findall(before_answer)[1:]
        closing = [first]
        closing += [marker for marker in others if marker.end() <= staying_length and marker[0] not in opening_markers]
        for marker in closing:
            if marker[0] == self._eos:
                return marker
        return closing[-1]

    def _learn_borrowed_ending(self, at_end: str, mid_chat: str) -> TurnEnding:
        """Learn the ending of a template that writes no marker after the last answer of a chat."""
        borrowed = self._next_opening(at_end, mid_chat)
        stop = self.marker_pattern.search(borrowed)
        if not stop:
            return TurnEnding()
        return TurnEnding(stop=stop[0], borrowed=borrowed, borrowed_after_call=self._learn_result_opening())

    def _learn_result_opening(self) -> str:
        probe = self.probe([USER, CALL, RESULT], has_tools=True)
        # In a probe, a call's argument ends with "argument", and a result starts with "Probe".
        try:
            at_end = _text_after(self.render(probe, len(probe.messages) - 1), "argument")
            mid_chat = _text_between(self.render(probe), "argument", "Probe")
        except Reject:
            return ""
        return self._next_opening(at_end, mid_chat)

    def _next_opening(self, at_end: str, mid_chat: str) -> str:
        """Return what `mid_chat` adds to `at_end`, up to and including its first marker."""
        if not mid_chat.startswith(at_end):
            return ""
        marker = self.marker_pattern.search(mid_chat, len(at_end))
        if not marker:
            return ""
        return mid_chat[len(at_end) : marker.end()]


def _marker_pattern(source: str, added_tokens: Sequence[str], eos: str) -> re.Pattern[str]:
    """Return a pattern for the tokens that the template names, and for any text that looks like a marker.

    The template may come from another model, so its markers need not be among this tokenizer's tokens.
    """
    tokens = {token for token in added_tokens if token in source}
    if eos:
        tokens.add(eos)
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, longest_first), _LOOKS_LIKE_A_MARKER]))


def _text_after(text: str, after: str) -> str:
    return text.rpartition(after)[2]


def _text_between(text: str, after: str, before: str) -> str:
    return _text_after(text, after).partition(before)[0]
