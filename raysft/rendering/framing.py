"""The framing of an answer is the text that a template writes around it.

`samples.rendered` uses it to find the answers in a text that was rendered before raysft got it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from raysft.tokenizing.tokenizer import common_prefix_length


@dataclass(frozen=True)
class EmptyThought:
    """This is the empty think block that a server supplies when thinking is off, such as `<think></think>`."""

    opening: str
    closing: str
    space: str
    """The white space after the block, which the server supplies too."""

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        # The opening tag is optional, since the generation prompt may have written it already.
        return re.compile(rf"\s*(?:{re.escape(self.opening)}\s*)?{re.escape(self.closing)}")

    def skip(self, text: str, start: int) -> int:
        """Return where the block ends if the turn at `start` opens with it, and otherwise `start`."""
        block = self._pattern.match(text, start)
        if not block:
            return start
        following = text[block.end() : block.end() + len(self.space)]
        return block.end() + common_prefix_length(self.space, following)


class Framing(NamedTuple):
    """A template writes `header` before a plain answer, and `stop` after it."""

    header: str
    stop: str
    markers: Sequence[str]
    """All the markers that the template writes in a short chat."""
    empty_thought: EmptyThought | None = None
