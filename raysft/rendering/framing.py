"""These types describe the text that a template writes around an answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from raysft.tokenizing.tokenizer import shared_length


@dataclass(frozen=True)
class EmptyThought:
    """The think block that a server supplies when thinking is off."""

    opening: str
    closing: str
    space: str
    """The white space after it that the server supplies too."""

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{re.escape(self.opening)}\s*)?{re.escape(self.closing)}")

    def skipped(self, text: str, start: int) -> int:
        """Where the block ends, if the turn at `start` opens with it, and else `start`. A prompt may have opened it."""
        block = self._pattern.match(text, start)
        if not block:
            return start
        return block.end() + shared_length(self.space, text[block.end() : block.end() + len(self.space)])


class Framing(NamedTuple):
    """What a template writes around a plain answer."""

    header: str
    stop: str
    markers: Sequence[str]
    """All the markers in a short chat."""
    empty_thought: EmptyThought | None = None
