"""Cutting token sequences that are too long. Every trainable token that is lost is counted."""

from collections.abc import Iterator, Sequence

import numpy as np

from raysft.errors import Skip
from raysft.rendering.outcome import LengthLoss, Outcome
from raysft.samples.length.oversized import EXACT_PAST_LIMIT, LengthEstimate
from raysft.tokenizing.tokenizer import disjoint, joined
from raysft.types import Omission, Sample, Target


def too_long(needed: int, limit: int) -> Skip:
    about = "about " * (needed > limit + EXACT_PAST_LIMIT)
    return Skip("too_long", f"it needs {about}{needed:,} tokens, and the limit is {limit:,}. Raise --max-length.")


def _part(sample: Sample, start: int, end: int, near: list[Target]) -> Sample:
    end = min([end, sample.length, *(span.start for span in sample.images if span.start < end < span.end)])
    targets = disjoint((first - start, min(last, end) - start, weight) for first, last, weight in near)
    return sample.derived(sample.between(start, end if targets else start), targets)


def _segments(sample: Sample, limit: int) -> Iterator[Sample]:
    first = 0  # the first target that has not ended: long documents have many
    for start in range(0, sample.length, limit):
        while first < len(sample.targets) and sample.targets[first][1] <= start:
            first += 1
        yield _part(sample, start, start + limit, sample.targets[first : first + limit])


def _from_the_left(sample: Sample, limit: int, bos_id: int | None) -> list[Sample]:
    keep = int(sample.ids[0] == bos_id)
    cut = len(sample.ids) - limit
    if sample.targets[0][0] - cut <= keep:  # not a token of the prompt would be left
        return []
    targets = [(start - cut, end - cut, weight) for start, end, weight in sample.targets]
    return [sample.derived(np.concatenate([sample.ids[:keep], sample.ids[keep + cut :]]), targets)]


def keep(sample: Sample | LengthEstimate, limit: int, how: str, outcome: Outcome, bos_id: int | None = None) -> None:
    """Add a sample to the outcome if it trains anything, or what is kept of it if it is too long."""
    sample.targets = disjoint(sample.targets)
    if not sample.targets:
        return
    if isinstance(sample, LengthEstimate):
        outcome.lost.append(LengthLoss(sample.length, sample.trained_tokens))
        outcome.dropped.append(Omission("too_long", too_long(sample.length, limit).detail))
    elif sample.length <= limit:
        outcome.samples.append(sample)
    else:
        outcome.samples += fit(sample, limit, how, outcome, bos_id)


def fit(sample: Sample, limit: int, how: str, outcome: Outcome, bos_id: int | None = None) -> list[Sample]:
    """What is kept of a sample that is longer than `limit`. `how` is one of the recipe's `overflow`, or `left`."""
    if how == "left":
        kept, note = _from_the_left(sample, limit, bos_id), "prompt_cut"
    elif how == "segment" and not sample.images:  # a later segment would answer about an image that it lacks
        kept, note = list(_segments(sample, limit)), "segmented"
    elif how in ("drop", "segment"):
        kept, note = [], ""
    else:
        whole = max((end for _, end, _ in sample.targets if end <= limit), default=0)
        kept, note = [_part(sample, 0, limit if how == "truncate" else whole, sample.targets)], "truncated"
    kept = [part for part in kept if part.targets]
    if kept:
        outcome.notes.append(note)
    if kept and note == "truncated":
        for start, end, _ in sample.targets:
            if end > len(kept[0].ids):
                outcome.lost.append(LengthLoss(end, end - max(start, len(kept[0].ids))))
                if start >= len(kept[0].ids):
                    outcome.dropped.append(Omission("too_long", f"a turn is cut off: {too_long(end, limit).detail}"))
    elif lost := sample.trained_tokens - sum(part.trained_tokens for part in kept):
        outcome.lost.append(LengthLoss(sample.length, lost))
    if not kept:
        outcome.dropped.append(Omission("too_long", too_long(sample.length, limit).detail))
    return kept


def concatenate(documents: Sequence[Sample], limit: int) -> list[Sample]:
    """`concat_docs`: documents end to end, cut into full windows and a tail. A window has its first document's line."""
    starts = np.cumsum([0, *(len(document.ids) for document in documents)]).tolist()
    targets = joined(
        (base + start, base + end, weight)
        for base, document in zip(starts, documents, strict=False)
        for start, end, weight in document.targets
    )
    windows = list(_segments(Sample(np.concatenate([document.ids for document in documents]), targets), limit))
    firsts = np.searchsorted(starts, range(0, starts[-1], limit), "right") - 1
    for window, first in zip(windows, firsts, strict=True):
        window.source, window.line = documents[first].source, documents[first].line
    return [window for window in windows if window.targets]
