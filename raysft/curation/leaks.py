"""Finding benchmark questions in records, by Tülu 3's rule.

A question has leaked into a record if over half of its words lie in 8-grams that the record's user turns also have. A
question of under 8 words must occur whole, and one of under 3 words must be a whole turn.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.curation.texts import user_turns
from raysft.curation.words import Hashes, Words, ngrams, words_left, words_of
from raysft.types import Record

GRAM_WORDS = 8
_FEWEST_INSIDE = 3
_FILTER_BITS = 24


class Question(NamedTuple):
    benchmark: str
    source: str
    """Its file."""
    line: int
    text: str


class Leak(NamedTuple):
    record: int
    """Its index in the batch."""
    question: int
    share: float
    """Of the question's words."""
    turn: str
    """The user turn with the first match."""


class Questions:
    """The questions of all benchmarks, with a sorted table of their n-grams."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.all = list(questions)
        words = words_of([question.text for question in questions])
        self._sizes = np.diff(words.starts)
        self._owners = np.repeat(np.arange(len(questions), dtype=np.int32), self._sizes)
        self._gram_sizes = np.minimum(self._sizes, GRAM_WORDS)
        wanted, left = self._gram_sizes[self._owners], words_left(words.starts)
        places = [np.flatnonzero((wanted == size) & (left >= size)) for size in range(1, GRAM_WORDS + 1)]
        grams = np.concatenate([one[at] for one, at in zip(ngrams(words.hashes, GRAM_WORDS), places, strict=True)])
        order = np.argsort(grams)
        self._grams, self._places = grams[order], np.concatenate(places)[order]
        self._used_sizes = set(self._gram_sizes.tolist())

    @cached_property
    def _filter(self) -> NDArray[np.bool_]:
        """False for the top bits of most n-grams that no question has. It saves a binary search for each word."""
        table = np.zeros(1 << _FILTER_BITS, bool)
        table[_top(self._grams)] = True
        return table

    def leaks(self, records: Sequence[Record]) -> list[Leak]:
        """Every question that each record has, in the order of the records."""
        asked = list(map(user_turns, records))
        turns = [turn for own in asked for turn in own]
        grams, in_turn = self._shared_grams(words_of(turns))
        in_record = np.repeat(np.arange(len(records)), list(map(len, asked)))[in_turn]
        found = []
        for record in np.unique(in_record).tolist():
            own = np.flatnonzero(in_record == record)
            distinct, first = np.unique(grams[own], return_index=True)
            for question, share, gram in self._matched(distinct):
                found.append(Leak(record, question, share, turns[in_turn[own[first[gram]]]]))
        return found

    def _shared_grams(self, words: Words) -> tuple[Hashes, NDArray[np.int64]]:
        """The n-grams of some turns that a question also has, and the turn of each."""
        shared, turns = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
        for size, grams in enumerate(ngrams(words.hashes, GRAM_WORDS), 1):
            if size not in self._used_sizes:
                continue
            at = np.flatnonzero(self._filter.take(_top(grams)))
            at = at[self._grams.take(np.searchsorted(self._grams, grams[at]), mode="clip") == grams[at]]
            turn = np.searchsorted(words.starts, at, "right") - 1
            start, end = words.starts[turn], words.starts[turn + 1]
            fits = at + size <= end if size >= _FEWEST_INSIDE else end - start == size
            shared.append(grams[at[fits]])
            turns.append(turn[fits])
        return np.concatenate(shared), np.concatenate(turns)

    def _matched(self, grams: Hashes) -> list[tuple[int, float, int]]:
        """Each question that these distinct n-grams cover over half of: its index, that share, and one n-gram's."""
        low, high = np.searchsorted(self._grams, grams), np.searchsorted(self._grams, grams, "right")
        gram = np.repeat(np.arange(len(grams)), high - low)
        places = self._places[np.arange(len(gram)) + (high - np.cumsum(high - low))[gram]]
        order = np.argsort(places)
        places, gram = places[order], gram[order]
        owners = self._owners[places]
        covered = np.minimum(self._gram_sizes[owners], np.diff(places, append=len(self._owners)))
        questions, first = np.unique(owners, return_index=True)
        shares = np.add.reduceat(covered, first) / self._sizes[questions]
        over = shares > 0.5
        return list(zip(questions[over].tolist(), shares[over].tolist(), gram[first[over]].tolist(), strict=True))


def _top(grams: Hashes) -> NDArray[np.int64]:
    return (grams >> np.uint64(64 - _FILTER_BITS)).view(np.int64)
