"""Find what differs between the old and the new samples of a changed record: its tokens, its mask, or its numbers."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from raysft.curation.sorted_hashes import opens_group
from raysft.inspecting.diff.aligning import align, shared_length
from raysft.inspecting.diff.hashes import mixed
from raysft.inspecting.masks import ShownToken, sample_tokens, shown_texts
from raysft.inspecting.vocabulary import Vocabulary
from raysft.ragged import bounds_of, lengths_of
from raysft.types import Sample, Side

_MOST_DIFFERENCES = 3
_CONTEXT_TOKENS = 6
_SHOWN_TOKENS = 40
_PROMPT_TOKENS = 24


class StoredRecord(NamedTuple):
    samples: list[Sample]
    """Those whose first target comes early are first."""
    side: Side
    vocabulary: Vocabulary


class _Difference(NamedTuple):
    kind: str
    """It is `tokens`, or `mask` where the tokens are the same and their loss weights are not."""
    old: range
    new: range


def opening(record: StoredRecord) -> list[dict[str, Any]]:
    """Return the text around a record's first trained token."""
    sample = record.samples[0]
    tokens = sample_tokens(sample, record.vocabulary)
    first_trained = sample.targets[0][0]
    start = max(0, first_trained - _PROMPT_TOKENS)
    end = first_trained + _SHOWN_TOKENS
    return [*_ellipsis(start > 0), *_pieces(tokens[start:end]), *_ellipsis(end < len(tokens))]


def describe_change(old: StoredRecord, new: StoredRecord) -> dict[str, Any]:
    """Return a `summary` in phrases, and the first `differences` between the two samples that are most alike."""
    summary = []
    if old.side != new.side:
        summary.append(f"it went from {old.side} to {new.side}")
    if len(old.samples) != len(new.samples):
        summary.append(f"samples: {len(old.samples):,} → {len(new.samples):,}")
    old_trained = sum(sample.trained_tokens for sample in old.samples)
    new_trained = sum(sample.trained_tokens for sample in new.samples)
    if old_trained != new_trained:
        summary.append(f"trained tokens: {old_trained:,} → {new_trained:,}")

    if _scores_by_answer(old) != _scores_by_answer(new):
        summary.append(f"the answers' scores: {_scores_by_answer(old)} → {_scores_by_answer(new)}")

    all_old = _trained_as_a_tree(old.samples)
    all_new = _trained_as_a_tree(new.samples)
    old_samples = _not_among(all_old, all_new)
    new_samples = _not_among(all_new, all_old)
    differences = []
    if old_samples and new_samples:
        old_sample, new_sample = _closest_pair(old_samples, new_samples)
        differences = _compare(old_sample, new_sample, old.vocabulary, new.vocabulary)
        summary += _other_changes(old_sample, new_sample, has_differences=bool(differences))
        if len(differences) > _MOST_DIFFERENCES:
            summary.append(f"the first {_MOST_DIFFERENCES} of {len(differences):,} differences")
    elif old_samples:
        own_part, nothing = _branch(old_samples[0], all_new, old.vocabulary)
        differences = [{"kind": "tokens", "old": own_part, "new": nothing}]
    elif new_samples:
        own_part, nothing = _branch(new_samples[0], all_old, new.vocabulary)
        differences = [{"kind": "tokens", "old": nothing, "new": own_part}]
    return {"summary": summary, "differences": differences[:_MOST_DIFFERENCES]}


def _scores_by_answer(record: StoredRecord) -> list[float]:
    """Return the scores in an order that depends on the answers' tokens alone."""
    return [sample.score for sample in sorted(record.samples, key=Sample.key) if sample.score is not None]


def _trained_as_a_tree(samples: list[Sample]) -> list[Sample]:
    """Give a token that several samples share its greatest weight in all of them, since any one may train it."""
    paths = [np.cumsum(mixed(sample.ids, np.arange(sample.length))) for sample in samples]
    _, node_of_token = np.unique(np.concatenate(paths), return_inverse=True)
    weights = np.zeros(node_of_token.max() + 1, np.float32)
    np.maximum.at(weights, node_of_token, np.concatenate([sample.weights() for sample in samples]))

    shared = []
    for sample, nodes in zip(samples, np.split(node_of_token, bounds_of(lengths_of(paths))[1:-1]), strict=True):
        bounds = [*np.flatnonzero(opens_group(weights[nodes])).tolist(), sample.length]
        runs = [(start, end, float(weights[nodes[start]])) for start, end in pairwise(bounds)]
        shared.append(sample.derived(sample.ids, [run for run in runs if run[2]]))
    return shared


def _compare(old: Sample, new: Sample, old_vocabulary: Vocabulary, new_vocabulary: Vocabulary) -> list[dict[str, Any]]:
    old_tokens = sample_tokens(old, old_vocabulary)
    new_tokens = sample_tokens(new, new_vocabulary)
    differences = _differences(old_tokens, new_tokens, old_vocabulary, new_vocabulary)
    return [
        {"kind": kind, "old": _excerpt(old_tokens, old_range), "new": _excerpt(new_tokens, new_range)}
        for kind, old_range, new_range in differences
    ]


def _branch(sample: Sample, others: list[Sample], vocabulary: Vocabulary) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return two excerpts for a sample that only one store has: from where it leaves the others, and without that."""
    tokens = sample_tokens(sample, vocabulary)
    fork = min(_shared_tokens(sample, _most_like(sample, others)), sample.targets[-1][0])
    return _excerpt(tokens, range(fork, len(tokens))), _excerpt(tokens[:fork], range(fork, fork))


def _not_among(samples: list[Sample], others: list[Sample]) -> list[Sample]:
    def content(sample: Sample) -> tuple[Any, ...]:
        return sample.key(), sample.weights().tobytes(), sample.score, frozenset((sample.fields or {}).items())

    unused = Counter(map(content, others))
    missing = []
    for sample in samples:
        unused[content(sample)] -= 1
        if unused[content(sample)] < 0:
            missing.append(sample)
    return missing


def _closest_pair(old: list[Sample], new: list[Sample]) -> tuple[Sample, Sample]:
    """Return an old and a new sample. Each sample of the shorter list is likely to have its like in the longer."""
    if len(old) <= len(new):
        return old[0], _most_like(old[0], new)
    return _most_like(new[0], old), new[0]


def _most_like(sample: Sample, others: list[Sample]) -> Sample:
    return max(others, key=lambda other: (_shared_tokens(sample, other), other.score == sample.score))


def _shared_tokens(sample: Sample, other: Sample) -> int:
    return shared_length(sample.ids.tolist(), other.ids.tolist())


def _other_changes(old: Sample, new: Sample, *, has_differences: bool) -> Iterator[str]:
    if old.fields != new.fields:
        yield f"fields: {old.fields or {}} → {new.fields or {}}"
    if [span.image for span in old.images] != [span.image for span in new.images]:
        yield "its images differ"
    if not has_differences and old.ids.tobytes() != new.ids.tobytes():
        yield "its tokens have other ids"


def _differences(
    old: list[ShownToken], new: list[ShownToken], old_vocabulary: Vocabulary, new_vocabulary: Vocabulary
) -> list[_Difference]:
    """Return the differences in order. Those of one kind that lie close together are one."""
    old_spellings = [old_vocabulary(token.id) for token in old]
    new_spellings = [new_vocabulary(token.id) for token in new]
    differences: list[_Difference] = []
    for is_equal, old_range, new_range in align(old_spellings, new_spellings):
        in_stretch = [_Difference("tokens", old_range, new_range)]
        if is_equal:
            in_stretch = list(_mask_differences(old, new, old_range, new_range))
        for difference in in_stretch:
            last = differences[-1] if differences else None
            if last and last.kind == difference.kind and difference.old.start - last.old.stop <= _CONTEXT_TOKENS:
                old_joined = range(last.old.start, difference.old.stop)
                differences[-1] = _Difference(last.kind, old_joined, range(last.new.start, difference.new.stop))
            else:
                differences.append(difference)
    return differences


def _mask_differences(
    old: list[ShownToken], new: list[ShownToken], old_range: range, new_range: range
) -> Iterator[_Difference]:
    pairs = zip(old_range, new_range, strict=True)
    for differs, run in groupby(pairs, lambda pair: old[pair[0]].weight != new[pair[1]].weight):
        if differs:
            old_indices, new_indices = zip(*run, strict=True)
            old_run = range(old_indices[0], old_indices[-1] + 1)
            yield _Difference("mask", old_run, range(new_indices[0], new_indices[-1] + 1))


def _excerpt(tokens: list[ShownToken], differing: range) -> dict[str, Any]:
    """Return where a difference lies, its first ids, and its text with a little before and after it."""
    start = max(0, differing.start - _CONTEXT_TOKENS)
    end = differing.stop + _CONTEXT_TOKENS
    inside = tokens[differing.start : differing.stop]
    text = _pieces(inside)
    if len(inside) > _SHOWN_TOKENS:
        half = _SHOWN_TOKENS // 2
        text = [*_pieces(inside[:half]), *_ellipsis(True), *_pieces(inside[-half:])]
    return {
        "start": differing.start,
        "end": differing.stop,
        "ids": [token.id for token in inside[:_SHOWN_TOKENS] if not token.is_secret],
        "before": [*_ellipsis(start > 0), *_pieces(tokens[start : differing.start])],
        "text": text,
        "after": [*_pieces(tokens[differing.stop : end]), *_ellipsis(end < len(tokens))],
    }


def _pieces(tokens: list[ShownToken]) -> list[dict[str, Any]]:
    return [piece._asdict() for piece in shown_texts(tokens)]


def _ellipsis(is_needed: bool) -> list[dict[str, Any]]:
    if is_needed:
        return [{"text": "…", "weight": 0, "special": False}]
    return []
