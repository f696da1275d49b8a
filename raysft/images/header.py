"""This module checks an image's file, and finds its name and size for `prepare`.

Decoding is slow, so usually only the header is read. A file is decoded if its last bytes do not show that it is whole,
if its orientation may follow its pixels, or if the recipe asks for that.
"""

import io
import math
import struct
import warnings

import PIL.Image
import PIL.ImageOps
import xxhash
from PIL.ExifTags import Base

from raysft.errors import Reject
from raysft.recipe.images import ImageOptions
from raysft.types import Image

MOST_BYTES = 64_000_000
MOST_PIXELS = 80_000_000
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error)
"""Pillow raises each of these on a damaged file."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_LAST_BYTES = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
"""These EXIF orientations swap width and height."""
_PNG_ORIENTATION_MARKERS = (b"eXIf", b"exif\0", b"xmp\0")
"""Pillow looks for an orientation in the `eXIf` chunk, and in text chunks whose keywords end like this."""


def open_image(data: bytes) -> PIL.Image.Image:
    """Open an image that is in one of the supported formats. Its pixels are not decoded yet."""
    return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)


def over_the_limit(label: str, limit: str) -> Reject:
    return Reject("image_too_large", f"{label} is over the limit of {limit}. Make it smaller.")


def describe_image(data: bytes, label: str, options: ImageOptions) -> Image:
    """Return the `Image` for a file's bytes, or raise Reject. `label` is what a refusal calls the image."""
    if len(data) > MOST_BYTES:
        raise over_the_limit(label, f"{MOST_BYTES:,} bytes")
    try:
        with warnings.catch_warnings(action="ignore"), open_image(data) as image:
            if image.width * image.height > MOST_PIXELS:
                raise PIL.Image.DecompressionBombError
            extension = str(image.format).lower()
            width, height = _upright_size(image, data, options.check)
    except PIL.Image.DecompressionBombError:
        raise over_the_limit(label, f"{MOST_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise Reject("bad_image", f"{label} is no image in {', '.join(_FORMATS)}. Save it as one.") from None
    except DECODING_ERRORS as error:
        raise Reject("bad_image", f"{label} is cut off or damaged ({error}). Replace it.") from None

    if options.max_pixels and width * height > options.max_pixels:
        scale = math.sqrt(options.max_pixels / (width * height))
        width = max(1, int(width * scale))
        height = max(1, int(height * scale))
    return Image(f"{xxhash.xxh3_128_hexdigest(data)}.{extension}", width, height, data)


def _upright_size(image: PIL.Image.Image, data: bytes, check: str) -> tuple[int, int]:
    """Return the width and height that the image has once it is turned as its orientation says."""
    if check == "decode" or _must_be_decoded(str(image.format), data):
        return PIL.ImageOps.exif_transpose(image).size
    exif = PIL.Image.Image.getexif(image)  # a PNG's own method would decode it
    if exif.get(Base.Orientation) in _SIDEWAYS_ORIENTATIONS:
        return image.height, image.width
    return image.size


def _must_be_decoded(image_format: str, data: bytes) -> bool:
    """Return whether only decoding can show that the file is whole, and which way up it is."""
    if image_format == "WEBP":
        return False  # Pillow reads all of a WebP's chunks as it opens it
    is_whole = image_format in _LAST_BYTES and data.endswith(_LAST_BYTES[image_format])
    if not is_whole:
        return True
    return image_format == "PNG" and _may_have_late_orientation(data)


def _may_have_late_orientation(png: bytes) -> bool:
    """Pillow reads the chunks that follow a PNG's pixels only when it decodes the pixels."""
    pixels_start = png.find(b"IDAT")
    return any(png.find(marker, pixels_start) >= 0 for marker in _PNG_ORIENTATION_MARKERS)
