"""This module defines the recipe's `steerlm:` block, and SteerLM's constants."""

from typing import Literal

from pydantic import Field

from raysft.recipe.section import Section

SPEAKERS = {"user": "User", "assistant": "Assistant"}
"""These are SteerLM's names for the roles."""
_DEFAULT_LABELS = [
    "quality",
    "toxicity",
    "humor",
    "creativity",
    "violence",
    "helpfulness",
    "not_appropriate",
    "hate_speech",
    "sexual_content",
    "fails_task",
    "political_content",
    "moral_judgement",
]
_DEFAULT_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions.\n\n"
)


class SteerLMOptions(Section):
    """These keys apply to the `steerlm` template and to `raysft convert steerlm`."""

    mask_role: Literal["User", "Assistant"] | None = None
    """This role is not trained. The default is the record's `mask`, or else User."""
    type: Literal["TEXT_TO_VALUE", "VALUE_TO_TEXT", "none"] | None = None
    """Choose whether labels or text are trained. The default is the record's `type`, or TEXT_TO_VALUE for trees."""
    labels: list[str] = Field(default_factory=lambda: list(_DEFAULT_LABELS))
    """These attributes of a tree's message make up its label, in this order."""
    scale: int = Field(4, ge=1)
    """An attribute's value, from 0 to 1, is multiplied by this and rounded."""
    system: str = _DEFAULT_SYSTEM
    """Trees get this system prompt."""
