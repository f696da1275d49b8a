"""Cutting token sequences that are too long, and counting every trainable token that is lost.

`overflow` names the way to cut. It is one of the recipe's values, or `left` for a passage that asks for that:

    drop        keeps nothing
    truncate    keeps the first `max_length` tokens
    turns       keeps the targets that fit whole. Most chats are cut into windows instead, and never come here
    segment     keeps everything, as consecutive samples
    left        cuts the start of the prompt, and keeps BOS and every target
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from raysft.errors import Skip
from raysft.rendering.outcome import LengthLoss, Outcome
from raysft.samples.length.oversized import EXACT_PAST_LIMIT, LengthEstimate
from raysft.tokenizing.tokenizer import merge_targets, trim_overlaps
from raysft.types import Omission, Sample, Target


def too_long(needed: int, max_length: int) -> Skip:
    amount = f"{needed:,}"
    if needed > max_length + EXACT_PAST_LIMIT:
        amount = f"about {amount}"
    return Skip("too_long", f"it needs {amount} tokens, and the limit is {max_length:,}. Raise --max-length.")


def add_within_limit(
    sample: Sample | LengthEstimate, max_length: int, overflow: str, outcome: Outcome, bos_id: int | None = None
) -> None:
    """Add a sample to the outcome if it trains anything, or what is kept of it if it is too long."""
    sample.targets = trim_overlaps(sample.targets)
    if not sample.targets:
        return
    if isinstance(sample, LengthEstimate):
        _drop(sample, max_length, outcome)
    elif sample.length <= max_length:
        outcome.samples.append(sample)
    elif overflow == "left":
        _add_pieces(sample, _cut_from_the_left(sample, max_length, bos_id), "prompt_cut", max_length, outcome)
    elif overflow == "segment" and not sample.images:  # a later segment would answer about an image that it lacks
        segments = [segment for _, segment in _segments(sample, max_length)]
        _add_pieces(sample, segments, "segmented", max_length, outcome)
    elif overflow in ("drop", "segment"):
        _drop(sample, max_length, outcome)
    elif overflow == "truncate":
        _truncate(sample, max_length, max_length, outcome)
    else:
        last_whole_end = max((end for _, end, _ in sample.targets if end <= max_length), default=0)
        _truncate(sample, last_whole_end, max_length, outcome)


def _drop(sample: Sample | LengthEstimate, max_length: int, outcome: Outcome) -> None:
    outcome.lost.append(LengthLoss(sample.length, sample.trained_tokens))
    outcome.dropped.append(Omission("too_long", too_long(sample.length, max_length).detail))


def _add_pieces(sample: Sample, pieces: list[Sample], note: str, max_length: int, outcome: Outcome) -> None:
    if not pieces:
        _drop(sample, max_length, outcome)
        return
    outcome.samples += pieces
    outcome.notes.append(note)
    lost_tokens = sample.trained_tokens - sum(piece.trained_tokens for piece in pieces)
    if lost_tokens:
        outcome.lost.append(LengthLoss(sample.length, lost_tokens))


def _truncate(sample: Sample, length: int, max_length: int, outcome: Outcome) -> None:
    kept = _piece(sample, 0, length, sample.targets)
    if kept is None:
        _drop(sample, max_length, outcome)
        return
    outcome.samples.append(kept)
    outcome.notes.append("truncated")
    cut = kept.length
    for start, end, _ in sample.targets:
        if end > cut:
            outcome.lost.append(LengthLoss(end, end - max(start, cut)))
        if start >= cut:
            outcome.dropped.append(Omission("too_long", f"a turn is cut off: {too_long(end, max_length).detail}"))


def _cut_from_the_left(sample: Sample, max_length: int, bos_id: int | None) -> list[Sample]:
    bos_length = 1 if sample.ids[0] == bos_id else 0
    removed = sample.length - max_length
    prompt_length, _, _ = sample.targets[0]
    if prompt_length - removed <= bos_length:  # not a token of the prompt would be left
        return []
    ids = np.concatenate([sample.ids[:bos_length], sample.ids[bos_length + removed :]])
    targets = [(start - removed, end - removed, weight) for start, end, weight in sample.targets]
    return [sample.derived(ids, targets)]


def _segments(sample: Sample, max_length: int) -> Iterator[tuple[int, Sample]]:
    """Cut the sample every `max_length` tokens. Yield each piece that trains anything, after its start."""
    # A long document has many targets, so each segment looks only at those from the first that has not ended.
    first_target = 0
    for start in range(0, sample.length, max_length):
        while first_target < len(sample.targets):
            _, target_end, _ = sample.targets[first_target]
            if target_end > start:
                break
            first_target += 1
        nearby_targets = sample.targets[first_target : first_target + max_length]
        segment = _piece(sample, start, start + max_length, nearby_targets)
        if segment is not None:
            yield start, segment


def _piece(sample: Sample, start: int, end: int, targets: list[Target]) -> Sample | None:
    """Return the tokens from `start` to `end` with their part of the targets, or None if they train nothing."""
    starts_of_cut_images = [span.start for span in sample.images if span.start < end < span.end]
    end = min([end, sample.length, *starts_of_cut_images])
    kept_targets = trim_overlaps(
        (target_start - start, min(target_end, end) - start, weight) for target_start, target_end, weight in targets
    )
    if not kept_targets:
        return None
    return sample.derived(sample.between(start, end), kept_targets)


def concatenate(documents: Sequence[Sample], max_length: int) -> list[Sample]:
    """Join documents end to end and cut that into segments, for `concat_docs`.

    A segment has the source and the line of the document that it starts in.
    """
    document_starts = []
    targets = []
    length = 0
    for document in documents:
        document_starts.append(length)
        for start, end, weight in document.targets:
            targets.append((length + start, length + end, weight))
        length += len(document.ids)
    whole = Sample(np.concatenate([document.ids for document in documents]), merge_targets(targets))

    segments = []
    for start, segment in _segments(whole, max_length):
        document = documents[bisect_right(document_starts, start) - 1]
        segment.source = document.source
        segment.line = document.line
        segments.append(segment)
    return segments
