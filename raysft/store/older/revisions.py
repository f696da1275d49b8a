"""List the revisions of the rules that turn input into samples. A store stays as its own revision made it.

Add a change here whenever the same recipe and input may give other shards, hashes or counts than they did.
"""

from collections.abc import Callable
from typing import NamedTuple

from raysft.recipe.schema import Recipe


class Change(NamedTuple):
    revision: int
    text: str
    """It tells the user what is better, after the words "Since then"."""
    applies_to: Callable[[Recipe], bool] = lambda recipe: True
    """It returns False for a recipe whose store the change cannot affect."""


CHANGES = [
    Change(2, "the steerlm template follows --train-on", applies_to=lambda recipe: recipe.chat_template == "steerlm"),
    Change(3, "masks, reasoning, columns and tool traces are read that were passed over"),
    Change(4, "windows advance in strides, and an unasked generation prompt is not trained"),
    Change(5, "leaks, bad answers and answers without their context are left out"),
    Change(6, "judged pairs and sessions are read, and added nulls and logs' secrets are left out"),
    Change(7, "images are read, and a marker whose image is lost is left out"),
    Change(8, "a long chat's tokens and a turn's context no longer depend on estimates or on other records"),
    Change(
        9,
        "logs are read whole, images come from their own folders, and empty think blocks, unfinished answers, "
        "bad calls and secrets are not trained",
    ),
]


def revision_of(recipe: Recipe) -> int:
    """Return the revision by which this raysft prepares a recipe."""
    return max((change.revision for change in CHANGES if change.applies_to(recipe)), default=1)


def changes_since(revision: int, recipe: Recipe) -> list[str]:
    return [change.text for change in CHANGES if change.revision > revision and change.applies_to(recipe)]
