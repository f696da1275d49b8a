"""What a tokenizer is, and the drafts that it takes."""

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
    """A sample before tokenizing: its text, and its targets counted in characters."""

    text: str
    targets: list[Target]
    turns: list[int] = field(default_factory=list)
    """The position in the branch of each target's message."""
    escaped: bool = False
    ids: Ids | None = None
    """Set by a renderer that works in tokens. The targets then count tokens, and there is no text."""
    bos: bool = False
    """It opens with BOS, where the tokenizer would add one."""
    images: Sequence[tuple[Image, Expansion]] = ()
    """Those in its text, in order."""


@dataclass
class DraftColumns:
    texts: list[str]
    target_counts: Indices
    starts: Indices
    ends: Indices
    """These two are of each target, in characters."""
    escaped: Flags

    @classmethod
    def of(cls, drafts: Sequence[Draft]) -> "DraftColumns":
        targets = [target for draft in drafts for target in draft.targets]
        return cls(
            [draft.text for draft in drafts],
            lengths_of([draft.targets for draft in drafts]),
            np.array([start for start, _, _ in targets], np.int64),
            np.array([end for _, end, _ in targets], np.int64),
            flags_of(draft.escaped for draft in drafts),
        )

    def drafts(self) -> list[Draft]:
        """Each as an object, with targets of weight 1."""
        targets = zip(self.starts.tolist(), self.ends.tolist(), repeat(1.0))
        return [
            Draft(text, list(islice(targets, count)), escaped=escaped)
            for text, count, escaped in zip(self.texts, self.target_counts.tolist(), self.escaped.tolist(), strict=True)
        ]


@dataclass
class Encoded:
    """The tokens of some drafts, and their targets as found: they may overlap, or hold the first token."""

    ids: Ids
    firsts: Indices
    lengths: Indices
    """These two say which of the ids are each draft's."""
    target_counts: Indices
    starts: Indices
    ends: Indices
    """These two are of each target, in its draft's tokens."""


class Tokenizer(Protocol):
    bos_id: int | None
    eos_id: int | None
    pad_id: int
    eos_text: str
    adds_bos: bool
    """Whether it would open a text with BOS by itself."""
    specials: Specials
    reads_specials: bool
    """Whether special-token text becomes those tokens, unless it is in disguise."""
    fallbacks: int
    """How many texts the fast engine could not do, so far."""

    @property
    def notices(self) -> list[str]: ...

    @property
    def vocab_size(self) -> int: ...

    def encode(self, drafts: Sequence[Draft]) -> list[Sample]:
        """A sample for each draft. Its targets are as found: they may overlap, or hold the first token."""

    def token_id(self, token: str) -> int | None:
        """None if the text is not one token."""

    def without_engine(self) -> "Tokenizer":
        """Its slow twin."""


def shared_length(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one.startswith(other[low:middle], low) else (low, middle - 1)
    return low


def disjoint(targets: Iterable[Target]) -> list[Target]:
    """Targets that do not overlap and spare the first token. Where two claim a token, the earlier has it."""
    kept, floor = [], 1
    for start, end, weight in targets:
        if end > floor and end > start:
            kept.append((start if start > floor else floor, end, weight))
            floor = end
    return kept


def joined(targets: Iterable[Target]) -> list[Target]:
    """The targets, with neighbours of one weight made one."""
    merged: list[Target] = []
    for start, end, weight in targets:
        if merged and merged[-1][1] == start and merged[-1][2] == weight:
            start = merged.pop()[0]
        merged.append((start, end, weight))
    return merged
