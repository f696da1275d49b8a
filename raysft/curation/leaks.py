"""Finding benchmark questions in any turn of a record, by Tülu 3's rule, for the recipe key `decontaminate`.

An 8-gram that several questions have, such as part of a benchmark's instructions, is boilerplate. The words of a
question that lie in no boilerplate are its distinctive words, and it has leaked into a record if over half of those lie
in 8-grams that the record also has. A question of under 8 words must occur whole, and be a good part of its turn. One
of under 3 words must be a user's whole turn.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raysft.curation.sorted_hashes import SortedHashes
from raysft.curation.texts import searched_turns
from raysft.curation.words import HashArray, Words, ngrams, ngrams_within_texts, words_of
from raysft.ragged import Flags, Indices, bounds_of, lengths_of, owners_of, spread
from raysft.types import Record

_GRAM_WORDS = 8
_FEWEST_WORDS_INSIDE_A_TURN = 3
_MOST_WORDS_AROUND = 12
"""The turn that holds a question of under 8 words may have this many other words."""
_BOILERPLATE_QUESTIONS = 3
"""An 8-gram of this many different questions is boilerplate. No other has as many, so a search takes linear time."""


class Question(NamedTuple):
    """A question of a benchmark. Its `repr` is hashed into the names of work files, so its names must not change."""

    benchmark: str
    source: str
    """The name of its file."""
    line: int
    text: str


class Leak(NamedTuple):
    """A question that was found in a record."""

    record: int
    """The record's index in the batch that was searched."""
    question: int
    """The question's index in `Questions.all`."""
    coverage: float
    """The fraction of the question's distinctive words that the record has."""
    turn: str
    """The text of the turn with the first match."""


class _Match(NamedTuple):
    """A pattern that was found in a batch of turns."""

    pattern: int
    coverage: float
    turn: int


class Questions:
    """The questions of all benchmarks, with a sorted table of their n-grams.

    A pattern is a sequence of words to search for. Each question is one, and equal questions share theirs. A question
    with boilerplate and only a few distinctive words has a second pattern, of those words alone.
    """

    def __init__(self, questions: Sequence[Question]) -> None:
        self.all = list(questions)
        patterns, self._questions_of_pattern = _distinct_questions(questions)
        whole = Words.concatenate(patterns)
        boilerplate = _find_boilerplate(whole)
        is_distinctive = whole.by_text(_are_distinctive(whole, boilerplate))

        for index in range(len(patterns)):
            distinctive = patterns[index][is_distinctive[index]]
            has_boilerplate = len(distinctive) < len(patterns[index])
            if has_boilerplate and _FEWEST_WORDS_INSIDE_A_TURN <= len(distinctive) < 2 * _GRAM_WORDS:
                patterns.append(distinctive)
                is_distinctive.append(np.ones(len(distinctive), bool))
                self._questions_of_pattern.append(self._questions_of_pattern[index])

        self._build_table(Words.concatenate(patterns), np.concatenate(is_distinctive), boilerplate)
        self._all_boilerplate = {
            patterns[index].tobytes(): index
            for index in np.flatnonzero(self._distinctive_counts == 0).tolist()
            if len(patterns[index])
        }
        """The patterns with no distinctive word, by their words. Each is found only as a whole turn."""

    def _build_table(self, patterns: Words, is_distinctive: Flags, boilerplate: HashArray) -> None:
        """Sort the patterns' n-grams: the 8-grams of a long pattern, and the whole of a short one."""
        lengths = np.diff(patterns.starts)
        self._pattern_of_word = owners_of(lengths).astype(np.int32)
        self._gram_sizes = np.minimum(lengths, _GRAM_WORDS)
        self._used_sizes = set(self._gram_sizes.tolist())
        self._distinctive_before = bounds_of(is_distinctive)
        """For each position, the number of distinctive words before it."""
        self._distinctive_counts = np.diff(self._distinctive_before[patterns.starts])

        size_at_word = self._gram_sizes[self._pattern_of_word]
        opens_gram = patterns.left_in_text() >= size_at_word
        hashes_by_size = []
        positions_by_size = []
        for size, grams in enumerate(ngrams(patterns.hashes, _GRAM_WORDS), 1):
            positions = np.flatnonzero(opens_gram & (size_at_word == size))
            hashes_by_size.append(grams[positions])
            positions_by_size.append(positions)

        hashes = np.concatenate(hashes_by_size)
        order = np.argsort(hashes)
        order = order[~np.isin(hashes[order], boilerplate)]
        self._grams = SortedHashes(hashes[order])
        self._gram_positions = np.concatenate(positions_by_size)[order]

    def leaks(self, records: Sequence[Record]) -> list[Leak]:
        """Return every question that each record has, in the order of the records."""
        turns_by_record = list(map(searched_turns, records))
        record_of_turn = owners_of(lengths_of(turns_by_record))
        turns = [turn for record_turns in turns_by_record for turn in record_turns]
        texts = [text for text, _ in turns]
        is_from_user = np.array([from_user for _, from_user in turns], bool)
        words = words_of(texts)

        grams, turn_of_gram = self._find_grams(words, is_from_user)
        record_of_gram = record_of_turn[turn_of_gram]
        matches: list[_Match] = []
        for record in np.unique(record_of_gram).tolist():
            is_in_record = record_of_gram == record
            matches += self._match_record(grams[is_in_record], turn_of_gram[is_in_record])
        matches += self._match_whole_turns(words)

        # A question may match by both of its patterns. The better match comes later, and replaces the other.
        leaks = {}
        for match in sorted(matches, key=lambda match: match.coverage):
            record = int(record_of_turn[match.turn])
            for question in self._questions_of_pattern[match.pattern]:
                leaks[record, question] = Leak(record, question, match.coverage, texts[match.turn])
        return sorted(leaks.values())

    def _find_grams(self, turns: Words, is_from_user: Flags) -> tuple[HashArray, Indices]:
        """Return the n-grams of these turns that a pattern also has, and the index of the turn that holds each."""
        known_grams = [np.empty(0, np.uint64)]
        known_turns = [np.empty(0, np.int64)]
        for size, grams in enumerate(ngrams(turns.hashes, _GRAM_WORDS), 1):
            if size not in self._used_sizes:
                continue
            positions, _ = self._grams.find(grams)
            turn_indices = turns.texts_at(positions)
            turn_ends = turns.starts[turn_indices + 1]
            turn_lengths = turn_ends - turns.starts[turn_indices]
            is_valid = positions + size <= turn_ends
            if size < _FEWEST_WORDS_INSIDE_A_TURN:
                is_valid &= (turn_lengths == size) & is_from_user[turn_indices]
            elif size < _GRAM_WORDS:
                is_valid &= turn_lengths <= size + _MOST_WORDS_AROUND
            known_grams.append(grams[positions[is_valid]])
            known_turns.append(turn_indices[is_valid])
        return np.concatenate(known_grams), np.concatenate(known_turns)

    def _match_record(self, grams: HashArray, turn_of_gram: Indices) -> list[_Match]:
        """Return the patterns that one record's n-grams cover enough of."""
        grams, first_uses = np.unique(grams, return_index=True)

        # A hit is a row of the table that holds one of these n-grams. They are put in the order of the patterns' words.
        first_rows = np.searchsorted(self._grams.hashes, grams)
        row_counts = np.searchsorted(self._grams.hashes, grams, "right") - first_rows
        hit_starts = self._gram_positions[spread(first_rows, row_counts)]
        hit_turns = np.repeat(turn_of_gram[first_uses], row_counts)
        order = np.argsort(hit_starts)
        hit_starts = hit_starts[order]
        hit_turns = hit_turns[order]
        hit_patterns = self._pattern_of_word[hit_starts]

        # A hit ends where the next one starts, so that no word counts twice.
        words_to_next_hit = np.diff(hit_starts, append=len(self._pattern_of_word))
        hit_ends = hit_starts + np.minimum(self._gram_sizes[hit_patterns], words_to_next_hit)
        covered_by_hit = self._distinctive_before[hit_ends] - self._distinctive_before[hit_starts]

        patterns, first_hits = np.unique(hit_patterns, return_index=True)
        covered = np.add.reduceat(covered_by_hit, first_hits)
        distinctive = self._distinctive_counts[patterns]
        # Where there are only a few distinctive words, they must all be there, as a short question's must.
        has_leaked = (covered > distinctive / 2) & (covered >= np.minimum(distinctive, _GRAM_WORDS))
        coverages = covered[has_leaked] / distinctive[has_leaked]
        first_turns = hit_turns[first_hits[has_leaked]]
        return list(map(_Match, patterns[has_leaked].tolist(), coverages.tolist(), first_turns.tolist()))

    def _match_whole_turns(self, turns: Words) -> Iterator[_Match]:
        if not self._all_boilerplate:
            return
        for turn, words in enumerate(turns.by_text(turns.hashes)):
            pattern = self._all_boilerplate.get(words.tobytes())
            if pattern is not None:
                yield _Match(pattern, 1.0, turn)


def _distinct_questions(questions: Sequence[Question]) -> tuple[list[HashArray], list[list[int]]]:
    """Return each distinct sequence of words, and for each the indices of the questions that consist of it."""
    words = words_of([question.text for question in questions])
    indices_by_words: dict[bytes, list[int]] = {}
    for index, hashes in enumerate(words.by_text(words.hashes)):
        indices_by_words.setdefault(hashes.tobytes(), []).append(index)
    return [np.frombuffer(data, np.uint64) for data in indices_by_words], list(indices_by_words.values())


def _find_boilerplate(questions: Words) -> HashArray:
    grams, positions = ngrams_within_texts(questions, _GRAM_WORDS)
    question_indices = questions.texts_at(positions).astype(np.uint64)
    once_per_question = np.unique(np.stack([grams, question_indices], axis=1), axis=0)[:, 0]
    distinct, question_counts = np.unique(once_per_question, return_counts=True)
    return distinct[question_counts >= _BOILERPLATE_QUESTIONS]


def _are_distinctive(questions: Words, boilerplate: HashArray) -> Flags:
    """Return, for each word, whether it lies in no boilerplate."""
    grams, positions = ngrams_within_texts(questions, _GRAM_WORDS)
    boilerplate_starts = positions[np.isin(grams, boilerplate)]
    is_distinctive = np.ones(len(questions.hashes), bool)
    for offset in range(_GRAM_WORDS):
        is_distinctive[boilerplate_starts + offset] = False
    return is_distinctive
