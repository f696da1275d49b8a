"""The kinds of secret, and the tests that tell a real one from an example, a word or a chance match.

A secret begins with an opening, such as `ghp_`, and goes on with a body. `secrets.py` finds the places that have such
a shape, and asks `end_of_secret` about each.
"""

import re
from itertools import pairwise
from typing import NamedTuple

_LETTERS_AND_DIGITS = "A-Za-z0-9"
_URL_SAFE = "A-Za-z0-9_-"


class SecretShape(NamedTuple):
    """A secret of this kind is the opening, and then at least `length` of these characters."""

    kind: str
    opening: str
    characters: str
    length: int
    is_exact: bool = False
    """No letter or digit follows the first `length`."""


def _shapes(kind: str, openings: str, characters: str, length: int, *, is_exact: bool = False) -> list[SecretShape]:
    return [SecretShape(kind, opening, characters, length, is_exact) for opening in openings.split()]


PRIVATE_KEY = SecretShape("a private key", "PRIVATE KEY", " -", 1)
SHAPES = [
    PRIVATE_KEY,
    *_shapes("an API key", "sk-ant- sk-proj- sk-svcacct- sk-admin- sk-None- sk-or- sk-lf-", _URL_SAFE, 20),
    *_shapes("an API key", "sk-", _LETTERS_AND_DIGITS, 20),
    *_shapes("a GitHub token", "ghp_ gho_ ghu_ ghs_ ghr_", _LETTERS_AND_DIGITS, 30),
    *_shapes("a GitHub token", "github_pat_", "A-Za-z0-9_", 22),
    *_shapes("a GitLab token", "glpat-", _URL_SAFE, 20),
    *_shapes("an AWS access key", "AKIA ASIA", "A-Z0-9", 16, is_exact=True),
    *_shapes("a Google key", "AIza", _URL_SAFE, 35, is_exact=True),
    *_shapes("a Google key", "ya29.", "A-Za-z0-9_.-", 30),
    *_shapes("a Hugging Face token", "hf_", _LETTERS_AND_DIGITS, 30),
    *_shapes("a Slack token", "xoxa- xoxb- xoxe- xoxp- xoxr- xoxs-", "A-Za-z0-9-", 20),
    *_shapes("a Stripe key", "sk_live_ rk_live_", _LETTERS_AND_DIGITS, 20),
    *_shapes("a Groq or xAI key", "gsk_ xai-", _LETTERS_AND_DIGITS, 40),
    *_shapes("a package registry's token", "npm_", _LETTERS_AND_DIGITS, 36),
    *_shapes("a package registry's token", "pypi-AgE", _URL_SAFE, 40),
]

_BYTES_AROUND = 200
"""This many bytes on each side of a match are looked at."""
_BASE64_AROUND = 64
"""A match is part of a run of base64 if it has this much base64 around it, across line breaks."""
_BASE64_TOUCHING = 4
"""This much of that base64 must be on the match's own line."""
_BASE64_ALPHABETS = (rb"[A-Za-z0-9+/]", rb"[A-Za-z0-9_-]")
_SHORTEST_WITHIN_A_WORD = 40
_PLACEHOLDER_WORD = re.compile(rb"(?i)example|placeholder|redacted|changeme|your.{0,20}(key|token)|(key|token).?here")
_DOCUMENTED = (b"16C7e42F292c6912E771", b"SyDaGmWKa4JsXZ-HjGw7")
"""The bodies of the examples in GitHub's and Google's documentation begin so."""
_LOWER_CASE_KEY = re.compile(rb"sk-or-v1-[0-9a-f]{64}|sk-lf-[0-9a-f]{8}-")
_WORD = re.compile(
    rb"[A-Z]?[a-z]{2,19}\d{0,4}|[A-Z]{1,19}\d{0,4}|[a-z]?\d{0,8}"
    rb"|(?:[A-Z]?[a-z]{2,15})(?:[A-Z][a-z]{2,15})+(?:V?\d{1,4})?"
)
_ENDS_WITH_A_LETTER = re.compile(rb"[A-Za-z]\Z")
_ENDS_WITH_A_CODE = re.compile(rb"(?:\\[a-z]|\\u\w{4}|\\x\w\w|%\w\w|\[[\d;]*[A-Za-z]|(?<![A-Za-z0-9])-[A-Za-z])\Z")
"""It matches an escape, a colour code or a flag, whose last letter is no part of a word."""
_PEM_OPENING = re.compile(rb"BEGIN [A-Z0-9 ]{0,30}\Z")
# An indent, a quote or grep's file name may stand between the lines, and `Proc-Type` and the like before them.
_PEM = re.compile(
    rb"""PRIVATE\ KEY(?:\ BLOCK)?\ ?-{4,5}
    (?:(?!----).){0,160}?(?P<line>(?:[A-Za-z0-9+/]|\\+/){40,}+)
    (?P<more>(?:(?:(?!----).){1,120}?(?:[A-Za-z0-9+/]|\\+/){40,}+)*+)
    (?:.{0,300}?----\ ?END)?""",
    re.DOTALL | re.VERBOSE,
)
_ELLIPSIS = re.compile(rb"(?:\s|\\+[rn])*(?:\.\.\.|\xe2\x80\xa6)")


def end_of_secret(shape: SecretShape, text: bytes, start: int) -> int | None:
    """Return where the secret ends whose opening is at `start`, or None if what follows the opening is no secret."""
    before = text[max(0, start - _BYTES_AROUND) : start]
    if shape is PRIVATE_KEY:
        return _end_of_private_key(text, start, before)
    if shape.is_exact:
        pattern = f"[{shape.characters}]{{{shape.length}}}(?![A-Za-z0-9])"
    else:
        pattern = f"[{shape.characters}]{{{shape.length},}}"
    body = re.compile(pattern.encode()).match(text, start + len(shape.opening))
    if body is None or _is_placeholder(body[0]) or _is_wording(shape, body[0], before):
        return None
    end = body.end()
    if _is_within_base64(before, text[start:end], after=text[end : end + _BYTES_AROUND]):
        return None
    return end


def _end_of_private_key(text: bytes, start: int, before: bytes) -> int | None:
    match = _PEM.match(text, start)
    if match is None or not _PEM_OPENING.search(before):
        return None  # code that reads keys has the header alone
    if not match["more"] and _ELLIPSIS.match(text, match.end("line")):
        return None  # a tutorial cuts the key short in its first line
    key = match["line"] + match["more"]
    is_base64 = _share_of(rb"[A-Z0-9]", key) >= 0.25 and not re.fullmatch(rb"n?[0-9a-f]+", key)
    if not is_base64 or _is_placeholder(key):
        return None
    return match.end()


def _share_of(characters: bytes, text: bytes) -> float:
    return len(re.findall(characters, text)) / len(text)


def _is_placeholder(body: bytes) -> bool:
    """Return whether the body calls itself an example, or mostly repeats or counts up, as xxxx, 1234 and a1b2 do."""
    if _PLACEHOLDER_WORD.search(body) or body.startswith(_DOCUMENTED):
        return True
    body = body.lower()
    if _mostly_steps_by((0, 1), body):
        return True
    even_then_odd = body[::2] + body[1::2]  # a1b2 becomes ab12
    return _mostly_steps_by((1,), even_then_odd)


def _mostly_steps_by(sizes: tuple[int, ...], text: bytes) -> bool:
    """Return whether most bytes are above the byte before them by one of these sizes."""
    steps = [after - before for before, after in pairwise(text)]
    return sum(map(steps.count, sizes)) > 0.6 * len(steps)


def _is_wording(shape: SecretShape, body: bytes, before: bytes) -> bool:
    """Return whether the match is mere words or an id, as in flask-admin-..., task-9f3a... or a protein."""
    if shape.kind == "an AWS access key":
        is_about_asia = shape.opening == "ASIA" and _share_of(rb"[AEIOU]", body) > 1 / 3
        return body.isalpha() and (is_about_asia or before[-1:].isupper())
    if all(_WORD.fullmatch(part) for part in re.split(rb"[_.-]", body)):
        return True
    if body.isalpha() and body.islower():
        return True
    is_within_a_word = _ENDS_WITH_A_LETTER.search(before) and not _ENDS_WITH_A_CODE.search(before)
    if not is_within_a_word:
        return False
    if shape.opening == "sk-":
        return len(body) < _SHORTEST_WITHIN_A_WORD or body.lower() == body or body.upper() == body
    if shape.opening.startswith("sk-"):  # a slug may end with an id
        return body.islower() and not _LOWER_CASE_KEY.match(shape.opening.encode() + body)
    return False


def _is_within_base64(before: bytes, token: bytes, after: bytes) -> bool:
    """Return whether the token is part of a long run of base64, which may be broken into lines."""
    # Undo JSON's escapes of slashes and of line breaks.
    before = re.sub(rb"\\+/", b"/", before)
    before = re.sub(rb"(?:\r|\\+r)?(?:\n|\\+n)", b"\n", before)
    backwards = before[::-1]
    for alphabet in _BASE64_ALPHABETS:
        if _leading_run(alphabet, token) != token:
            continue
        run_after = _leading_run(alphabet, after)
        if len(_leading_run(alphabet, backwards)) + len(run_after) < _BASE64_TOUCHING:
            continue
        around = _leading_run(alphabet, backwards.replace(b"\n", b"")) + run_after
        if len(around) >= _BASE64_AROUND and _share_of(rb"[A-Z]", around) >= 0.25:
            return True
    return False


def _leading_run(alphabet: bytes, text: bytes) -> bytes:
    """Return the longest beginning of a text that is written in this alphabet."""
    match = re.match(alphabet + b"*", text)
    assert match
    return match[0]
