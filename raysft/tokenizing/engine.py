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

from raysft.tokenizing.sentencepiece import Spacing, in_gemma_form
from raysft.tokenizing.tokenizer import Draft
from raysft.types import Sample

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
        for text, sample in zip(texts, self.samples([Draft(text, []) for text in texts]), strict=True):
            if sample and sample.ids.tolist() != reference.encode(text, add_special_tokens=False).ids:
                raise Unsupported("its ids differ from those of `tokenizers`")

    def takes(self, text: str) -> bool:
        return not self._composes or unicodedata.is_normalized("NFC", text)

    def samples(self, drafts: Sequence[Draft]) -> list[Sample | None]:
        """None for a draft that the engine refuses, or whose tokens do not add up to its text."""
        return self._samples(list(map(self._spacing, drafts)) if self._spacing else drafts)

    def _samples(self, drafts: Sequence[Draft]) -> list[Sample | None]:
        texts = [draft.text for draft in drafts]
        try:
            flat, offsets = self._fast.encode_batch_flat(texts)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # a Rust panic is no Exception
            half = len(texts) // 2
            return self._samples(drafts[:half]) + self._samples(drafts[half:]) if half else [None]
        ids, bounds = np.frombuffer(flat, np.int32), np.frombuffer(offsets, np.int64)
        if not len(ids):
            return [None] * len(drafts)
        starts = np.zeros(len(ids) + 1, np.int32)  # the characters that begin before each token, through the batch
        np.cumsum(self._characters.take(ids), out=starts[1:], dtype=np.int32)
        bases = starts[bounds]
        complete = np.diff(bases) == [len(text) for text in texts]
        targets = [target for draft in drafts for target in draft.targets]
        owners = np.repeat(np.arange(len(drafts)), [len(draft.targets) for draft in drafts])
        first, last, weights = zip(*targets, strict=True) if targets else ((), (), ())
        places = np.array([first, last], np.int32) + bases[owners]
        holders = np.searchsorted(starts, places, "right") - 1
        # The token in which the next character begins is trained too if it holds anything before that one.
        after = holders[1]
        holders[1] += (starts[after] < places[1]) | (self._within[ids.take(after, mode="clip")] & (after < len(ids)))
        found = list(zip(*(holders - bounds[owners]).tolist(), weights, strict=True))
        samples: list[Sample | None] = []
        at = 0
        for draft, start, end, whole in zip(
            drafts, bounds.tolist(), bounds[1:].tolist(), complete.tolist(), strict=False
        ):
            own = found[at : (at := at + len(draft.targets))]
            samples.append(Sample(ids[start:end], own) if whole and start < end else None)
        return samples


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
