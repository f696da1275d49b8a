"""Where a batch's images stand among its tokens, and their pixels as tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from raysft.images.pixels import Decoder
from raysft.images.processor import TOKEN_TYPE_KEYS
from raysft.loading.unrolled import Unrolled
from raysft.types import Image, ImageSpan, Pack, Sample


def spans_of(pack: Pack) -> list[ImageSpan]:
    """A pack's images, counted along the pack. One that samples share is there once."""
    found = {}
    for member, path in pack.paths():
        if member.images:
            places = np.concatenate([np.arange(part.start, part.stop) for part in path])
            for span in member.images:
                start = int(places[span.start])
                found[start] = span._replace(start=start, end=start + span.end - span.start)
    return [found[start] for start in sorted(found)]


def images_of(packs: Sequence[Pack]) -> list[Image]:
    """The distinct images of some packs."""
    return list(dict.fromkeys(span.image for pack in packs for member in pack.members for span in member.images))


def _along_row(packs: Sequence[Pack]) -> Iterator[tuple[int, int, Image]]:
    before = 0
    for pack in packs:
        for span in spans_of(pack):
            yield before + span.start, before + span.end, span.image
        before += len(pack.ids)


def packed_images(
    decoder: Decoder, held: Sequence[Sequence[Pack]], rows: Sequence[Unrolled], width: int
) -> dict[str, Any]:
    """The keys `images` and `image_rows` of a packed batch. `held` has the packs of each row."""
    image_rows, places = np.full((len(rows), width), -1), []
    firsts: dict[Image, tuple[int, int]] = {}  # each distinct image's number, and the first of its features
    features = 0
    for line, (packs, row) in enumerate(zip(held, rows, strict=True)):
        for start, end, image in _along_row(packs):
            tokens = start + np.flatnonzero(row.ids[start:end] == row.ids[start])
            if image not in firsts:
                firsts[image] = len(firsts), features
                features += len(tokens)
            number, first = firsts[image]
            image_rows[line, tokens] = first + np.arange(len(tokens))
            places.append((line, start, end, int(row.end[start]), number))
    if not places:
        return {"images": {"blank": decoder.blank}}
    ready = {name: one for packs in held for pack in packs for name, one in (pack.pixels or {}).items()}
    ready |= decoder.decoded([image for image in firsts if image.name not in ready])
    pixels = {key: torch.from_numpy(one) for key, one in decoder.joined([ready[one.name] for one in firsts]).items()}
    images = {"pixels": pixels, "places": places, "features": features}
    return {"images": images, "image_rows": torch.from_numpy(image_rows)}


def padded_images(decoder: Decoder, samples: Sequence[Sample], ids: torch.Tensor) -> dict[str, Any]:
    """The key `images` of a padded batch: what the model's own processor gives. It is the slow twin."""
    seeing = [sample for sample in samples if sample.images]
    if not seeing:
        return {"images": {"blank": decoder.blank}}
    processed = decoder.processed([[span.image for span in sample.images] for sample in seeing])
    is_image = (ids == int(seeing[0].ids[seeing[0].images[0].start])).long()
    kinds = {key: is_image for key in TOKEN_TYPE_KEYS if key in processed}
    return {"images": {"processed": processed | kinds}}
