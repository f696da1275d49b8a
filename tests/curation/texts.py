"""Made-up texts, copies of them at a chosen similarity, and the slow definitions that the fast paths must match."""

import re
import string
import unicodedata

from raysft.curation.words import UNSPACED, folded

HAN = [chr(code) for code in range(0x4E00, 0x4E00 + 3000)]


def some_words(dice, count, chinese=False):
    if chinese:
        return dice.choices(HAN, k=count)
    return ["".join(dice.choices(string.ascii_lowercase, k=dice.randint(2, 7))) for _ in range(count)]


def sentence(dice, count=12):
    return " ".join(some_words(dice, count))


def slow_words(text):
    kept = "".join(one if unicodedata.category(one)[0] in "LNM" else " " for one in folded(text))
    return re.sub(f"({UNSPACED.pattern})", r" \1 ", kept).split()


def shingles(text):
    words = slow_words(text)
    return {tuple(words[at : at + 5]) for at in range(max(1, len(words) - 4))}


def jaccard(one, other):
    one, other = shingles(one), shingles(other)
    return len(one & other) / len(one | other)


def edited(dice, words, similarity, chinese=False):
    """A copy with words replaced in two places, whose shingles' Jaccard similarity is about the given one."""
    changed = round((len(words) - 4) * (1 - similarity) / (1 + similarity))
    copy, middle, run = list(words), len(words) // 2, max(0, changed // 2 - 4)
    copy[middle : middle + run] = some_words(dice, run, chinese)
    head = changed - (run + 4 if run else 0)
    copy[:head] = some_words(dice, head, chinese)
    return copy


def slow_share(question, turns):
    """The share of a question's words that lie in an n-gram of some turn."""
    asked, turns = slow_words(question), list(map(slow_words, turns))
    if len(asked) < 3:
        return float(bool(asked) and asked in turns)
    size = min(8, len(asked))
    grams = {tuple(turn[at : at + size]) for turn in turns for at in range(len(turn))}
    starts = [at for at in range(len(asked) - size + 1) if tuple(asked[at : at + size]) in grams]
    return len({start + step for start in starts for step in range(size)}) / len(asked)


def left_out(store, reason):
    return [one for one in store.rejects() if one["reason"] == reason]


def lines(store, side="train"):
    return sorted(sample.line for sample in store.samples(side))
