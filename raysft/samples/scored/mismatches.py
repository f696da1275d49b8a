"""KTO's mismatched answers: each context with an answer that was given to another."""

import numpy as np

from raysft.samples.columns import Extras, SampleColumns

_NEAR = 16


def add_mismatches(samples: SampleColumns, random: np.random.Generator) -> None:
    """Give each answer's last sample the first turn of another answer, of about the same length and no longer.

    So the mismatches of a pack take no more room than its answers, and few are cut. A sample gets none where all
    its neighbours have its context.
    """
    numbers = np.flatnonzero(samples.about.closes)
    closing = samples.select(numbers).bare_samples()
    extras = [one or Extras(None, (), None) for one in samples.about.extras[numbers]]
    for sample, own in zip(closing, extras, strict=True):
        sample.images = own.images
    turns = [sample.between(*sample.targets[0][:2]) for sample in closing]
    contexts = [hash(sample.derived(sample.between(0, sample.targets[0][0]), []).key()) for sample in closing]
    order = np.lexsort((random.random(len(closing)), np.array([len(turn) for turn in turns]))).tolist()
    for place, at in enumerate(order):
        shorter, longer = order[max(0, place - _NEAR) : place], order[place + 1 : place + 1 + _NEAR]
        others = [one for one in shorter if contexts[one] != contexts[at]]
        others = others or [one for one in longer if contexts[one] != contexts[at]]
        if others:
            mismatch = turns[others[random.integers(len(others))]][: len(turns[at])]
            samples.about.extras[numbers[at]] = extras[at]._replace(mismatch=mismatch)
