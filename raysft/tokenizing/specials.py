"""Special-token text inside messages.

To be encoded as characters, such text goes through the template in disguise: its first character is swapped for a
Unicode noncharacter. The text keeps its length, and any special token in the rendering is then the template's own.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress, count, groupby, repeat
from operator import contains, itemgetter
from typing import Any

import numpy as np

from raysft.errors import Reject
from raysft.ragged import Flags

_DISGUISES = [chr(code) for code in range(0xFDD0, 0xFDEE)]
MARK_OPEN, MARK_CLOSE = "\ufdee", "\ufdef"
"""Two more noncharacters, kept for finding a template's generation marks."""


class Finder:
    """Finds any of some strings. Most texts lack even their first characters, which is far quicker to see."""

    def __init__(self, strings: Iterable[str]) -> None:
        ordered = sorted({string for string in strings if string}, key=lambda string: (-len(string), string))
        self.strings = tuple(ordered)
        self.firsts = sorted({string[0] for string in ordered})
        self.pattern = re.compile("|".join(map(re.escape, ordered)) or "(?!)")

    def find(self, text: str) -> str | None:
        for first in self.firsts:
            if first in text:
                found = self.pattern.search(text)
                return found[0] if found else None
        return None

    def is_in_each(self, texts: Sequence[str]) -> Flags:
        found = np.zeros(len(texts), bool)
        for first, search in self._searches:
            for at in compress(count(), map(contains, texts, repeat(first))):
                if search(texts[at]):
                    found[at] = True
        return found

    @cached_property
    def _searches(self) -> list[tuple[str, Callable[[str], object]]]:
        """A pattern whose strings all begin alike is several times as quick."""
        groups = groupby(sorted(self.strings), itemgetter(0))
        return [(first, re.compile("|".join(map(re.escape, group))).search) for first, group in groups]


class Specials(Finder):
    def __init__(self, tokens: Iterable[str]) -> None:
        super().__init__(tokens)
        self._disguise = dict(zip(self.firsts, _DISGUISES, strict=False))
        self._reveal = {ord(disguise): first for first, disguise in self._disguise.items()}
        self._opening = re.compile(f"(?={self.pattern.pattern}).", re.DOTALL)
        self.disguised = re.compile(f"[{_DISGUISES[0]}-{_DISGUISES[-1]}]")

    def check(self, text: str) -> None:
        """Refuse a text in which a disguise could not be told from the data."""
        if self.disguised.search(text) or len(self.firsts) > len(_DISGUISES):
            raise Reject(
                "special_token",
                "its special-token text cannot be encoded as characters beside Unicode noncharacters (U+FDD0 on). "
                "Remove one or the other.",
            )

    def escape(self, value: Any) -> Any:
        """A JSON value with all special-token text in disguise."""
        if isinstance(value, str):
            return self._opening.sub(lambda found: self._disguise[found[0]], value) if self.find(value) else value
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def are_intact(self, text: str) -> bool:
        """Whether a template has left each token in disguise as it was, and has not escaped it for JSON or HTML."""
        revealed = self.reveal(text)
        places = (found.start() for found in self.disguised.finditer(text))
        return "\\ufdd" not in text and all(self.pattern.match(revealed, place) for place in places)

    def reveal(self, text: str) -> str:
        return text.translate(self._reveal)
