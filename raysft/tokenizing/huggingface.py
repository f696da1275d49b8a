"""This is the tokenizer for any model that has a tokenizer.json.

It uses the fast engine where that can, and otherwise the `tokenizers` library, which is the *reference*. A *seam* is an
added token after which tokenizing starts afresh, so that a text can be tokenized in parts that end with seams.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from copy import copy
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from raysft.ragged import bounds_of, lengths_of, starts_of
from raysft.tokenizing.engine import Engine, UnsupportedTokenizer
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.specials import ESCAPE_PATTERN, MARK_OPEN, Specials
from raysft.tokenizing.tokenizer import Draft, DraftColumns, Encoded
from raysft.types import Sample

_Offsets = list[tuple[int, int]]
"""`tokenizers` gives the first character of each token, and the one after its last."""
_START = itemgetter(0)
_END = itemgetter(1)


class _LoadedEngine(NamedTuple):
    engine: Engine | None
    notices: list[str]


class HuggingFaceTokenizer:
    reads_specials = True

    def __init__(self, model: ModelFiles, content_tokens: Sequence[str], fast: bool = True) -> None:
        """`content_tokens` are special tokens that stay tokens inside a message, such as `<think>`."""
        self._source = model.files["tokenizer.json"].decode()
        self._may_use_engine = fast
        reference = _load_reference(self._source)
        self._reference = reference.tokenizer
        self._added_tokens = self._reference.get_added_tokens_decoder()

        self.eos_text = model.variables.get("eos_token", "")
        self.eos_id = self.token_id(self.eos_text)
        self.bos_id = self.token_id(model.variables.get("bos_token", ""))
        self.adds_bos = reference.first_ids == [self.bos_id]
        pad_id = self.token_id(model.variables.get("pad_token", ""))
        if pad_id is None:
            pad_id = self.eos_id or 0
        self.pad_id = pad_id

        self.markers = [token.content for token in self._added_tokens.values() if token.content.strip()]
        special_tokens = {token.content for token in self._added_tokens.values() if token.special}
        self.specials = Specials(special_tokens - set(content_tokens))
        self.fallbacks = 0

    @cached_property
    def _loaded_engine(self) -> _LoadedEngine:
        """The engine is loaded on first use, since a driver whose tasks run elsewhere tokenizes nothing."""
        if not self._may_use_engine:
            return _LoadedEngine(None, notices=[])
        try:
            return _LoadedEngine(_load_engine(self._source), notices=[])
        except UnsupportedTokenizer as error:
            notice = f"The fast engine cannot do this tokenizer ({error}), so `tokenizers` is used."
            return _LoadedEngine(None, notices=[notice])

    @cached_property
    def engine(self) -> Engine | None:
        return self._loaded_engine.engine

    @cached_property
    def notices(self) -> list[str]:
        return self._loaded_engine.notices

    def without_engine(self) -> "HuggingFaceTokenizer":
        twin = copy(self)
        twin.engine = None
        return twin

    @property
    def vocab_size(self) -> int:
        return _vocab_size(self._source)

    def token_id(self, token: str) -> int | None:
        if not token:
            return None
        return self._reference.token_to_id(token)

    def ends_with_seam(self, text: str) -> bool:
        return text.endswith(self._seams)

    def is_alike_after(self, seam: str, text: str) -> bool:
        """Return whether a text has the same tokens after a seam as alone. Some tokenizers add a space at the start."""
        ids_alone = self._reference.encode(text, add_special_tokens=False).ids
        ids_with_seam = self._reference.encode(seam + text, add_special_tokens=False).ids
        return bool(ids_alone == ids_with_seam[1:])

    @cached_property
    def _seams(self) -> tuple[str, ...]:
        """An added token is a seam if it is found wherever its text stands, and takes in nothing around it."""
        contents = [token.content for token in self._added_tokens.values()]
        prefixes = {content[:cut] for content in contents for cut in range(1, len(content))}
        suffixes = {content[cut:] for content in contents for cut in range(1, len(content))}
        all_contents = "\0".join(contents)
        normalizer = self._reference.normalizer
        normalizer_changes_markers = normalizer is not None and normalizer.normalize_str("<A>") != "<A>"

        seams = []
        for token in self._added_tokens.values():
            if token.lstrip or token.rstrip or token.single_word or (token.normalized and normalizer_changes_markers):
                continue
            content = token.content
            may_overlap = any(content[cut:] in prefixes or content[:cut] in suffixes for cut in range(1, len(content)))
            if not may_overlap and all_contents.count(content) == 1:  # The count shows that it is inside no other.
                seams.append(content)
        return tuple(seams)

    def encode(self, drafts: Sequence[Draft]) -> list[Sample]:
        if not drafts:
            return []
        encoded = self.encode_columns(DraftColumns.of(drafts))
        token_spans = zip(encoded.starts.tolist(), encoded.ends.tolist(), strict=True)
        samples = []
        for draft, first, length in zip(drafts, encoded.firsts.tolist(), encoded.lengths.tolist(), strict=True):
            ids = encoded.ids[first : first + length]
            targets = [(*next(token_spans), weight) for _, _, weight in draft.targets]
            if draft.bos and self.adds_bos:
                ids = np.append(np.array([self.bos_id], np.int32), ids)
                targets = [(start + 1, end + 1, weight) for start, end, weight in targets]
            samples.append(Sample(ids, targets))
        return samples

    def encode_columns(self, drafts: DraftColumns) -> Encoded:
        """Tokenize a batch with the engine, and then with the reference each draft that the engine has left."""
        encoded = self.engine.encode(drafts) if self.engine else Encoded.without_tokens(drafts)
        remaining = np.flatnonzero(encoded.lengths == 0)
        if not len(remaining):
            return encoded
        target_bounds = bounds_of(drafts.target_counts)
        id_arrays = []
        for index in remaining.tolist():
            text = drafts.texts[index]
            is_escaped = drafts.escaped[index]
            ids, offsets = self._encode_by_reference(text, is_escaped)
            id_arrays.append(np.array(ids, np.int32))
            # A token that holds any character of a target is trained.
            targets = slice(target_bounds[index], target_bounds[index + 1])
            starts = drafts.starts[targets].tolist()
            ends = drafts.ends[targets].tolist()
            encoded.starts[targets] = [bisect_right(offsets, start, key=_END) for start in starts]
            encoded.ends[targets] = [bisect_left(offsets, end, key=_START) for end in ends]
            if self.engine and text and not is_escaped:
                self.fallbacks += 1
        encoded.lengths[remaining] = lengths_of(id_arrays)
        encoded.firsts[remaining] = len(encoded.ids) + starts_of(encoded.lengths[remaining])
        encoded.ids = np.concatenate([encoded.ids, *id_arrays])
        return encoded

    def _encode_by_reference(self, text: str, is_escaped: bool) -> tuple[list[int], _Offsets]:
        encoding = self._reference.encode(text, add_special_tokens=False)
        if is_escaped:
            return self._encode_escapes_again(text, encoding.ids, encoding.offsets)
        return encoding.ids, encoding.offsets

    def _encode_escapes_again(self, text: str, ids: list[int], offsets: _Offsets) -> tuple[list[int], _Offsets]:
        """Replace the tokens of each stretch between added tokens that holds an escape by those of its real text."""
        new_ids: list[int] = []
        new_offsets: _Offsets = []
        first_token = 0
        start = 0
        for end_token in [*self._indices_of_added_tokens(text, ids, offsets), len(ids)]:
            is_last_stretch = end_token == len(ids)
            end = len(text) if is_last_stretch else _START(offsets[end_token])
            if ESCAPE_PATTERN.search(text, start, end):
                stretch_ids, stretch_offsets = self._encode_as_characters(text, start, end, first_token > 0)
                new_ids += stretch_ids
                new_offsets += stretch_offsets
            else:
                new_ids += ids[first_token:end_token]
                new_offsets += offsets[first_token:end_token]
            if not is_last_stretch:
                new_ids.append(ids[end_token])
                new_offsets.append(offsets[end_token])
                first_token = end_token + 1
                start = _END(offsets[end_token])
        return new_ids, new_offsets

    def _indices_of_added_tokens(self, text: str, ids: list[int], offsets: _Offsets) -> list[int]:
        indices = []
        for index, token_id in enumerate(ids):
            if token_id in self._added_tokens:
                start, end = offsets[index]
                # This leaves out an unknown token that stands for an escape.
                if self._added_tokens[token_id].content in text[start:end]:
                    indices.append(index)
        return indices

    def _encode_as_characters(self, text: str, start: int, end: int, follows_token: bool) -> tuple[list[int], _Offsets]:
        """Unescape a stretch of the text, and tokenize it with special-token text taken as characters."""
        # After a token, a stretch must not get the space that some tokenizers put at the start of a text. So a dummy
        # token of one character goes before it, and is then taken off.
        dummy = MARK_OPEN if follows_token else ""
        stretch = self.specials.unescape(text[start:end])
        encoding = self._literal_tokenizer.encode(dummy + stretch, add_special_tokens=False)
        shift = start - len(dummy)
        offsets = [(token_start + shift, token_end + shift) for token_start, token_end in encoding.offsets]
        return encoding.ids[len(dummy) :], offsets[len(dummy) :]

    @cached_property
    def _literal_tokenizer(self) -> Any:
        """This copy of the reference takes special-token text as characters."""
        tokenizer = tokenizers.Tokenizer.from_str(self._source)
        _turn_off_post_processing(tokenizer)
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens([tokenizers.AddedToken(MARK_OPEN, normalized=False)])
        return tokenizer


class _Reference(NamedTuple):
    tokenizer: Any
    first_ids: list[int]
    """The first id, if any, that it gave a text while its post-processor was on. That shows whether it adds BOS."""


# Loading takes up to a second, and each source or recipe with options of its own would do it again.
@lru_cache(maxsize=16)
def _load_reference(source: str) -> _Reference:
    tokenizer = tokenizers.Tokenizer.from_str(source)
    first_ids = tokenizer.encode("a").ids[:1]
    _turn_off_post_processing(tokenizer)
    return _Reference(tokenizer, first_ids)


@lru_cache(maxsize=16)
def _load_engine(source: str) -> Engine:
    return Engine(source, _load_reference(source).tokenizer)


@lru_cache(maxsize=16)
def _vocab_size(source: str) -> int:
    return int(max(_load_reference(source).tokenizer.get_vocab().values())) + 1


def _turn_off_post_processing(tokenizer: Any) -> None:
    """Keep the tokenizer from truncating, padding, adding tokens and trimming offsets."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.post_processor = None
