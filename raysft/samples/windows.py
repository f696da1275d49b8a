"""Cutting a long chat at turn boundaries.

Each window is a chat of its own, rendered and masked like any other: the system prompt, the tools, some turns that
are trained here, and as much of the history before them as fits. Sizes are measured, never estimated: estimates only
pick what to measure, so that a window costs a few renders and a chat costs linear time.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from raysft.rendering.renderer import Branch, Outcome
from raysft.samples.overflow import too_long
from raysft.types import Message, Sample

Encode = Callable[[Branch, Outcome], list[Sample]]


def characters(message: Message) -> int:
    """A rough size, with something for the markers around it."""
    return 24 + len(message.content) + len(message.reasoning or "") + len(str(message.tool_calls or ""))


class _Cutter:
    def __init__(self, branch: Branch, limit: int, encode: Encode) -> None:
        self.branch, self.limit, self.encode = branch, limit, encode
        roles = self.roles = [message.role for message in branch.messages]
        self.head = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), 0)
        later = range(self.head + 1, len(roles))
        self.exchanges = [self.head, *(at for at in later if roles[at] == "user" and roles[at - 1] != "user")]
        self.rounds = [at for at in later if roles[at] == "assistant" and roles[at - 1] == "tool"]
        self.before = [0, *accumulate(map(characters, branch.messages))]
        self.tokens_per_character = 0.3
        self.made: dict[tuple[int, int, int], tuple[list[Sample], Outcome]] = {}

    def window(self, start: int, first: int, last: int) -> tuple[list[Sample], Outcome]:
        """The samples of the messages from `start` to `last` that train those from `first` on."""
        if (start, first, last) not in self.made:
            # A window that opens among tool calls keeps the request that they serve.
            opener = self.exchanges[max(0, bisect_right(self.exchanges, start) - 1)]
            request = [at for at in range(opener, min(start, opener + 8)) if self.roles[at] == "user"]
            positions = [*range(min(self.head, start)), *request, *range(start, last + 1)]
            outcome = Outcome()
            self.made[start, first, last] = self.encode(self.branch.select(positions, first, last), outcome), outcome
        return self.made[start, first, last]

    def size(self, start: int, first: int, last: int) -> int:
        return max((len(sample.ids) for sample in self.window(start, first, last)[0]), default=0)

    def furthest(self, count: int, size: Callable[[int], int], span: Callable[[int], int], limit: int) -> int:
        """The last of `count` growing windows that fits, given that the first does. `span` is one's characters."""
        low, high = 0, count
        while low + 1 < high:
            room = span(low) + (limit - size(low)) / self.tokens_per_character
            guess = max(low + 1, bisect_right(range(high), room, lo=low, key=span) - 1)
            if size(guess) > size(low):
                self.tokens_per_character = (size(guess) - size(low)) / (span(guess) - span(low))
            low, high = (guess, high) if size(guess) <= limit else (low, guess)
        return low

    def starts(self, first: int, turn: int) -> tuple[Sequence[int], int]:
        """Where a window for this turn may start: a list, and how many of its entries, of which the last is nearest."""
        count = max(1, bisect_right(self.exchanges, turn))
        opener = self.exchanges[count - 1]
        rounds = self.rounds[bisect_right(self.rounds, opener) : bisect_left(self.rounds, turn)]
        # The whole exchange is measured only if it may fit: one of a thousand calls would be measured for each.
        hopeless = (self.before[turn + 1] - self.before[opener]) > 16 * self.limit
        if not rounds or (not hopeless and self.size(opener, first, turn) <= self.limit):
            return self.exchanges, count
        return rounds, len(rounds)

    def last_turn(self, start: int, first: int, turns: Sequence[int], limit: int) -> int:
        """The index of the last of `turns` that a window from `start` holds."""
        return self.furthest(
            len(turns), lambda k: self.size(start, first, turns[k]), lambda k: self.before[turns[k] + 1], limit
        )

    def earliest(self, starts: Sequence[int], count: int, first: int, last: int) -> int:
        def start(k: int) -> int:
            return starts[count - 1 - k]

        return start(
            self.furthest(
                count, lambda k: self.size(start(k), first, last), lambda k: -self.before[start(k)], self.limit
            )
        )


def cut_into_windows(branch: Branch, limit: int, encode: Encode, outcome: Outcome) -> list[Sample]:
    """Samples that train each of the branch's turns once. A turn that fits no window is listed as dropped."""
    cutter, samples = _Cutter(branch, limit, encode), []
    ends = len(branch.messages) - 1
    turns = [at for at, role in enumerate(cutter.roles) if branch.weights[at] and (role == "assistant" or at == ends)]
    done, first, start, shares_sample, cut = 0, 0, cutter.head, True, False
    while done < len(turns):
        cutter.made.clear()
        turn, taken = turns[done], 0
        starts, count = cutter.starts(first, turn)
        nearest = starts[count - 1]
        least = cutter.size(nearest, first, turn)
        if least > limit:
            outcome.drop(branch, turn, too_long(least, limit))
            outcome.lost.append((least, sum(one.trained_tokens for one in cutter.window(nearest, first, turn)[0])))
        else:
            if shares_sample and least and done + 1 < len(turns):
                # Where the template rewrites history, each turn has a sample, and so a window, of its own.
                coming = turns[done : done + limit]
                whole = start == cutter.head and starts is cutter.exchanges and cutter.size(start, first, turn) <= limit
                opening, room = (start, limit) if whole else (nearest, (least + limit) // 2)
                if cutter.before[coming[1] + 1] - cutter.before[turn] < 16 * limit:
                    shares_sample = len(cutter.window(nearest, first, coming[1])[0]) <= 1
                taken = cutter.last_turn(opening, first, coming, room) if shares_sample else 0
            start = cutter.earliest(starts, count, first, turns[done + taken])
            made, happened = cutter.window(start, first, turns[done + taken])
            samples += made
            outcome.dropped += happened.dropped
            outcome.notes += happened.notes
            cut |= start != cutter.head
        done += taken + 1
        first = turns[done - 1] + 1
    if cut:
        outcome.notes.append("windowed")
    return samples
