"""A chat template, with what has been learned of how it ends a turn."""

import datetime
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raysft.errors import Reject
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.dialect import learn_dialect
from raysft.rendering.jinja.probes import ANSWER, CALL, TWO_CALLS, probe
from raysft.rendering.jinja.sandbox import Jinja
from raysft.rendering.jinja.thinking import learn_empty_thought
from raysft.rendering.jinja.watch import Watch
from raysft.tokenizing.specials import Finder
from raysft.tokenizing.tokenizer import shared_length

_LOOKS_LIKE_A_MARKER = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]"


@dataclass(frozen=True)
class Ending:
    stop: str = ""
    """The end-of-turn token of a plain answer. Empty where the template has none."""
    trailer: str = ""
    """What the template writes after that token at the end of a chat. It is not trained."""
    borrowed: str = ""
    """For a template that closes no turn: the opening of the next message, which is what stops the model."""
    borrowed_after_call: str = ""


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any], today: datetime.date, tokens: Sequence[str]) -> None:
        self.jinja, self._given = Jinja(source, variables, today), (source, variables, today)
        self.dialect = learn_dialect(self.jinja)
        self._eos = str(variables.get("eos_token") or "")
        # The template may come from another model, so its markers need not be among this tokenizer's tokens.
        known = sorted({token for token in tokens if token in source} | {self._eos} - {""}, key=len, reverse=True)
        self.marker = re.compile("|".join([*map(re.escape, known), _LOOKS_LIKE_A_MARKER]))
        self.lead = next((lead for lead in ("", "s") if self._renders(f"{lead}u{ANSWER}", False)), None)
        """What a probe must open with. None where the template renders nothing without tools."""
        self._turn_opening = ""
        self.ending = self._learn_ending()
        self.markers = Finder([*self.marker.findall(source), self.ending.stop])
        """Those that it writes or looks for. They stay in a chat's shape."""
        self.empty_thought = learn_empty_thought(self, self.ending.stop)

    @cached_property
    def watched(self) -> Jinja:
        """The same, to be run on blanks."""
        return Jinja(*self._given, Watch)

    def render(self, branch: Branch, count: int | None = None, prompt: bool = False) -> str:
        """The text of the branch's first `count` messages."""
        views = self.dialect.views(branch.messages[:count], branch.images)
        return self.jinja.render(views, branch.tools, branch.variables, prompt)

    def sample_chat(self, shape: str, tools: bool = False, variables: dict | None = None) -> Branch:
        """A probe that this template takes."""
        return probe((self.lead or "") + shape, tools or self.lead is None, variables)

    def _renders(self, shape: str, tools: bool) -> bool:
        with suppress(Reject):
            return bool(self.render(probe(shape, tools)))
        return False

    def _between(self, chat: Branch, count: int, after: str, before: str | None = None) -> str:
        text = self.render(chat, count).rpartition(after)[2]
        return text.partition(before)[0] if before else text

    def _learn_ending(self) -> Ending:
        chat = self.sample_chat(f"u{ANSWER}u")
        question, answer, again = (message.content for message in chat.messages[-3:])
        last = self._between(chat, -1, answer)
        try:
            onward = self._between(chat, len(chat.messages), answer, again)
        except Reject:  # it takes a single exchange
            onward = last
        markers = list(self.marker.finditer(last))
        if markers:
            # The turn's closing is what stays when the chat goes on; if none of it stays, the first marker is it.
            kept = [found for found in markers if found.end() <= shared_length(last, onward)] or markers[:1]
            # A template may open the next turn unasked. Markers that also open this turn are no part of its closing.
            between = self._between(chat, -1, question, answer)
            opening = self.marker.findall(between)[1:]
            kept = [found for found in kept if found is kept[0] or found[0] not in opening]
            stop = next((found for found in kept if found[0] == self._eos), kept[-1])
            self._turn_opening = between.partition(stop[0])[2].lstrip()
            return Ending(stop[0], last[stop.end() :])
        borrowed = self._opening(last, onward)
        after_call = ""
        with suppress(Reject):
            chat = self.sample_chat(f"u{CALL}t", tools=True)
            closed = self._between(chat, -1, "argument")
            after_call = self._opening(closed, self._between(chat, len(chat.messages), "argument", "Probe"))
        stop_marker = self.marker.search(borrowed)
        return Ending(stop_marker[0], "", borrowed, after_call) if stop_marker else Ending()

    def _opening(self, last: str, onward: str) -> str:
        found = self.marker.search(onward, len(last)) if onward.startswith(last) else None
        return onward[len(last) : found.end()] if found else ""

    def unasked_prompt(self, text: str) -> str:
        """The generation prompt at the end of a rendering that did not ask for one. Tools may bring one on.

        It opens as a turn does, and goes on with nothing but markers, such as those of an empty thinking block.
        """
        _, stop, rest = text[-500:].rpartition(self.ending.stop or "\0")
        if not (stop and (rest := rest.lstrip())):
            return ""
        opening, first = self._turn_opening, self.marker.match(rest)
        if opening.startswith(rest.rstrip()):
            return rest
        words = self.marker.sub("", rest).strip()
        return rest if first and opening.startswith(first[0]) and self.marker.sub("", opening).startswith(words) else ""

    def history(self, branch: Branch, count: int) -> str:
        """The text of the branch's first `count` messages, with no generation prompt, even an unasked one."""
        text = self.render(branch, count)
        return text.removesuffix(self.unasked_prompt(text))

    def close(self, text: str, calls: bool) -> tuple[str, int]:
        """For a rendering that ends on an assistant turn: the sample's text, and where the turn's target ends."""
        ending = self.ending
        if ending.borrowed:
            text += ending.borrowed_after_call if calls else ending.borrowed
        if not ending.stop:
            return text, len(text)
        trailer = ending.trailer if text.endswith(ending.trailer) else ""
        end = len(text) - max(len(trailer), len(self.unasked_prompt(text)))
        while end and text[end - 1].isspace():
            end -= 1
        return text, end

    def stop_markers(self) -> list[str]:
        """The markers that end an answer and a turn of tool calls.

        That turn has two calls where the template takes them, since what ends a lone call may only part it from a next.
        """
        stops = [self.ending.stop]
        for calls in (TWO_CALLS, CALL):
            with suppress(Reject):
                text, end = self.close(self.render(self.sample_chat(f"u{calls}", tools=True)), calls=True)
                stops += [found[0] for found in self.marker.finditer(text) if found.end() == end]
                break
        return [stop for stop in dict.fromkeys(stops) if stop]
