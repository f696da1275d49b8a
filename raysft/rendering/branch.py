"""A branch is one path through a chat, and is what a renderer takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raysft.types import Image, Message


@dataclass(slots=True)
class Branch:
    """One path through a chat, with the weight at which each message is trained on this path."""

    messages: list[Message]
    weights: list[float]
    numbers: Sequence[int]
    """Each message's index in the record."""
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None
    escaped: bool = False
    """Special-token text in it stands in disguise; see `specials`."""
    adapted_for: str = ""
    """The name of the template that it has been rewritten for already."""
    images: Mapping[str, Image] | None = None
    """By their marks in the texts."""

    def select(self, positions: Sequence[int], first: int, last: int) -> "Branch":
        """These messages alone, with only those from position `first` to `last` trained."""
        weights = [self.weights[at] if first <= at <= last else 0.0 for at in positions]
        messages, numbers = [self.messages[at] for at in positions], [self.numbers[at] for at in positions]
        return replace(self, messages=messages, weights=weights, numbers=numbers)


def head_of(roles: Sequence[str]) -> int:
    """How many system messages open a chat of these roles."""
    return next((at for at, role in enumerate(roles) if role not in ("system", "developer")), 0)


class Window(NamedTuple):
    """A part of a branch that is written as a chat of its own."""

    kept: Sequence[int]
    """The positions before `start` that it holds."""
    start: int

    def positions(self, last: int) -> list[int]:
        return [*self.kept, *range(self.start, last + 1)]
