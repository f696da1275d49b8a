"""An outcome holds the samples of one record, and all that the record lost on the way to them.

The renderers and `samples` fill it in, and `preparing` counts what it holds.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from raysft.errors import Reject, Skip
from raysft.rendering.branch import Branch
from raysft.types import Message, Omission, Sample

_CHARACTERS_PER_TOKEN = 4


class LengthLoss(NamedTuple):
    """This many trainable tokens were lost to the length limit."""

    needed_length: int
    """The `max_length` that would have kept them."""
    tokens: int


class UntrainedTokens(NamedTuple):
    """About this many trainable tokens were lost for a reason other than length."""

    reason: str
    tokens: int


@dataclass(slots=True)
class Outcome:
    """An outcome says what became of one record."""

    samples: list[Sample] = field(default_factory=list)
    refusal: Reject | None = None
    """Why the record has no sample."""
    dropped: list[Omission] = field(default_factory=list)
    """The reason and the detail for each turn that is left untrained."""
    notes: list[str] = field(default_factory=list)
    """Names from the table of notes and harms. A name is listed once for each time that it applied."""
    lost: list[LengthLoss] = field(default_factory=list)
    """Each loss to the length limit."""
    joinable: bool = False
    """Whether the samples are whole documents, which `concat_docs` is to join and cut."""
    untrained: list[UntrainedTokens] = field(default_factory=list)
    """Each loss that has another reason than length."""
    causes: list[Skip] = field(default_factory=list)
    """Why each turn in `dropped` was dropped, without the number of its message."""

    def add(self, other: "Outcome") -> None:
        """Add the outcome of a part of the record to this one."""
        self.samples += other.samples
        self.dropped += other.dropped
        self.notes += other.notes
        self.lost += other.lost
        self.untrained += other.untrained
        self.causes += other.causes

    def drop_message(self, index: int, skip: Skip) -> None:
        """Record that the message with this index in the record is left untrained."""
        self.dropped.append(Omission(skip.reason, f"message {index + 1}: {skip.detail}"))
        # This is a copy, since an exception that was raised would keep its frames alive.
        self.causes.append(Skip(skip.reason, skip.detail))

    def drop(self, branch: Branch, position: int, skip: Skip) -> None:
        """Record that the message at this position of the branch is left untrained, and estimate the loss."""
        self.drop_message(branch.numbers[position], skip)
        if skip.reason != "too_long":
            self.untrained.append(UntrainedTokens(skip.reason, estimated_tokens(branch.messages[position])))


def estimated_tokens(message: Message) -> int:
    """Estimate the tokens of a message that was never rendered."""
    characters = len(message.content) + len(message.reasoning or "") + len(str(message.tool_calls or ""))
    return characters // _CHARACTERS_PER_TOKEN
