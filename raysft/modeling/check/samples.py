"""The check before training runs on made-up samples of random tokens, at the store's real lengths.

All begin with the same prefix. The next token is the sample's branch, 0 or 1, so in a tree the samples of branch 0 lie
before those of branch 1. The short samples, whose results are compared, are on branch 1, and so end their pack.
"""

from typing import Any

import numpy as np

from raysft.loading.collate import Collator
from raysft.packing.packs import flat_pack, pack_samples
from raysft.types import Pack, Sample

SHORT_SAMPLES = 3
"""Rounding now and then sends a token to another expert. So a gradient is wrong only if it is for this many samples."""
_PREFIX_LENGTH = 3
_MOST_TARGETS = 32
_FIRST_RANDOM_TOKEN = 2
_UNKNOWN_LENGTH = 384
"""The pack length where there is no store. It outlasts the 256-token windows that some older models count by index."""


def longest_sample(inner: Any, collator: Collator) -> int:
    """Return the length of the longest sample that the model will get."""
    context = getattr(inner.config.get_text_config(), "max_position_embeddings", None) or 0
    limit = context if context > 0 else _pack_length(collator)
    return min(collator.longest or _pack_length(collator), limit)


def _pack_length(collator: Collator) -> int:
    return max(8, (collator.row_length or _UNKNOWN_LENGTH) // collator.packs)


class MadeUpSamples:
    """The samples for one probe. They come from a fixed seed, so ranks that share packs make the same ones."""

    def __init__(self, inner: Any, collator: Collator, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self._pack_length = _pack_length(collator)
        self._random = np.random.default_rng(0)
        self.targets = min(_MOST_TARGETS, self._pack_length // 4)
        """The number of tokens that are trained at the end of a short sample."""
        self.prefix = self._random_tokens(_PREFIX_LENGTH)

        short_length = _PREFIX_LENGTH + self.targets
        self.shorts = [self._sample(short_length, branch=1, is_trained=True) for _ in range(SHORT_SAMPLES)]
        room = self._pack_length
        if collator.packs == 1:  # a short sample must fit into the same pack
            room -= short_length
        long_length = max(_PREFIX_LENGTH + 1, min(longest_sample(inner, collator), room))
        self.long = self._sample(long_length, branch=0, is_trained=True)

    def untrained_long(self) -> Sample:
        """Return a new sample that is as long as the long one, and has no targets."""
        return self._sample(len(self.long.ids), branch=0, is_trained=False)

    def full_packs(self, collator: Collator, first: Sample, last: Sample) -> list[Pack]:
        """Return the packs of a full batch. New samples with no targets fill the room between these two."""
        packs: list[Pack] = []
        for number in range(collator.packs):
            opening = [first] if number == 0 else []
            closing = [last] if number == collator.packs - 1 else []
            room = self._pack_length - sum(len(sample.ids) for sample in opening + closing)
            fillers = []
            while room > _PREFIX_LENGTH:
                length = min(room, len(first.ids))
                fillers.append(self._sample(length, branch=0, is_trained=False))
                room -= length
            samples = opening + fillers + closing
            if collator.trees:
                packs += pack_samples(samples, 2 * self._pack_length, "tree")
            else:
                packs.append(flat_pack(samples))
        return packs

    def _sample(self, length: int, *, branch: int, is_trained: bool) -> Sample:
        rest = self._random_tokens(length - _PREFIX_LENGTH - 1)
        ids = np.concatenate([self.prefix, [branch], rest]).astype(np.int32)
        if not is_trained:
            return Sample(ids, [])
        return Sample(ids, [(max(_PREFIX_LENGTH, length - self.targets), length, 1.0)])

    def _random_tokens(self, count: int) -> np.ndarray:
        return self._random.integers(_FIRST_RANDOM_TOKEN, self._vocabulary_size, count)
