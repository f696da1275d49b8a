"""This file finds and escapes special-token text inside messages, such as a user who types `<|im_end|>`.

Such text must be encoded as ordinary characters, and not as the token. So it is *escaped* before it goes through the
template: its first character is swapped for a Unicode noncharacter. The text keeps its length, and any special token
in the rendering is then the template's own. The tokenizer unescapes it.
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

_ESCAPES = [chr(code) for code in range(0xFDD0, 0xFDEE)]
ESCAPE_PATTERN = re.compile(f"[{_ESCAPES[0]}-{_ESCAPES[-1]}]")

# These two further noncharacters are put around the text of a template's `{% generation %}` blocks.
MARK_OPEN = "\ufdee"
MARK_CLOSE = "\ufdef"

_MATCHES_NOTHING = "(?!)"


def any_string_pattern(strings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the strings, and tries them in their order."""
    return re.compile("|".join(map(re.escape, strings)) or _MATCHES_NOTHING)


class Finder:
    """A finder searches texts for any of some strings, and prefers the longest.

    Most texts lack even the strings' first characters, which is far quicker to see than to run a pattern.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = tuple(sorted(set(filter(None, strings)), key=lambda string: (-len(string), string)))
        self.pattern = any_string_pattern(self.strings)
        self._first_characters = sorted({string[0] for string in self.strings})

    def find(self, text: str) -> str | None:
        """Return the string that occurs first in the text, or None."""
        for character in self._first_characters:
            if character in text:
                match = self.pattern.search(text)
                return match[0] if match else None
        return None

    def occurs_in(self, texts: Sequence[str]) -> Flags:
        """Return, for each text, whether any of the strings occurs in it."""
        has_match = np.zeros(len(texts), bool)
        for character, search in self._searches_by_first_character.items():
            # This finds the indices of the texts that have the character, with no Python step for each text.
            candidates = compress(count(), map(contains, texts, repeat(character)))
            for index in candidates:
                if search(texts[index]):
                    has_match[index] = True
        return has_match

    @cached_property
    def _searches_by_first_character(self) -> dict[str, Callable[[str], object]]:
        """A pattern is several times as quick if all its strings begin alike."""
        groups = groupby(sorted(self.strings), itemgetter(0))
        return {character: any_string_pattern(strings).search for character, strings in groups}


class Specials(Finder):
    """This finds a tokenizer's special tokens in texts, and escapes them."""

    def __init__(self, tokens: Iterable[str]) -> None:
        super().__init__(tokens)
        self._escape_of = dict(zip(self._first_characters, _ESCAPES, strict=False))
        self._unescape_table = {ord(escape): character for character, escape in self._escape_of.items()}
        self._first_character_of_token = re.compile(f"(?={self.pattern.pattern}).", re.DOTALL)

    def check(self, text: str) -> None:
        """Raise Reject if the text cannot be escaped, as when it holds a noncharacter of its own."""
        if ESCAPE_PATTERN.search(text) or len(self._first_characters) > len(_ESCAPES):
            raise Reject(
                "special_token",
                "its special-token text cannot be encoded as characters beside Unicode noncharacters (U+FDD0 on). "
                "Remove one or the other.",
            )

    def escape(self, value: Any) -> Any:
        """Return a JSON value with all its special-token text escaped."""
        if isinstance(value, str):
            if not self.find(value):
                return value
            return self._first_character_of_token.sub(lambda match: self._escape_of[match[0]], value)
        if isinstance(value, list):
            return [self.escape(element) for element in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(element) for key, element in value.items()}
        return value

    def unescape(self, text: str) -> str:
        return text.translate(self._unescape_table)

    def are_intact(self, text: str) -> bool:
        """Return whether each escaped token in a rendering is as it was. A template may rewrite it for JSON or HTML."""
        if "\\ufdd" in text:
            return False
        unescaped = self.unescape(text)
        return all(self.pattern.match(unescaped, escape.start()) for escape in ESCAPE_PATTERN.finditer(text))
