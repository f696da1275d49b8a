"""Picking the words that tell a record from the others with which it shares text. `likeness.py` compares those.

Records that share text are either different inputs to one instruction, or many copies of one record with small edits.
The words of an input must be compared, and those of an edit must not. The words to compare are called varying.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from raysft.curation.words import HashArray

_LONGEST_EDIT = 2
"""An edit changes at most this many words in a row."""
_FEWEST_TO_COMPARE = 8
"""Fewer varying words than this cannot be nearly the same, so the whole texts must be equal."""
_LONG_ANSWER_WORDS = 30
_SHARED_IN_A_COPY = 0.75
"""A long answer is a copy if other answers have this fraction of its words."""
_MOST_COPIES_OF_A_QUESTION = 7
_NO_WORDS = np.empty(0, np.uint64)


class MarkedText(NamedTuple):
    """The words of one text, each marked with the number of texts that share it."""

    words: HashArray
    sharers: NDArray[np.uint32]
    """This comes from `SharedText.sharers`, and is 0 for a word that is not shared."""

    def unshared(self) -> HashArray:
        return self.words[self.sharers == 0]

    def is_shared_but_for_edits(self) -> bool:
        shared = np.flatnonzero(self.sharers)
        gaps = np.diff(shared, prepend=-1, append=len(self.words)) - 1
        return len(shared) > 0 and gaps.max() <= _LONGEST_EDIT


def varying_in_record(prompt: MarkedText, answer: MarkedText) -> tuple[HashArray, HashArray]:
    """Return the varying words of the prompt and of the answer. A copy has none, and is compared only as a whole."""
    if _is_copied(answer, prompt):
        has_stock_text = prompt.sharers.any() or answer.is_shared_but_for_edits()
        if prompt.is_shared_but_for_edits() or not has_stock_text:
            return _NO_WORDS, _NO_WORDS
        return prompt.unshared(), _NO_WORDS
    prompt_words = prompt.unshared()
    answer_words = answer.unshared()
    if len(prompt_words) + len(answer_words) < _FEWEST_TO_COMPARE:
        return _as_one_word(np.concatenate([prompt.words, answer.words])), _NO_WORDS
    return prompt_words, answer_words


def varying_in_question(question: MarkedText) -> HashArray:
    """Return the varying words of a question.

    With no answer to go by, a word or two that differ are an input only where many questions share the rest.
    """
    if question.is_shared_but_for_edits() and question.sharers.max() <= _MOST_COPIES_OF_A_QUESTION:
        return _NO_WORDS
    unshared = question.unshared()
    if len(unshared) < _FEWEST_TO_COMPARE:
        return _as_one_word(question.words)
    return unshared


def _is_copied(answer: MarkedText, prompt: MarkedText) -> bool:
    if len(answer.words) < _LONG_ANSWER_WORDS:
        return False
    if not len(prompt.words):  # plain text, which holds its own instruction and input
        return answer.is_shared_but_for_edits()
    return int(np.count_nonzero(answer.sharers)) >= _SHARED_IN_A_COPY * len(answer.words)


def _as_one_word(words: HashArray) -> HashArray:
    """Hash the words into one, so that they match only the very same words."""
    return np.array([xxh3_64_intdigest(words.tobytes())], np.uint64)
