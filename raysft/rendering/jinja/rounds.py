"""What a template writes around each shape of round, in each of its forms. It is learned once for the template.

A round is rendered with blanks for its texts, in a chat of a few messages, and is cut out between stand-ins for its
neighbours. That the pieces add up is not taken on trust: `check` holds a sample to the definition.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, lru_cache
from itertools import count
from typing import Any, Literal, NamedTuple

from raysft.errors import Reject
from raysft.rendering.branch import Branch
from raysft.rendering.jinja import probes
from raysft.rendering.jinja.definition import RenderedTurn, define_turn, draft_turns
from raysft.rendering.jinja.shapes import Shape, with_blanks
from raysft.rendering.jinja.template import Template
from raysft.rendering.jinja.watch import BLANK, FIRST_BLANK, Watch
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import Unsure
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.types import Message

Form = Literal["turn", "current", "past"]
"""How a round is written: as a sample's last, or as history, before or after a user has spoken again."""
Guards = frozenset[tuple[str, str]]

_HEAD, _BEFORE, _AFTER = "QstandinHead", "QstandinBefore", "QstandinAfter"
_TOOLS = [{"type": "function", "function": probes.TOOLS[0]["function"] | {"name": _HEAD, "description": _HEAD}}]
_ASK, _NEXT_ASK = Message("user", "QstandinAsk", -1), Message("user", _AFTER, -1)


class Run(NamedTuple):
    """What stands between two seams: literals, with a text between each two."""

    literals: tuple[str, ...]
    texts: tuple[int, ...]
    """The number of each text."""


class Piece(NamedTuple):
    """A round in one form. Its last run ends with the token that ends the round's turn."""

    runs: tuple[Run, ...]
    guards: Guards
    start: tuple[int, int] = (0, 0)
    """For the form `turn`: the run in which the target starts, and the place in it, with each text counted as 1."""
    trailer: tuple[Run, ...] = ()
    notes: tuple[str, ...] = ()


class Head(NamedTuple):
    """The shapes of a chat's tools and system messages."""

    tools: tuple[str, ...]
    messages: tuple[Shape, ...]


class Rounds:
    """Of one template, under one set of variables. Any method may raise Unsure."""

    def __init__(self, template: Template, variables: Any, tokenizer: HuggingFaceTokenizer) -> None:
        self._template, self._variables, self._tokenizer = copy(template), variables, tokenizer
        self._template.jinja = template.watched
        self._watch: Watch = template.watched.environment  # type: ignore[assignment]
        self.seam, self.markers = template.ending.stop, frozenset(template.markers.strings)
        self._learned = lru_cache(maxsize=20_000)(self._learn)
        self._closing, self._opening = cache(self._learn_closing), cache(self._learn_opening)

    def piece(
        self, head: Head | tuple[bool, int], before: Shape | None, shapes: tuple[Shape, ...], form: Form
    ) -> Piece:
        """The round that follows the turn `before`, or else the head. Its texts are numbered in that order.

        A head may be given as whether it has tools, and its length, for a round that does not write it.
        """
        if not self._tokenizer.ends_with_seam(self.seam):  # the template ends a turn with no token, say
            raise Unsure
        if (piece := self._learned(head, before, shapes, form)) is None:
            raise Unsure
        return piece

    def check(self, head: Head, shapes: Sequence[Shape], numbers: Iterator[int], text: str, target: range) -> Guards:
        """Raise unless the definition gives this text and target for the last of these messages."""
        self._watch.guards = set()
        chat = self._chat(*with_blanks(head.tools, [*head.messages, *shapes], numbers))
        try:
            turn = self._defined(self._template, chat, len(chat.messages) - 1)
        except Reject:
            raise Unsure from None
        if turn.text != text or turn.targets != [(target.start, target.stop)]:
            raise Unsure
        return self._guards()

    def _guards(self) -> Guards:
        """No blank stands for a text that holds a marker."""
        return frozenset(one for one in self._watch.guards if one[0] != "holds" or one[1] not in self.markers)

    def _chat(self, tools: Any, messages: list[Message]) -> Branch:
        return Branch(messages, [0.0] * len(messages), range(len(messages)), tools, self._variables)

    def _defined(self, template: Template, chat: Branch, at: int) -> RenderedTurn:
        turn = define_turn(template, chat, at)
        if turn.parted and turn.targets:  # where the prompt and the turn part depends on how the answer begins
            unused = template.render(chat, at, prompt=True)[turn.targets[0][0] :].lstrip()
            self._watch.guards.update(("opens", first) for first in unused[:1])
        if template.empty_thought:  # a word of the block's opening, such as a channel's name, would hide in a blank
            words = template.marker.split(template.empty_thought.opening)
            self._watch.guards.update(("is", word.strip()) for word in words if word.strip())
        return turn

    def _learn(self, head: Any, before: Shape | None, shapes: tuple[Shape, ...], form: Form) -> Piece | None:
        numbers, self._watch.guards = count(), set()
        if isinstance(head, Head):
            tools, messages = with_blanks(head.tools, head.messages, numbers)
        else:
            tools, messages = _TOOLS if head[0] else None, [Message("system", _HEAD, -1)] * head[1]
        stand_in = _stand_in(with_blanks((), [before], numbers)[1][0]) if before else None
        messages = [*messages, *([_ASK, stand_in] if stand_in else []), *with_blanks((), shapes, numbers)[1]]
        try:
            return self._cut(self._chat(tools, messages), stand_in, form)
        except (Reject, Unsure):
            return None

    def _cut(self, chat: Branch, before: Message | None, form: Form) -> Piece:
        turn = chat.messages[-1]
        if form != "turn":
            text = self._template.render(replace(chat, messages=chat.messages + _sequel(turn, form)), prompt=True)
            start = self._end_of(before, text) if before else 0
            runs = self._runs(text[start : self._before_sequel(text, start, turn, form)], before is None)
            return Piece(runs, self._guards())
        chat.weights[-1], outcome = 1.0, Outcome()
        drafts = draft_turns(self._template, chat, outcome, self._defined)
        if not drafts or len(drafts[0].targets) > 1:
            raise Unsure
        text, (first, last, _) = drafts[0].text, drafts[0].targets[0]
        start = self._end_of(before, text) if before else 0
        if not start <= first < last:
            raise Unsure
        *ahead, within = text[start:first].split(self.seam)
        runs, trailer = self._runs(text[start:last], before is None), (_run(text[last:]),) * (last < len(text))
        return Piece(runs, self._guards(), (len(ahead), len(within)), trailer, tuple(outcome.notes))

    def _runs(self, text: str, opens: bool) -> tuple[Run, ...]:
        """Each is tokenized by itself, so it must give the same tokens wherever it stands."""
        tokenizer = self._tokenizer
        is_odd = any(one in text for one in ("Qstandin", "\\U000f", "\\ufdd"))  # an escaped blank or disguise
        if is_odd or not tokenizer.ends_with_seam(text):
            raise Unsure
        if opens and not tokenizer.is_alike_after(self.seam, BLANK.sub("a", text[:40])):
            raise Unsure
        *closed, rest = text.split(self.seam)
        return tuple(map(_run, filter(None, [*(part + self.seam for part in closed), rest])))

    def _end_of(self, turn: Message, text: str) -> int:
        """Where this stand-in ends."""
        at = text.rfind(_BEFORE)
        ends = [found.end() for found in self._template.marker.finditer(text, at)]
        markers = self._closing(bool(turn.tool_calls))
        if at < 0 or not 0 < markers <= len(ends):
            raise Unsure
        return ends[markers - 1]

    def _before_sequel(self, text: str, start: int, turn: Message, form: Form) -> int:
        """The end of the last marker ahead of those that open the turn's sequel."""
        sequel, markers = text.find(_AFTER, start), self._opening(bool(turn.tool_calls), form)
        ends = [found.end() for found in self._template.marker.finditer(text, start, max(start, sequel))]
        if len(ends) <= markers:
            raise Unsure
        return ends[-1 - markers]

    def _probe(self, calls: bool) -> Branch:
        turn = probes.probe(probes.CALL if calls else probes.ANSWER).messages[0]
        lead = [Message("system", _HEAD, -1)] * len(self._template.lead or "")
        return self._chat(_TOOLS if calls or self._template.lead is None else None, [*lead, _ASK, _stand_in(turn)])

    def _learn_closing(self, calls: bool) -> int:
        """How many markers follow the last text of a stand-in."""
        chat = self._probe(calls)
        turn = define_turn(self._template, chat, len(chat.messages) - 1)
        return len(self._template.marker.findall(turn.added.rpartition(_BEFORE)[2]))

    def _learn_opening(self, calls: bool, form: Form) -> int:
        """How many markers lie between a turn and the first text of its sequel."""
        chat = self._probe(calls)
        turn = chat.messages[-1]
        text = self._template.render(replace(chat, messages=chat.messages + _sequel(turn, form)), prompt=True)
        return len(self._template.marker.findall(text[self._end_of(turn, text) :].partition(_AFTER)[0]))


def _run(text: str) -> Run:
    parts = BLANK.split(text)
    return Run(tuple(parts[::2]), tuple(ord(blank) - FIRST_BLANK for blank in parts[1::2]))


def _stand_in(turn: Message) -> Message:
    """A short turn with the same calls, since a template may look a result's call up."""
    if not turn.tool_calls:
        return Message("assistant", _BEFORE, -1)
    calls = [call | {"function": call["function"] | {"arguments": {"query": _BEFORE}}} for call in turn.tool_calls]
    return Message("assistant", "", -1, tool_calls=calls)


def _sequel(turn: Message, form: Form) -> list[Message]:
    """The fewest messages after which the turn's round has this form."""
    if form == "past" and not turn.tool_calls:
        return [_NEXT_ASK]
    named = [
        {"tool_call_id": call.get("id", "none"), "name": call["function"]["name"]} for call in turn.tool_calls or ()
    ]
    results = [Message("tool", _AFTER, -1, extra=extra or None) for extra in named or [{}]]
    return results if form == "current" else [*results, Message("assistant", _AFTER, -1), _NEXT_ASK]
