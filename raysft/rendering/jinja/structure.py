"""A chat's structure says where its head, its rounds and its exchanges lie, and how its texts are numbered.

An *exchange* is a round in which the user speaks, with the rounds of tool use that follow it. The structure follows
from the chat's shape alone, and needs no template. `layout` and `trials` use it.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from raysft.rendering.branch import count_opening_system_messages
from raysft.rendering.jinja.shapes import MessageShape, count_placeholders
from raysft.rendering.renderer import Unsure

_MAX_TEXTS = 130_000
"""There are only about this many private-use characters to serve as placeholders."""


def round_positions(shapes: Sequence[MessageShape]) -> list[range]:
    """Return the positions of each round's messages. Raise Unsure if there is no round, or a turn has no prompt."""
    roles = [shape.role for shape in shapes]
    rounds = []
    start = count_opening_system_messages(roles)
    for position, role in enumerate(roles):
        if role == "assistant":
            if position == start:
                raise Unsure
            rounds.append(range(start, position + 1))
            start = position + 1
    if not rounds:
        raise Unsure
    return rounds


class ChatStructure:
    """Messages are counted by their *position*, rounds by their *index*, and texts by their *number*."""

    def __init__(self, tools: tuple[str, ...], shapes: tuple[MessageShape, ...]) -> None:
        roles = [shape.role for shape in shapes]
        self.head_length = count_opening_system_messages(roles)
        self.rounds = round_positions(shapes)
        self.turns = [positions[-1] for positions in self.rounds]
        """The position of each round's assistant turn."""

        self.exchange_starts: list[int] = []
        """For each round, the index of the first round of its exchange."""
        exchange_start = 0
        for index, positions in enumerate(self.rounds):
            if "user" in roles[positions.start : positions.stop]:
                exchange_start = index
            self.exchange_starts.append(exchange_start)

        text_counts = {shape: shape.count_texts() for shape in set(shapes)}
        self.first_texts = list(accumulate([text_counts[shape] for shape in shapes], initial=count_placeholders(tools)))
        """The number of each message's first text, and then the number of texts. The tools' texts come first."""
        if self.first_texts[-1] > _MAX_TEXTS:
            raise Unsure

    def text_numbers_with_head(self, positions: Iterable[int]) -> list[int]:
        """Return the numbers of the head's texts, and then those of the messages at these positions."""
        numbers = list(range(self.first_texts[self.head_length]))
        for position in positions:
            numbers += range(self.first_texts[position], self.first_texts[position + 1])
        return numbers
