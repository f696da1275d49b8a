"""What the workers and the driver tell each other, beside the events of metrics.jsonl.

These pass through queues whose processes must start quickly, so this module imports nothing heavy.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any


class Order(Enum):
    """The driver sends these to rank 0."""

    STOP = "stop after this step, with a checkpoint"
    STOP_AT_CHECKPOINT = "stop at the next checkpoint"
    GO_ON = "do not stop at the next checkpoint after all"


@dataclass(frozen=True)
class Placed:
    """A worker has begun, on this node and in this placement group."""

    node: str
    placement_group: Any


@dataclass(frozen=True)
class PreemptionNotice:
    """A worker's node is about to be taken away."""


@dataclass(frozen=True)
class Crash:
    """A worker raised an error that is not one of raysft's own."""

    cause: str
