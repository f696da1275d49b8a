"""This module defines the recipe's `images:` block."""

from typing import Literal

from pydantic import Field

from raysft.recipe.section import Section


class ImageOptions(Section):
    max_pixels: int | None = Field(None, ge=1)
    """A larger image is scaled down to this many pixels before the model's processor gets it."""
    fetch: list[str] = Field(default_factory=list)
    """Image URLs are fetched only from these hosts or buckets. Write a port as `host:port`."""
    check: Literal["header", "decode"] = "header"
    """`header` finds files that are cut off. `decode` also finds damage within them, and is slower."""
