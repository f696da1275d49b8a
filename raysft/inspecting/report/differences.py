"""Find the words in which two similar texts differ, so that the report can mark them."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

from raysft.curation.words import UNSPACED, folded

# A word keeps the white space after it. In a script that has no spaces, each character counts as a word.
_WORD = re.compile(rf"{UNSPACED.pattern}\s*|(?:(?!{UNSPACED.pattern})\S)+\s*|\s+")


class ComparedText(NamedTuple):
    text: str
    differs: bool
    """Whether the other text lacks this piece."""


def compare_texts(left_text: str, right_text: str) -> tuple[list[ComparedText], list[ComparedText]]:
    """Return each text in pieces. Case and punctuation make no difference."""
    left_words = _WORD.findall(left_text)
    right_words = _WORD.findall(right_text)
    matcher = SequenceMatcher(None, _bare(left_words), _bare(right_words), autojunk=False)
    left_pieces = []
    right_pieces = []
    for change, left_start, left_end, right_start, right_end in matcher.get_opcodes():
        differs = change != "equal"
        if left_end > left_start:
            left_pieces.append(ComparedText("".join(left_words[left_start:left_end]), differs))
        if right_end > right_start:
            right_pieces.append(ComparedText("".join(right_words[right_start:right_end]), differs))
    return left_pieces, right_pieces


def _bare(words: list[str]) -> list[str]:
    return [re.sub(r"\W", "", folded(word)) for word in words]
