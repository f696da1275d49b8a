"""The fast tokenizer engine, and the checks that it must pass against `tokenizers`.

fastokens was chosen over tokie and gigatoken because it raises where it cannot do a text. On fuzzed strings it gave
no wrong id, where tokie silently did (a tab before an apostrophe; Tekken's digits), and gigatoken refuses SmolLM2.
"""

import os
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from raysft.types import Ids

AWKWARD = [
    "Hello, world! It's 1234.5 degrees;\tI'LL go\t's.\r\n\r\n  indented\n\n1. one  22 ",
    " café naïve Ünïcödé ſ ǅ ² ٣ नमस्ते 中文，日本語。한국어 😀👩‍👩‍👧\u2028\u00a0\u3000end",
    "def f(x):\n    return x[::-1] // 2  # camelCaseHTTP_snake/path\\n\n\n\n",
    " ",
]


class Unsupported(Exception):
    """The engine cannot do this tokenizer."""


class Engine:
    """Ids from fastokens. Offsets are the running sum of the tokens' byte lengths, so it serves byte-level BPE."""

    def __init__(self, source: str, reference: Any) -> None:
        # One thread for each Ray CPU. These are read when the library first makes its pools.
        os.environ.setdefault("RAYON_NUM_THREADS", "1")
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        import fastokens

        spec = orjson.loads(source)
        normalizer = spec.get("normalizer") or {}
        steps = [step["type"] for step in normalizer.get("normalizers", [normalizer]) if step]
        if b'"ByteLevel"' not in orjson.dumps(spec.get("pre_tokenizer")) or spec["model"].get("type") == "Unigram":
            raise Unsupported("it is not a byte-level BPE")
        if set(steps) - {"NFC"}:
            raise Unsupported("its normalizer moves offsets")
        self._composes = bool(steps)
        try:
            self._fast = fastokens.Tokenizer.from_json_str(source)
            self._fast.no_truncation()
            self._fast.no_padding()
        except Exception as error:
            raise Unsupported(str(error)) from None
        vocabulary, added = spec["model"]["vocab"], reference.get_added_tokens_decoder()
        self.byte_lengths = np.zeros(max([*vocabulary.values(), *added]) + 1, np.int64)
        self.byte_lengths[list(vocabulary.values())] = list(map(len, vocabulary))  # a character stands for a byte
        for token_id, token in added.items():
            self.byte_lengths[token_id] = len(token.content.encode())
        markers = [token.content for token in added.values()][:64]
        texts = [*AWKWARD, "".join(markers), " a \n".join(markers)]
        for text, ids in zip(texts, self.encode(texts), strict=True):
            if ids is not None and ids.tolist() != reference.encode(text, add_special_tokens=False).ids:
                raise Unsupported("its ids differ from those of `tokenizers`")

    def takes(self, text: str) -> bool:
        return not self._composes or unicodedata.is_normalized("NFC", text)

    def encode(self, texts: Sequence[str]) -> list[Ids | None]:
        """Each text's ids, or None for one that the engine refuses."""
        try:
            flat, offsets = self._fast.encode_batch_flat(list(texts))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # a Rust panic is no Exception
            half = len(texts) // 2
            return self.encode(texts[:half]) + self.encode(texts[half:]) if half else [None]
        ids: NDArray[np.int32] = np.frombuffer(flat, np.int32)
        bounds = np.frombuffer(offsets, np.int64).tolist()
        return [ids[bounds[row] : bounds[row + 1]] for row in range(len(texts))]
