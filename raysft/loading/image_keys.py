"""The keys that the collator adds for images: where they stand among the tokens, and their pixels as tensors.

A feature is one vector of the vision tower's output. It replaces the embedding of one of the image's tokens.
`modeling/vision.py` reads these keys.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from raysft.images.pixels import Decoder, Pixels
from raysft.images.processor import TOKEN_TYPE_KEYS
from raysft.loading.unrolled import Unrolled
from raysft.types import Image, ImageSpan, Pack, Sample


def image_spans_of(pack: Pack) -> list[ImageSpan]:
    """Return a pack's images in order, with spans counted along the pack. An image that samples share comes once."""
    by_start = {}
    for member, path in pack.paths():
        if not member.images:
            continue
        index_in_pack = np.concatenate([np.arange(run.start, run.stop) for run in path])
        for span in member.images:
            start = int(index_in_pack[span.start])
            by_start[start] = span._replace(start=start, end=start + span.end - span.start)
    return [by_start[start] for start in sorted(by_start)]


def images_of(packs: Sequence[Pack]) -> list[Image]:
    """Return the distinct images of some packs."""
    images = []
    for pack in packs:
        images += [span.image for member in pack.members for span in member.images]
    return list(dict.fromkeys(images))


def packed_image_keys(
    decoder: Decoder, packs_by_row: Sequence[Sequence[Pack]], rows: Sequence[Unrolled], width: int
) -> dict[str, Any]:
    """Return the keys `images` and `image_rows` of a packed batch.

    `image_rows` has the shape of `input_ids`. It holds the index of each token's feature, or -1 for a token of text.
    `images` holds the `pixels` of the distinct images, their number of `features`, and the `places` where they stand.
    """
    image_rows = np.full((len(rows), width), -1)
    places = []
    number_of: dict[Image, int] = {}
    first_feature_of: dict[Image, int] = {}
    features = 0
    for row_number, (packs, row) in enumerate(zip(packs_by_row, rows, strict=True)):
        for start, end, image, _ in _spans_along_row(packs):
            # A span may also hold tokens that take no feature, such as the breaks between an image's tiles.
            feature_tokens = start + np.flatnonzero(row.ids[start:end] == row.ids[start])
            if image not in number_of:
                number_of[image] = len(number_of)
                first_feature_of[image] = features
                features += len(feature_tokens)
            image_rows[row_number, feature_tokens] = first_feature_of[image] + np.arange(len(feature_tokens))
            # A plain tuple, since trainers rebuild the containers of a batch as they move it to a device.
            subtree_end = int(row.end[start])
            places.append((row_number, start, end, subtree_end, number_of[image]))
    if not places:
        return _no_image_keys(decoder)
    pixels = _joined_pixels(decoder, packs_by_row, list(number_of))
    return {
        "images": {"pixels": pixels, "places": places, "features": features},
        "image_rows": torch.from_numpy(image_rows),
    }


def padded_image_keys(decoder: Decoder, samples: Sequence[Sample], input_ids: torch.Tensor) -> dict[str, Any]:
    """Return the key `images` of a padded batch, made by the model's own processor. This is the slow twin."""
    with_images = [sample for sample in samples if sample.images]
    if not with_images:
        return _no_image_keys(decoder)
    processed = decoder.processor_tensors([[span.image for span in sample.images] for sample in with_images])
    first = with_images[0]
    image_token = int(first.ids[first.images[0].start])
    is_image = (input_ids == image_token).long()
    token_kinds = {key: is_image for key in TOKEN_TYPE_KEYS if key in processed}
    return {"images": {"processed": processed | token_kinds}}


def _no_image_keys(decoder: Decoder) -> dict[str, Any]:
    """A rank whose batch has no image may still have to run the tower, so it gets the means to make a blank one."""
    return {"images": {"blank": decoder.dummy_pixels}}


def _spans_along_row(packs: Sequence[Pack]) -> Iterator[ImageSpan]:
    offset = 0
    for pack in packs:
        for span in image_spans_of(pack):
            yield span._replace(start=offset + span.start, end=offset + span.end)
        offset += len(pack.ids)


def _joined_pixels(
    decoder: Decoder, packs_by_row: Sequence[Sequence[Pack]], images: list[Image]
) -> dict[str, torch.Tensor]:
    """Return the tower's inputs for these images. Those that the loader has not decoded ahead are decoded here."""
    decoded: dict[str, Pixels] = {}
    for packs in packs_by_row:
        for pack in packs:
            decoded |= pack.pixels or {}
    decoded |= decoder.decode([image for image in images if image.name not in decoded])
    joined = decoder.join_pixels([decoded[image.name] for image in images])
    return {key: torch.from_numpy(array) for key, array in joined.items()}
