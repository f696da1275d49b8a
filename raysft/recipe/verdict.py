"""This module defines the recipe's `verdict:` block."""

from pydantic import Field

from raysft.recipe.section import Section


class VerdictOptions(Section):
    """These keys say how process-reward records are trained."""

    accept: str = Field("accept", min_length=1)
    """An accepted record is trained to give this text."""
    reject: str = Field("reject", min_length=1)
    """Any other record is trained to give this text."""
    rewrites: list[tuple[str, str]] = Field(default_factory=list)
    """Each pair is an old and a new text. They are replaced in every prompt, in this order."""
