"""This file says what every tokenizer must do, and defines the drafts that a tokenizer takes.

A *draft* is a sample before it is tokenized: a text, with targets that count characters. Tokenizing turns the text
into ids, and makes each target count tokens. A token that holds any character of a target is trained.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Protocol

import numpy as np

from raysft.images.rules import Expansion
from raysft.ragged import Flags, Indices, flags_of, lengths_of
from raysft.tokenizing.specials import Specials
from raysft.types import Ids, Image, Sample, Target


@dataclass(slots=True)
class Draft:
    text: str
    targets: list[Target]
    turns: list[int] = field(default_factory=list)
    """For each target, the position of its message in the branch."""
    escaped: bool = False
    """Whether the text has escaped special-token text, as `specials` describes."""
    ids: Ids | None = None
    """A renderer that works in tokens sets this. The targets then count tokens, and the text is empty."""
    bos: bool = False
    """Whether the sample opens with BOS, if the tokenizer would add one."""
    images: Sequence[tuple[Image, Expansion]] = ()
    """The images in the text, in order."""


@dataclass
class DraftColumns:
    """This holds a batch of drafts as arrays. The targets of all the drafts lie end to end."""

    texts: list[str]
    target_counts: Indices
    """How many targets each draft has."""
    starts: Indices
    """The character of its draft at which each target starts."""
    ends: Indices
    escaped: Flags

    @classmethod
    def of(cls, drafts: Sequence[Draft]) -> "DraftColumns":
        targets = [target for draft in drafts for target in draft.targets]
        return cls(
            texts=[draft.text for draft in drafts],
            target_counts=lengths_of([draft.targets for draft in drafts]),
            starts=np.array([start for start, _, _ in targets], np.int64),
            ends=np.array([end for _, end, _ in targets], np.int64),
            escaped=flags_of(draft.escaped for draft in drafts),
        )

    def drafts(self) -> list[Draft]:
        """Return the drafts as objects. Every target gets the weight 1."""
        targets = zip(self.starts.tolist(), self.ends.tolist(), repeat(1.0))
        return [
            Draft(text, list(islice(targets, count)), escaped=escaped)
            for text, count, escaped in zip(self.texts, self.target_counts.tolist(), self.escaped.tolist(), strict=True)
        ]


@dataclass
class Encoded:
    """This holds the tokens of a batch of drafts. Its targets may still overlap, or hold a draft's first token."""

    ids: Ids
    firsts: Indices
    """The index in `ids` of each draft's first token."""
    lengths: Indices
    """How many tokens each draft has."""
    target_counts: Indices
    starts: Indices
    """The token of its draft at which each target starts."""
    ends: Indices

    @classmethod
    def without_tokens(cls, drafts: DraftColumns) -> "Encoded":
        """Return a result in which no draft is tokenized yet. The caller is to fill it in."""
        return cls(
            ids=np.zeros(0, np.int32),
            firsts=np.zeros(len(drafts.texts), np.int64),
            lengths=np.zeros(len(drafts.texts), np.int64),
            target_counts=drafts.target_counts,
            starts=drafts.starts.copy(),
            ends=drafts.ends.copy(),
        )


class Tokenizer(Protocol):
    bos_id: int | None
    eos_id: int | None
    pad_id: int
    eos_text: str
    adds_bos: bool
    """Whether the tokenizer would open a text with BOS by itself."""
    specials: Specials
    reads_specials: bool
    """Whether special-token text becomes those tokens, unless it is escaped."""
    fallbacks: int
    """How many texts the fast engine could not tokenize, so far."""

    @property
    def notices(self) -> list[str]:
        """What the user should be told about this tokenizer."""

    @property
    def vocab_size(self) -> int: ...

    def encode(self, drafts: Sequence[Draft]) -> list[Sample]:
        """Return a sample for each draft. Its targets may still overlap, or hold its first token."""

    def token_id(self, token: str) -> int | None:
        """Return the id of a token, or None if the text is not one token."""

    def without_engine(self) -> "Tokenizer":
        """Return the same tokenizer with no fast path."""


def common_prefix_length(text: str, other_text: str) -> int:
    """Return how many characters two texts start with alike. A binary search leaves the comparing to C."""
    low = 0
    high = min(len(text), len(other_text))
    while low < high:
        middle = (low + high + 1) // 2
        if text.startswith(other_text[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def trim_overlaps(targets: Iterable[Target]) -> list[Target]:
    """Trim the targets so that none holds the first token, and none overlaps an earlier one."""
    trimmed = []
    earliest_start = 1  # Nothing predicts the first token.
    for start, end, weight in targets:
        if start < earliest_start:
            start = earliest_start
        if start < end:
            trimmed.append((start, end, weight))
            earliest_start = end
    return trimmed


def merge_targets(targets: Iterable[Target]) -> list[Target]:
    """Merge the targets that touch and have the same weight."""
    merged: list[Target] = []
    for start, end, weight in targets:
        if merged:
            previous_start, previous_end, previous_weight = merged[-1]
            if previous_end == start and previous_weight == weight:
                merged[-1] = (previous_start, end, weight)
                continue
        merged.append((start, end, weight))
    return merged
