"""Estimating the length of a text that can never fit, from the tokens of its opening, so as not to tokenize it all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raysft.tokenizing.tokenizer import Draft, Tokenizer
from raysft.types import Sample, Target

EXACT_PAST_LIMIT = 16_384
"""A length is counted exactly up to this many tokens past `max_length`. Cutting a text changes far fewer."""
_CHARACTERS_IN_A_TOKEN = 4


@dataclass(slots=True)
class LengthEstimate:
    """It stands for a sample that is over the limit. It has no tokens, so nothing can write it."""

    length: int
    targets: list[Target]

    @property
    def trained_tokens(self) -> int:
        return sum(end - start for start, end, _ in self.targets)


def encode_or_estimate(tokenizer: Tokenizer, drafts: Sequence[Draft], max_length: int) -> list[Sample | LengthEstimate]:
    """Return a sample for each draft, or an estimate for one that is far over `max_length`."""
    estimates = [estimate_if_far_over(tokenizer, draft, max_length) for draft in drafts]
    return encode_unestimated(tokenizer, drafts, estimates)


def encode_unestimated(
    tokenizer: Tokenizer, drafts: Sequence[Draft], estimates: Sequence[LengthEstimate | None]
) -> list[Sample | LengthEstimate]:
    """Return each draft's estimate, or its sample where it has none."""
    unestimated = [draft for draft, estimate in zip(drafts, estimates, strict=True) if estimate is None]
    samples = iter(tokenizer.encode(unestimated))
    return [estimate or next(samples) for estimate in estimates]


def estimate_if_far_over(tokenizer: Tokenizer, draft: Draft, max_length: int) -> LengthEstimate | None:
    """Tokenize ever longer openings of the draft. Return an estimate as soon as one is far over `max_length`."""
    longest_exact = max_length + EXACT_PAST_LIMIT
    if len(draft.text) <= _CHARACTERS_IN_A_TOKEN * longest_exact:
        return None
    characters = longest_exact
    while 2 * characters < len(draft.text):
        [opening] = tokenizer.encode([replace(draft, text=draft.text[:characters], targets=[])])
        rate = max(1, opening.length) / characters  # tokens for each character
        if opening.length > longest_exact:
            targets = [(int(start * rate), int(end * rate) + 1, weight) for start, end, weight in draft.targets]
            return LengthEstimate(int(len(draft.text) * rate) + 1, targets)
        characters = max(characters * 3 // 2, int(1.1 * longest_exact / rate))
    return None
