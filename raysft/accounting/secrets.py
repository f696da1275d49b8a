"""This finds private keys and providers' tokens in a text, which may be JSON, and masks them in what raysft shows.

Hyperscan finds the candidates, which are the places that have a secret's shape, at gigabytes a second. Python then
looks only at those places, with the tests of `secret_kinds.py`.
"""

import re
import threading
from bisect import bisect_left
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import hyperscan

from raysft.accounting.secret_kinds import SHAPES, end_of_secret

MASK = "***"
_ESCAPED = rb"u00(2[0bdeBDE]|3[0-9]|[46][1-9a-fA-F]|[57][0-9aA]|5[cfCF])"
"""JSON's escape for a character that a secret may have, or for the backslash of such an escape."""
_ESCAPE = re.compile(rb"(?<!\\)\\++" + _ESCAPED)
_ESCAPE_ID = len(SHAPES)
_PIECE_LENGTH = 8
"""This many characters in a row give away a piece of a secret."""
_thread_state = threading.local()


class Secret(NamedTuple):
    kind: str
    text: bytes
    """The secret, with JSON's escapes undone."""
    start: int
    end: int
    """It lies from `start` to `end` in the bytes that were searched."""


class _Candidate(NamedTuple):
    end: int
    pattern: int
    """An index in `SHAPES`, or `_ESCAPE_ID`."""


@cache
def _database() -> hyperscan.Database:
    patterns = [f"{re.escape(shape.opening)}[{shape.characters}]{{{shape.length}}}".encode() for shape in SHAPES]
    patterns.append(rb"\\" + _ESCAPED)
    database = hyperscan.Database()
    database.compile(patterns, ids=list(range(len(patterns))))
    return database


def _candidates(data: bytes) -> list[_Candidate]:
    if not hasattr(_thread_state, "scratch"):  # two scans at once cannot share it
        _thread_state.scratch = hyperscan.Scratch(_database())
    candidates: list[_Candidate] = []

    def on_match(pattern: int, start: int, end: int, flags: int, context: object) -> None:
        candidates.append(_Candidate(end, pattern))

    _database().scan(data, on_match, scratch=_thread_state.scratch)
    return candidates


def suspect_places(data: bytes) -> list[int]:
    """Return the position of a byte within each candidate. Every secret is one, however JSON escapes it."""
    return [candidate.end - 1 for candidate in _candidates(data)]


def secrets_in(data: bytes) -> list[Secret]:
    candidates = _candidates(data)
    if not any(candidate.pattern == _ESCAPE_ID for candidate in candidates):
        return _real_secrets(data, candidates)
    unescaped = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), data)
    candidates = [candidate for candidate in _candidates(unescaped) if candidate.pattern != _ESCAPE_ID]
    return _placed_in_escaped_text(_real_secrets(unescaped, candidates), data)


def _real_secrets(data: bytes, candidates: list[_Candidate]) -> list[Secret]:
    secrets = []
    for candidate in candidates:
        shape = SHAPES[candidate.pattern]
        start = candidate.end - shape.length - len(shape.opening)
        end = end_of_secret(shape, data, start)
        if end is not None:
            secrets.append(Secret(shape.kind, data[start:end], start, end))
    return secrets


def _placed_in_escaped_text(secrets: list[Secret], data: bytes) -> list[Secret]:
    """Return the secrets that were found with the escapes of `data` undone, each with its place in `data` itself."""
    if not secrets:
        return []
    escape_positions = []  # in the unescaped text
    shifts = [0]  # how many bytes the first n escapes add
    for escape in _ESCAPE.finditer(data):
        escape_positions.append(escape.start() - shifts[-1])
        shifts.append(shifts[-1] + len(escape[0]) - 1)

    def shifted(position: int) -> int:
        return position + shifts[bisect_left(escape_positions, position)]

    return [secret._replace(start=shifted(secret.start), end=shifted(secret.end)) for secret in secrets]


def secret_in(text: str) -> str | None:
    """Return the kind of the first secret in a text."""
    secrets = secrets_in(text.encode(errors="replace"))
    return secrets[0].kind if secrets else None


def unless_secret(quoted: str, whole: str) -> str:
    """Return `quoted`, which is a piece of `whole` for a message, or a stand-in if `whole` has a secret."""
    if secret_in(whole):
        return "text that may hold a secret"
    return quoted


def without_secrets(text: str) -> str:
    """Return the text with a mask in place of each secret."""
    return parts_without_secrets([text])[0]


def parts_without_secrets(parts: list[str]) -> list[str]:
    """Mask the secrets of a text that comes in parts, such as tokens. A mask goes in the part where a secret begins."""
    whole = "".join(parts)
    secrets = secrets_in(whole.encode("ascii", errors="replace"))  # a byte for each character
    if not secrets:
        return parts
    characters = list(whole)
    for secret in secrets:
        characters[secret.start : secret.end] = [MASK] + [""] * (secret.end - secret.start - 1)
    bounds = accumulate(map(len, parts), initial=0)
    return ["".join(characters[start:end]) for start, end in pairwise(bounds)]


def without_pieces(text: str, secrets: Iterable[Secret]) -> str:
    """Return the text with a mask for each word that has a piece of these secrets, as a truncated quote has."""
    secret_texts = b" ".join(secret.text for secret in secrets)

    def masked(word: re.Match[str]) -> str:
        data = word[0].encode()
        pieces = (data[start : start + _PIECE_LENGTH] for start in range(len(data) - _PIECE_LENGTH + 1))
        if any(piece in secret_texts for piece in pieces):
            return MASK
        return word[0]

    return re.sub(r"[A-Za-z0-9+/_-]+", masked, text)
