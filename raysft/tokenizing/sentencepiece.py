"""SentencePiece-style BPE for the fast engine, which knows Gemma's form alone: spaces become `▁`, and nothing is added.

The other forms also put a space before a text, or before each stretch between added tokens. Here that is done to the
draft, so that the tokens' lengths still add up to its text.
"""

import re
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from raysft.ragged import Indices, lengths_of, owners_of, starts_of
from raysft.tokenizing.tokenizer import DraftColumns

SPACE = "▁"
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND = {"type": "Prepend", "prepend": SPACE}
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_WORDS = {
    "type": "Split",
    "pattern": {"Regex": f"{SPACE}[^{SPACE}]*|[^{SPACE}]+"},
    "behavior": "Isolated",
    "invert": False,
}


@dataclass(frozen=True)
class Spacing:
    """Puts in the spaces that a tokenizer would."""

    tokens: re.Pattern[str]
    """The added tokens."""
    after_tokens: bool
    doubles: bool
    """Whether a stretch that opens with a space gets another."""

    def __call__(self, drafts: DraftColumns) -> DraftColumns:
        places = list(map(self._places, drafts.texts))
        texts = [
            " ".join([text[start:end] for start, end in pairwise([0, *own, len(text)])])
            for text, own in zip(drafts.texts, places, strict=True)
        ]
        # These count through all the texts. A space belongs to the character after it.
        firsts = starts_of(lengths_of(drafts.texts))
        counts = lengths_of(places)
        spaces = np.fromiter(chain.from_iterable(places), np.int64) + np.repeat(firsts, counts)
        owners = owners_of(drafts.target_counts)

        def moved(ends: Indices) -> Indices:
            return ends + np.searchsorted(spaces, ends + firsts[owners]) - starts_of(counts)[owners]

        return replace(drafts, texts=texts, starts=moved(drafts.starts), ends=moved(drafts.ends))

    def _places(self, text: str) -> list[int]:
        if self.after_tokens:
            found = [token.span() for token in self.tokens.finditer(text)]
            places = sorted({0, *(end for _, end in found)} - {start for start, _ in found})
        else:
            places = [] if self.tokens.match(text) else [0]
        return [at for at in places if at < len(text) and (self.doubles or text[at] not in f" {SPACE}")]


def in_gemma_form(spec: dict[str, Any]) -> tuple[dict[str, Any], Spacing | None] | None:
    """The tokenizer.json to give the engine, and what is left to do to a draft. None for another kind of tokenizer."""
    normalizer, cutter = spec.get("normalizer") or {}, spec.get("pre_tokenizer") or {}
    steps = [step for step in normalizer.get("normalizers", [normalizer]) if step]
    if spec["model"].get("type") != "BPE" or not spec["model"].get("byte_fallback"):
        return None
    if any(f"<0x{byte:02X}>" not in spec["model"]["vocab"] for byte in range(128, 245)):
        return None
    if steps == [_REPLACE] and cutter in ({}, _AT_SPACES):
        return spec, None
    added = spec.get("added_tokens") or []
    if steps == [_PREPEND, _REPLACE] and not cutter and not any(token["normalized"] for token in added):
        scheme, splits = "doubled", False
    elif not steps and cutter.get("type") == "Metaspace" and cutter["replacement"] == SPACE:
        scheme, splits = cutter.get("prepend_scheme", ""), cutter.get("split", True)
    else:
        return None
    spaced = any(" " in one["content"] or (one["normalized"] and SPACE in one["content"]) for one in added)
    if spaced or scheme not in ("never", "first", "always", "doubled"):
        return None
    texts = sorted((token["content"] for token in added), key=len, reverse=True)
    spacing = Spacing(re.compile("|".join(map(re.escape, texts)) or "(?!)"), scheme != "first", scheme == "doubled")
    changed = spec | {"normalizer": _REPLACE, "pre_tokenizer": _WORDS if splits else _AT_SPACES}
    return changed, None if scheme == "never" else spacing
