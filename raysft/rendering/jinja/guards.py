"""A guard is a condition on a chat's real texts. What was learned with placeholders holds only if they meet it.

For example, a template asks whether `"/no_think" in message.content`, and a placeholder answers no. The rendering is
then right only for texts that lack "/no_think". The watch collects guards, and `samples.planning` checks the texts.
"""

from enum import StrEnum, auto
from typing import NamedTuple


class GuardKind(StrEnum):
    CONTAINS = auto()
    EQUALS = auto()
    STARTS_WITH = auto()


class TextGuard(NamedTuple):
    """No text of the chat may contain, equal or start with this string, as the kind says."""

    kind: GuardKind
    string: str


Guards = frozenset[TextGuard]
