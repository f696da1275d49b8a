"""This file fits a SentencePiece-style BPE tokenizer to the fast engine.

The engine knows only Gemma's form of those: spaces become `▁`, and nothing is added to the text. The other forms also
put a space before a text, or before each stretch between added tokens. So the engine gets a tokenizer in Gemma's form,
and those spaces are inserted into the drafts. The tokens' lengths then still add up to the length of the text.
"""

import re
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from raysft.ragged import Indices, lengths_of, owners_of, starts_of
from raysft.tokenizing.specials import any_string_pattern
from raysft.tokenizing.tokenizer import DraftColumns

_SPACE = "▁"
_NON_ASCII_BYTES = range(128, 245)
"""These are the bytes above ASCII that UTF-8 may hold."""

# These are steps of a normalizer or a pre-tokenizer, as tokenizer.json writes them.
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE}
_SPLIT_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_SPLIT_INTO_WORDS = {
    "type": "Split",
    "pattern": {"Regex": f"{_SPACE}[^{_SPACE}]*|[^{_SPACE}]+"},
    "behavior": "Isolated",
    "invert": False,
}


@dataclass(frozen=True)
class SpaceInserter:
    """This inserts into drafts the spaces that their tokenizer would add."""

    added_tokens: re.Pattern[str]
    after_added_tokens: bool
    """Whether each stretch between added tokens gets a space, and not only the first."""
    doubles_spaces: bool
    """Whether a stretch that opens with a space gets another."""

    def insert(self, drafts: DraftColumns) -> DraftColumns:
        offsets_by_draft = list(map(self._offsets_of_spaces, drafts.texts))
        texts = []
        for text, offsets in zip(drafts.texts, offsets_by_draft, strict=True):
            stretches = [text[start:end] for start, end in pairwise([0, *offsets, len(text)])]
            texts.append(" ".join(stretches))

        # To move the targets of all drafts at once, offsets are counted through the whole batch.
        text_starts = starts_of(lengths_of(drafts.texts))
        space_counts = lengths_of(offsets_by_draft)
        spaces = np.fromiter(chain.from_iterable(offsets_by_draft), np.int64) + np.repeat(text_starts, space_counts)
        draft_of_target = owners_of(drafts.target_counts)
        spaces_in_earlier_drafts = starts_of(space_counts)[draft_of_target]

        def shift(edges: Indices) -> Indices:
            # A space that is inserted right at an edge goes after it, with the character that it precedes.
            spaces_before = np.searchsorted(spaces, edges + text_starts[draft_of_target])
            return edges + spaces_before - spaces_in_earlier_drafts

        return replace(drafts, texts=texts, starts=shift(drafts.starts), ends=shift(drafts.ends))

    def _offsets_of_spaces(self, text: str) -> list[int]:
        if self.after_added_tokens:
            spans = [token.span() for token in self.added_tokens.finditer(text)]
            token_starts = {start for start, _ in spans}
            token_ends = {end for _, end in spans}
            stretch_starts = sorted({0, *token_ends} - token_starts)
        elif self.added_tokens.match(text):
            stretch_starts = []
        else:
            stretch_starts = [0]
        return [
            start
            for start in stretch_starts
            if start < len(text) and (self.doubles_spaces or text[start] not in (" ", _SPACE))
        ]


class GemmaForm(NamedTuple):
    spec: dict[str, Any]
    """The tokenizer.json to give the engine."""
    space_inserter: SpaceInserter | None
    """What is left to do to the drafts, if anything."""


def to_gemma_form(spec: dict[str, Any]) -> GemmaForm | None:
    """Convert the contents of a tokenizer.json. Return None for another kind of tokenizer."""
    if not _is_bpe_with_byte_fallback(spec["model"]):
        return None
    steps = normalizer_steps(spec)
    pre_tokenizer = spec.get("pre_tokenizer") or {}
    if steps == [_REPLACE_SPACES] and pre_tokenizer in ({}, _SPLIT_AT_SPACES):
        return GemmaForm(spec, None)

    added_tokens = spec.get("added_tokens") or []
    if any(map(_holds_a_space, added_tokens)):
        return None
    contents = sorted((token["content"] for token in added_tokens), key=len, reverse=True)
    added_pattern = any_string_pattern(contents)

    if steps == [_PREPEND_SPACE, _REPLACE_SPACES] and not pre_tokenizer:
        if any(token["normalized"] for token in added_tokens):
            return None
        inserter = SpaceInserter(added_pattern, after_added_tokens=True, doubles_spaces=True)
        return GemmaForm(_with_gemma_steps(spec, splits_words=False), inserter)

    if not steps and pre_tokenizer.get("type") == "Metaspace" and pre_tokenizer["replacement"] == _SPACE:
        converted = _with_gemma_steps(spec, splits_words=pre_tokenizer.get("split", True))
        scheme = pre_tokenizer.get("prepend_scheme")
        if scheme == "never":
            return GemmaForm(converted, None)
        if scheme in ("first", "always"):
            inserter = SpaceInserter(added_pattern, after_added_tokens=scheme == "always", doubles_spaces=False)
            return GemmaForm(converted, inserter)
    return None


def normalizer_steps(spec: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the steps of a tokenizer.json's normalizer, which may be absent, a single step or a sequence."""
    normalizer = spec.get("normalizer") or {}
    return [step for step in normalizer.get("normalizers", [normalizer]) if step]


def byte_token(byte: int) -> str:
    """Return the token for one byte of a character that the vocabulary lacks."""
    return f"<0x{byte:02X}>"


def _is_bpe_with_byte_fallback(model: dict[str, Any]) -> bool:
    if model.get("type") != "BPE" or not model.get("byte_fallback"):
        return False
    return all(byte_token(byte) in model["vocab"] for byte in _NON_ASCII_BYTES)


def _holds_a_space(added_token: dict[str, Any]) -> bool:
    content = added_token["content"]
    return " " in content or (added_token["normalized"] and _SPACE in content)


def _with_gemma_steps(spec: dict[str, Any], splits_words: bool) -> dict[str, Any]:
    pre_tokenizer = _SPLIT_INTO_WORDS if splits_words else _SPLIT_AT_SPACES
    return spec | {"normalizer": _REPLACE_SPACES, "pre_tokenizer": pre_tokenizer}
