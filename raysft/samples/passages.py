"""Passages, which use no chat template, to drafts and back to one sample."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from raysft.errors import RaysftError
from raysft.tokenizing.tokenizer import Draft, Tokenizer, joined
from raysft.types import Ids, Passage, Sample, Span, Target


def _groups(passage: Passage) -> Iterator[list[Span]]:
    """The spans that are tokenized together."""
    group: list[Span] = []
    for span in passage.spans:
        if group and (span.alone or group[-1].eos):
            yield group
            group = []
        group.append(span)
    if group:
        yield group


def passage_drafts(passage: Passage, tokenizer: Tokenizer, escape: bool) -> list[Draft]:
    drafts = []
    for group in _groups(passage):
        texts, targets, length = [], [], 0
        for span in group:
            text = span.text.removesuffix(tokenizer.eos_text) if span.eos else span.text
            if text and span.weight:
                targets.append((length, length + len(text), span.weight))
            texts.append(tokenizer.specials.escape(text) if escape and not span.markup else text)
            length += len(text)
        drafts.append(Draft("".join(texts), targets, escaped=escape))
    return drafts


def passage_sample(passage: Passage, parts: Sequence[Sample], tokenizer: Tokenizer) -> Sample:
    """The tokenized groups end to end, with BOS and EOS. A target may still hold the first token."""
    pieces: list[Ids] = []
    wants_bos = passage.bos == "always" or (passage.bos == "tokenizer" and tokenizer.adds_bos)
    if wants_bos and tokenizer.bos_id is not None and not (parts and parts[0].ids[:1].tolist() == [tokenizer.bos_id]):
        pieces.append(_alone(tokenizer.bos_id))
    targets: list[Target] = []
    length = len(pieces)
    for group, part in zip(_groups(passage), parts, strict=True):
        targets += [(length + start, length + end, weight) for start, end, weight in part.targets]
        pieces.append(part.ids)
        length += len(part.ids)
        if group[-1].eos:
            if tokenizer.eos_id is None:
                raise RaysftError("the tokenizer has no EOS token to end a text with. Set eos_token in its config.")
            pieces.append(_alone(tokenizer.eos_id))
            length += 1
            if group[-1].weight:
                targets.append((length - 1, length, group[-1].weight))
    return Sample(np.concatenate(pieces) if pieces else np.zeros(0, np.int32), joined(targets))


@cache
def _alone(token: int) -> Ids:
    return np.array([token], np.int32)
