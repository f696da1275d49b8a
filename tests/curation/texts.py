"""Made-up texts, copies of them at a chosen similarity, and the slow definitions that the fast paths must match."""

import math
import re
import string
import unicodedata
from collections import Counter

from raysft.curation.words import UNSPACED, folded

HAN = [chr(code) for code in range(0x4E00, 0x4E00 + 3000)]


def some_words(dice, count, chinese=False):
    if chinese:
        return dice.choices(HAN, k=count)
    return ["".join(dice.choices(string.ascii_lowercase, k=dice.randint(2, 7))) for _ in range(count)]


def sentence(dice, count=12):
    return " ".join(some_words(dice, count))


def slow_words(text):
    spaced = "".join(character if unicodedata.category(character)[0] in "LNM" else " " for character in folded(text))
    return re.sub(f"({UNSPACED.pattern})", r" \1 ", spaced).split()


def shingles(text):
    words = slow_words(text)
    return {tuple(words[start : start + 5]) for start in range(max(1, len(words) - 4))}


def jaccard(left, right):
    left_shingles = shingles(left)
    right_shingles = shingles(right)
    return len(left_shingles & right_shingles) / len(left_shingles | right_shingles)


def edited(dice, words, similarity, chinese=False):
    """Return a copy with words replaced at its start and in its middle, at about this Jaccard similarity."""
    changed_shingles = round((len(words) - 4) * (1 - similarity) / (1 + similarity))
    copy = list(words)
    middle = len(words) // 2
    in_middle = max(0, changed_shingles // 2 - 4)
    copy[middle : middle + in_middle] = some_words(dice, in_middle, chinese)
    at_start = changed_shingles
    if in_middle:
        at_start -= in_middle + 4  # new words in the middle also change the four shingles before them
    copy[:at_start] = some_words(dice, at_start, chinese)
    return copy


def slow_coverage(question, turns, questions):
    """Return the fraction of a question's distinctive words that lie in an n-gram of some turn."""
    words = slow_words(question)
    turns = list(map(slow_words, turns))
    distinct_questions = {tuple(slow_words(text)) for text in questions}
    question_counts = Counter(gram for other in distinct_questions for gram in set(_grams(other, 8)))
    boilerplate = {gram for gram, count in question_counts.items() if count >= 3}
    in_boilerplate = _positions_in(words, 8, boilerplate)
    distinctive = [position for position in range(len(words)) if position not in in_boilerplate]
    if not distinctive:
        return float(bool(words) and words in turns)
    coverage = _coverage(words, distinctive, turns, boilerplate)
    if 3 <= len(distinctive) < min(len(words), 16):
        distinctive_words = [words[position] for position in distinctive]
        coverage = max(coverage, _coverage(distinctive_words, range(len(distinctive)), turns, boilerplate))
    return coverage


def _grams(words, size):
    return [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]


def _positions_in(words, size, grams):
    """Return the positions of the words that lie in any of these n-grams."""
    positions = set()
    for start, gram in enumerate(_grams(words, size)):
        if gram in grams:
            positions.update(range(start, start + size))
    return positions


def _coverage(words, distinctive, turns, boilerplate):
    size = min(8, len(words))
    if size < 3:
        longest_turn = size
    elif size < 8:
        longest_turn = size + 12
    else:
        longest_turn = math.inf
    turn_grams = {gram for turn in turns if len(turn) <= longest_turn for gram in _grams(turn, size)}
    covered = len(_positions_in(words, size, turn_grams - boilerplate).intersection(distinctive))
    if covered < min(len(distinctive), 8):
        return 0
    return covered / len(distinctive)


def left_out(store, reason):
    return [reject for reject in store.rejects() if reject["reason"] == reason]


def lines(store, side="train"):
    return sorted(sample.line for sample in store.samples(side))
