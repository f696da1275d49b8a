"""A wrapper is the JSON object around a file's list of records, which stands under a key such as `data`.

A prompt or a long text beside the list may belong to every record, so each record gets a copy of such shared texts.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from raysft.accounting.table import LONG_TEXT
from raysft.errors import RaysftError
from raysft.reading.excerpts import Excerpt
from raysft.reading.spellings import SYSTEM_KEYS, squeezed

_LIST_NAME = rb'"(?:training_)?(?:data|dataset|records|rows|items|examples|instances|samples|results|train)"'
_OPENING = re.compile(
    rb"(?P<outer>(?:\s*\{\s*%b\s*:(?=\s*\{))*)"  # objects that hold only the next
    rb'\s*\{(?:\s*"[^"]*"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|[\w.+-]+|\{[^{}[]*\})\s*,)*'
    rb"\s*%b\s*:\s*(?=\[\s*\{)" % (_LIST_NAME, _LIST_NAME),
    re.IGNORECASE,
)
_OPENS_A_RECORD = re.compile(rb"^\s*\{(?!\s*\})", re.MULTILINE)
_PROMPT_KEYS = frozenset(
    map(squeezed, (*SYSTEM_KEYS, "instruction", "instructions", "prompt", "context", "task_prefix", "persona"))
)


class Wrapper(NamedTuple):
    list_start: int
    """This is the offset of the list's opening bracket."""
    depth: int
    """This many objects stand around the list."""
    shared_texts: dict[str, str]
    """These are the shared texts before the list, by key."""

    def add_shared_texts(self, excerpt: Excerpt) -> Excerpt:
        """Add the shared texts to each record, to be read or reported like its own keys, which override them."""
        if not self.shared_texts or excerpt.kind != "lines":
            return excerpt
        opening = orjson.dumps(self.shared_texts)[:-1] + b","
        return replace(excerpt, data=_OPENS_A_RECORD.sub(lambda _: opening, excerpt.data))

    def check_end(self, name: str, rest: bytes) -> None:
        """Raise if a shared text follows the list, where it comes too late for the records."""
        without_list = b'{"":' * self.depth + b"null" + rest
        texts = _shared_texts(without_list, self.depth)
        if texts:
            raise RaysftError(
                f"{name}: `{next(iter(texts)):.60}` stands after its list of records, so no sample would have it. If "
                "the model needs it, move it before the list. If not, take it out of the file."
            )


def find_wrapper(first_bytes: bytes, start: int = 0) -> Wrapper | None:
    """Return the wrapper that opens at the offset `start`, or None if there is none."""
    opening = _OPENING.match(first_bytes, start)
    if opening is None:
        return None
    depth = opening["outer"].count(b"{") + 1
    without_list = opening[0] + b"null" + b"}" * depth
    return Wrapper(opening.end(), depth, _shared_texts(without_list, depth))


def _shared_texts(document: bytes, depth: int) -> dict[str, str]:
    """Return the prompts and long texts of `depth` nested objects, each of which is the first value of the last."""
    try:
        wrapper: Any = orjson.loads(document)
    except orjson.JSONDecodeError:
        return {}
    texts = {}
    for _ in range(depth):
        for key, value in wrapper.items():
            if isinstance(value, str) and (squeezed(key) in _PROMPT_KEYS or len(value) >= LONG_TEXT):
                texts[key] = value
        wrapper = next(iter(wrapper.values()))
    return texts
