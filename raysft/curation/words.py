"""Texts as arrays of word hashes, in which case, spacing and punctuation make no difference.

A word is a run of letters, digits and combining marks, after NFKC and case folding. Apostrophes are dropped. In scripts
that put no spaces between words, such as Chinese, each character is a word. The searches for leaks and near-duplicates
compare texts in this form.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.ragged import Indices

HashArray = NDArray[np.uint64]

UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]")
"""A character of a script without spaces: Thai, Lao, Burmese, Khmer, kana or Han."""

# The kinds of character.
_GAP = 0
_LETTER = 1
_WHOLE_WORD = 2

_LAST_CODE_POINT = 0x323B0
"""No letter comes after this one."""
_CHUNK_CHARACTERS = 1 << 16
"""About this many characters are hashed at once, so that their arrays stay in the CPU's cache."""
_NGRAM_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Words(NamedTuple):
    """The words of several texts. A word's position is its index in `hashes`."""

    hashes: HashArray
    """The hash of each word, with the texts end to end."""
    starts: Indices
    """The position of each text's first word, and then the number of words."""

    @classmethod
    def concatenate(cls, texts: Sequence[HashArray]) -> "Words":
        return cls(np.concatenate(texts), np.cumsum([0, *map(len, texts)]))

    def by_text(self, values: NDArray) -> list[NDArray]:
        """Cut an array that has a value for each word into an array for each text."""
        return np.split(values, self.starts[1:-1])

    def texts_at(self, positions: Indices) -> Indices:
        """Return the index of the text that holds each position."""
        return np.searchsorted(self.starts, positions, "right") - 1

    def left_in_text(self) -> Indices:
        """Return, for each word, the number of words from it to the end of its text."""
        return np.repeat(self.starts[1:], np.diff(self.starts)) - np.arange(self.starts[-1])


def scramble(values: HashArray) -> HashArray:
    """Apply SplitMix64's finalizer: each input bit affects every output bit, and no two inputs collide."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


_CHARACTER_MULTIPLIERS = scramble(np.arange(1, 257, dtype=np.uint64))
"""A word's hash is a sum of its code points, each times the multiplier for its offset in the word."""


def folded(text: str) -> str:
    """Return the text in NFKC, without its case and its apostrophes."""
    return unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("’", "")


def words_of(texts: Sequence[str]) -> Words:
    folded_texts = list(map(folded, texts))
    all_text = " ".join(folded_texts)
    hashes = [np.empty(0, np.uint64)]
    word_offsets = [np.empty(0, np.int64)]
    start = 0
    while start < len(all_text):
        space = all_text.find(" ", start + _CHUNK_CHARACTERS)  # so that no word is cut in two
        end = len(all_text) if space < 0 else space + 1
        chunk_hashes, chunk_offsets = _hash_words(all_text[start:end])
        hashes.append(chunk_hashes)
        word_offsets.append(chunk_offsets + start)
        start = end
    text_offsets = np.cumsum([0, *(len(text) + 1 for text in folded_texts)])
    return Words(np.concatenate(hashes), np.searchsorted(np.concatenate(word_offsets), text_offsets))


@cache
def _character_kinds() -> NDArray[np.uint8]:
    """Return the kind of each code point."""
    characters = "".join(map(chr, range(_LAST_CODE_POINT + 1)))
    is_letter = np.array([unicodedata.category(character)[0] in "LNM" for character in characters])
    kinds = np.full(len(characters), _LETTER, np.uint8)
    for script in re.finditer(f"{UNSPACED.pattern}+", characters):
        kinds[script.start() : script.end()] = _WHOLE_WORD
    kinds[~is_letter] = _GAP
    kinds[0xFE00:0xFE10] = _GAP  # variation selectors count as marks, and follow many emoji
    return kinds


def _hash_words(text: str) -> tuple[HashArray, Indices]:
    """Return the hash of each word, and the index of its first character."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    kinds = _character_kinds().take(codes, mode="clip")
    is_in_word = kinds != _GAP
    codes = codes * is_in_word  # a gap becomes 0, and so adds nothing to the sum of the word before it

    opens_word = is_in_word.copy()
    opens_word[1:] &= (kinds[1:] != _LETTER) | (kinds[:-1] != _LETTER)
    starts = np.flatnonzero(opens_word)
    if not len(starts):
        return np.empty(0, np.uint64), starts

    first = starts[0]
    offsets_in_word = np.arange(first, len(codes)).astype(np.uint8)  # modulo 256
    offsets_in_word -= np.repeat(starts.astype(np.uint8), np.diff(starts, append=len(codes)))
    terms = _CHARACTER_MULTIPLIERS.take(offsets_in_word) * codes[first:]
    return scramble(np.add.reduceat(terms, starts - first)), starts


def ngrams(hashes: HashArray, longest: int) -> Iterator[HashArray]:
    """Yield, for each n from 1 to `longest`, the hash of the n-gram at each position. Some run across two texts."""
    grams = hashes
    for size in range(1, longest + 1):
        yield grams
        grams = grams[:-1] * _NGRAM_MULTIPLIER + hashes[size:]


def ngrams_within_texts(words: Words, size: int) -> tuple[HashArray, Indices]:
    """Return the hash of each n-gram of this size that lies within one text, and the position of its first word."""
    *_, grams = ngrams(words.hashes, size)
    positions = np.flatnonzero(words.left_in_text() >= size)
    return grams[positions], positions
