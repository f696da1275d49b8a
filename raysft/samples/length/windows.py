"""Cutting a long chat at turn boundaries.

Each window is a chat of its own: the tools, all that `Outline` keeps, some history, and the turns that are trained
here. It opens with half the history that would fit, and takes turns until a sample is full or its tree fills a pack.
So a message lies in about two windows.
Sizes are measured. Estimates only pick what to measure, and never change the result.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

from raysft.rendering.branch import Branch, Window
from raysft.rendering.outcome import LengthLoss, Outcome
from raysft.samples.length.outline import Outline
from raysft.samples.length.overflow import too_long
from raysft.samples.length.oversized import LengthEstimate
from raysft.samples.sharing import common_length
from raysft.types import Message, Sample

SURELY_TOO_LONG = 8
"""Characters for each token of the limit, past which a chat is not tried whole."""


class Built(NamedTuple):
    sample: Sample | LengthEstimate
    first: int
    last: int
    """The positions of the first and the last message that it trains."""


class Maker(Protocol):
    """Makes the windows of one branch. Only the messages from position `first` on are trained."""

    def measure(self, window: Window, first: int, turn: int) -> tuple[int, int]:
        """The length of the sample that ends with this turn, and its trained tokens."""

    def build(self, window: Window, first: int, last: int, outcome: Outcome) -> list[Built]: ...


class WholeRenders:
    """The slow twin of `LaidOutWindows`: each window is rendered and tokenized as the chat that it is."""

    def __init__(self, branch: Branch, encode: Callable[[Branch, Outcome], list[Built]]) -> None:
        self._branch, self._encode = branch, encode

    def measure(self, window: Window, first: int, turn: int) -> tuple[int, int]:
        built = self.build(window, first, turn, Outcome())
        return max((one.sample.length for one in built), default=0), sum(one.sample.trained_tokens for one in built)

    def build(self, window: Window, first: int, last: int, outcome: Outcome) -> list[Built]:
        positions = window.positions(last)
        built = self._encode(self._branch.select(positions, first, last), outcome)
        return [one._replace(first=positions[one.first], last=positions[one.last]) for one in built]


def characters(message: Message) -> int:
    """A rough size, with something for the markers around it."""
    return 24 + len(message.content) + len(message.reasoning or "") + 150 * len(message.tool_calls or ())


class _Strides:
    def __init__(self, branch: Branch, limit: int, capacity: int, maker: Maker) -> None:
        self.limit, self.capacity, self.maker = limit, capacity, maker
        self.roles, self.outline = [message.role for message in branch.messages], Outline(branch.messages)
        self.head, self.starts, self.nearest = self.outline.head, self.outline.starts, self.outline.nearest
        self.before = [0, *accumulate(map(characters, branch.messages))]
        self.tokens_per_character = 0.3
        self.sizes: dict[tuple[int, int], int] = {}

    def window(self, start: int) -> Window:
        return Window(self.outline.kept(start), start)

    def size(self, start: int, turn: int) -> int:
        if (start, turn) not in self.sizes:
            self.sizes[start, turn] = self.maker.measure(self.window(start), turn, turn)[0]
        return self.sizes[start, turn]

    def furthest(self, count: int, size: Callable[[int], int], span: Callable[[int], int], limit: int) -> int:
        """The last of `count` growing windows that fits, given that the first does. `span` is one's characters."""
        low, high = 0, count
        while low + 1 < high:
            room = span(low) + (limit - size(low)) / self.tokens_per_character
            guess = max(low + 1, bisect_right(range(high), room, lo=low, key=span) - 1)
            if size(guess) > size(low):
                self.tokens_per_character = max(0.05, (size(guess) - size(low)) / (span(guess) - span(low)))
            low, high = (guess, high) if size(guess) <= limit else (low, guess)
        return low

    def stride(self, turn: int, whole: bool = False) -> int:
        """The latest start that gives the turn half the history that it has room for, or the `whole` of it."""
        nearest = self.nearest(turn)

        def size(back: int) -> int:
            return self.size(self.starts[nearest - back], turn)

        short = self.limit if whole else (size(0) + self.limit - 1) // 2
        back = self.furthest(nearest + 1, size, lambda back: -self.before[self.starts[nearest - back]], short)
        return self.starts[nearest - back - (back < nearest and size(back + 1) <= self.limit)]

    def fill(self, start: int, first: int, turns: Sequence[int], whole: bool) -> tuple[list[Built], Outcome, int]:
        """The window from `start` with as many of `turns` as it serves, and how many those are.

        Its tree fits a pack, unless these are the `whole` chat's turns and it serves them all.
        """
        reach = self.before[turns[0]] + SURELY_TOO_LONG * self.capacity
        count = len(turns) if whole else bisect_right(turns, reach, key=self.before.__getitem__)
        while True:
            count = 1 + self.furthest(
                count, lambda k: self.size(start, turns[k]), lambda k: self.before[turns[k] + 1], self.limit
            )
            outcome = Outcome()
            built = self.maker.build(self.window(start), first, turns[count - 1], outcome)
            if count == 1 or (whole and count == len(turns) and all(one.sample.length <= self.limit for one in built)):
                return built, outcome, count
            if (end := self._first_unserved(start, turns[0], built)) is None:
                return built, outcome, count
            count = max(1, bisect_left(turns, end))

    def _first_unserved(self, start: int, opener: int, built: list[Built]) -> int | None:
        """Where a template rewrites history, any sample may be too long, lack history, or overfill the pack."""
        if len(built) > 1:
            least, trained = self.maker.measure(self.window(self.starts[self.nearest(opener)]), opener, opener)
        tree = 0
        before: Sample | None = None
        for one in built:
            context, end, _ = one.sample.targets[0]
            # A turn whose context has half the room that the turn leaves needs no closer look.
            may_lack = before and start != self.head and context + end < self.limit + least - trained
            if may_lack and self._has_less_than_half(start, one.first):
                return one.first
            if not isinstance(one.sample, Sample) or one.sample.length > self.limit:
                return one.last
            tree += one.sample.length - (common_length(before, one.sample) if before else 0)
            before = one.sample
            if tree > self.capacity:
                return one.first
        return None

    def _has_less_than_half(self, start: int, turn: int) -> bool:
        return self.size(self.starts[self.nearest(turn)], turn) <= self.limit and self.stride(turn) < start


def cut_into_windows(branch: Branch, limit: int, capacity: int, maker: Maker, outcome: Outcome) -> list[Sample]:
    """Samples that train each of the branch's turns once. A turn that fits no window is listed as dropped.

    `limit` is a sample's length, and `capacity` a pack's.
    """
    strides, samples = _Strides(branch, limit, capacity, maker), list[Sample]()
    ends = len(branch.messages) - 1
    turns = [at for at, role in enumerate(strides.roles) if branch.weights[at] and (role == "assistant" or at == ends)]
    done, first, cut = 0, 0, False
    while done < len(turns):
        turn, taken = turns[done], 1
        nearest = strides.starts[strides.nearest(turn)]
        if (least := strides.size(nearest, turn)) > limit:
            outcome.drop(branch, turn, too_long(least, limit))
            outcome.lost.append(LengthLoss(least, maker.measure(strides.window(nearest), first, turn)[1]))
        else:
            whole = not done and strides.size(strides.head, turn) <= limit
            start = strides.head if whole else strides.stride(turn, whole=turn == turns[-1])
            built, happened, taken = strides.fill(start, first, turns if whole else turns[done : done + limit], whole)
            for one in built:
                assert isinstance(one.sample, Sample), "a window that was measured to fit is too long"
                samples.append(one.sample)
            outcome.add(happened)
            cut |= start != strides.head
        done += taken
        first = turns[done - 1] + 1
    if cut:
        outcome.notes.append("windowed")
    return samples
