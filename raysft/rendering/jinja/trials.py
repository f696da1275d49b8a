"""Trials show that a template lets a long chat be put together from its rounds. `fast_path` runs them.

Checking every turn of a long chat against the definition would take quadratic time. So made-up chats, the trials, are
checked in its place. Some put each kind of round among exchanges that have the chat's *features*, such as tool calls
and reasoning, which a template may look for anywhere. Others repeat those exchanges up to the chat's length. The
trials follow from the chat's shape alone, and so does the verdict.
"""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import NamedTuple

from raysft.rendering.branch import count_opening_system_messages
from raysft.rendering.jinja.guards import Guards
from raysft.rendering.jinja.layout import MAX_TRIAL_MESSAGES, Layout
from raysft.rendering.jinja.probes import TOOL_NAME
from raysft.rendering.jinja.rounds import RoundRenderer
from raysft.rendering.jinja.shapes import TEXT_PLACEHOLDER, CallShape, MessageShape, ShapeAndTexts
from raysft.rendering.jinja.structure import round_positions
from raysft.rendering.jinja.verdicts import VerdictCache

_MAX_MESSAGES_WITH_FEATURES = 128
"""Longer trials repeat only the plain exchange."""


class _TrialMessage(NamedTuple):
    shape: MessageShape
    is_trained: bool = False


_Messages = tuple[_TrialMessage, ...]

_QUESTION = _TrialMessage(MessageShape("user"))
_ANSWER = _TrialMessage(MessageShape("assistant"), is_trained=True)
_REASONED_ANSWER = _TrialMessage(MessageShape("assistant", reasoning=TEXT_PLACEHOLDER), is_trained=True)
_THINK_BLOCK_ANSWER = _TrialMessage(
    MessageShape("assistant", f"<think>\n{TEXT_PLACEHOLDER}\n</think>\n\n{TEXT_PLACEHOLDER}"), is_trained=True
)
# These two have no placeholders, so that a template which looks into calls and results takes them too.
_CALL = _TrialMessage(MessageShape("assistant", "", calls=(CallShape("call00000", TOOL_NAME, '{"query": "Probe"}'),)))
_RESULT = _TrialMessage(MessageShape("tool", "Probe", extra=(("name", TOOL_NAME), ("tool_call_id", "call00000"))))

_PLAIN_EXCHANGE = (_QUESTION, _ANSWER)
_TOOL_EXCHANGE = (_QUESTION, _CALL, _RESULT, _ANSWER)


class Trials:
    """These are the trials of one chat. Each check returns the guards of its result, or raises Unsure.

    `general_shapes` are the shapes of the chat's messages with placeholders for their calls and results, even where
    `shape_and_texts` keeps those. Rounds with the same general shapes are of one kind.
    """

    def __init__(
        self,
        renderer: RoundRenderer,
        shape_and_texts: ShapeAndTexts,
        general_shapes: Sequence[MessageShape],
        is_trained: Sequence[bool],
        verdicts: VerdictCache,
    ) -> None:
        self._renderer = renderer
        self._verdicts = verdicts
        self._shapes = shape_and_texts.messages
        self._general_shapes = general_shapes
        self._is_trained = is_trained
        self._tools = shape_and_texts.tools[:1]
        head_length = count_opening_system_messages([shape.role for shape in shape_and_texts.messages])
        self._head = _stripped(self._messages_at(range(head_length)))
        self._feature_exchanges = _feature_exchanges(general_shapes[head_length:])

    def check_kinds_of_rounds(self) -> Guards:
        """Check that each kind of round is written alike, wherever it stands among the chat's features."""
        first_of_kind: dict[Hashable, range] = {}
        # The chat's first round needs no trial, since the layout always checks it.
        for positions in round_positions(self._shapes)[1:]:
            # A round's kind includes the turn before it.
            kind = (self._is_trained[positions[-1]], *self._general_shapes[positions.start - 1 : positions.stop])
            first_of_kind.setdefault(kind, positions)
        features = tuple(chain.from_iterable(self._feature_exchanges))
        guards: Guards = frozenset()
        for positions in first_of_kind.values():
            guards |= self._check_round(positions, features)
        return guards

    def _check_round(self, positions: range, features: _Messages) -> Guards:
        """Check one of the chat's rounds after the features, and after the turn that it follows in the chat."""
        shapes = self._shapes
        previous_turn = _TrialMessage(shapes[positions.start - 1])
        trial = (*features, _QUESTION, previous_turn, *self._messages_at(positions))
        checked_turns = [len(trial) - 1]  # In this sample the round has the form "turn".

        results_end = positions.stop
        while results_end < len(shapes) and shapes[results_end].role == "tool":
            results_end += 1
        if results_end > positions.stop:
            results = _stripped(self._messages_at(range(positions.stop, results_end)))
            trial += (*results, _ANSWER)
            checked_turns.append(len(trial) - 1)  # In this one it is "current".

        if positions.stop < len(shapes):
            trial += (*(features or _PLAIN_EXCHANGE), *_PLAIN_EXCHANGE)
            checked_turns.append(len(trial) - 1)  # In this one it is "past".

        key = (self._tools, self._head, trial, *checked_turns)
        return self._verdicts.check_once(key, self._check_trial, trial, checked_turns)

    def check_length(self, length: int) -> Guards:
        """Check that rounds are written in chats of up to this many messages as they are in short ones.

        This covers the lengths above half of `length`. The caller doubles it from one call to the next.
        """
        exchanges: list[_Messages] = [_PLAIN_EXCHANGE]
        if length <= _MAX_MESSAGES_WITH_FEATURES:
            exchanges += self._feature_exchanges
        guards: Guards = frozenset()
        for exchange in exchanges:
            key = (self._tools, self._head, length, exchange)
            guards |= self._verdicts.check_once(key, self._check_repeated, exchange, length)
        return guards

    def _check_repeated(self, exchange: _Messages, length: int) -> Guards:
        """Check a trial that repeats an exchange until it has more than `length` messages."""
        if exchange == _TOOL_EXCHANGE:  # The calls are repeated within one exchange, as an agent's are.
            calls_and_results = (_CALL, _RESULT) * (length // 2)
            trial = (_QUESTION, *calls_and_results, _ANSWER)
        else:
            trial = exchange * (length // len(exchange) + 1)
        last_turn = len(trial) - 1
        if exchange == _PLAIN_EXCHANGE:  # It is checked at every length, until that grows costly.
            earlier_turns = range(length // 2 + 1, min(length, MAX_TRIAL_MESSAGES), len(_PLAIN_EXCHANGE))
            return self._check_trial(trial, [*earlier_turns, last_turn])
        # One more exchange makes all of the repeats past.
        trial += _PLAIN_EXCHANGE
        return self._check_trial(trial, [last_turn, len(trial) - 1])

    def _check_trial(self, trial: _Messages, turns: list[int]) -> Guards:
        """Check the turns at these positions of a trial against the definition, if they are trained."""
        messages = self._head + trial
        shapes = tuple([message.shape for message in messages])
        is_trained = [message.is_trained for message in messages]
        layout = Layout(self._renderer, self._tools, shapes, is_trained, self._verdicts)
        for turn in turns:
            if trial[turn].is_trained:
                layout.sketch(layout.whole, len(self._head) + turn)  # A layout checks each sketch that it makes.
        return frozenset(layout.guards)

    def _messages_at(self, positions: range) -> _Messages:
        return tuple([_TrialMessage(self._shapes[position], self._is_trained[position]) for position in positions])


def _feature_exchanges(shapes: Sequence[MessageShape]) -> list[_Messages]:
    """Return a made-up exchange for each feature that these messages have."""
    distinct_shapes = set(shapes)
    exchanges: list[_Messages] = []
    if any(shape.calls for shape in distinct_shapes):
        exchanges.append(_TOOL_EXCHANGE)
    if any(shape.reasoning for shape in distinct_shapes):
        exchanges.append((_QUESTION, _REASONED_ANSWER))
    if any("</think>" in shape.content for shape in distinct_shapes if shape.role == "assistant"):
        exchanges.append((_QUESTION, _THINK_BLOCK_ANSWER))
    other_roles = {shape.role for shape in distinct_shapes} - {"user", "assistant", "tool"}
    for role in sorted(other_roles):
        exchanges.append((*_PLAIN_EXCHANGE, _TrialMessage(MessageShape(role)), *_PLAIN_EXCHANGE))
    return exchanges


def _stripped(messages: _Messages) -> _Messages:
    """Strip the white space from the ends of each content, so that more chats share a trial and its verdict."""
    stripped = []
    for shape, is_trained in messages:
        stripped.append(_TrialMessage(shape._replace(content=shape.content.strip()), is_trained))
    return tuple(stripped)
