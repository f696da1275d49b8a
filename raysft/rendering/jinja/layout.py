"""A shape of chat as runs between seams, each distinct one once, and its samples as ranges of those runs.

The rounds of each form of history lie end to end. So a sample is a few ranges however long its history is: its opening,
the past exchanges, the current one, its turn, and what trails that.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, Protocol, runtime_checkable

from raysft.rendering.branch import Branch, Window, head_of
from raysft.rendering.jinja.rounds import Form, Guards, Head, Piece, Rounds, Run
from raysft.rendering.jinja.shapes import Parted, Shape
from raysft.rendering.jinja.watch import FIRST_BLANK
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import Unsure
from raysft.tokenizing.huggingface import HuggingFaceTokenizer

_MOST_TEXTS = 130_000
_MOST_VERDICTS = 20_000
_FIRST_SIZE = 16
LONG_CHAT = 200
"""Messages."""


class Placed(NamedTuple):
    """A piece with the numbers of the chat's own texts."""

    piece: Piece
    runs: list[Run]
    ranges: list[range]
    """Where they lie among the layout's runs, once that has been asked."""


class Sketch(NamedTuple):
    """A sample, as the ranges of runs that it is made of."""

    ranges: list[range]
    targets: list[tuple[int, int, int]]
    """For each: the first and the last of the sample's runs that it lies in, and the position of its message."""
    notes: tuple[str, ...]
    """Those of its last turn."""


class Verdicts:
    """What the definition has said of shapes. Each key decides its verdict, so keeping one changes no result."""

    def __init__(self) -> None:
        self._guards: dict[Hashable, Guards | None] = {}

    def of(self, key: Hashable, check: Callable[..., Guards], *arguments: Any) -> Guards:
        """The guards that `check` gives, or its Unsure."""
        try:
            guards = self._guards[key]
        except KeyError:
            try:
                guards = check(*arguments)
            except Unsure:
                guards = None
            if len(self._guards) >= _MOST_VERDICTS:
                self._guards.clear()
            self._guards[key] = guards
        if guards is None:
            raise Unsure
        return guards


def round_spans(shapes: Sequence[Shape]) -> list[range]:
    """The positions of each round's messages. Raises Unsure unless each is a prompt and one turn."""
    roles = [shape.role for shape in shapes]
    turns = [at for at, role in enumerate(roles) if role == "assistant"]
    spans = [range(start + 1, end + 1) for start, end in pairwise([head_of(roles) - 1, *turns])]
    if min(map(len, spans), default=0) < 2:
        raise Unsure
    return spans


class Layout:
    """Any method may raise Unsure.

    Each sample is held to the definition. With `of_size`, which vouches for the samples of up to so many messages,
    only the first two of a window are, and the last of a long chat.
    """

    def __init__(
        self,
        rounds: Rounds,
        tools: tuple[str, ...],
        shapes: tuple[Shape, ...],
        trained: Sequence[bool],
        verdicts: Verdicts,
        of_size: Callable[[int], Guards] | None = None,
    ) -> None:
        self._rounds, self._shapes, self._trained = rounds, shapes, trained
        self._verdicts = verdicts
        self._of_size = of_size
        self._vouched_size = _FIRST_SIZE // 2
        roles = [shape.role for shape in shapes]
        head = head_of(roles)
        self.whole, self._head = Window(range(head), head), Head(tools, shapes[:head])
        sizes = {shape: shape.blanks() for shape in set(shapes)}
        self._texts = list(accumulate([sizes[one] for one in shapes], initial=Shape("", "".join(tools)).blanks()))
        """The number of each message's first text."""
        if self._texts[-1] > _MOST_TEXTS:
            raise Unsure
        self._spans = round_spans(shapes)
        self._turns = [span[-1] for span in self._spans]
        asks = ["user" in roles[span.start : span.stop] for span in self._spans]
        self._exchange = list(accumulate((number * asked for number, asked in enumerate(asks)), max))
        """For each round, the first round of its exchange."""
        self.seam = rounds.seam
        self.runs: list[Run] = []
        self.trailers: set[Run] = set()
        """The runs that end with no seam, so that one must be put after them."""
        self.starts: dict[Run, int] = {}
        """For a run in which a target starts, the place in it."""
        self.sealed = [0]
        """Where each batch of runs starts that is tokenized as one. No range crosses from one to the next."""
        self.guards: set[tuple[str, str]] = set()
        self._places: dict[Run, int] = {}
        self._pieces: dict[tuple[int, Form], Placed] = {}
        """By the number of their round."""
        self._openings: dict[tuple[int, Form], Placed] = {}
        """By the start of their window."""
        self._sketches: dict[tuple[int, int], Sketch] = {}
        self._history: dict[tuple[int, Form], range] = {}
        self._lay_out()

    def _lay_out(self) -> None:
        """In the order of the last sample, which then is one range, and mostly holds the runs of all the others."""
        last = len(self._turns) - 1
        first_current = max(1, self._exchange[last])
        self._place(self._opening(self.whole, last).runs)
        self._place_history(range(1, first_current), "past")
        self._place_history(range(first_current, last), "current")
        if self._trained[self._turns[last]]:
            self._place_turn(last)
        for start, end in pairwise(sorted(set(self._exchange))):
            self._place_history(range(max(1, start), end - 1), "current")

    def _place_turn(self, number: int) -> None:
        self._ranges_of(self._parts(self.whole, number)[3])

    def _ranges_of(self, placed: Placed) -> list[range]:
        """Where the runs of a turn or an opening lie, with its trailer. Each is laid out by itself."""
        if not placed.ranges:
            placed.ranges.extend([self._place([run]) for run in (*placed.runs, *placed.piece.trailer)])
        return placed.ranges

    def place_turns(self) -> None:
        """Lay out every trained turn now, so that all are tokenized at once."""
        for number, turn in enumerate(self._turns):
            if self._trained[turn]:
                self._place_turn(number)

    def follows_trailer(self, run: int) -> bool:
        return run > 0 and self.runs[run - 1] in self.trailers

    def _place_history(self, numbers: range, form: Form) -> None:
        pieces = [self._round(number, form).runs for number in numbers]
        at = self._place(list(chain.from_iterable(pieces))).start
        for number, runs in zip(numbers, pieces, strict=True):
            self._history[number, form] = range(at, at + len(runs))
            at += len(runs)

    def _place(self, runs: list[Run]) -> range:
        """Where these runs lie end to end. They are added unless they do so already."""
        at = self._places.get(runs[0], len(self.runs)) if runs else 0
        if self.runs[at : at + len(runs)] != runs:
            at = len(self.runs)
            self.runs += runs
            for place, run in enumerate(runs, at):
                self._places.setdefault(run, place)
        return range(at, at + len(runs))

    def _numbers(self, positions: Iterable[int], with_head: bool) -> list[int]:
        own = (range(self._texts[at], self._texts[at + 1]) for at in positions)
        return [*range(self._texts[self.whole.start] * with_head), *chain.from_iterable(own)]

    def _placed(self, form: Form, piece: Piece, numbers: Sequence[int]) -> Placed:
        runs = [Run(run.literals, tuple([numbers[at] for at in run.texts])) for run in piece.runs]
        if form == "turn":
            run, place = runs[piece.start[0]], piece.start[1]
            is_tokenized = run not in self.starts and self._places.get(run, self.sealed[-1]) < self.sealed[-1]
            if is_tokenized or self.starts.setdefault(run, place) != place or any(one.texts for one in piece.trailer):
                raise Unsure
        self.guards |= piece.guards
        self.trailers.update(piece.trailer)
        return Placed(piece, runs, [])

    def _round(self, number: int, form: Form) -> Placed:
        if (number, form) in self._pieces:
            return self._pieces[number, form]
        span, head = self._spans[number], self._head
        given = self._shapes[span.start - 1], self._shapes[span.start : span.stop], form
        numbers: Sequence[int] = range(self._texts[span.start - 1], self._texts[span.stop])
        try:
            piece = self._rounds.piece((bool(head.tools), len(head.messages)), *given)
        except Unsure:  # the template may write the head in a later round
            piece, numbers = self._rounds.piece(head, *given), [*self._numbers((), True), *numbers]
        self._pieces[number, form] = self._placed(form, piece, numbers)
        return self._pieces[number, form]

    def _opening(self, window: Window, number: int) -> Placed:
        """All of a window up to the end of its first round, in the form that it has in the sample of this round."""
        first = bisect_left(self._turns, window.start)
        form: Form = "turn" if number == first else "current" if self._exchange[number] <= first else "past"
        if (window.start, form) in self._openings:
            return self._openings[window.start, form]
        positions = window.positions(self._turns[first])[self.whole.start :]
        piece = self._rounds.piece(self._head, None, tuple([self._shapes[at] for at in positions]), form)
        self._openings[window.start, form] = self._placed(form, piece, self._numbers(positions, True))
        return self._openings[window.start, form]

    def _parts(self, window: Window, number: int) -> tuple[Placed | None, range, range, Placed]:
        """The sample of this round's turn: its opening, its past and its current rounds, and the turn."""
        first, opening = bisect_left(self._turns, window.start), self._opening(window, number)
        if number == first:
            return None, range(0), range(0), opening
        middle = max(self._exchange[number], first + 1)
        return opening, range(first + 1, middle), range(middle, number), self._round(number, "turn")

    def _runs_of(self, numbers: range, form: Form) -> range:
        return (
            range(self._history[numbers[0], form].start, self._history[numbers[-1], form].stop) if numbers else numbers
        )

    def sketch(self, window: Window, turn: int) -> Sketch:
        """The sample that ends with the turn at this position, with that turn as its one target."""
        if (window.start, turn) in self._sketches:
            return self._sketches[window.start, turn]
        number = bisect_left(self._turns, turn)
        opening, past, current, own = self._parts(window, number)
        ranges = [*self._ranges_of(opening)] if opening else []
        ranges += self._runs_of(past, "past"), self._runs_of(current, "current")
        context = sum(map(len, ranges))
        ranges += self._ranges_of(own)
        merged: list[range] = []
        for one in filter(None, ranges):
            follows = merged and merged[-1].stop == one.start and not self._opens_batch(one.start)
            merged.append(range(merged.pop().start, one.stop) if follows else one)
        sketch = Sketch(merged, [(context + own.piece.start[0], context + len(own.runs) - 1, turn)], own.piece.notes)
        self._check(window, number, sketch, own)
        self._sketches[window.start, turn] = sketch
        return sketch

    def _opens_batch(self, run: int) -> bool:
        return self.sealed[bisect_right(self.sealed, run) - 1] == run

    def sketches(self, window: Window, first: int, last: int, notes: list[str]) -> list[Sketch]:
        """The samples that train the window's turns from position `first` to `last`, and their notes."""
        made: list[Sketch] = []
        before = 0
        for number in range(bisect_left(self._turns, max(first, window.start)), bisect_right(self._turns, last)):
            if self._trained[self._turns[number]]:
                sketch = self.sketch(window, self._turns[number])
                targets = made.pop().targets if made and self._continues(window, before, number) else []
                targets += sketch.targets
                made.append(Sketch(sketch.ranges, targets, sketch.notes))
                notes += sketch.notes
                before = number
        return made

    def _continues(self, window: Window, before: int, number: int) -> bool:
        """Whether the sample of one round begins with all that of an earlier one, and so can train both."""
        is_first = before == bisect_left(self._turns, window.start)
        if not is_first and self._exchange[number] == self._exchange[before]:
            return self._round(before, "current").runs == self._round(before, "turn").runs
        opening, _, current, own = self._parts(window, before)
        later = self._opening(window, number).runs
        if opening is None:
            return later == own.runs
        stays = later == opening.runs and self._round(before, "past").runs == own.runs
        return stays and all(self._round(at, "past").runs == self._round(at, "current").runs for at in current)

    def _check(self, window: Window, number: int, sketch: Sketch, own: Placed) -> None:
        turn = self._turns[number]
        size = len(window.kept) + turn + 1 - window.start
        if self._of_size:
            while self._vouched_size < size:
                self._vouched_size *= 2
                self.guards |= self._of_size(self._vouched_size)
            is_early = number - bisect_left(self._turns, window.start) < 2
            ends_long_chat = size > LONG_CHAT and turn == self._turns[-1]
            if not (is_early or ends_long_chat):
                return
        positions = window.positions(turn)[self.whole.start :]
        shapes = tuple([self._shapes[at] for at in positions])
        key = self._head, shapes, len(window.kept)
        self.guards |= self._verdicts.of(key, self._hold_to_definition, positions, sketch, own)

    def _hold_to_definition(self, positions: list[int], sketch: Sketch, own: Placed) -> Guards:
        texts = [_with_blanks(self.runs[at]) for one in sketch.ranges for at in one]
        [(start, end, _)] = sketch.targets
        target = range(len("".join(texts[:start])) + own.piece.start[1], len("".join(texts[: end + 1])))
        shapes = [self._shapes[at] for at in positions]
        return self._rounds.check(self._head, shapes, iter(self._numbers(positions, True)), "".join(texts), target)


def _with_blanks(run: Run) -> str:
    blanks = [chr(FIRST_BLANK + number) for number in run.texts]
    return "".join(chain.from_iterable(zip(run.literals, [*blanks, ""], strict=True)))


@runtime_checkable
class LaysOut(Protocol):
    """A renderer that has the fast way."""

    tokenizer: HuggingFaceTokenizer

    def markers(self) -> list[str]: ...

    def adapt(self, branch: Branch, outcome: Outcome) -> Branch: ...

    def unshown(self, branch: Branch) -> Sequence[str]: ...

    def parted(self, branch: Branch, keeps_tools: bool) -> tuple[Parted, Hashable]: ...

    def layout(self, branch: Branch, parted: Parted, keeps_tools: bool) -> Layout: ...
