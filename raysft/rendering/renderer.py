"""This file says what every renderer must do, and holds the errors and the warning that renderers share.

A *marker* is a string with which a template gives a chat its structure, such as `<|im_start|>` or `[INST]`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from copy import copy
from typing import NamedTuple

from raysft.errors import Reject
from raysft.rendering.branch import Branch
from raysft.rendering.framing import Framing
from raysft.rendering.outcome import Outcome
from raysft.tokenizing.tokenizer import Draft, Tokenizer

_MAX_LISTED_MARKERS = 8


class ReadKeys(NamedTuple):
    """A template reads these variables, and these keys of its messages."""

    variables: frozenset[str] = frozenset()
    message_keys: frozenset[str] = frozenset()


class Renderer(ABC):
    """A renderer writes a branch as the model sees it. The branch's weights already say which turns are trained."""

    tokenizer: Tokenizer
    whole_branches = False
    """If set, a branch runs on past its last trained message, and a long one is truncated and gets no windows."""

    @abstractmethod
    def drafts(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        """Return drafts that together train each weighted message once. Raise Reject if it cannot be written."""

    @abstractmethod
    def stop_ids(self) -> list[int | None]:
        """Return the tokens that end a turn, with None for a marker that is not one token."""

    def warnings(self) -> list[str]:
        """Return what the user should know before any data is read. Raise if the renderer cannot be used at all."""
        return []

    def read_keys(self) -> ReadKeys:
        """Return the variables and the keys of messages that the template reads, so that a record can supply them."""
        return ReadKeys()

    def framing(self) -> Framing | None:
        """Return what is written around an answer, or None unless markers both open it and end it."""
        return None

    def slow_twin(self) -> "Renderer":
        """Return a copy that tokenizes without the fast engine. The audit compares the two."""
        twin = copy(self)
        twin.tokenizer = self.tokenizer.without_engine()
        return twin


class Unsure(Exception):
    """The fast path cannot show that it would give the right result. The caller must take the slow path."""


def unverified(cause: str) -> Reject:
    """Return the error for a record whose trained text cannot be located for certain."""
    return Reject("unverified_mask", f"its mask cannot be verified: {cause}. Try another --chat-template.")


def marker_warnings(markers: Iterable[str], tokenizer: Tokenizer, model: str) -> list[str]:
    """Return a warning if any of a template's markers is not a token."""
    missing = [marker for marker in dict.fromkeys(markers) if tokenizer.token_id(marker) is None]
    if not missing:
        return []
    return [
        f"The template's markers {' '.join(missing[:_MAX_LISTED_MARKERS])} are not tokens of {model}, and are spelled "
        "out in pieces. To make them tokens, list them in `add_tokens`, or give --add-token for each."
    ]
