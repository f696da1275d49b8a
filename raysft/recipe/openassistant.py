"""This module defines the recipe's `openassistant:` block."""

from pydantic import Field

from raysft.recipe.section import Section


class OpenAssistantOptions(Section):
    """These keys filter the messages of OpenAssistant trees. A message that is left out takes its replies with it."""

    languages: list[str] | None = None
    """Keep only the messages in these languages. `pt` also keeps `pt-BR`."""
    max_rank: int | None = Field(None, ge=0)
    """Keep answers of this rank or better; 0 keeps only the best. An unranked answer stays if no sibling is ranked."""
    keep_deleted: bool = False
    """Keep the messages that are marked as deleted."""
