"""MinHash signatures of texts, and the banding (LSH) that picks the pairs that are worth comparing.

A text's minima are the lowest hash of its shingles under each of 128 permutations. Its signature keeps one byte of each
minimum. A band is a few consecutive bytes of a signature, and the records with an equal band are a bucket.
"""

import numpy as np
from numpy.typing import NDArray

from raysft.curation.sorted_hashes import opens_group
from raysft.curation.words import HashArray, Words, ngrams, scramble
from raysft.ragged import Indices, bounds_of

SHINGLE_WORDS = 5
SIGNATURE_BYTES = 128
_CHANCE_AGREEMENT = 1 / 256
"""Two unequal minima have the same low byte this often."""
_COMPARED_IN_BUCKET = 3
"""A record is compared with this many of a bucket's earliest records, so that a large bucket costs linear time."""
_BAND_RECALL = 0.9
"""Two signatures at the threshold should have an equal band at least this often."""
_WIDEST_BAND = 8
_NARROWEST_BAND = 3
_NO_WORDS = np.iinfo(np.uint32).max
"""The minima of a text without words."""

Minima = NDArray[np.uint32]
Signatures = NDArray[np.uint8]


def minima_of(words: Words) -> Minima:
    """Return a row of minima for each text. The element-wise minimum of two rows is the row of both texts together."""
    from rensa import RMinHash

    lengths = np.diff(words.starts)
    shingle_counts = np.where(lengths > 0, np.maximum(1, lengths - SHINGLE_WORDS + 1), 0)
    offsets = bounds_of(shingle_counts).astype(np.uint64)
    matrix = RMinHash.digest_matrix_from_flat_token_hashes(scramble(_shingles(words)), offsets, SIGNATURE_BYTES, 0)
    minima = np.array(matrix.to_rows(), np.uint32).reshape(len(lengths), SIGNATURE_BYTES)
    minima[lengths == 0] = _NO_WORDS
    return minima


def _shingles(words: Words) -> HashArray:
    """Return the 5-grams of all texts, end to end. A shorter text is one shingle."""
    *shorter_grams, full_grams = ngrams(words.hashes, SHINGLE_WORDS)
    shingles = np.zeros(len(words.hashes), np.uint64)
    shingles[: len(full_grams)] = full_grams
    opens_shingle = words.left_in_text() >= SHINGLE_WORDS
    lengths = np.diff(words.starts)
    for size, grams in enumerate(shorter_grams, 1):
        short_starts = words.starts[:-1][lengths == size]
        shingles[short_starts] = grams[short_starts]
        opens_shingle[short_starts] = True
    return shingles[opens_shingle]


def signatures_of(minima: Minima) -> Signatures:
    """Keep the low byte of each minimum. A text without words gets zeros."""
    return np.where(minima == _NO_WORDS, 0, minima).astype(np.uint8)


def joint_signatures(whole: Minima, part: Minima) -> Signatures:
    """Return signatures that agree in a byte only where both the whole texts and the given parts of them agree."""
    joint = scramble(whole.astype(np.uint64) << np.uint64(32) | part)
    return np.where(whole == _NO_WORDS, 0, joint).astype(np.uint8)


def estimate_jaccard(left: Signatures, right: Signatures) -> NDArray[np.float64]:
    """Estimate the Jaccard similarity of each row on the left to the same row on the right."""
    agreement = (left == right).mean(axis=1)
    return (agreement - _CHANCE_AGREEMENT) / (1 - _CHANCE_AGREEMENT)


def band_hashes(signatures: Signatures, threshold: float) -> HashArray:
    """Return a hash for each band of each signature. The band's index is part of it."""
    width = _band_width(threshold)
    bands = SIGNATURE_BYTES // width
    padded = np.zeros((len(signatures), bands, _WIDEST_BAND), np.uint8)
    padded[:, :, :width] = signatures[:, : bands * width].reshape(-1, bands, width)
    salts = scramble(np.arange(1, bands + 1, dtype=np.uint64))
    return scramble(padded.view("<u8")[:, :, 0] ^ salts)


def _band_width(threshold: float) -> int:
    """Return the most bytes that a band can have and still reach the recall. Wider bands give fewer false pairs."""
    for width in range(_WIDEST_BAND, _NARROWEST_BAND, -1):
        chance_to_miss = (1 - threshold**width) ** (SIGNATURE_BYTES // width)
        if chance_to_miss < 1 - _BAND_RECALL:
            return width
    return _NARROWEST_BAND


def candidate_pairs(hashes: HashArray) -> tuple[Indices, Indices]:
    """Pair each band with the earliest of its bucket. Return the earlier index and the later index of each pair."""
    order = np.argsort(hashes, kind="stable")
    positions = np.arange(len(hashes))
    bucket_starts = np.maximum.accumulate(np.where(opens_group(hashes[order]), positions, 0))
    earlier = []
    later = []
    for rank in range(_COMPARED_IN_BUCKET):
        followers = np.flatnonzero(positions > bucket_starts + rank)
        earlier.append(bucket_starts[followers] + rank)
        later.append(followers)
    return order[np.concatenate(earlier)], order[np.concatenate(later)]
