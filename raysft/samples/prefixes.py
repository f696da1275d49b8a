"""The tokens that samples begin with alike, found on their slices. A slice that two samples share is not read."""

import numpy as np

from raysft.ragged import Indices, bounds_of, owners_of, spread, starts_of
from raysft.samples.columns import SampleColumns
from raysft.types import Ids

_END = -1
"""What a sample has after its last token. It sorts before every token."""
_FIRST_STEP = 8
_MOST_READ = 1_000_000
"""Tokens in one step, for all the comparisons under way."""
_PAST_ANY_LENGTH = 1 << 40


class Prefixes:
    def __init__(self, samples: SampleColumns) -> None:
        self._lengths = samples.lengths
        self._firsts = starts_of(samples.lengths)
        """Where each sample would begin if they all lay end to end."""
        self._slice_bounds = bounds_of(samples.slices.lengths)
        self._slice_shifts = samples.slices.starts - self._slice_bounds[:-1]
        self._ids = samples.ids
        if any(extras.images for _, extras in samples.extras):
            self._ids = self._with_images(samples)

    def _with_images(self, samples: SampleColumns) -> Ids:
        """Equal ids are not equal input, so each image's first token becomes a number of its own that is no id."""
        spans = [(at, span) for at, extras in samples.extras for span in extras.images]
        names = sorted({span.image.name for _, span in spans})
        ranks = {name: rank for rank, name in enumerate(names)}
        marks = np.array([ranks[span.image.name] << 8 | 0xFF for _, span in spans], np.uint32) | np.uint32(1 << 31)
        places, _ = self._located(np.array([at for at, _ in spans]), np.array([span.start for _, span in spans]))
        ids = samples.ids.copy()
        ids[places] = marks.byteswap().view(np.int32)
        return ids

    def _located(self, samples: Indices, depths: Indices) -> tuple[Indices, Indices]:
        """Where the token at a depth of each sample is among the ids, and how many its slice has from there on."""
        places = self._firsts[samples] + depths
        slices = np.searchsorted(self._slice_bounds, places, "right") - 1
        return places + self._slice_shifts[slices], self._slice_bounds[slices + 1] - places

    def common_lengths(self, some: Indices, others: Indices, known: Indices) -> Indices:
        """How many tokens each two samples begin with alike, given that they do so for the `known` first."""
        common = known.copy()
        shorter = np.minimum(self._lengths[some], self._lengths[others])
        undecided = np.flatnonzero(common < shorter)
        step = _FIRST_STEP
        while len(undecided):
            own, own_room = self._located(some[undecided], common[undecided])
            theirs, their_room = self._located(others[undecided], common[undecided])
            sizes = np.minimum(own_room, their_room)
            read = np.flatnonzero(own != theirs)
            sizes[read] = np.minimum(sizes[read], max(_FIRST_STEP, min(step, _MOST_READ // (len(read) + 1))))
            alike = sizes.copy()
            alike[read] = self._alike(own[read], theirs[read], sizes[read])
            common[undecided] += alike
            undecided = undecided[(alike == sizes) & (common[undecided] < shorter[undecided])]
            step *= 4
        return common

    def _alike(self, own: Indices, theirs: Indices, sizes: Indices) -> Indices:
        """For each two slices of the ids, how many tokens they begin with alike."""
        places = spread(own, sizes)
        tokens = self._ids.take(places)
        places += np.repeat(theirs - own, sizes)
        differences = np.append(np.flatnonzero(tokens != self._ids.take(places)), len(tokens))
        starts = starts_of(sizes)
        return np.minimum(differences[np.searchsorted(differences, starts)] - starts, sizes)

    def _tokens_at(self, samples: Indices, depths: Indices) -> Indices:
        """As numbers that sort as the tokens' bytes do."""
        tokens = np.full(len(samples), _END)
        within = np.flatnonzero(depths < self._lengths[samples])
        places, _ = self._located(samples[within], depths[within])
        tokens[within] = self._ids[places].byteswap().view(np.uint32)
        return tokens

    def in_order(self, scopes: Indices) -> tuple[Indices, Indices]:
        """The samples of each scope sorted by their tokens, and how many each shares with the one before it there.

        `scopes` does not fall. Each pass takes every bucket of samples that are alike so far, and parts it by where
        and how they leave one of them, the pivot. So a long common beginning costs one pass.
        """
        order = np.arange(len(scopes))
        shared = np.zeros(len(scopes), np.int64)
        places = np.arange(len(scopes))
        known = np.zeros(len(scopes), np.int64)
        opens_bucket = np.diff(scopes, prepend=-1) != 0
        random = np.random.default_rng(0)  # the pivots change the time, and not the result
        while True:
            sizes = np.diff(np.flatnonzero(np.append(opens_bucket, True)))
            unsorted = np.repeat(sizes > 1, sizes)
            if not unsorted.any():
                return order, shared
            places, known, opens_bucket = places[unsorted], known[unsorted], opens_bucket[unsorted]
            sizes = sizes[sizes > 1]
            samples = order[places]
            pivots = np.repeat(samples[starts_of(sizes) + random.integers(sizes)], sizes)
            common = self.common_lengths(samples, pivots, known)
            tokens = self._tokens_at(samples, common)
            # Of those before the pivot, the one that leaves it first sorts first. After it, that one sorts last.
            side = np.sign(tokens - self._tokens_at(pivots, common))
            ranks = side * (_PAST_ANY_LENGTH - common)
            moves = np.lexsort((tokens, ranks, owners_of(sizes)))
            order[places] = samples[moves]
            common, tokens, ranks = common[moves], tokens[moves], ranks[moves]

            parts = tokens == _END
            parts[1:] |= (ranks[1:] != ranks[:-1]) | (tokens[1:] != tokens[:-1])
            parted = np.flatnonzero(parts & ~opens_bucket)
            shared[places[parted]] = np.minimum(common[parted], common[parted - 1])
            opens_bucket |= parts
            known = common + 1
