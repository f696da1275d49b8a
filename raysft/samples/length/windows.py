"""Cutting a long chat into windows at turn boundaries, so that each turn is trained once and has its context.

A window is a chat of its own: the tools, all that `ChatOutline` keeps, some history, and the turns that are trained in
it. It opens with half the history that would fit, and takes turns until a sample is full or its tree fills a pack. So a
message lies in about two windows. All lengths are measured: estimates only pick what to measure, and never change the
result. A turn and a window's start are both given as positions among the branch's messages.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

from raysft.rendering.branch import Branch, Window
from raysft.rendering.outcome import LengthLoss, Outcome
from raysft.samples.length.outline import ChatOutline
from raysft.samples.length.overflow import add_within_limit, too_long
from raysft.samples.length.oversized import LengthEstimate
from raysft.samples.sharing import common_length
from raysft.types import Message, Sample

SURELY_TOO_LONG = 8
"""A text with more characters than this for each token of a limit is taken to be over that limit."""
MARKER_CHARACTERS = 24
"""A template writes about this many characters around a message."""
_CALL_CHARACTERS = 150


def rough_characters(message: Message) -> int:
    """Return about how many characters the template writes for a message."""
    calls = _CALL_CHARACTERS * len(message.tool_calls or ())
    return MARKER_CHARACTERS + len(message.content) + len(message.reasoning or "") + calls


class WindowSample(NamedTuple):
    """A sample of a window, with the positions of the first and the last message that it trains."""

    sample: Sample | LengthEstimate
    first_turn: int
    last_turn: int


class WindowMaker(Protocol):
    """It renders and tokenizes the windows of one branch. Only the messages from position `first` on are trained."""

    def measure(self, window: Window, first: int, turn: int) -> tuple[int, int]:
        """Return the length of the sample that ends with this turn, and how many of its tokens are trained."""

    def build(self, window: Window, first: int, last: int, outcome: Outcome) -> list[WindowSample]:
        """Return the samples that train the messages from `first` to `last`."""


class RenderedWindows:
    """The slow twin of `LaidOutWindows`: it renders and tokenizes each window as the chat that it is."""

    def __init__(self, branch: Branch, render: Callable[[Branch, Outcome], list[WindowSample]]) -> None:
        self._branch = branch
        self._render = render

    def measure(self, window: Window, first: int, turn: int) -> tuple[int, int]:
        samples = [sample for sample, _, _ in self.build(window, first, turn, Outcome())]
        length = max((sample.length for sample in samples), default=0)
        return length, sum(sample.trained_tokens for sample in samples)

    def build(self, window: Window, first: int, last: int, outcome: Outcome) -> list[WindowSample]:
        positions = window.positions(last)
        samples = self._render(self._branch.select(positions, first, last), outcome)
        return [
            WindowSample(sample, positions[first_turn], positions[last_turn])
            for sample, first_turn, last_turn in samples
        ]


def cut_into_windows(branch: Branch, maker: WindowMaker, max_length: int, pack_length: int) -> Outcome:
    """Return samples that train each of the branch's turns once. A turn that fits no window is listed as dropped."""
    cutter = _Cutter(branch, maker, max_length, pack_length)
    chat_start = cutter.outline.head
    turns = _trained_turns(branch)
    outcome = Outcome()
    is_windowed = False
    done = 0  # how many of the turns are trained or dropped
    first = 0  # the first message that no window has trained
    while done < len(turns):
        turn = turns[done]
        shortest_start = cutter.latest_start(turn)
        shortest_length = cutter.length(shortest_start, turn)
        if shortest_length > max_length:
            outcome.drop(branch, turn, too_long(shortest_length, max_length))
            _, trained_tokens = maker.measure(cutter.window(shortest_start), first, turn)
            outcome.lost.append(LengthLoss(shortest_length, trained_tokens))
            done += 1
        else:
            if done == 0 and cutter.length(chat_start, turn) <= max_length:
                start = chat_start
                window, turn_count = cutter.fill(start, first, turns, may_be_whole_chat=True)
            else:
                # The last turn has no later ones to leave room for.
                start = cutter.choose_start(turn, fill_with_history=turn == turns[-1])
                next_turns = turns[done : done + max_length]  # each turn has at least one token
                window, turn_count = cutter.fill(start, first, next_turns, may_be_whole_chat=False)
            outcome.add(window)
            if start != chat_start:
                is_windowed = True
            done += turn_count
        first = turns[done - 1] + 1
    if is_windowed:
        outcome.notes.append("windowed")
    return outcome


def _trained_turns(branch: Branch) -> list[int]:
    """Return the positions at which a window may end: the trained assistant turns, and a trained last message."""
    last = len(branch.messages) - 1
    return [
        position
        for position, message in enumerate(branch.messages)
        if branch.weights[position] and (message.role == "assistant" or position == last)
    ]


class _Cutter:
    """It finds where the windows of one branch start and end, with as few measurements as it can."""

    def __init__(self, branch: Branch, maker: WindowMaker, max_length: int, pack_length: int) -> None:
        self.outline = ChatOutline(branch.messages)
        self._maker = maker
        self._max_length = max_length
        self._pack_length = pack_length
        self._characters_before = [0, *accumulate(map(rough_characters, branch.messages))]
        self._tokens_per_character = 0.3
        """A guess, which each measurement corrects."""
        self._lengths: dict[tuple[int, int], int] = {}

    def window(self, start: int) -> Window:
        return Window(self.outline.kept(start), start)

    def length(self, start: int, turn: int) -> int:
        """Return the length of the turn's sample in the window from `start`."""
        if (start, turn) not in self._lengths:
            self._lengths[start, turn], _ = self._maker.measure(self.window(start), turn, turn)
        return self._lengths[start, turn]

    def latest_start(self, turn: int) -> int:
        """Return the start of the shortest window that may train the turn."""
        return self.outline.starts[self.outline.nearest(turn)]

    def choose_start(self, turn: int, fill_with_history: bool = False) -> int:
        """Return the latest start that gives the turn half the history that it has room for, or all of it."""
        starts = self.outline.starts
        nearest = self.outline.nearest(turn)

        def length(steps_back: int) -> int:
            return self.length(starts[nearest - steps_back], turn)

        def characters(steps_back: int) -> int:
            return -self._characters_before[starts[nearest - steps_back]]

        # Go back as far as stays under the goal, and then one step further if that still fits.
        goal = self._max_length
        if not fill_with_history:
            goal = (length(0) + self._max_length - 1) // 2
        steps_back = self._last_that_fits(nearest + 1, length, characters, goal)
        if steps_back < nearest and length(steps_back + 1) <= self._max_length:
            steps_back += 1
        return starts[nearest - steps_back]

    def fill(self, start: int, first: int, turns: Sequence[int], may_be_whole_chat: bool) -> tuple[Outcome, int]:
        """Return the window from `start` with as many of `turns` as it can serve, and how many those are.

        Its samples fit one pack as a tree, unless it turns out to hold the whole chat.
        """

        def length(index: int) -> int:
            return self.length(start, turns[index])

        def characters(index: int) -> int:
            return self._characters_before[turns[index] + 1]

        count = len(turns)
        if not may_be_whole_chat:
            reach = self._characters_before[turns[0]] + SURELY_TOO_LONG * self._pack_length
            count = bisect_right(turns, reach, key=self._characters_before.__getitem__)
        while True:
            count = 1 + self._last_that_fits(count, length, characters, self._max_length)
            outcome = Outcome()
            samples = self._maker.build(self.window(start), first, turns[count - 1], outcome)
            if count == 1:
                break
            is_whole_chat = may_be_whole_chat and count == len(turns)
            if is_whole_chat and all(sample.length <= self._max_length for sample, _, _ in samples):
                break
            unserved_turn = self._first_unserved_turn(start, turns[0], samples)
            if unserved_turn is None:
                break
            count = max(1, bisect_left(turns, unserved_turn))

        for sample, _, _ in samples:
            if sample.length > self._max_length:
                # A turn that the template drops measures nothing, yet `train_on: all` trains the messages before it.
                add_within_limit(sample, self._max_length, "drop", outcome)
                continue
            assert isinstance(sample, Sample), "a window that was measured to fit is too long"
            outcome.samples.append(sample)
        return outcome, count

    def _last_that_fits(
        self, count: int, length: Callable[[int], int], characters: Callable[[int], int], limit: int
    ) -> int:
        """Return the last of `count` ever longer samples whose `length` is within the limit, given that the first is.

        Measuring a length is dear, so this is an interpolation search that guesses from `characters`. Only the
        differences between those count.
        """
        low = 0  # it fits
        high = count  # it does not
        while low + 1 < high:
            reach = characters(low) + (limit - length(low)) / self._tokens_per_character
            guess = max(low + 1, bisect_right(range(high), reach, lo=low, key=characters) - 1)
            guessed_length = length(guess)
            added_tokens = guessed_length - length(low)
            if added_tokens > 0:
                self._tokens_per_character = max(0.05, added_tokens / (characters(guess) - characters(low)))
            if guessed_length <= limit:
                low = guess
            else:
                high = guess
        return low

    def _first_unserved_turn(self, start: int, opening_turn: int, samples: list[WindowSample]) -> int | None:
        """Return the first turn that must go to a later window, if any.

        Only the window's last turn was measured. Where the template rewrites history, any of the other samples may be
        too long, lack history, or overfill the pack.
        """
        least_context = 0
        if len(samples) > 1:
            shortest_window = self.window(self.latest_start(opening_turn))
            length, trained_tokens = self._maker.measure(shortest_window, opening_turn, opening_turn)
            least_context = length - trained_tokens
        tree_tokens = 0
        previous: Sample | None = None
        for sample, first_turn, last_turn in samples:
            if previous is not None and start != self.outline.head:
                # A turn whose context has half the room that the turn leaves needs no closer look.
                context, target_end, _ = sample.targets[0]
                may_lack_history = context - least_context < self._max_length - target_end
                if may_lack_history and self._has_less_than_half(start, first_turn):
                    return first_turn
            if not isinstance(sample, Sample) or sample.length > self._max_length:
                return last_turn
            tree_tokens += sample.length
            if previous is not None:
                tree_tokens -= common_length(previous, sample)
            if tree_tokens > self._pack_length:
                return first_turn
            previous = sample
        return None

    def _has_less_than_half(self, start: int, turn: int) -> bool:
        """Return whether a window of its own would give the turn more history than the window from `start` does."""
        return self.length(self.latest_start(turn), turn) <= self._max_length and self.choose_start(turn) < start
