"""A layout is a list of the runs in a chat's shape. It describes each sample as a few ranges of that list.

`samples` fills the runs with a chat's texts, tokenizes them once, and slices each sample from those tokens. The rounds
of each form of history lie end to end in the list. So a sample is a few ranges however long its history is: its
*opening*, which is the head with the first round, then the past rounds, the current rounds, its own round, and the
trailer. A *sketch* is such a description of a sample.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from raysft.rendering.branch import Window
from raysft.rendering.jinja.guards import Guards, TextGuard
from raysft.rendering.jinja.rounds import HeadOutline, HeadShape, RenderedRound, RoundForm, RoundRenderer, TextRun
from raysft.rendering.jinja.shapes import MessageShape
from raysft.rendering.jinja.structure import ChatStructure
from raysft.rendering.jinja.verdicts import VerdictCache
from raysft.rendering.renderer import Unsure

MAX_TRIAL_MESSAGES = 200
"""Trials cover each length of sample up to this many messages. Above it, they cover only a few lengths."""
_MESSAGES_WITHOUT_TRIAL = 8
_ALWAYS_CHECKED_ROUNDS = 2


class SketchTarget(NamedTuple):
    """This says where a target lies. Its runs are counted from the start of the sample, not of the layout."""

    first_run: int
    last_run: int
    turn: int
    """The position of the trained message."""


class Sketch(NamedTuple):
    ranges: list[range]
    """The sample is these ranges of the layout's runs, end to end."""
    targets: list[SketchTarget]
    notes: tuple[str, ...]
    """The notes on the sample's last turn."""


class _ChatRound(NamedTuple):
    """This is a rendered round as it occurs in one chat."""

    rendered: RenderedRound
    runs: list[TextRun]
    """The round's runs, with the numbers that their texts have in this chat."""
    ranges: list[range]
    """Where the runs and the trailer lie in the layout. `_place_round` fills this in when it is first asked."""


class _SampleParts(NamedTuple):
    opening: _ChatRound | None
    """This is None if the sample has only one round, since `last_round` then holds the head."""
    past_rounds: range
    current_rounds: range
    last_round: _ChatRound


class Layout:
    """Any method may raise Unsure, and any may add runs and guards.

    Each sketch is checked against the definition, which takes quadratic time in a long chat. Such a chat comes with
    `check_length`, which vouches for the samples of up to a given number of messages. Then only the first two samples
    of a window are checked, and the last sample of a very long chat.
    """

    def __init__(
        self,
        renderer: RoundRenderer,
        tools: tuple[str, ...],
        shapes: tuple[MessageShape, ...],
        is_trained: Sequence[bool],
        verdicts: VerdictCache,
        check_length: Callable[[int], Guards] | None = None,
    ) -> None:
        self._renderer = renderer
        self._shapes = shapes
        self._is_trained = is_trained
        self._verdicts = verdicts
        self._check_length = check_length
        self._checked_length = _MESSAGES_WITHOUT_TRIAL

        self._structure = ChatStructure(tools, shapes)
        self._turns = self._structure.turns
        self._exchange_starts = self._structure.exchange_starts
        head_length = self._structure.head_length
        self._head = HeadShape(tools, shapes[:head_length])
        self._head_outline = HeadOutline(has_tools=bool(tools), message_count=head_length)

        self.whole = Window(kept=range(head_length), start=head_length)
        """The window that holds the whole chat."""
        self.seam = renderer.seam
        self.runs: list[TextRun] = []
        self.trailers: set[TextRun] = set()
        """The runs that end with no seam. One must be put after them before they are tokenized."""
        self.starts: dict[TextRun, int] = {}
        """For each run in which a target starts, the target's offset in it."""
        self.batch_starts = [0]
        """Where each batch of runs starts. The caller appends to this when it has tokenized the runs so far."""
        self.guards: set[TextGuard] = set()

        self._first_index: dict[TextRun, int] = {}
        """Where each run first occurs in `runs`."""
        self._rounds: dict[tuple[int, RoundForm], _ChatRound] = {}
        """The rounds after an opening, by their index and form."""
        self._history_ranges: dict[tuple[int, RoundForm], range] = {}
        """Where each round of history lies in `runs`, by its index and form."""
        self._openings: dict[tuple[int, RoundForm], _ChatRound] = {}
        """The openings, by the start of their window and their form."""
        self._sketches: dict[tuple[int, int], Sketch] = {}
        """The sketches, by the start of their window and the position of their turn."""
        self._place_chat()

    def sketches(self, window: Window, first: int, last: int, notes: list[str]) -> list[Sketch]:
        """Return the samples that train the window's turns from position `first` to `last`, and add to `notes`.

        As in the definition, a turn joins the sample before it if its own sample starts with all of that one.
        """
        sketches: list[Sketch] = []
        previous_index = 0
        for index in range(bisect_left(self._turns, max(first, window.start)), bisect_right(self._turns, last)):
            turn = self._turns[index]
            if not self._is_trained[turn]:
                continue
            sketch = self.sketch(window, turn)
            targets: list[SketchTarget] = []
            if sketches and self._continues(window, previous_index, index):
                targets = sketches.pop().targets
            targets += sketch.targets
            sketches.append(Sketch(sketch.ranges, targets, sketch.notes))
            notes += sketch.notes
            previous_index = index
        return sketches

    def sketch(self, window: Window, turn: int) -> Sketch:
        """Return the window's sample that ends with the turn at this position, with that turn as its one target."""
        if (window.start, turn) in self._sketches:
            return self._sketches[window.start, turn]
        index = bisect_left(self._turns, turn)
        parts = self._sample_parts(window, index)
        ranges: list[range] = []
        if parts.opening:
            ranges += self._place_round(parts.opening)
        ranges.append(self._history_range(parts.past_rounds, "past"))
        ranges.append(self._history_range(parts.current_rounds, "current"))
        history_runs = sum(map(len, ranges))
        ranges += self._place_round(parts.last_round)

        last_round = parts.last_round.rendered
        target = SketchTarget(history_runs + last_round.target_run, history_runs + len(last_round.runs) - 1, turn)
        sketch = Sketch(self._join_neighbours(ranges), [target], last_round.notes)
        self._check_sketch(window, index, sketch, last_round.target_offset)
        self._sketches[window.start, turn] = sketch
        return sketch

    def place_turns(self) -> None:
        """Add the runs of every trained turn now, so that the caller can tokenize them all in one batch."""
        for index, turn in enumerate(self._turns):
            if self._is_trained[turn]:
                self._place_turn(index)

    def follows_trailer(self, run: int) -> bool:
        """Return whether the run at this index comes after a trailer, and so after a seam that is in no sample."""
        return run > 0 and self.runs[run - 1] in self.trailers

    # Which rounds make up a sample

    def _sample_parts(self, window: Window, index: int) -> _SampleParts:
        """Return the parts of the window's sample that ends with the round at this index."""
        first_index = bisect_left(self._turns, window.start)
        opening = self._opening(window, index)
        if index == first_index:
            return _SampleParts(None, range(0), range(0), opening)
        first_current = max(self._exchange_starts[index], first_index + 1)
        past_rounds = range(first_index + 1, first_current)
        current_rounds = range(first_current, index)
        return _SampleParts(opening, past_rounds, current_rounds, self._round(index, "turn"))

    def _continues(self, window: Window, earlier_index: int, index: int) -> bool:
        """Return whether the sample of one round starts with all of an earlier round's, and so can train both."""
        is_opening = earlier_index == bisect_left(self._turns, window.start)
        if not is_opening and self._exchange_starts[index] == self._exchange_starts[earlier_index]:
            # Within one exchange, only the earlier round itself changes its form.
            return self._round(earlier_index, "current").runs == self._round(earlier_index, "turn").runs
        earlier = self._sample_parts(window, earlier_index)
        opening_runs = self._opening(window, index).runs
        if earlier.opening is None:
            return opening_runs == earlier.last_round.runs
        # The user has spoken since, so all the rounds of the earlier exchange have become past.
        return (
            opening_runs == earlier.opening.runs
            and self._round(earlier_index, "past").runs == earlier.last_round.runs
            and all(self._round(i, "past").runs == self._round(i, "current").runs for i in earlier.current_rounds)
        )

    def _opening(self, window: Window, index: int) -> _ChatRound:
        """Return the window's opening, in the form that it has in the sample of the round at this index."""
        first_index = bisect_left(self._turns, window.start)
        form: RoundForm
        if index == first_index:
            form = "turn"
        elif self._exchange_starts[index] <= first_index:
            form = "current"
        else:
            form = "past"
        if (window.start, form) not in self._openings:
            positions = self._positions_after_head(window, self._turns[first_index])
            shapes = tuple([self._shapes[position] for position in positions])
            rendered = self._renderer.render_round(self._head, None, shapes, form)
            text_numbers = self._structure.text_numbers_with_head(positions)
            self._openings[window.start, form] = self._adopt_round(rendered, form, text_numbers)
        return self._openings[window.start, form]

    def _round(self, index: int, form: RoundForm) -> _ChatRound:
        """Return a round that is not the first of its window."""
        if (index, form) in self._rounds:
            return self._rounds[index, form]
        positions = self._structure.rounds[index]
        previous_turn = self._shapes[positions.start - 1]
        shapes = self._shapes[positions.start : positions.stop]
        first_texts = self._structure.first_texts
        text_numbers: Sequence[int] = range(first_texts[positions.start - 1], first_texts[positions.stop])
        try:
            rendered = self._renderer.render_round(self._head_outline, previous_turn, shapes, form)
        except Unsure:  # The template may write the head in a later round, as Mistral's does.
            rendered = self._renderer.render_round(self._head, previous_turn, shapes, form)
            text_numbers = self._structure.text_numbers_with_head(range(positions.start - 1, positions.stop))
        self._rounds[index, form] = self._adopt_round(rendered, form, text_numbers)
        return self._rounds[index, form]

    def _adopt_round(self, rendered: RenderedRound, form: RoundForm, text_numbers: Sequence[int]) -> _ChatRound:
        """Give a rendered round the numbers of this chat's texts, and take on its target, its guards and trailer."""
        runs = [TextRun(run.literals, tuple([text_numbers[text] for text in run.texts])) for run in rendered.runs]
        if form == "turn":
            self._record_target_start(runs[rendered.target_run], rendered.target_offset)
            if any(run.texts for run in rendered.trailer):
                raise Unsure
        self.guards |= rendered.guards
        self.trailers.update(rendered.trailer)
        return _ChatRound(rendered, runs, ranges=[])

    def _record_target_start(self, run: TextRun, offset: int) -> None:
        """A run can have only one start of a target, and that must be known before the run is tokenized."""
        if run in self.starts:
            if self.starts[run] != offset:
                raise Unsure
        elif run in self._first_index and self._first_index[run] < self.batch_starts[-1]:
            raise Unsure
        else:
            self.starts[run] = offset

    def _positions_after_head(self, window: Window, last: int) -> list[int]:
        return window.positions(last)[self._structure.head_length :]

    # Where their runs lie

    def _place_chat(self) -> None:
        """Place the chat's last sample first. It then is one range, and mostly holds the runs of all other samples."""
        last_index = len(self._turns) - 1
        first_current = max(1, self._exchange_starts[last_index])
        self._place_runs(self._opening(self.whole, last_index).runs)
        self._place_history(range(1, first_current), "past")
        self._place_history(range(first_current, last_index), "current")
        if self._is_trained[self._turns[last_index]]:
            self._place_turn(last_index)
        # The samples of an earlier exchange need its rounds as current ones too, all but its last.
        for start, next_start in pairwise(sorted(set(self._exchange_starts))):
            self._place_history(range(max(1, start), next_start - 1), "current")

    def _place_turn(self, index: int) -> None:
        self._place_round(self._sample_parts(self.whole, index).last_round)

    def _place_round(self, chat_round: _ChatRound) -> list[range]:
        """Return where the runs of a turn or an opening lie, with its trailer. Each run is placed by itself."""
        if not chat_round.ranges:
            for run in (*chat_round.runs, *chat_round.rendered.trailer):
                chat_round.ranges.append(self._place_runs([run]))
        return chat_round.ranges

    def _place_history(self, indices: range, form: RoundForm) -> None:
        """Place these rounds end to end."""
        runs_by_round = [self._round(index, form).runs for index in indices]
        start = self._place_runs(list(chain.from_iterable(runs_by_round))).start
        for index, runs in zip(indices, runs_by_round, strict=True):
            self._history_ranges[index, form] = range(start, start + len(runs))
            start += len(runs)

    def _place_runs(self, runs: list[TextRun]) -> range:
        """Return where these runs lie end to end. They are appended to the layout unless they lie so already."""
        if not runs:
            return range(0)
        start = self._first_index.get(runs[0])
        if start is None or self.runs[start : start + len(runs)] != runs:
            start = len(self.runs)
            self.runs += runs
            for index, run in enumerate(runs, start):
                self._first_index.setdefault(run, index)
        return range(start, start + len(runs))

    def _history_range(self, indices: range, form: RoundForm) -> range:
        if not indices:
            return range(0)
        return range(self._history_ranges[indices[0], form].start, self._history_ranges[indices[-1], form].stop)

    def _join_neighbours(self, ranges: list[range]) -> list[range]:
        """Drop the empty ranges, and join those that touch. No range may cross from one batch of runs to the next."""
        joined: list[range] = []
        for runs in filter(None, ranges):
            if joined and joined[-1].stop == runs.start and not self._starts_batch(runs.start):
                joined[-1] = range(joined[-1].start, runs.stop)
            else:
                joined.append(runs)
        return joined

    def _starts_batch(self, run: int) -> bool:
        return self.batch_starts[bisect_right(self.batch_starts, run) - 1] == run

    # Checking a sample against the definition

    def _check_sketch(self, window: Window, index: int, sketch: Sketch, target_offset: int) -> None:
        """Raise Unsure unless the sketch is checked against the definition, or trials vouch for it."""
        turn = self._turns[index]
        if self._check_length:
            message_count = len(window.kept) + turn + 1 - window.start
            while self._checked_length < message_count:
                self._checked_length *= 2
                self.guards |= self._check_length(self._checked_length)
            is_early = index - bisect_left(self._turns, window.start) < _ALWAYS_CHECKED_ROUNDS
            ends_very_long_chat = message_count > MAX_TRIAL_MESSAGES and turn == self._turns[-1]
            if not is_early and not ends_very_long_chat:
                return
        positions = self._positions_after_head(window, turn)
        shapes = tuple([self._shapes[position] for position in positions])
        key = (self._head, shapes, len(window.kept))
        self.guards |= self._verdicts.check_once(key, self._compare_with_definition, positions, sketch, target_offset)

    def _compare_with_definition(self, positions: list[int], sketch: Sketch, target_offset: int) -> Guards:
        run_texts = [self.runs[index].with_placeholders() for index in chain.from_iterable(sketch.ranges)]
        [target] = sketch.targets
        target_start = sum(map(len, run_texts[: target.first_run])) + target_offset
        target_end = sum(map(len, run_texts[: target.last_run + 1]))
        return self._renderer.check_sample(
            self._head,
            shapes=[self._shapes[position] for position in positions],
            numbers=iter(self._structure.text_numbers_with_head(positions)),
            text="".join(run_texts),
            target=range(target_start, target_end),
        )
