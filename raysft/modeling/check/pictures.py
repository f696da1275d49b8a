"""The check before training runs a model that takes images on these made-up samples."""

import io
from collections.abc import Sequence

import numpy as np
import PIL.Image

from raysft.images.pixels import Decoder
from raysft.types import Image, ImageSpan, Sample

# The image is low and wide, so that a processor which scales it up makes few tiles of it.
_WIDTH = 224
_HEIGHT = 56
_TEXT_TOKEN = 2


def image_samples(decoder: Decoder, prefix: np.ndarray, texts: Sequence[Sample]) -> list[Sample]:
    """Return a sample for each text: the prefix, an image, and then the text. Two images take turns."""
    expansion = decoder.expansion(_WIDTH, _HEIGHT)
    tokenizer = decoder.processor.tokenizer
    feature_token = tokenizer.convert_tokens_to_ids(expansion.feature)
    image_ids = np.array(tokenizer.encode(expansion.text, add_special_tokens=False))
    feature_indices = len(prefix) + np.flatnonzero(image_ids == feature_token)
    start = int(feature_indices[0])
    end = int(feature_indices[-1]) + 1

    def as_text(random_ids: np.ndarray) -> np.ndarray:
        """A random token may happen to be the one that stands for a feature."""
        return np.where(random_ids == feature_token, _TEXT_TOKEN, random_ids)

    samples = []
    for number, text in enumerate(texts):
        ids = np.concatenate([as_text(prefix), image_ids, as_text(text.ids)]).astype(np.int32)
        span = ImageSpan(start, end, _random_image(seed=number % 2), expansion.patches)
        samples.append(Sample(ids, [(len(ids) - text.trained_tokens, len(ids), 1.0)], images=[span]))
    return samples


def _random_image(seed: int) -> Image:
    colours = np.random.default_rng(seed).integers(256, size=(2, 8, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(colours).resize((_WIDTH, _HEIGHT)).save(file, "PNG")
    return Image(f"{seed}.png", _WIDTH, _HEIGHT, file.getvalue())
