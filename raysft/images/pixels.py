"""This module turns a store's images into the input of a model's vision tower. The loader calls it for each batch.

The fast path decodes and resizes an image, and leaves its pixels as bytes. The batch carries a `scale` and a `shift`
with which they are normalised later. Its slow twin, `Decoder.processor_tensors`, leaves everything to the model's
processor.
"""

import os
import pickle
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import orjson
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from raysft import files
from raysft.errors import RaysftError
from raysft.images.depth import reduce_to_8_bits
from raysft.images.header import DECODING_ERRORS, open_image
from raysft.images.places import image_file
from raysft.images.processor import expand_with_processor, image_tensors, load_processor
from raysft.images.rules import Expansion, family_of, has_rule
from raysft.types import Image

Pixels = dict[str, NDArray[Any]]
"""The arguments of a family's `get_image_features` for one image. Those of several are joined along the first axis."""
_THREADS = min(8, os.cpu_count() or 1)
_LAYOUT_KEYS = ("image_grid_thw", "image_position_ids")
"""Some families' processors return these beside `pixel_values`, to say where each patch lies."""
_CHANNELS = 3


@lru_cache(maxsize=4)
def _cached_processor(settings_json: bytes, tokenizer_folder: str, file_names: tuple[str, ...]) -> Any:
    tokenizer_files = {name: files.read_bytes(files.join(tokenizer_folder, name)) for name in file_names}
    return load_processor(orjson.loads(settings_json), tokenizer_files)


@dataclass(frozen=True)
class Decoder:
    """A decoder reads the images of one store.

    It is small, so it can be sent to whichever process decodes. Each process loads the model's processor once.
    """

    store: str
    settings: Mapping[str, str] = field(repr=False)
    """The text of each of the processor's files."""
    tokenizer: str
    """The tokenizer's folder within the store."""
    tokenizer_files: tuple[str, ...]
    """The names of the files in that folder."""

    @property
    def processor(self) -> Any:
        tokenizer_folder = files.join(self.store, self.tokenizer)
        return _cached_processor(orjson.dumps(self.settings), tokenizer_folder, self.tokenizer_files)

    def expansion(self, width: int, height: int) -> Expansion:
        return expand_with_processor(self.processor, width, height)

    def picture(self, image: Image) -> PIL.Image.Image:
        """Return the image as the processor gets it: upright, in 8 bits, and of the size that `prepare` recorded."""
        from transformers.image_transforms import convert_to_rgb

        location = files.join(self.store, image_file(image.name))
        try:
            data = image.data
            if not data:
                data = files.read_bytes(location)
                if not image.name.startswith(xxhash.xxh3_128_hexdigest(data)):
                    raise OSError("its checksum is wrong")
            original = open_image(data)
            upright = reduce_to_8_bits(PIL.ImageOps.exif_transpose(original), original)
        except DECODING_ERRORS as error:
            raise RaysftError(
                f"cannot decode {files.redact(location)}: {error}. Run `raysft prepare` again. If that does not mend "
                "it, add --overwrite, and `images: {check: decode}` in case the original is damaged too."
            ) from None
        if upright.size == (image.width, image.height):
            return upright
        rgb = PIL.Image.fromarray(convert_to_rgb(upright, return_numpy=True))
        return rgb.resize((image.width, image.height), PIL.Image.Resampling.BICUBIC)

    def decode(self, images: Sequence[Image]) -> dict[str, Pixels]:
        """Return each image's pixels by its name. Pillow releases the interpreter's lock, so threads share the work."""
        if not images:
            return {}
        processor = self.processor
        with ThreadPoolExecutor(_THREADS) as pool:
            pixels_of_each = pool.map(lambda image: self._pixels(processor, self.picture(image)), images)
            return {image.name: pixels for image, pixels in zip(images, pixels_of_each, strict=True)}

    def _pixels(self, processor: Any, picture: PIL.Image.Image) -> Pixels:
        """Run the image processor on one picture, with no rescaling or normalising."""
        options = {**self._image_options, "do_convert_rgb": True, "do_rescale": False, "do_normalize": False}
        is_tiled = "Idefics3" in type(processor).__name__
        if is_tiled:
            options["do_pad"] = False  # its tiles are all of one size
        output = processor.image_processor([picture], **options)

        pixel_values = np.asarray(output["pixel_values"]).astype(np.uint8, copy=False)
        if is_tiled:
            pixel_values = pixel_values.swapaxes(0, 1)  # images are joined along the first axis, so the tiles go there
        layout = {key: np.asarray(output[key]) for key in _LAYOUT_KEYS if key in output}
        return {"pixel_values": pixel_values, **layout}

    @cached_property
    def _image_options(self) -> dict[str, Any]:
        """The options that the processor passes to its image processor, beyond that one's own settings."""
        processor = self.processor
        options = processor._merge_kwargs(tokenizer_init_kwargs=processor.tokenizer.init_kwargs)
        return dict(options["images_kwargs"])

    def join_pixels(self, pixels: Sequence[Pixels]) -> Pixels:
        """Return the pixels of several images as one batch, with the `scale` and the `shift` that normalise them."""
        batch = {key: np.concatenate([of_image[key] for of_image in pixels]) for key in pixels[0]}
        scale, shift = _scale_and_shift(self.processor.image_processor)
        shape = batch["pixel_values"].shape
        batch["scale"] = _spread_over_pixels(scale, shape)
        batch["shift"] = _spread_over_pixels(shift, shape)
        return batch

    def processor_tensors(self, images: Sequence[Sequence[Image]]) -> dict[str, Any]:
        """Return the processor's own tensors for the images of each of some samples. This is the slow twin."""
        pictures = [[self.picture(image) for image in of_sample] for of_sample in images]
        return image_tensors(self.processor, pictures)

    def dummy_pixels(self) -> dict[str, Any]:
        """Return the pixels of a small black image, as few as the vision tower accepts."""
        picture = PIL.Image.new("RGB", (64, 64))
        if not has_rule(family_of(self.settings)):
            return image_tensors(self.processor, [[picture]])
        pixels = self._pixels(self.processor, picture)
        if pixels.keys() == {"pixel_values"}:  # with no layout to agree with, one tile is enough
            pixels = {"pixel_values": pixels["pixel_values"][:1]}
        return self.join_pixels([pixels])


def _scale_and_shift(image_processor: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the `scale` and `shift` of each colour channel, such that `byte * scale + shift` is normalised."""
    rescale_factor = image_processor.rescale_factor if image_processor.do_rescale else 1
    mean = 0
    std = 1
    if image_processor.do_normalize:
        mean = image_processor.image_mean
        std = image_processor.image_std
    scale = rescale_factor / np.broadcast_to(std, _CHANNELS)
    shift = -np.broadcast_to(mean, _CHANNELS) / std
    return scale, shift


def _spread_over_pixels(by_channel: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Arrange a number for each colour channel so that it broadcasts over `pixel_values` of this shape."""
    by_channel = by_channel.astype(np.float32)
    if len(shape) > 3:  # whole images or tiles, whose last axes are channel, height and width
        return by_channel[:, None, None]
    pixels_per_patch = shape[-1] // _CHANNELS
    if len(shape) == 2:  # Qwen's patches hold one channel after another
        return np.repeat(by_channel, pixels_per_patch)
    return np.tile(by_channel, pixels_per_patch)  # Gemma 4's hold one pixel after another


def decode_pickled(row: pa.Table) -> pa.Table:
    """Run `Decoder.decode` in a Ray Data task. A failure is returned, since Ray would wrap it in tracebacks."""
    decoder, images = pickle.loads(row["images"][0].as_py())
    try:
        return pa.table({"pixels": pa.array([pickle.dumps(decoder.decode(images))], pa.large_binary())})
    except RaysftError as error:
        return pa.table({"error": [str(error)]})
