"""How a format tells the column parser which keys hold its prompt, its answer and so on.

A format's `map_keys` gets an example value for each key that a file's rows have, and returns `RowKeys`, or None to
leave all such rows to the row parser. It runs once for a set of keys, and not for each row. The column parser must give
just what the format's `parse` would, so `refused` and `guards` name every case that `parse` treats in its own way.
`tests/formats/test_columns.py` compares the two.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Guard = Callable[[Any], object]
"""It is true for a value whose row must be left to the row parser."""


@dataclass(frozen=True)
class RowKeys:
    """Each field names the key that holds that part of a row. A key that is named nowhere here is metadata."""

    messages: str | None = None
    """A whole chat, or the messages before the answer."""
    asks: tuple[str, ...] = ()
    """Texts that are joined into one user turn, with an empty line between each two."""
    answer: str | None = None
    """A text, or a list of one message. In a pair, it is the chosen side."""
    rejected: str | None = None
    """The rejected side of a pair."""
    sides_are_chats: bool = False
    """Each side of the pair repeats the messages before its answer."""
    copy: str | None = None
    """A copy of the chosen side."""
    scores: tuple[str, ...] = ()
    """The score of the chosen side, and that of the rejected side."""
    system: str | None = None
    tools: str | None = None
    refused: frozenset[str] = frozenset()
    """The format's `parse` may read these keys too. A row in which one is not null is left to the row parser."""
    guards: Mapping[str, Guard] = field(default_factory=dict)

    def keys_to_read(self) -> list[str]:
        keys = [self.messages, *self.asks, self.answer, self.rejected, self.copy, *self.scores, self.system, self.tools]
        return [key for key in keys if key]
