"""An outcome holds the samples of one record, and all that the record lost on the way to them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from raysft.errors import Reject, Skip
from raysft.rendering.branch import Branch
from raysft.types import Message, Omission, Sample

_CHARACTERS_IN_A_TOKEN = 4


class LengthLoss(NamedTuple):
    """Trainable tokens that were lost to the length limit."""

    needed_length: int
    """The `max_length` that would have kept them."""
    tokens: int


class UntrainedTokens(NamedTuple):
    """About how many trainable tokens were lost for a reason other than length."""

    reason: str
    tokens: int


@dataclass(slots=True)
class Outcome:
    """What became of one record."""

    samples: list[Sample] = field(default_factory=list)
    refusal: Reject | None = None
    """Why it has no sample."""
    dropped: list[Omission] = field(default_factory=list)
    """Reason and detail of each turn that is left untrained."""
    notes: list[str] = field(default_factory=list)
    """Names from the table of notes and harms, once for each time that the thing happened."""
    lost: list[LengthLoss] = field(default_factory=list)
    """For each loss to the length limit: the length that would have avoided it, and the trainable tokens lost."""
    joinable: bool = False
    """Its samples are whole documents, which `concat_docs` is to join and cut."""
    untrained: list[UntrainedTokens] = field(default_factory=list)
    """For each other loss: its reason, and about how many trainable tokens."""
    causes: list[Skip] = field(default_factory=list)
    """Those of the dropped turns, without their messages' numbers."""

    def add(self, other: "Outcome") -> None:
        """Take on what became of a part of the record."""
        self.samples += other.samples
        self.dropped += other.dropped
        self.notes += other.notes
        self.lost += other.lost
        self.untrained += other.untrained
        self.causes += other.causes

    def drop_message(self, index: int, skip: Skip) -> None:
        self.dropped.append(Omission(skip.reason, f"message {index + 1}: {skip.detail}"))
        self.causes.append(Skip(skip.reason, skip.detail))  # one that was raised would keep its frames alive

    def drop(self, branch: Branch, position: int, skip: Skip) -> None:
        self.drop_message(branch.numbers[position], skip)
        if skip.reason != "too_long":
            self.untrained.append(UntrainedTokens(skip.reason, estimated_tokens(branch.messages[position])))


def estimated_tokens(message: Message) -> int:
    """About how many tokens a message has that was never rendered."""
    size = len(message.content) + len(message.reasoning or "") + len(str(message.tool_calls or ""))
    return size // _CHARACTERS_IN_A_TOKEN
