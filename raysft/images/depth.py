"""This module reduces grey images of more than 8 bits to 8, and keeps their contrast.

Pillow would clip their values at 255 to make RGB, which turns most of them white.
"""

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

_FEWEST_GREY_LEVELS = 64
"""An image that would be left with fewer levels, such as a 12-bit scan in a 16-bit file, is stretched instead."""


def reduce_to_8_bits(image: PIL.Image.Image, original: PIL.Image.Image) -> PIL.Image.Image:
    """Return a grey image of more than 8 bits in 8 bits, and any other image unchanged.

    `original` is the image as it was opened, which still has its file's tags.
    """
    if not image.mode.startswith(("I", "F")):
        return image
    tiff_tags = getattr(original, "tag_v2", None)
    values = np.asarray(image)
    if tiff_tags and image.mode == "I" and tiff_tags.get(SAMPLEFORMAT, (1,))[0] == 1:
        values = values.view(np.uint32)  # Pillow takes them for signed

    black, white = _black_and_white(values)
    levels = (values.astype(np.float64) - black) * (255 / (white - black))
    grey = np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)
    if tiff_tags and tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == 0:  # zero is white, which Pillow heeds only in 8 bits
        grey = 255 - grey
    if "transparency" in image.info:  # transformers lays an image on white
        grey[values == image.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)


def _black_and_white(values: NDArray) -> tuple[float, float]:
    """Return the values that become 0 and 255: the usual range for such numbers, or else the image's own range."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0, 1
    darkest = float(finite.min())
    brightest = float(finite.max())
    is_float = values.dtype.kind == "f"
    if is_float and brightest <= 1:
        white = 1
    elif brightest <= 255:
        white = 255
    else:
        white = 65535

    is_in_range = darkest >= 0 and brightest <= white
    is_8_bits = white == 255 and not is_float
    has_contrast = 255 * (brightest - darkest) / white >= _FEWEST_GREY_LEVELS
    if darkest == brightest or (is_in_range and (is_8_bits or has_contrast)):
        return 0, white
    return darkest, brightest
