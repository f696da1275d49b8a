"""This file learns what a template writes for each shape of round, and cuts that into runs. `layout` calls it.

A round is an assistant turn with the messages since the turn before it. The chat's *head*, which is its tools and its
opening system messages, is written with the first round. To learn a round, it is rendered with placeholders in a chat
of a few messages, and is cut out from between *stand-ins*, which are short made-up neighbours. That the rounds add up
to a whole sample is not taken on trust: `RoundRenderer.check_sample` compares a sample with the definition.

This package's `__init__.py` explains the definition, `Unsure`, and the words seam, watch and guard.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import count
from typing import Any, Literal, NamedTuple, cast

from raysft.errors import Reject
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.definition import RenderedTurn, define_turn, draft_turns
from raysft.rendering.jinja.guards import GuardKind, Guards, TextGuard
from raysft.rendering.jinja.probes import ANSWER, CALL, PROBE_TOOL, make_probe
from raysft.rendering.jinja.shapes import MessageShape, placeholder_message, placeholder_tools
from raysft.rendering.jinja.template import Template
from raysft.rendering.jinja.watch import FIRST_PLACEHOLDER, PLACEHOLDER, Watch
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import Unsure
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.types import Message

RoundForm = Literal["turn", "current", "past"]
"""A template may write one round in three forms. Many keep its reasoning only until the user speaks again.

- "turn": it is the last round of a sample, and its turn is trained.
- "current": it is history, and the user has not spoken since.
- "past": it is history, and the user has spoken since.
"""

_STAND_IN = "Qstandin"
_HEAD_TEXT = f"{_STAND_IN}Head"
_TEXT_BEFORE = f"{_STAND_IN}Before"
_TEXT_AFTER = f"{_STAND_IN}After"
_STAND_IN_TOOLS = [
    {"type": "function", "function": PROBE_TOOL["function"] | {"name": _HEAD_TEXT, "description": _HEAD_TEXT}}
]
_STAND_IN_SYSTEM_PROMPT = Message("system", _HEAD_TEXT, parent=-1)
_QUESTION_BEFORE = Message("user", f"{_STAND_IN}Ask", parent=-1)
_QUESTION_AFTER = Message("user", _TEXT_AFTER, parent=-1)
_ANSWER_AFTER = Message("assistant", _TEXT_AFTER, parent=-1)

_FORBIDDEN_IN_RUNS = (_STAND_IN, "\\U000f", "\\ufdd")
"""These show that a stand-in got into a round, or that Python's `repr` spelled out a placeholder or an escape."""


class TextRun(NamedTuple):
    """A run is the text from one seam to the next. It is made of literals, with one of the chat's texts between two."""

    literals: tuple[str, ...]
    texts: tuple[int, ...]
    """The number of each text."""

    @classmethod
    def parse(cls, text: str) -> "TextRun":
        """Return the run of a text with placeholders."""
        parts = PLACEHOLDER.split(text)
        return cls(tuple(parts[::2]), tuple(ord(placeholder) - FIRST_PLACEHOLDER for placeholder in parts[1::2]))

    def with_placeholders(self) -> str:
        parts = [self.literals[0]]
        for number, literal in zip(self.texts, self.literals[1:], strict=True):
            parts += [chr(FIRST_PLACEHOLDER + number), literal]
        return "".join(parts)


class RenderedRound(NamedTuple):
    """This is a round in one form. Its last run ends with the token that ends its turn.

    Only the form "turn" has a target, a trailer and notes.
    """

    runs: tuple[TextRun, ...]
    guards: Guards
    target_run: int = 0
    """The index of the run in which the target starts."""
    target_offset: int = 0
    """Where the target starts in that run, with each text counted as one character."""
    trailer: tuple[TextRun, ...] = ()
    """The one run that the template writes after the turn at the end of a chat, if it writes any."""
    notes: tuple[str, ...] = ()


class HeadShape(NamedTuple):
    """These are the shapes of a chat's tools and of its opening system messages."""

    tools: tuple[str, ...]
    messages: tuple[MessageShape, ...]


class HeadOutline(NamedTuple):
    """This is all that a later round usually needs to know of the head, so many chats can share that round."""

    has_tools: bool
    message_count: int


class RoundRenderer:
    """This renders rounds with one template and one set of variables, and caches them. Any method may raise Unsure."""

    def __init__(self, template: Template, variables: Any, tokenizer: HuggingFaceTokenizer) -> None:
        self.seam = template.ending.stop
        self._template = template.watched
        self._watch = cast(Watch, self._template.jinja.sandbox)
        self._variables = variables
        self._tokenizer = tokenizer
        # A marker stays in a shape, so no text contains one, and these guards are always met.
        self._needless_guards = {TextGuard(GuardKind.CONTAINS, marker) for marker in template.markers.strings}
        self._cached_round = lru_cache(maxsize=20_000)(self._learn_round)
        self._closing_marker_count = cache(self._count_closing_markers)
        self._opening_marker_count = cache(self._count_opening_markers)

    def render_round(
        self,
        head: HeadShape | HeadOutline,
        previous_turn: MessageShape | None,
        shapes: tuple[MessageShape, ...],
        form: RoundForm,
    ) -> RenderedRound:
        """Render the round of these shapes after `previous_turn`. With no previous turn, the head is rendered too.

        The texts are numbered from 0: those of a HeadShape, then those of the previous turn, and then the round's.
        """
        if not self._tokenizer.ends_with_seam(self.seam):  # The template may end a turn with no token, for example.
            raise Unsure
        rendered = self._cached_round(head, previous_turn, shapes, form)
        if rendered is None:
            raise Unsure
        return rendered

    def check_sample(
        self, head: HeadShape, shapes: Sequence[MessageShape], numbers: Iterator[int], text: str, target: range
    ) -> Guards:
        """Raise Unsure unless the definition gives this text and this target for the last of these messages.

        `numbers` yields the number of each placeholder in the head and the shapes. Return the guards of that result.
        """
        self._watch.guards = set()
        tools = placeholder_tools(head.tools, numbers)
        messages = [placeholder_message(shape, numbers) for shape in (*head.messages, *shapes)]
        try:
            turn = self._define_guarded_turn(self._template, self._chat(tools, messages), len(messages) - 1)
        except Reject:
            raise Unsure from None
        if turn.text != text or turn.targets != [(target.start, target.stop)]:
            raise Unsure
        return self._collected_guards()

    def _chat(self, tools: list | None, messages: list[Message]) -> Branch:
        """Return a branch of these messages in which only the last is trained."""
        weights = [0.0] * len(messages)
        weights[-1] = 1.0
        return Branch(messages, weights, numbers=range(len(messages)), tools=tools, variables=self._variables)

    def _collected_guards(self) -> Guards:
        return frozenset(self._watch.guards - self._needless_guards)

    def _define_guarded_turn(self, template: Template, chat: Branch, position: int) -> RenderedTurn:
        """Run the definition, and add the guards for what it looks at in a text itself, which the watch cannot see."""
        turn = define_turn(template, chat, position)
        if turn.departs_from_prompt and turn.targets:
            # A real answer that starts like the rest of the generation prompt would depart from it later.
            target_start, _ = turn.targets[0]
            rest_of_prompt = template.render(chat, position, add_prompt=True)[target_start:].lstrip()
            if rest_of_prompt:
                self._watch.guards.add(TextGuard(GuardKind.STARTS_WITH, rest_of_prompt[0]))
        if template.empty_thought:
            # A word of the block's opening, such as the name of a channel, could hide in a placeholder.
            for word in template.marker_pattern.split(template.empty_thought.opening):
                if word.strip():
                    self._watch.guards.add(TextGuard(GuardKind.EQUALS, word.strip()))
        return turn

    def _learn_round(
        self,
        head: HeadShape | HeadOutline,
        previous_turn: MessageShape | None,
        shapes: tuple[MessageShape, ...],
        form: RoundForm,
    ) -> RenderedRound | None:
        """Do the work of `render_round`. Return None in place of raising Unsure, so that a failure is cached too."""
        self._watch.guards = set()
        numbers = count()
        if isinstance(head, HeadShape):
            tools = placeholder_tools(head.tools, numbers)
            messages = [placeholder_message(shape, numbers) for shape in head.messages]
        else:
            tools = _STAND_IN_TOOLS if head.has_tools else None
            messages = [_STAND_IN_SYSTEM_PROMPT] * head.message_count
        stand_in = None
        if previous_turn:
            stand_in = _stand_in_for(placeholder_message(previous_turn, numbers))
            messages += [_QUESTION_BEFORE, stand_in]
        messages += [placeholder_message(shape, numbers) for shape in shapes]
        chat = self._chat(tools, messages)
        try:
            if form == "turn":
                return self._cut_out_turn(chat, stand_in)
            return self._cut_out_history(chat, stand_in, form)
        except (Reject, Unsure):
            return None

    def _cut_out_turn(self, chat: Branch, stand_in: Message | None) -> RenderedRound:
        """Return the chat's last round as the definition writes it when its turn is trained."""
        outcome = Outcome()
        drafts = draft_turns(self._template, chat, outcome, self._define_guarded_turn)
        if not drafts or len(drafts[0].targets) > 1:
            raise Unsure
        text = drafts[0].text
        [(target_start, target_end, _)] = drafts[0].targets
        start = self._end_of_stand_in(stand_in, text) if stand_in else 0
        if not start <= target_start < target_end:
            raise Unsure
        runs = self._split_into_runs(text[start:target_end], opens_chat=stand_in is None)
        *runs_before_target, text_before_target = text[start:target_start].split(self.seam)
        trailer = text[target_end:]
        return RenderedRound(
            runs,
            self._collected_guards(),
            target_run=len(runs_before_target),
            target_offset=len(text_before_target),
            trailer=(TextRun.parse(trailer),) if trailer else (),
            notes=tuple(outcome.notes),
        )

    def _cut_out_history(self, chat: Branch, stand_in: Message | None, form: RoundForm) -> RenderedRound:
        """Return the chat's last round as the template writes it once other messages follow."""
        text = self._render_as_history(chat, form)
        start = self._end_of_stand_in(stand_in, text) if stand_in else 0
        end = self._end_of_round(text, start, chat.messages[-1], form)
        runs = self._split_into_runs(text[start:end], opens_chat=stand_in is None)
        return RenderedRound(runs, self._collected_guards())

    def _render_as_history(self, chat: Branch, form: RoundForm) -> str:
        messages = chat.messages + _stand_ins_after(chat.messages[-1], form)
        return self._template.render(replace(chat, messages=messages), add_prompt=True)

    def _split_into_runs(self, text: str, opens_chat: bool) -> tuple[TextRun, ...]:
        """Split a round's text after each seam. Raise Unsure unless its runs have the same tokens wherever they are."""
        if any(forbidden in text for forbidden in _FORBIDDEN_IN_RUNS) or not self._tokenizer.ends_with_seam(text):
            raise Unsure
        # In a layout, even the run that opens a chat may be tokenized after a seam.
        if opens_chat and not self._tokenizer.is_alike_after(self.seam, PLACEHOLDER.sub("a", text[:40])):
            raise Unsure
        *closed_parts, rest = text.split(self.seam)
        runs = [TextRun.parse(part + self.seam) for part in closed_parts]
        if rest:  # The round ends with another token than the seam, as a turn of tool calls may.
            runs.append(TextRun.parse(rest))
        return tuple(runs)

    def _end_of_stand_in(self, stand_in: Message, text: str) -> int:
        """Return where the stand-in for the previous turn ends, which is after the markers that close it."""
        text_start = text.rfind(_TEXT_BEFORE)
        if text_start < 0:
            raise Unsure
        marker_ends = [marker.end() for marker in self._template.marker_pattern.finditer(text, text_start)]
        closing_count = self._closing_marker_count(bool(stand_in.tool_calls))
        if not 0 < closing_count <= len(marker_ends):
            raise Unsure
        return marker_ends[closing_count - 1]

    def _end_of_round(self, text: str, start: int, turn: Message, form: RoundForm) -> int:
        """Return where a round of history ends, which is at the last marker before those that open the next message."""
        next_text_start = text.find(_TEXT_AFTER, start)
        if next_text_start < 0:
            raise Unsure
        marker_ends = [marker.end() for marker in self._template.marker_pattern.finditer(text, start, next_text_start)]
        opening_count = self._opening_marker_count(bool(turn.tool_calls), form)
        if len(marker_ends) <= opening_count:
            raise Unsure
        return marker_ends[-1 - opening_count]

    def _count_closing_markers(self, has_calls: bool) -> int:
        """Count the markers from the last text of a stand-in turn to the end of that turn."""
        chat = self._chat_of_stand_ins(has_calls)
        turn = define_turn(self._template, chat, len(chat.messages) - 1)
        closing = turn.added_text.rpartition(_TEXT_BEFORE)[2]
        return len(self._template.marker_pattern.findall(closing))

    def _count_opening_markers(self, has_calls: bool, form: RoundForm) -> int:
        """Count the markers from the end of a turn to the first text of the message after it."""
        chat = self._chat_of_stand_ins(has_calls)
        text = self._render_as_history(chat, form)
        turn_end = self._end_of_stand_in(chat.messages[-1], text)
        opening = text[turn_end:].partition(_TEXT_AFTER)[0]
        return len(self._template.marker_pattern.findall(opening))

    def _chat_of_stand_ins(self, has_calls: bool) -> Branch:
        """Return the shortest chat that the template takes and that ends with a stand-in turn."""
        [turn] = make_probe([CALL if has_calls else ANSWER]).messages
        messages = [_QUESTION_BEFORE, _stand_in_for(turn)]
        if self._template.needs_system_prompt:
            messages.insert(0, _STAND_IN_SYSTEM_PROMPT)
        if has_calls or self._template.needs_tools:
            return self._chat(_STAND_IN_TOOLS, messages)
        return self._chat(None, messages)


def _stand_in_for(turn: Message) -> Message:
    """Return a short turn with the same calls, since a template may look up the call that a result answers."""
    if not turn.tool_calls:
        return Message("assistant", _TEXT_BEFORE, parent=-1)
    calls = [call | {"function": call["function"] | {"arguments": {"query": _TEXT_BEFORE}}} for call in turn.tool_calls]
    return Message("assistant", "", parent=-1, tool_calls=calls)


def _stand_ins_after(turn: Message, form: RoundForm) -> list[Message]:
    """Return the fewest messages that must follow a turn for its round to have this form of history."""
    if not turn.tool_calls:
        if form == "past":
            return [_QUESTION_AFTER]
        return [Message("tool", _TEXT_AFTER, parent=-1)]
    results = []
    for call in turn.tool_calls:
        extra = {"tool_call_id": call.get("id", "none"), "name": call["function"]["name"]}
        results.append(Message("tool", _TEXT_AFTER, parent=-1, extra=extra))
    if form == "past":
        return [*results, _ANSWER_AFTER, _QUESTION_AFTER]
    return results
