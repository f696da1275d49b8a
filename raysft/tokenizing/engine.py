"""The fast tokenizer engine, and the checks that it must pass against `tokenizers`.

fastokens was chosen over tokie and gigatoken because it raises where it cannot do a text. On fuzzed strings it gave
no wrong id, where tokie silently did (a tab before an apostrophe; Tekken's digits), and gigatoken refuses SmolLM2.
"""

import os
import unicodedata
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from raysft.ragged import Indices, bounds_of, flags_of, lengths_of, owners_of
from raysft.tokenizing.sentencepiece import Spacing, in_gemma_form
from raysft.tokenizing.tokenizer import Draft, DraftColumns, Encoded
from raysft.types import Ids

AWKWARD = [
    "Hello, world! It's 1234.5 degrees;\tI'LL go\t's.\r\n\r\n  indented\n\n1. one  22 ",
    " café naïve Ünïcödé ſ ǅ ² ٣ नमस्ते 中文，日本語。한국어 😀👩‍👩‍👧\u2028\u00a0\u3000end",
    "def f(x):\n    return x[::-1] // 2  # camelCaseHTTP_snake/path\\n\n\n\n",
    " ",
]


class Unsupported(Exception):
    """The engine cannot do this tokenizer."""


def _loaded(source: str) -> Any:
    # One thread for each Ray CPU. These are read when the library first makes its pools.
    os.environ.setdefault("RAYON_NUM_THREADS", "1")
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(source)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Engine:
    """Ids from fastokens. Offsets are the running sum of the tokens' characters, so it serves lossless BPE."""

    def __init__(self, source: str, reference: Any) -> None:
        spec = orjson.loads(source)
        normalizer = spec.get("normalizer") or {}
        steps = [step["type"] for step in normalizer.get("normalizers", [normalizer]) if step]
        self._spacing: Spacing | None = None
        self._composes = False
        if pieces := in_gemma_form(spec):
            source, self._spacing = source if pieces[0] is spec else orjson.dumps(pieces[0]).decode(), pieces[1]
        elif b'"ByteLevel"' not in orjson.dumps(spec.get("pre_tokenizer")) or spec["model"].get("type") == "Unigram":
            raise Unsupported("it is neither a byte-level BPE, nor a SentencePiece BPE that falls back on bytes")
        elif set(steps) - {"NFC"}:
            raise Unsupported("its normalizer moves offsets")
        else:
            self._composes = bool(steps)
        try:
            self._fast = _loaded(source)
        except Exception as error:
            raise Unsupported(str(error)) from None
        added = reference.get_added_tokens_decoder()
        self._characters, self._within = _spellings(spec["model"], added, pieces is not None)
        markers = [token.content for token in added.values()][:64]
        texts = [*AWKWARD, "".join(markers), " a \n".join(markers)]
        encoded = self.encode(DraftColumns.of([Draft(text, []) for text in texts]))
        for text, first, length in zip(texts, encoded.firsts, encoded.lengths, strict=True):
            ids = encoded.ids[first : first + length].tolist()
            if ids and ids != reference.encode(text, add_special_tokens=False).ids:
                raise Unsupported("its ids differ from those of `tokenizers`")

    def encode(self, drafts: DraftColumns) -> Encoded:
        """A draft gets no tokens if it is escaped, the engine refuses it, or its tokens do not add up to its text."""
        if self._spacing:
            drafts = self._spacing(drafts)
        texts = drafts.texts
        is_left = drafts.escaped
        if self._composes:
            is_left = is_left | ~flags_of(unicodedata.is_normalized("NFC", text) for text in texts)
        if is_left.any():
            texts = ["" if left else text for text, left in zip(texts, is_left.tolist(), strict=True)]
        ids, lengths = self._ids(texts)
        bounds = bounds_of(lengths)
        if not len(ids):
            return Encoded(ids, bounds[:-1], lengths, drafts.target_counts, drafts.starts.copy(), drafts.ends.copy())
        starts = np.zeros(len(ids) + 1, np.int32)  # the characters that begin before each token, through the batch
        np.cumsum(self._characters.take(ids), out=starts[1:], dtype=np.int32)
        bases = starts[bounds]
        lengths[np.diff(bases) != lengths_of(texts)] = 0
        owners = owners_of(drafts.target_counts)
        places = np.array([drafts.starts, drafts.ends], np.int32) + bases[owners]
        holders = np.searchsorted(starts, places, "right") - 1
        # The token in which the next character begins is trained too if it holds anything before that one.
        after = holders[1]
        holders[1] += (starts[after] < places[1]) | (self._within[ids.take(after, mode="clip")] & (after < len(ids)))
        holders -= bounds[owners]
        return Encoded(ids, bounds[:-1], lengths, drafts.target_counts, holders[0], holders[1])

    def _ids(self, texts: list[str]) -> tuple[Ids, Indices]:
        """The ids of all the texts, and how many each has."""
        try:
            flat, offsets = self._fast.encode_batch_flat(texts)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # a Rust panic is no Exception
            half = len(texts) // 2
            if not half:
                return np.zeros(0, np.int32), np.zeros(len(texts), np.int64)
            first_ids, first_lengths = self._ids(texts[:half])
            last_ids, last_lengths = self._ids(texts[half:])
            return np.append(first_ids, last_ids), np.append(first_lengths, last_lengths)
        return np.frombuffer(flat, np.int32), np.diff(np.frombuffer(offsets, np.int64))


def _spellings(model: dict[str, Any], added: dict[int, Any], sentencepiece: bool) -> tuple[NDArray, NDArray]:
    """For each id: how many characters begin in it, and whether it begins within one."""
    vocabulary = model["vocab"]
    if sentencepiece:
        # fastokens may give a token that no merge makes. It counts for nothing, so that its text does not add up.
        merges = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        made = {left + right for left, right in merges}
        tails = {f"<0x{byte:02X}>": "\0" if 128 <= byte < 192 else "b" for byte in range(256)}
        texts = [tails.get(text) or text.replace("\0", "b") * (len(text) == 1 or text in made) for text in vocabulary]
    else:
        texts = list(vocabulary)
    codes = np.frombuffer("".join(texts).encode("utf-32-le") + bytes(4), np.uint32)
    # In byte-level BPE a character stands for a byte, and these stand for those that continue a UTF-8 character.
    goes_on = np.isin(codes, [0] if sentencepiece else [*range(0xA1, 0xC0), *range(0x122, 0x144)])
    bounds = np.cumsum([0, *map(len, texts)])
    size, ids = max([*vocabulary.values(), *added]) + 1, list(vocabulary.values())
    characters, within = np.zeros(size, np.int32), np.zeros(size, bool)
    characters[ids] = np.diff(np.append(0, np.cumsum(~goes_on))[bounds])
    within[ids] = goes_on[bounds[:-1]] & (np.diff(bounds) > 0)
    characters[list(added)], within[list(added)] = [len(token.content) for token in added.values()], False
    return characters, within
