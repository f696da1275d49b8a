"""Joint drafts: the drafts of one chat as one, so that the text which they share is tokenized once.

The text is that of the last draft, and then of each other from the seam at which it leaves the last. The targets are
the last's, and for each other a bridge and then its own. A bridge runs from that seam to where the draft goes on.
"""

from collections.abc import Sequence

import numpy as np

from raysft.tokenizing.tokenizer import Draft, shared_length
from raysft.types import Sample

Joint = tuple[Draft, Sequence[int]]
"""The draft, and how many targets each of those in it has."""


def joint_of(drafts: Sequence[Draft], seam: str) -> Joint | None:
    """None if one of them has no seam that stands before its targets, and before it leaves the last."""
    if not all(0 < len(draft.targets) == len(draft.turns) for draft in drafts):
        return None
    *others, last = drafts
    text, targets, turns = last.text, list(last.targets), list(last.turns)
    for draft in others:
        at = draft.text.rfind(seam, 0, min(draft.targets[0][0], shared_length(draft.text, last.text)))
        if at <= 0 or not seam:
            return None
        shift = len(text) - at
        targets += [(at, len(text), 0.0), *((start + shift, end + shift, each) for start, end, each in draft.targets)]
        turns += [0, *draft.turns]
        text += draft.text[at:]
    return Draft(text, targets, turns), [len(draft.targets) for draft in drafts]


def parted(whole: Sample, counts: Sequence[int]) -> list[Sample]:
    """The samples of the drafts, from that of their joint draft."""
    ids, found, end, at = whole.ids, whole.targets, len(whole.ids), len(whole.targets)
    samples = []
    for count in counts[-2::-1]:
        at -= count + 1
        shared, start, _ = found[at]
        shift = start - shared
        targets = [(first - shift, last - shift, each) for first, last, each in found[at + 1 : at + 1 + count]]
        samples.append(Sample(np.concatenate((ids[:shared], ids[start:end])), targets))
        end = start
    return [*reversed(samples), Sample(ids[:end], found[:at])]
