"""Showing that a template lets a long chat be put together from its rounds.

To hold every turn of a long chat to the definition would take quadratic time. So short trial chats are made of its
kinds of rounds, and those are held to it: each two kinds that are neighbours, each kind among every other, and each
kind repeated up to the chat's length. The trials follow from the chat's shape alone, and so does the verdict.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

from raysft.rendering.jinja.layout import Layout, Verdicts, round_spans
from raysft.rendering.jinja.rounds import Guards, Rounds
from raysft.rendering.jinja.shapes import Parted, Shape
from raysft.rendering.renderer import head_of

Value = TypeVar("Value")

_EVERY_TURN_UP_TO = 64
"""Messages. Up to so many, plain exchanges are tried at every length. Else a trial's last turns stand for it."""
_EVERY_KIND_UP_TO = 128
"""Messages. Longer trials are of plain exchanges alone."""


class TrialMessage(NamedTuple):
    shape: Shape
    is_trained: bool


Trial = tuple[TrialMessage, ...]

_ASK = TrialMessage(Shape("user"), False)
_ANSWER = TrialMessage(Shape("assistant"), True)
_EXCHANGE = (_ASK, _ANSWER)


class Specimen(NamedTuple):
    """Some rounds of the chat, with what makes whole exchanges of them."""

    lead: Trial
    """A request and the call, where they open with a result."""
    rounds: Trial
    tail: Trial
    """The results and an answer, where they end with a call."""
    goes_on: bool = True
    """False where they end the chat with a call, which nothing can follow."""

    def whole(self) -> Trial:
        return (*self.lead, *self.rounds, *self.tail)

    def repeated(self, size: int) -> Trial:
        """At least `size` messages. Calls that follow results are repeated within one exchange."""
        if self.lead and self.tail:
            return (*self.lead, *self.rounds * (1 + size // len(self.rounds)), *self.tail)
        return self.whole() * (1 + size // len(self.whole()))


_PLAIN = Specimen((), _EXCHANGE, ())


class Trials:
    """Those of one chat. `kinds` are its messages' shapes with no tool's text in them."""

    def __init__(
        self, rounds: Rounds, parted: Parted, kinds: Sequence[Shape], trained: Sequence[bool], verdicts: Verdicts
    ) -> None:
        self._rounds = rounds
        self._verdicts = verdicts
        self._shapes = parted.messages
        self._trained = trained
        self._tools = parted.tools[:1]
        self._head = self._messages(range(head_of([shape.role for shape in parted.messages])))
        spans = round_spans(parted.messages)
        keys = [(trained[span[-1]], *kinds[span.start : span.stop]) for span in spans]
        neighbours = [range(span.start, following.stop) for span, following in pairwise(spans)]
        self._neighbours = list(map(self._specimen, _firsts(list(pairwise(keys)), neighbours)))
        first_of_kind = _firsts(keys, spans)
        self._kinds = list(map(self._specimen, first_of_kind))
        # White space makes many kinds, so one of those that differ only in it keeps company for them all.
        rough_keys = [tuple(map(_rough_kind, kinds[span.start : span.stop])) for span in first_of_kind]
        self._companions = [_trimmed(specimen) for specimen in _firsts(rough_keys, self._kinds) if specimen.goes_on]

    def of_kinds(self) -> Guards:
        """Raises Unsure unless each kind of round is written alike, whichever of the others the chat has."""
        trials = [_among(specimen, ()) for specimen in self._neighbours]
        trials += [_among(specimen, other.whole()) for specimen in self._kinds for other in self._companions]
        guards: Guards = frozenset()
        for trial in trials:
            guards |= self._verdicts.of((self._tools, self._head, trial), self._try, trial, 0)
        return guards

    def of_size(self, size: int) -> Guards:
        """Raises Unsure unless rounds are written in chats of over half this size as they are in short ones."""
        guards: Guards = frozenset()
        companions = self._companions if size <= _EVERY_KIND_UP_TO else []
        for specimen in [_PLAIN, *companions]:
            guards |= self._verdicts.of((self._tools, self._head, specimen, size), self._try_repeated, specimen, size)
        return guards

    def _try_repeated(self, specimen: Specimen, size: int) -> Guards:
        repeated = specimen.repeated(size)
        if specimen == _PLAIN and size <= _EVERY_TURN_UP_TO:
            return self._try(repeated, size // 2)
        return self._try((*repeated, *_EXCHANGE), len(self._head) + len(repeated) - 1)

    def _try(self, trial: Trial, first: int) -> Guards:
        """Hold the trial's turns from position `first` on to the definition."""
        shapes, trained = zip(*self._head, *trial, strict=True)
        layout = Layout(self._rounds, self._tools, shapes, trained, self._verdicts)
        layout.sketches(layout.whole, first, len(shapes), [])
        return frozenset(layout.guards)

    def _messages(self, positions: range) -> Trial:
        return tuple([TrialMessage(self._shapes[at], self._trained[at]) for at in positions])

    def _specimen(self, span: range) -> Specimen:
        shapes = self._shapes
        lead: Trial = ()
        if shapes[span.start].role == "tool":
            lead = (_ASK, *self._messages(range(span.start - 1, span.start)))
        end = span.stop
        while end < len(shapes) and shapes[end].role == "tool":
            end += 1
        tail: Trial = ()
        if end > span.stop:
            tail = (*self._messages(range(span.stop, end)), _ANSWER)
        goes_on = span.stop < len(shapes) or not shapes[-1].calls
        return Specimen(lead, self._messages(span), tail, goes_on)


def _among(specimen: Specimen, company: Trial) -> Trial:
    if not specimen.goes_on:
        return (*company, *specimen.whole())
    return (*company, *specimen.whole(), *company, *_EXCHANGE)


def _firsts(keys: Sequence[Hashable], values: Sequence[Value]) -> list[Value]:
    """The first value of each distinct key."""
    firsts: dict[Hashable, Value] = {}
    for key, value in zip(keys, values, strict=True):
        firsts.setdefault(key, value)
    return list(firsts.values())


def _rough_kind(shape: Shape) -> Hashable:
    return shape.role, "".join(shape.content.split()), bool(shape.reasoning), min(2, len(shape.calls))


def _trimmed(specimen: Specimen) -> Specimen:
    """Without the white space at the ends of its texts, so that many chats have the same."""

    def trim(messages: Trial) -> Trial:
        return tuple(
            [TrialMessage(shape._replace(content=shape.content.strip()), trains) for shape, trains in messages]
        )

    return Specimen(trim(specimen.lead), trim(specimen.rounds), trim(specimen.tail))
