"""Showing that a template lets a long chat be put together from its rounds.

To hold every turn of a long chat to the definition would take quadratic time. So trial chats are held to it in their
place: each kind of round among exchanges that have the chat's features, and those exchanges repeated up to the chat's
length. The trials follow from the chat's shape alone, and so does the verdict.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from raysft.rendering.branch import head_of
from raysft.rendering.jinja.layout import LONG_CHAT, Layout, Verdicts, round_spans
from raysft.rendering.jinja.probes import TOOL_NAME
from raysft.rendering.jinja.rounds import Guards, Rounds
from raysft.rendering.jinja.shapes import TEXT, Parted, Shape

_EVERY_FEATURE_UP_TO = 128
"""Messages. Longer trials are of plain exchanges alone."""


class TrialMessage(NamedTuple):
    shape: Shape
    is_trained: bool = False


Trial = tuple[TrialMessage, ...]

_ASK = TrialMessage(Shape("user"))
_ANSWER = TrialMessage(Shape("assistant"), True)
_EXCHANGE = (_ASK, _ANSWER)
# These have no blanks, so that a template which looks into calls and results takes them too.
_CALL = TrialMessage(Shape("assistant", "", calls=(("call00000", TOOL_NAME, '{"query": "Probe"}'),)))
_RESULT = TrialMessage(Shape("tool", "Probe", extra=(("name", TOOL_NAME), ("tool_call_id", "call00000"))))
_CALLING = (_ASK, _CALL, _RESULT, _ANSWER)


class Trials:
    """Those of one chat. `kinds` are its messages' shapes with no tool's text in them."""

    def __init__(
        self, rounds: Rounds, parted: Parted, kinds: Sequence[Shape], trained: Sequence[bool], verdicts: Verdicts
    ) -> None:
        self._rounds = rounds
        self._verdicts = verdicts
        self._shapes = parted.messages
        self._kinds = kinds
        self._trained = trained
        self._tools = parted.tools[:1]
        head = head_of([shape.role for shape in parted.messages])
        self._head = _trimmed(self._messages(range(head)))
        self._company = _exchanges_with_features(kinds[head:])

    def of_kinds(self) -> Guards:
        """Raises Unsure unless each kind of round is written alike, wherever it stands among the company."""
        first_of_kind: dict[Hashable, range] = {}
        for span in round_spans(self._shapes)[1:]:  # the first is held to the definition as it is
            key = (self._trained[span[-1]], *self._kinds[span.start - 1 : span.stop])
            first_of_kind.setdefault(key, span)
        company = tuple([message for exchange in self._company for message in exchange])
        guards: Guards = frozenset()
        for span in first_of_kind.values():
            guards |= self._of_round(span, company)
        return guards

    def _of_round(self, span: range, company: Trial) -> Guards:
        """The round follows the turn that it does in the chat. It is tried as a turn, and in both forms of history."""
        shapes = self._shapes
        trial = (*company, _ASK, TrialMessage(shapes[span.start - 1]), *self._messages(span))
        turns = [len(trial) - 1]
        end = span.stop
        while end < len(shapes) and shapes[end].role == "tool":
            end += 1
        if end > span.stop:
            trial += (*_trimmed(self._messages(range(span.stop, end))), _ANSWER)
            turns.append(len(trial) - 1)
        if span.stop < len(shapes):
            trial += (*(company or _EXCHANGE), *_EXCHANGE)
            turns.append(len(trial) - 1)
        return self._verdicts.of((self._tools, self._head, trial, *turns), self._try, trial, turns)

    def of_size(self, size: int) -> Guards:
        """Raises Unsure unless rounds are written in chats of over half this size as they are in short ones."""
        company = self._company if size <= _EVERY_FEATURE_UP_TO else []
        guards: Guards = frozenset()
        for exchange in [_EXCHANGE, *company]:
            guards |= self._verdicts.of((self._tools, self._head, size, exchange), self._try_repeated, exchange, size)
        return guards

    def _try_repeated(self, exchange: Trial, size: int) -> Guards:
        """Plain exchanges are tried at every length, until that grows costly. Calls are repeated within one."""
        trial = exchange * (size // len(exchange) + 1)
        if exchange == _CALLING:
            trial = (_ASK, *(_CALL, _RESULT) * (size // 2), _ANSWER)
        if exchange == _EXCHANGE:
            return self._try(trial, [*range(size // 2 + 1, min(size, LONG_CHAT), 2), len(trial) - 1])
        return self._try((*trial, *_EXCHANGE), [len(trial) - 1, len(trial) + 1])

    def _try(self, trial: Trial, turns: list[int]) -> Guards:
        """Hold the turns at these positions of the trial to the definition, where they are trained."""
        shapes, trained = zip(*self._head, *trial, strict=True)
        layout = Layout(self._rounds, self._tools, shapes, trained, self._verdicts)
        for turn in turns:
            if trial[turn].is_trained:
                layout.sketch(layout.whole, len(self._head) + turn)
        return frozenset(layout.guards)

    def _messages(self, positions: range) -> Trial:
        return tuple([TrialMessage(self._shapes[at], self._trained[at]) for at in positions])


def _exchanges_with_features(shapes: Sequence[Shape]) -> list[Trial]:
    """An exchange for each thing in these messages that a template may look for all over a chat."""
    distinct = set(shapes)
    exchanges: list[Trial] = []
    if any(shape.calls for shape in distinct):
        exchanges.append(_CALLING)
    if any(shape.reasoning for shape in distinct):
        exchanges.append((_ASK, TrialMessage(Shape("assistant", reasoning=TEXT), True)))
    if any("</think>" in shape.content for shape in distinct if shape.role == "assistant"):
        exchanges.append((_ASK, TrialMessage(Shape("assistant", f"<think>\n{TEXT}\n</think>\n\n{TEXT}"), True)))
    for role in sorted({shape.role for shape in distinct} - {"user", "assistant", "tool"}):
        exchanges.append((_ASK, _ANSWER, TrialMessage(Shape(role)), *_EXCHANGE))
    return exchanges


def _trimmed(messages: Trial) -> Trial:
    """Without the white space at the ends of their texts, so that many chats have the same."""
    return tuple([TrialMessage(shape._replace(content=shape.content.strip()), trains) for shape, trains in messages])
