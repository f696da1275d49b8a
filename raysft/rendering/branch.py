"""A branch is one path through a chat's tree of messages, and is what a renderer takes.

A message's *position* is its index in the branch. Its *number* is its index in the record, which users see.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raysft.types import Image, Message


@dataclass(slots=True)
class Branch:
    """A branch holds the messages of one path, and the weight at which each is trained on this path."""

    messages: list[Message]
    weights: list[float]
    numbers: Sequence[int]
    """Each message's index in the record."""
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None
    """The record's own template variables, such as `enable_thinking`."""
    escaped: bool = False
    """Whether special-token text in the branch is escaped, as `tokenizing.specials` describes."""
    adapted_for: str = ""
    """The name of the template that the branch has already been rewritten for, if any."""
    images: Mapping[str, Image] | None = None
    """The images, by the marks that stand for them in the texts."""

    def select(self, positions: Sequence[int], first: int, last: int) -> "Branch":
        """Return a branch of the messages at `positions`. Only those from position `first` to `last` are trained."""
        return replace(
            self,
            messages=[self.messages[position] for position in positions],
            weights=[self.weights[position] if first <= position <= last else 0.0 for position in positions],
            numbers=[self.numbers[position] for position in positions],
        )


def count_opening_system_messages(roles: Sequence[str]) -> int:
    """Return how many system messages open a chat with these roles, or 0 if it has no other message."""
    for position, role in enumerate(roles):
        if role not in ("system", "developer"):
            return position
    return 0


class Window(NamedTuple):
    """A window is a part of a long branch that is rendered as a chat of its own."""

    kept: Sequence[int]
    """The positions before `start` that the window holds too, such as the system prompt's."""
    start: int

    def positions(self, last: int) -> list[int]:
        """Return the positions of the window's messages, up to and including `last`."""
        return [*self.kept, *range(self.start, last + 1)]
