"""The engine is the fast path of tokenizing. It gets ids from fastokens, and works out the targets' tokens itself.

fastokens gives no offsets. But a lossless BPE's tokens spell their text, so a token's offset is the running sum of the
characters in the tokens before it. A text for which that sum is wrong is left to `tokenizers`, the *reference*.

fastokens was chosen over tokie and gigatoken because it raises where it cannot do a text. On fuzzed strings it gave
no wrong id, where tokie silently did (a tab before an apostrophe; Tekken's digits), and gigatoken refuses SmolLM2.
"""

import os
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from raysft.ragged import Flags, Indices, bounds_of, flags_of, lengths_of, owners_of
from raysft.tokenizing.sentencepiece import SpaceInserter, byte_token, normalizer_steps, to_gemma_form
from raysft.tokenizing.tokenizer import Draft, DraftColumns, Encoded
from raysft.types import Ids

_AWKWARD_TEXTS = [
    "Hello, world! It's 1234.5 degrees;\tI'LL go\t's.\r\n\r\n  indented\n\n1. one  22 ",
    " café naïve Ünïcödé ſ ǅ ² ٣ नमस्ते 中文，日本語。한국어 😀👩‍👩‍👧\u2028\u00a0\u3000end",
    "def f(x):\n    return x[::-1] // 2  # camelCaseHTTP_snake/path\\n\n\n\n",
    " ",
]
"""The engine must agree with the reference on these before it is used."""
_MAX_CHECKED_ADDED_TOKENS = 64

_CONTINUATION_BYTES = range(0x80, 0xC0)
"""In UTF-8, these bytes continue a character."""
_BYTE_LEVEL_CONTINUATIONS = [*range(0xA1, 0xC0), *range(0x122, 0x144)]
"""Byte-level BPE spells each byte as a character. These code points spell the continuation bytes."""
_CONTINUATION = "\0"
"""`_spell_sentencepiece` spells a continuation byte as this character."""


class UnsupportedTokenizer(Exception):
    """The engine cannot run this tokenizer."""


class Engine:
    def __init__(self, source: str, reference: Any) -> None:
        """Load the text of a tokenizer.json, and check the result against the same in `tokenizers`."""
        spec = orjson.loads(source)
        self._space_inserter: SpaceInserter | None = None
        self._needs_nfc = False
        gemma_form = to_gemma_form(spec)
        if gemma_form:
            self._space_inserter = gemma_form.space_inserter
            if gemma_form.spec is not spec:
                source = orjson.dumps(gemma_form.spec).decode()
        else:
            _check_is_lossless_byte_level(spec)
            self._needs_nfc = bool(normalizer_steps(spec))
        try:
            self._fastokens = _load_fastokens(source)
        except Exception as error:
            raise UnsupportedTokenizer(str(error)) from None
        added_tokens = reference.get_added_tokens_decoder()
        self._sizes = _measure_tokens(spec["model"], added_tokens, is_sentencepiece=gemma_form is not None)
        self._check_against(reference, [token.content for token in added_tokens.values()])

    def _check_against(self, reference: Any, added_tokens: list[str]) -> None:
        markers = added_tokens[:_MAX_CHECKED_ADDED_TOKENS]
        texts = [*_AWKWARD_TEXTS, "".join(markers), " a \n".join(markers)]
        encoded = self.encode(DraftColumns.of([Draft(text, targets=[]) for text in texts]))
        for text, first, length in zip(texts, encoded.firsts, encoded.lengths, strict=True):
            ids = encoded.ids[first : first + length].tolist()
            if ids and ids != reference.encode(text, add_special_tokens=False).ids:
                raise UnsupportedTokenizer("its ids differ from those of `tokenizers`")

    def encode(self, drafts: DraftColumns) -> Encoded:
        """Tokenize a batch. A draft that is left to the reference gets the length 0.

        That happens if it is escaped, if fastokens refuses it, or if its tokens do not add up to its text.
        """
        if self._space_inserter:
            drafts = self._space_inserter.insert(drafts)
        texts = self._texts_to_encode(drafts)
        ids, lengths = self._encode_texts(texts)
        if not len(ids):
            return Encoded.without_tokens(drafts)

        # These offsets count characters through the whole batch. Each array ends with the total.
        token_offsets = np.zeros(len(ids) + 1, np.int32)
        np.cumsum(self._sizes.characters.take(ids), out=token_offsets[1:], dtype=np.int32)
        first_tokens = bounds_of(lengths)
        text_offsets = token_offsets[first_tokens]
        lengths[np.diff(text_offsets) != lengths_of(texts)] = 0

        draft_of_target = owners_of(drafts.target_counts)
        start_offsets = drafts.starts.astype(np.int32) + text_offsets[draft_of_target]
        end_offsets = drafts.ends.astype(np.int32) + text_offsets[draft_of_target]
        starts = np.searchsorted(token_offsets, start_offsets, "right") - 1
        ends = np.searchsorted(token_offsets, end_offsets, "right") - 1
        # `ends` now names the token in which the character after each target begins. That token is trained too if it
        # holds anything before that character: a whole character, or the last bytes of one.
        holds_character = token_offsets[ends] < end_offsets
        holds_last_bytes = self._sizes.starts_mid_character[ids.take(ends, mode="clip")] & (ends < len(ids))
        ends[holds_character | holds_last_bytes] += 1

        starts -= first_tokens[draft_of_target]
        ends -= first_tokens[draft_of_target]
        return Encoded(ids, first_tokens[:-1], lengths, drafts.target_counts, starts, ends)

    def _texts_to_encode(self, drafts: DraftColumns) -> list[str]:
        """Return the drafts' texts, with "" for each that is sure to need the reference."""
        needs_reference = drafts.escaped
        if self._needs_nfc:  # Normalizing such a text would move its offsets.
            is_normalized = flags_of(unicodedata.is_normalized("NFC", text) for text in drafts.texts)
            needs_reference = needs_reference | ~is_normalized
        if not needs_reference.any():
            return drafts.texts
        texts = list(drafts.texts)
        for index in np.flatnonzero(needs_reference).tolist():
            texts[index] = ""
        return texts

    def _encode_texts(self, texts: list[str]) -> tuple[Ids, Indices]:
        """Return the ids of all the texts end to end, and how many each has. A text that fastokens refuses has none."""
        try:
            ids, bounds = self._fastokens.encode_batch_flat(texts)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # A Rust panic is no Exception.
            if len(texts) <= 1:
                return np.zeros(0, np.int32), np.zeros(len(texts), np.int64)
            # The batch is halved until the refused text is alone.
            half = len(texts) // 2
            first_ids, first_lengths = self._encode_texts(texts[:half])
            last_ids, last_lengths = self._encode_texts(texts[half:])
            return np.append(first_ids, last_ids), np.append(first_lengths, last_lengths)
        return np.frombuffer(ids, np.int32), np.diff(np.frombuffer(bounds, np.int64))


def _check_is_lossless_byte_level(spec: dict[str, Any]) -> None:
    is_byte_level = b'"ByteLevel"' in orjson.dumps(spec.get("pre_tokenizer"))
    if not is_byte_level or spec["model"].get("type") == "Unigram":
        raise UnsupportedTokenizer("it is neither a byte-level BPE, nor a SentencePiece BPE that falls back on bytes")
    if any(step["type"] != "NFC" for step in normalizer_steps(spec)):
        raise UnsupportedTokenizer("its normalizer moves offsets")


def _load_fastokens(source: str) -> Any:
    # Each Ray CPU gets one thread. The library reads these variables when it first makes its pools.
    os.environ.setdefault("RAYON_NUM_THREADS", "1")
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(source)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class _TokenSizes(NamedTuple):
    """These two tables are indexed by token id."""

    characters: NDArray[np.int32]
    """How many characters begin in the token."""
    starts_mid_character: Flags
    """Whether the token's first byte continues a character."""


def _measure_tokens(model: dict[str, Any], added_tokens: dict[int, Any], is_sentencepiece: bool) -> _TokenSizes:
    vocabulary = model["vocab"]
    if is_sentencepiece:
        spellings = _spell_sentencepiece(model)
        continuations = [ord(_CONTINUATION)]
    else:
        spellings = list(vocabulary)
        continuations = _BYTE_LEVEL_CONTINUATIONS

    # The spellings are joined and measured all at once. The padding lets an empty last one be indexed.
    code_points = np.frombuffer("".join(spellings).encode("utf-32-le") + bytes(4), np.uint32)
    is_continuation = np.isin(code_points, continuations)
    bounds = bounds_of(lengths_of(spellings))
    characters_before = bounds_of(~is_continuation)

    ids = list(vocabulary.values())
    table_size = max([*ids, *added_tokens]) + 1
    sizes = _TokenSizes(characters=np.zeros(table_size, np.int32), starts_mid_character=np.zeros(table_size, bool))
    sizes.characters[ids] = np.diff(characters_before[bounds])
    sizes.starts_mid_character[ids] = is_continuation[bounds[:-1]] & (np.diff(bounds) > 0)
    for token_id, token in added_tokens.items():
        sizes.characters[token_id] = len(token.content)
        sizes.starts_mid_character[token_id] = False
    return sizes


def _spell_sentencepiece(model: dict[str, Any]) -> list[str]:
    """Spell each token of the vocabulary with as many characters as it stands for. Only the count matters."""
    byte_spellings = {byte_token(byte): "b" for byte in range(256)}
    byte_spellings |= {byte_token(byte): _CONTINUATION for byte in _CONTINUATION_BYTES}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merged_tokens = {left + right for left, right in pairs}
    spellings = []
    for token in model["vocab"]:
        if token in byte_spellings:
            spellings.append(byte_spellings[token])
        elif len(token) == 1 or token in merged_tokens:
            spellings.append(token.replace(_CONTINUATION, "b"))
        else:
            # fastokens may give a token that no merge makes. It counts for nothing, so that its text does not add up.
            spellings.append("")
    return spellings
