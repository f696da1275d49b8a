"""Reasoning that stands between tags in an answer's text: whether there is any, and whether it is closed.

Parsing asks here to find unclosed reasoning, and the sample builder asks to find empty answers and to count the answers
that reason. These functions only look at a text. `split_reasoning` in `calls/tagged.py` takes one apart.
"""

import re
from itertools import repeat
from operator import contains

from raysft.ragged import Flags, Objects, flags_of

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
_CLOSING_TAGS = {THINK_OPEN: THINK_CLOSE, "[THINK]": "[/THINK]"}

_ANY_OPENING = "|".join(map(re.escape, _CLOSING_TAGS))
_ANY_CLOSING = "|".join(map(re.escape, _CLOSING_TAGS.values()))
_LEADING_TAG = re.compile(rf"\s*({_ANY_OPENING})")
_EMPTY_BLOCK = re.compile(rf"\s*(?:{_ANY_OPENING})\s*(?:{_ANY_CLOSING})\s*")
_SENTENCE_GOES_ON = re.compile(r",? [a-z]")


def may_have_tags(answers: Objects) -> Flags:
    """Flag the texts that might hold reasoning, closed or not. Few do, and this is far quicker than the full checks."""
    texts = answers.tolist()
    has_bracket = flags_of(map(contains, texts, repeat("<")))
    return has_bracket | flags_of(map(_LEADING_TAG.match, texts))


def is_blank(answer: str) -> bool:
    """Return whether a text holds nothing but white space and an empty think block."""
    return not answer.strip() or _EMPTY_BLOCK.fullmatch(answer) is not None


def holds_reasoning(answer: str) -> bool:
    """Return whether a text opens with reasoning. `<think>` itself may be missing, since many prompts supply it."""
    if _LEADING_TAG.match(answer):
        return not _EMPTY_BLOCK.match(answer)
    return "<" in answer and f"\n{THINK_CLOSE}" in answer.lstrip() and THINK_OPEN not in answer


def unclosed_tag(answer: str, request: str = "") -> str | None:
    """Return the tag that opens reasoning which the answer never closes.

    Such a tag opens the answer, or has a line to itself outside a code block. Any other tag is only mentioned, and so
    is one that begins a sentence in reply to a `request` that names it.
    """
    leading = _LEADING_TAG.match(answer)
    if not leading and "<" not in answer:
        return None
    tag = leading[1] if leading else THINK_OPEN
    last_close = answer.rfind(_CLOSING_TAGS[tag])
    if leading and last_close < 0:
        is_mentioned = tag in request and _SENTENCE_GOES_ON.match(answer, leading.end())
        if not is_mentioned:
            return tag
    line_start = max(answer.rfind(f"\n{tag}{line_end}", last_close + 1) for line_end in ("\n", "\r\n"))
    if line_start >= 0 and not _is_in_code_block(answer, line_start):
        return tag
    return None


def _is_in_code_block(text: str, position: int) -> bool:
    return text.count("```", 0, position) % 2 == 1 or text.count("\n~~~", 0, position) % 2 == 1
