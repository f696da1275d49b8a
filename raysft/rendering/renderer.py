"""A renderer writes a branch as text, and says which parts of the text are trained."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from copy import copy
from typing import NamedTuple

from raysft.errors import Reject
from raysft.rendering.branch import Branch
from raysft.rendering.framing import Framing
from raysft.rendering.outcome import Outcome
from raysft.tokenizing.tokenizer import Draft, Tokenizer


class ReadKeys(NamedTuple):
    """The names that a template reads."""

    variables: frozenset[str] = frozenset()
    of_messages: frozenset[str] = frozenset()


class Renderer(ABC):
    """Writes a branch as the model sees it. Which turns are trained, and at what weight, is settled before."""

    tokenizer: Tokenizer
    whole_branches = False
    """Whether a branch runs on past its last trained message, and is cut short when too long, not into windows."""

    @abstractmethod
    def drafts(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        """Texts that between them train each weighted message once. Raises Reject for a branch that it cannot write."""

    @abstractmethod
    def stop_ids(self) -> list[int | None]:
        """The tokens that end a turn. None stands for a marker that is not one token."""

    def warnings(self) -> list[str]:
        """What the user should know before any data goes through. Raises if it cannot be used at all."""
        return []

    def read_keys(self) -> ReadKeys:
        """The variables, and the keys of messages, that it reads beyond what `Message` has a field for."""
        return ReadKeys()

    def framing(self) -> Framing | None:
        """None where no marker opens an answer, or none ends it."""
        return None

    def slow_twin(self) -> "Renderer":
        """The same with no fast path, for the audit."""
        twin = copy(self)
        twin.tokenizer = self.tokenizer.without_engine()
        return twin


class Unsure(Exception):
    """The fast way met something that it is not shown to do as the definition does."""


def unverified(cause: str) -> Reject:
    return Reject("unverified_mask", f"its mask cannot be verified: {cause}. Try another --chat-template.")


def marker_warnings(markers: Iterable[str], tokenizer: Tokenizer, model: str) -> list[str]:
    """A warning if any of a template's markers is not a token."""
    foreign = [marker for marker in dict.fromkeys(markers) if tokenizer.token_id(marker) is None]
    return [
        f"The template's markers {' '.join(foreign[:8])} are not tokens of {model}, and are spelled "
        "out in pieces. To make them tokens, list them in `add_tokens`, or give --add-token for each."
    ] * bool(foreign)
