"""The canonical row. A format says which of a file's keys hold its fields, once for each set of keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Guard = Callable[[Any], object]
"""It is true for a value that makes its row a case for `parse_record`."""


@dataclass(frozen=True)
class RowKeys:
    """The key that holds each field. A key that is named nowhere here is metadata."""

    messages: str | None = None
    """A whole chat, or the messages before the answer."""
    asks: tuple[str, ...] = ()
    """Texts that make one user's turn, with a blank line between each two."""
    answer: str | None = None
    """A text, or a list of one message. Of a pair, it is the better side."""
    rejected: str | None = None
    """The worse side of a pair."""
    sides_are_chats: bool = False
    """The two sides each repeat the messages before their answer."""
    copy: str | None = None
    """It repeats the better side."""
    scores: tuple[str, ...] = ()
    """Those of the two sides."""
    system: str | None = None
    tools: str | None = None
    refused: frozenset[str] = frozenset()
    """The format may read these too. A row in which one is not null is left to `parse_record`."""
    guards: Mapping[str, Guard] = field(default_factory=dict)

    def read(self) -> list[str]:
        keys = [self.messages, *self.asks, self.answer, self.rejected, self.copy, *self.scores, self.system, self.tools]
        return [key for key in keys if key]
