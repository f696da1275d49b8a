"""Drafts to samples: token ids for the whole text, and targets moved from characters to tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from copy import copy
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
import tokenizers

from raysft.ragged import bounds_of, lengths_of, starts_of
from raysft.tokenizing.engine import Engine, Unsupported
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.specials import MARK_OPEN, Specials
from raysft.tokenizing.tokenizer import Draft, DraftColumns, Encoded
from raysft.types import Sample

_START = itemgetter(0)
_END = itemgetter(1)


class HuggingFaceTokenizer:
    """A tokenizer.json, run by the fast engine where that can, and else by `tokenizers`."""

    reads_specials = True

    def __init__(self, model: ModelFiles, content_tokens: Sequence[str], fast: bool = True) -> None:
        self._source = model.files["tokenizer.json"].decode()
        self._reference, opening = _reference_of(self._source)
        self._added = self._reference.get_added_tokens_decoder()
        self.bos_id, self.eos_id, pad_id = (
            self.token_id(model.variables.get(name, "")) for name in ("bos_token", "eos_token", "pad_token")
        )
        self.pad_id = pad_id if pad_id is not None else self.eos_id or 0
        self.eos_text = model.variables.get("eos_token", "")
        self.adds_bos = opening == [self.bos_id]
        self.markers = [token.content for token in self._added.values() if token.content.strip()]
        self.specials = Specials({token.content for token in self._added.values() if token.special} - {*content_tokens})
        normalizer = self._reference.normalizer
        self._reshapes = normalizer is not None and normalizer.normalize_str("<A>") != "<A>"
        self.fallbacks, self._fast = 0, fast

    @cached_property
    def _engine_and_notices(self) -> tuple[Engine | None, list[str]]:
        """Loaded on first use, since a driver whose tasks run elsewhere tokenizes nothing."""
        try:
            return _engine_of(self._source) if self._fast else None, []
        except Unsupported as error:
            return None, [f"The fast engine cannot do this tokenizer ({error}), so `tokenizers` is used."]

    @cached_property
    def engine(self) -> Engine | None:
        return self._engine_and_notices[0]

    @cached_property
    def notices(self) -> list[str]:
        return self._engine_and_notices[1]

    @property
    def vocab_size(self) -> int:
        return _size_of(self._source)

    def token_id(self, token: str) -> int | None:
        return self._reference.token_to_id(token) if token else None

    def ends_with_seam(self, text: str) -> bool:
        """Whether a token ends the text, so that what stands before it and after it is tokenized apart."""
        return text.endswith(self._seams)

    def is_alike_after(self, seam: str, text: str) -> bool:
        """Some tokenizers treat the start of a text apart."""
        alone, behind = (self._reference.encode(one, add_special_tokens=False).ids for one in (text, seam + text))
        return bool(alone == behind[1:])

    @cached_property
    def _seams(self) -> tuple[str, ...]:
        """The added tokens that are found wherever their text stands: they strip nothing, and overlap no other."""
        texts = [one.content for one in self._added.values()]
        heads = {text[:at] for text in texts for at in range(1, len(text))}
        tails = {text[at:] for text in texts for at in range(1, len(text))}
        every = "\0".join(texts)

        def stands_alone(text: str) -> bool:
            inner = range(1, len(text))
            return not any(text[at:] in heads or text[:at] in tails for at in inner) and every.count(text) == 1

        return tuple(
            one.content
            for one in self._added.values()
            if not (one.lstrip or one.rstrip or one.single_word or (one.normalized and self._reshapes))
            and stands_alone(one.content)
        )

    def encode(self, drafts: Sequence[Draft]) -> list[Sample]:
        if not drafts:
            return []
        encoded = self.encode_columns(DraftColumns.of(drafts))
        places = zip(encoded.starts.tolist(), encoded.ends.tolist(), strict=True)
        samples = []
        for draft, first, length in zip(drafts, encoded.firsts.tolist(), encoded.lengths.tolist(), strict=True):
            targets = [(*next(places), weight) for _, _, weight in draft.targets]
            sample = Sample(encoded.ids[first : first + length], targets)
            if draft.bos and self.adds_bos:
                sample.ids = np.append(np.array([self.bos_id], np.int32), sample.ids)
                sample.targets = [(start + 1, end + 1, weight) for start, end, weight in targets]
            samples.append(sample)
        return samples

    def encode_columns(self, drafts: DraftColumns) -> Encoded:
        """By the engine, and by the reference for each draft that the engine leaves."""
        if self.engine:
            encoded = self.engine.encode(drafts)
        else:
            none = np.zeros_like(drafts.target_counts)
            starts, ends = drafts.starts.copy(), drafts.ends.copy()
            encoded = Encoded(np.zeros(0, np.int32), none, none.copy(), drafts.target_counts, starts, ends)
        left = np.flatnonzero(encoded.lengths == 0)
        if not len(left):
            return encoded
        bounds = bounds_of(drafts.target_counts)
        arrays = []
        for at in left.tolist():
            text, own = drafts.texts[at], slice(bounds[at], bounds[at + 1])
            ids, offsets = self._by_reference(text, drafts.escaped[at])
            arrays.append(np.array(ids, np.int32))
            # A token that holds any character of a target is trained.
            encoded.starts[own] = [bisect_right(offsets, start, key=_END) for start in drafts.starts[own].tolist()]
            encoded.ends[own] = [bisect_left(offsets, end, key=_START) for end in drafts.ends[own].tolist()]
            self.fallbacks += bool(self.engine and text and not drafts.escaped[at])
        encoded.lengths[left] = lengths_of(arrays)
        encoded.firsts[left] = len(encoded.ids) + starts_of(encoded.lengths[left])
        encoded.ids = np.concatenate([encoded.ids, *arrays])
        return encoded

    def without_engine(self) -> "HuggingFaceTokenizer":
        twin = copy(self)
        twin.engine = None
        return twin

    def _by_reference(self, text: str, escaped: bool) -> tuple[list[int], list[tuple[int, int]]]:
        """The slow twin of the engine: the ids, and the characters that each stands for."""
        encoding = self._reference.encode(text, add_special_tokens=False)
        if escaped:
            return self._revealed(text, encoding.ids, encoding.offsets)
        return encoding.ids, encoding.offsets

    def _revealed(self, text: str, ids: list[int], offsets: list[tuple[int, int]]) -> tuple[list, list]:
        """Encode again, as plain characters, each stretch between added tokens that holds a disguise."""
        fences = [at for at, token in enumerate(ids) if token in self._added and self._holds(text, token, offsets[at])]
        new_ids, new_offsets = [], []
        for before, after in zip([-1, *fences], [*fences, len(ids)], strict=True):
            start, end = offsets[before][1] if before >= 0 else 0, offsets[after][0] if after < len(ids) else len(text)
            if self.specials.disguised.search(text, start, end):
                # After a token, a stretch must not get the space that some tokenizers put at the start of a text.
                lead = MARK_OPEN if before >= 0 else ""
                again = self._literal.encode(lead + self.specials.reveal(text[start:end]), add_special_tokens=False)
                shift = start - len(lead)
                new_ids += again.ids[len(lead) :]
                new_offsets += [(first + shift, last + shift) for first, last in again.offsets[len(lead) :]]
            else:
                new_ids += ids[before + 1 : after]
                new_offsets += offsets[before + 1 : after]
            new_ids += ids[after : after + 1]
            new_offsets += offsets[after : after + 1]
        return new_ids, new_offsets

    def _holds(self, text: str, token: int, offset: tuple[int, int]) -> bool:
        """False for an unknown token that stands for a disguise."""
        return self._added[token].content in text[offset[0] : offset[1]]

    @cached_property
    def _literal(self) -> Any:
        literal = _bare(tokenizers.Tokenizer.from_str(self._source))
        literal.encode_special_tokens = True
        literal.add_tokens([tokenizers.AddedToken(MARK_OPEN, normalized=False)])
        return literal


# Loading takes up to a second, and each source or recipe with options of its own would do it again.
@lru_cache(maxsize=16)
def _reference_of(source: str) -> tuple[Any, list[int]]:
    """The bare tokenizer, and the first token that it gave a text before it was bare."""
    reference = tokenizers.Tokenizer.from_str(source)
    opening = reference.encode("a").ids[:1]
    return _bare(reference), opening


@lru_cache(maxsize=16)
def _engine_of(source: str) -> Engine:
    return Engine(source, _reference_of(source)[0])


@lru_cache(maxsize=16)
def _size_of(source: str) -> int:
    return int(max(_reference_of(source)[0].get_vocab().values())) + 1


def _bare(tokenizer: Any) -> Any:
    """The tokenizer with nothing that cuts, pads, adds tokens or trims offsets."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.post_processor = None
    return tokenizer
