"""Real English for the workloads: stretches of the prose in files that the user names."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import orjson

_SENTENCE_START = re.compile(r"(?<=[.?!:])\s+(?=[A-Z])")
_SHORTEST_PROSE = 100


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def _is_prose(text: str) -> bool:
    """A text with a chat template's marker in it would be a case of its own."""
    return len(text) >= _SHORTEST_PROSE and text.count(" ") > len(text) / 10 and not re.search(r"<\||</?think>", text)


@cache
def _prose_of(files: tuple[Path, ...]) -> str:
    """The distinct texts of JSON and JSON Lines files, as paragraphs."""
    texts: list[str] = []
    for file in files:
        data = file.read_bytes()
        values = data.splitlines() if file.suffix == ".jsonl" else [data]
        texts += filter(_is_prose, _strings([orjson.loads(value) for value in values]))
    return "\n\n".join(dict.fromkeys(text.strip() for text in texts))


class English:
    """It has the methods of `Text`, and ignores their `style`. A message opens a sentence, and no two are equal."""

    def __init__(self, files: Sequence[Path], rng: np.random.Generator) -> None:
        self._prose = _prose_of(tuple(files))
        self._sentences = np.array([0, *(found.end() for found in _SENTENCE_START.finditer(self._prose))])
        self._rng = rng
        self._serial = count()

    def stretches(self, style: str, median: int, most: int, spread: float = 1.0) -> Iterator[str]:
        """Their sizes are log-normal around `median` characters, up to `most`. Each ends with a whole word."""
        while True:
            sizes = self._rng.lognormal(np.log(median), spread, 1024).clip(max=most).astype(int)
            starts = self._rng.choice(self._sentences, 1024)
            for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
                end = self._prose.find(" ", start + size)
                if end > 0:
                    yield self._prose[start:end].strip()

    def messages(self, style: str, median: int, most: int, spread: float = 1.0) -> Iterator[str]:
        for stretch in self.stretches(style, median, most, spread):
            yield f"{stretch} {next(self._serial)}."

    def answers(self, style: str, median: int, most: int) -> Iterator[str]:
        return self.messages(style, median, most)
