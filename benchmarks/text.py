"""Seeded text that costs a tokenizer what real text does.

Words follow Zipf's law. Some get a random ending, so that new words keep coming however much is generated, and a
tokenizer's cache never holds them all.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from numpy.typing import NDArray
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COMMON = (
    "the and to of a in is that you for it can with are as or be on I this your by an not have from if at The was we "
    "may but do so has all use one how its my no up"
)
_KEYWORDS = "def return if for in self import not else None class True while int str print len range from with"
_SLOTS = 1 << 20
_BLOCK = 1 << 18
_SERIAL = 1024


@dataclass(frozen=True)
class _Style:
    pieces: pa.Array
    slots: NDArray[np.uint16]
    """Indices of pieces, each as often as it is likely, so that a draw is one look-up."""
    piece_bytes: float


def _style(*groups: tuple[float, Sequence[str], float]) -> _Style:
    """A group is its share of the draws, its pieces from common to rare, and the rank at which Zipf's law begins."""
    pieces = [piece for _, members, _ in groups for piece in members]
    zipf = [1 / (np.arange(len(members)) + rank) for _, members, rank in groups]
    chances = np.concatenate([group[0] * weights / weights.sum() for group, weights in zip(groups, zipf, strict=True)])
    slots = np.searchsorted(np.cumsum(chances / chances.sum()), (np.arange(_SLOTS) + 0.5) / _SLOTS)
    sizes = np.array([len(piece.encode()) for piece in pieces])
    return _Style(pa.array(pieces), slots.astype(np.uint16), float(sizes[slots].mean()))


def tokenizer_file() -> str:
    cached = try_to_load_from_cache(MODEL, "tokenizer.json")
    return cached if isinstance(cached, str) else hf_hub_download(MODEL, "tokenizer.json")


@cache
def _lexicon() -> tuple[list[str], list[str], list[str]]:
    """Words, endings and Chinese characters. A BPE vocabulary is in order of frequency, more or less."""
    vocabulary = orjson.loads(Path(tokenizer_file()).read_bytes())["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    words = [" " + token[1:] for token in tokens if re.fullmatch("Ġ[A-Za-z]{4,}", token)]
    endings = [token for token in tokens if re.fullmatch("[a-z]{1,6}", token)]
    everyday = [bytes([row, cell]).decode("gb2312") for row in range(0xB0, 0xD7) for cell in range(0xA1, 0xFF)]
    frequent = "的一是在不有个中为以人上了可和用要大时出作生成对分能法数文本理使到"
    return words, endings, [*frequent, *(character for character in everyday if character not in frequent)]


@cache
def _styles() -> dict[str, _Style]:
    words, endings, characters = _lexicon()
    numbers = [f" {number}" for number in range(1, 3000)]
    marks = [",", ".", ".\n\n", "'s", "-", ":", ".\n", " (", ")", ' "', '"', "?", "\n- ", "!", ";", "’s", " é", " —"]
    syntax = ["\n    ", "(", ")", " =", ",", ".", "\n        ", "):", "_", "\n", "[", "]", '"', " +", " ==", " #"]
    return {
        "english": _style(
            (0.345, [f" {word}" for word in _COMMON.split()], 2.5),
            (0.45, words, 6),
            (0.17, marks, 1),
            (0.02, endings, 8),
            (0.015, numbers, 1),
        ),
        "code": _style(
            (0.5, syntax, 5),
            (0.12, [f" {word}" for word in _KEYWORDS.split()], 4),
            (0.2, words, 25),
            (0.15, [word[1:] for word in words[:4000]], 5),
            (0.03, numbers, 1),
        ),
        "chinese": _style(
            (0.83, characters, 4),
            (0.10, ["，", "。", "、", "。\n\n", "：", "？", "（", "）", "\n", "“", "”"], 1),
            (0.06, words, 25),
            (0.01, numbers, 1),
        ),
    }


class Text:
    """An endless supply of messages, no two of them equal."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._serial = count()

    def messages(self, style: str, median: int, most: int, spread: float = 1.0) -> Iterator[str]:
        """Messages whose sizes are log-normal around `median` bytes, up to about `most`."""
        words, _, characters = _lexicon()
        digits, stop = (characters, "。") if style == "chinese" else (words, ".")
        for body in self.stretches(style, median, most, spread):
            # The last three words spell a serial number, which keeps even the shortest messages apart.
            rest, low = divmod(next(self._serial), _SERIAL)
            high, middle = divmod(rest, _SERIAL)
            yield f"{body}{digits[high]}{digits[middle]}{digits[low]}{stop}".lstrip()

    def stretches(self, style: str, median: int, most: int, spread: float = 1.0) -> Iterator[str]:
        """Runs of pieces, which may repeat where they are short."""
        drawn = _styles()[style]
        while True:
            sizes = self._rng.lognormal(np.log(median), spread, _BLOCK // median + 1).clip(max=most)
            ends = np.cumsum(np.ceil(sizes / drawn.piece_bytes), dtype=np.int64)
            draws = self._rng.bit_generator.random_raw(ends[-1] // 2 + 1).view(np.uint32) & (_SLOTS - 1)
            _, offsets, data = drawn.pieces.take(drawn.slots.take(draws)).buffers()
            cuts, joined = np.frombuffer(offsets, np.int32)[ends].tolist(), data.to_pybytes()
            yield from [joined[start:end].decode() for start, end in pairwise([0, *cuts])]

    def answers(self, style: str, median: int, most: int) -> Iterator[str]:
        """Messages of which one in ten holds a block of code."""
        code, openings = self.stretches("code", 300, most // 4, 0.7), self.stretches(style, 60, 200)
        for number, message in enumerate(self.messages(style, median, most)):
            yield message if number % 10 else f"{next(openings)}:\n```python\n{next(code)}\n```\n{message}".lstrip()


def sample_of(messages: Iterable[str], size: int = 500_000) -> list[str]:
    """The first `size` bytes of distinct messages. New words thin out as text goes on, so compare equal amounts."""
    sample = []
    for message in dict.fromkeys(messages):
        sample.append(message)
        if (size := size - len(message.encode())) <= 0:
            break
    return sample


def hardness(messages: Sequence[str], tokenizer: Tokenizer) -> dict[str, float]:
    """Bytes per token, and the share of the bytes that are in a word's first occurrence: no cache has those."""
    size = sum(len(message.encode()) for message in messages)
    tokens = sum(len(one.ids) for one in tokenizer.encode_batch_fast(messages, add_special_tokens=False))
    # A byte-level pre-tokenizer gives a character for each byte.
    words = {word for message in messages for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(message)}
    return {"text_bytes": size, "bytes_per_token": size / tokens, "uncached": sum(map(len, words)) / size}
