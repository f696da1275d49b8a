"""What each training objective needs from the stages, which look it up here by its name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Objective:
    losses: tuple[str, ...]
    """The losses that can train on its stores. The first is the default."""
    has_groups: bool = False
    """Whether every answer is kept with its score, in a group that stays in one pack. Else only good ones are kept."""
    compares: bool = False
    """Whether the answers to one context are compared, so that their rows must be gathered into one group."""
    has_labels: bool = False
    """Whether each answer stands alone as good or bad, and brings a mismatched answer for the loss's baseline."""


OBJECTIVES = {
    "sft": Objective(losses=("sft", "distill")),
    "preference": Objective(losses=("dpo", "dpo_norm", "ipo", "simpo", "reward"), has_groups=True, compares=True),
    "binary": Objective(losses=("kto",), has_groups=True, has_labels=True),
}
