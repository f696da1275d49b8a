"""Sorting samples in columns by their tokens, and finding their common prefixes, for building token trees.

All the comparisons of a shard advance together, in numpy. Where two samples point at the same slice of ids, it is not
read at all. A depth counts tokens along one sample, and a position is an index into the array of ids.
`sharing.common_length` and `Sample.key` are the slow twins.
"""

import numpy as np

from raysft.ragged import Indices, bounds_of, changes_in, owners_of, sizes_of, spread, starts_of
from raysft.samples.columns import SampleColumns
from raysft.types import Ids

_END = -1
"""What a sample has after its last token. It sorts before every token."""
_FIRST_STEP = 8
_MOST_READ = 1_000_000
"""About the most tokens that one step reads, for all the comparisons under way."""
_PAST_ANY_LENGTH = 1 << 40


class Prefixes:
    def __init__(self, samples: SampleColumns) -> None:
        self._lengths = samples.lengths
        # Imagine all the samples written out end to end. An offset counts tokens along that.
        self._sample_offsets = starts_of(samples.lengths)
        self._slice_offsets = bounds_of(samples.slices.lengths)
        self._slice_shifts = samples.slices.starts - self._slice_offsets[:-1]
        """Adding this to an offset within a slice gives the token's position."""
        self._ids = samples.ids
        if samples.has_images:
            self._ids = self._ids_with_image_marks(samples)

    def common_lengths(self, left: Indices, right: Indices, known: Indices) -> Indices:
        """Return the length of the common prefix of each pair of samples. Their first `known` tokens must be equal."""
        common = known.copy()
        shorter_lengths = np.minimum(self._lengths[left], self._lengths[right])
        undecided = np.flatnonzero(common < shorter_lengths)
        step = _FIRST_STEP
        while len(undecided):
            # Each undecided pair advances by a step, but not past the end of either sample's current slice.
            left_positions, left_room = self._locate(left[undecided], common[undecided])
            right_positions, right_room = self._locate(right[undecided], common[undecided])
            sizes = np.minimum(left_room, right_room)
            to_read = np.flatnonzero(left_positions != right_positions)
            longest_read = max(_FIRST_STEP, min(step, _MOST_READ // (len(to_read) + 1)))
            sizes[to_read] = np.minimum(sizes[to_read], longest_read)
            equal = sizes.copy()
            equal[to_read] = self._compare(left_positions[to_read], right_positions[to_read], sizes[to_read])
            common[undecided] += equal
            undecided = undecided[(equal == sizes) & (common[undecided] < shorter_lengths[undecided])]
            step *= 4
        return common

    def sort(self, scopes: Indices) -> tuple[Indices, Indices]:
        """Sort the samples of each scope by their tokens. `scopes` has a number for each sample, and never falls.

        Return the order, and how many tokens each sample in it shares with the one before it in its scope. For the
        samples `5 7`, `5 6 8` and `5 6` in one scope, that is `[2, 1, 0]` and `[0, 2, 1]`.

        This is a quicksort. A bucket holds samples that are equal so far. Each pass compares every bucket's samples
        with one of them, the pivot, and splits the bucket by the depth and the token at which they leave the pivot. So
        a long common prefix costs one pass.
        """
        order = np.arange(len(scopes))
        shared = np.zeros(len(scopes), np.int64)
        # These three have an item for each slot of `order` that is not yet settled.
        slots = np.arange(len(scopes))
        known = np.zeros(len(scopes), np.int64)
        opens_bucket = changes_in(scopes)
        random = np.random.default_rng(0)  # the pivots change the time, and not the result
        while True:
            sizes = sizes_of(opens_bucket)
            is_unsettled = np.repeat(sizes > 1, sizes)
            if not is_unsettled.any():
                return order, shared
            slots = slots[is_unsettled]
            known = known[is_unsettled]
            opens_bucket = opens_bucket[is_unsettled]
            sizes = sizes[sizes > 1]

            samples = order[slots]
            pivots = np.repeat(samples[starts_of(sizes) + random.integers(sizes)], sizes)
            common = self.common_lengths(samples, pivots, known)
            tokens = self._tokens_at(samples, common)
            # Of the samples before the pivot, the one that leaves it first sorts first. After it, that one sorts last.
            side = np.sign(tokens - self._tokens_at(pivots, common))
            ranks = side * (_PAST_ANY_LENGTH - common)
            moves = np.lexsort((tokens, ranks, owners_of(sizes)))
            order[slots] = samples[moves]
            common = common[moves]
            tokens = tokens[moves]
            ranks = ranks[moves]

            # A sample opens a new bucket if it has ended, or leaves the pivot otherwise than the one before it does.
            splits_off = tokens == _END
            splits_off[1:] |= (ranks[1:] != ranks[:-1]) | (tokens[1:] != tokens[:-1])
            new_openers = np.flatnonzero(splits_off & ~opens_bucket)
            shared[slots[new_openers]] = np.minimum(common[new_openers], common[new_openers - 1])
            opens_bucket |= splits_off
            known = common + 1

    def _locate(self, samples: Indices, depths: Indices) -> tuple[Indices, Indices]:
        """Return the position of each sample's token at a depth, and how many tokens its slice has from there on."""
        offsets = self._sample_offsets[samples] + depths
        slices = np.searchsorted(self._slice_offsets, offsets, "right") - 1
        return offsets + self._slice_shifts[slices], self._slice_offsets[slices + 1] - offsets

    def _compare(self, left_starts: Indices, right_starts: Indices, sizes: Indices) -> Indices:
        """Return how many equal tokens each pair of stretches of the ids begins with."""
        positions = spread(left_starts, sizes)
        left_tokens = self._ids.take(positions)
        positions += np.repeat(right_starts - left_starts, sizes)
        differences = np.append(np.flatnonzero(left_tokens != self._ids.take(positions)), len(left_tokens))
        pair_starts = starts_of(sizes)
        first_differences = differences[np.searchsorted(differences, pair_starts)]
        return np.minimum(first_differences - pair_starts, sizes)

    def _tokens_at(self, samples: Indices, depths: Indices) -> Indices:
        """Return each sample's token at a depth, or `_END`, as a number that sorts as the token's bytes do."""
        tokens = np.full(len(samples), _END)
        within = np.flatnonzero(depths < self._lengths[samples])
        positions, _ = self._locate(samples[within], depths[within])
        tokens[within] = self._ids[positions].byteswap().view(np.uint32)
        return tokens

    def _ids_with_image_marks(self, samples: SampleColumns) -> Ids:
        """Different images can have equal ids, so replace each image's first token by a mark for that image.

        A mark holds the rank of the image's name. Its first and last bytes are set, so that it equals no token's id.
        """
        numbers = []
        spans = []
        for number, extras in samples.extras:
            for span in extras.images:
                numbers.append(number)
                spans.append(span)
        names = sorted({span.image.name for span in spans})
        rank_of_name = {name: rank for rank, name in enumerate(names)}
        ranks = np.array([rank_of_name[span.image.name] for span in spans], np.uint32)
        marks = ranks << np.uint32(8) | np.uint32(0x800000FF)
        positions, _ = self._locate(np.array(numbers), np.array([span.start for span in spans]))
        ids = samples.ids.copy()
        ids[positions] = marks.byteswap().view(np.int32)
        return ids
