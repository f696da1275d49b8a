"""This module makes a source's splits smaller if its records name images by a path or a URL.

Such a record is short, but costs as much to prepare as one that holds its image.
"""

import math

from raysft.formats.entries import parse_batches
from raysft.preparing.collector import without_garbage_collection
from raysft.reading.first_splits import read_first_split
from raysft.reading.listing import InputFile
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.types import Chat

_IMAGE_BYTES = 100_000
"""Every image is taken to have this size. Its real size would make the splits change when the image does."""
_SAMPLE_BYTES = 64_000


@without_garbage_collection()
def choose_split_bytes(source: Source, first_file: InputFile, recipe: Recipe) -> int:
    """Return how many bytes of a source's own files go in a split, going by the images that its first records name."""
    split = read_first_split(Unit(source, (first_file,), first_file.size), recipe, _SAMPLE_BYTES)
    if split is None:
        return recipe.split_bytes
    images: set[object] = set()
    for batch in parse_batches(split, source, recipe):
        for entry in batch.entries:  # no chat in the batch's columns has an image
            if isinstance(entry.record, Chat) and entry.record.images:
                images.update(entry.record.images.values())
    named_images = [image for image in images if isinstance(image, str) and not image.startswith("data:")]
    text_bytes = max(1, sum(len(excerpt.data) for excerpt in split.excerpts))
    # The size goes down by halves, so that a few more records leave the splits as they are.
    halvings = int(math.log2(1 + len(named_images) * _IMAGE_BYTES / text_bytes))
    return max(1, recipe.split_bytes >> halvings)
