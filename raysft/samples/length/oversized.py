"""Texts that can never fit. Only their start is tokenized, and their length is estimated from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raysft.tokenizing.tokenizer import Draft, Tokenizer
from raysft.types import Sample, Target

EXACT_PAST_LIMIT = 16_384
"""A length is counted exactly up to this many tokens past the limit. Cutting a text changes far fewer."""


@dataclass(slots=True)
class LengthEstimate:
    """What stands for a sample that is over the limit. It has no tokens, so nothing can write it."""

    length: int
    targets: list[Target]

    @property
    def trained_tokens(self) -> int:
        return sum(end - start for start, end, _ in self.targets)


def encode_within(tokenizer: Tokenizer, drafts: Sequence[Draft], limit: int) -> list[Sample | LengthEstimate]:
    """A sample for each draft, or an estimate for one that is far over `limit`."""
    return encode_others(tokenizer, drafts, [estimate_past(tokenizer, draft, limit) for draft in drafts])


def encode_others(
    tokenizer: Tokenizer, drafts: Sequence[Draft], estimates: Sequence[LengthEstimate | None]
) -> list[Sample | LengthEstimate]:
    """Each draft's estimate, or its sample where it has none."""
    exact = iter(tokenizer.encode([draft for draft, estimate in zip(drafts, estimates, strict=True) if not estimate]))
    return [estimate or next(exact) for estimate in estimates]


def estimate_past(tokenizer: Tokenizer, draft: Draft, limit: int) -> LengthEstimate | None:
    """None unless the draft's start alone is far over the limit."""
    bound = limit + EXACT_PAST_LIMIT
    if len(draft.text) <= 4 * bound:
        return None
    characters = bound
    while 2 * characters < len(draft.text):
        [opening] = tokenizer.encode([replace(draft, text=draft.text[:characters], targets=[])])
        rate = max(1, opening.length) / characters
        if opening.length > bound:
            targets = [(int(start * rate), int(end * rate) + 1, weight) for start, end, weight in draft.targets]
            return LengthEstimate(int(len(draft.text) * rate) + 1, targets)
        characters = max(characters * 3 // 2, int(1.1 * bound / rate))
    return None
