"""A record that names an image costs as much as one that holds it, so such records get smaller splits."""

import math

from raysft.formats.entries import parse_batches
from raysft.preparing.collector import without_collection
from raysft.reading.listing import InputFile
from raysft.reading.splits import opening_split
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.types import Chat

IMAGE_BYTES = 100_000
"""What an image is taken to weigh. Its real size would make the splits change with it."""
_LOOK_BYTES = 64_000


@without_collection()
def split_bytes_of(source: Source, first: InputFile, recipe: Recipe) -> int:
    """The bytes of a source's own files in a split, going by the images that its first records name."""
    looking = recipe.model_copy(update={"split_bytes": _LOOK_BYTES})
    split = opening_split(Unit(source, (first,), first.size), looking)
    if split is None:
        return recipe.split_bytes
    entries = [entry for batch in parse_batches(split, source, recipe) for entry in batch.entries]
    chats = [entry.record for entry in entries if isinstance(entry.record, Chat)]  # none in columns has an image
    given = {one for chat in chats for one in (chat.images or {}).values()}
    named = sum(isinstance(one, str) and not one.startswith("data:") for one in given)
    text = max(1, sum(len(excerpt.data) for excerpt in split.excerpts))
    # By halves, so that a few more records leave the splits as they are.
    return max(1, recipe.split_bytes >> int(math.log2(1 + named * IMAGE_BYTES / text)))
