"""Choosing the mismatched answers for KTO, whose baseline scores each context with an answer given to another."""

import numpy as np

from raysft.samples.columns import Extras, SampleColumns

_NEIGHBOURS = 16
"""A mismatch is drawn from this many answers of the nearest lengths."""
_NO_EXTRAS = Extras(fields=None, images=(), mismatch=None)


def add_mismatches(samples: SampleColumns, random: np.random.Generator) -> None:
    """Give each answer's last sample the first turn of another answer, of about the same length and no longer.

    So the mismatches of a pack take no more room than its answers, and few are cut. A sample gets none where all
    its neighbours have its context.
    """
    # These have an item for each answer.
    last_samples = np.flatnonzero(samples.about.closes)
    all_extras = [extras or _NO_EXTRAS for extras in samples.about.extras[last_samples]]
    turns = []
    contexts = []
    for sample, extras in zip(samples.select(last_samples).bare_samples(), all_extras, strict=True):
        sample.images = extras.images
        start, end, _ = sample.targets[0]
        turns.append(sample.between(start, end))
        context = sample.derived(sample.between(0, start), [])
        contexts.append(hash(context.key()))

    tie_breakers = random.random(len(turns))
    by_length = np.lexsort((tie_breakers, np.array([len(turn) for turn in turns]))).tolist()
    for rank, answer in enumerate(by_length):
        shorter = by_length[max(0, rank - _NEIGHBOURS) : rank]
        candidates = [other for other in shorter if contexts[other] != contexts[answer]]
        if not candidates:
            longer = by_length[rank + 1 : rank + 1 + _NEIGHBOURS]
            candidates = [other for other in longer if contexts[other] != contexts[answer]]
        if candidates:
            drawn = candidates[random.integers(len(candidates))]
            mismatch = turns[drawn][: len(turns[answer])]
            samples.about.extras[last_samples[answer]] = all_extras[answer]._replace(mismatch=mismatch)
