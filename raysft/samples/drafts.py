"""What passes between the steps from a record to its samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raysft.errors import Reject, Skip
from raysft.types import Ids, Message, Sample, Target


@dataclass(slots=True)
class Branch:
    """One path through a chat, with the weight at which each message is trained on this path."""

    messages: list[Message]
    weights: list[float]
    numbers: Sequence[int]
    """Each message's index in the record."""
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None
    escaped: bool = False
    """Special-token text in it stands in disguise; see `specials`."""

    def select(self, positions: Sequence[int], first: int, last: int) -> "Branch":
        """These messages alone, with only those from position `first` to `last` trained."""
        weights = [self.weights[at] if first <= at <= last else 0.0 for at in positions]
        messages, numbers = [self.messages[at] for at in positions], [self.numbers[at] for at in positions]
        return Branch(messages, weights, numbers, self.tools, self.variables, self.escaped)


@dataclass(slots=True)
class Draft:
    """A sample before tokenizing: its text, and its targets counted in characters."""

    text: str
    targets: list[Target]
    turns: list[int] = field(default_factory=list)
    """The position in the branch of each target's message."""
    escaped: bool = False
    shares: bool = False
    """Other drafts of the record repeat much of its text."""
    ids: Ids | None = None
    """Set by a renderer that works in tokens. The targets then count tokens, and there is no text."""


@dataclass(slots=True)
class Outcome:
    """What became of one record."""

    samples: list[Sample] = field(default_factory=list)
    refusal: Reject | None = None
    """Why it has no sample."""
    dropped: list[tuple[str, str]] = field(default_factory=list)
    """Reason and detail of each turn that is left untrained."""
    notes: list[str] = field(default_factory=list)
    """Keys of `notes.NOTES`, once for each time that the thing happened."""
    lost: list[tuple[int, int]] = field(default_factory=list)
    """For each loss to the length limit: the length that would have avoided it, and the trainable tokens lost."""
    joinable: bool = False
    """Its samples are whole documents, which `concat_docs` is to join and cut."""

    def drop(self, branch: Branch, position: int, skip: Skip) -> None:
        entry = (skip.reason, f"message {branch.numbers[position] + 1}: {skip.detail}")
        self.dropped.append(entry)
