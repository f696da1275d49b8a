"""Tokenizing a passage, which is plain text that uses no chat template.

A passage's spans are tokenized together, except where a span asks for a fresh start or is followed by EOS. So
`draft_passage` may make several drafts, and `join_passage` puts their tokens together into one sample.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from raysft.errors import RaysftError
from raysft.tokenizing.tokenizer import Draft, Tokenizer, merge_targets
from raysft.types import Ids, Passage, Sample, Span, Target


def draft_passage(passage: Passage, tokenizer: Tokenizer, escaped: bool) -> list[Draft]:
    """Return the passage's drafts. With `escaped`, special-token text outside its markup stays plain text."""
    drafts = []
    for spans in _spans_by_draft(passage):
        texts = []
        targets = []
        length = 0
        for span in spans:
            text = span.text
            if span.eos:
                text = text.removesuffix(tokenizer.eos_text)
            if text and span.weight:
                targets.append((length, length + len(text), span.weight))
            length += len(text)
            if escaped and not span.markup:
                text = tokenizer.specials.escape(text)
            texts.append(text)
        drafts.append(Draft("".join(texts), targets, escaped=escaped))
    return drafts


def join_passage(passage: Passage, tokenized: Sequence[Sample], tokenizer: Tokenizer) -> Sample:
    """Return the tokenized drafts end to end, with BOS and EOS. A target may still hold the first token."""
    pieces: list[Ids] = []
    wants_bos = passage.bos == "always" or (passage.bos == "tokenizer" and tokenizer.adds_bos)
    if wants_bos and tokenizer.bos_id is not None:
        has_bos = bool(tokenized) and tokenized[0].ids[:1].tolist() == [tokenizer.bos_id]
        if not has_bos:
            pieces.append(_one_token(tokenizer.bos_id))

    targets: list[Target] = []
    length = len(pieces)
    for spans, sample in zip(_spans_by_draft(passage), tokenized, strict=True):
        targets += [(length + start, length + end, weight) for start, end, weight in sample.targets]
        pieces.append(sample.ids)
        length += len(sample.ids)
        last_span = spans[-1]
        if last_span.eos:
            if tokenizer.eos_id is None:
                raise RaysftError("the tokenizer has no EOS token to end a text with. Set eos_token in its config.")
            if last_span.weight:
                targets.append((length, length + 1, last_span.weight))
            pieces.append(_one_token(tokenizer.eos_id))
            length += 1
    ids = np.concatenate(pieces) if pieces else np.zeros(0, np.int32)
    return Sample(ids, merge_targets(targets))


def _spans_by_draft(passage: Passage) -> Iterator[list[Span]]:
    spans: list[Span] = []
    for span in passage.spans:
        if spans and (span.alone or spans[-1].eos):
            yield spans
            spans = []
        spans.append(span)
    if spans:
        yield spans


@cache
def _one_token(token: int) -> Ids:
    return np.array([token], np.int32)
