"""This module says how an image is referred to: in a message's text, in a row of JSON, and in a store.

In a message's text an image is a mark, which is a checksum between two Unicode noncharacters. Texts that differ only in
their images therefore differ, and nothing drops an image. In a row it is a data URI, and in a store it is a file.
"""

import base64
import io
import re
from typing import Any

import xxhash

SUFFIXES = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif")
BASE64_PREFIXES = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")
"""JPEG, PNG, GIF and WebP files begin like this in base64."""
_IMAGE_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM|II\*\0|MM\0\*|....ftypavi", re.DOTALL)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
"""PNG can hold an image in these modes of Pillow's. Any other is saved as TIFF."""
IMAGE_FILE = re.compile(r"images/[0-9a-f]{2}/[0-9a-f]{32}\.[a-z]+")
MARK = re.compile("(\ufffe[0-9a-f]{32}\uffff)")


def image_file(name: str) -> str:
    """Return the path of an image within a store."""
    return f"images/{name[:2]}/{name}"


def mark_of(identity: str | bytes) -> str:
    """Return the mark of the image that this name, path, URL or content identifies."""
    if isinstance(identity, str):
        identity = identity.encode(errors="surrogatepass")
    return f"\ufffe{xxhash.xxh3_128_hexdigest(identity)}\uffff"


def data_uri(data: bytes, media_type: str = "") -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def as_json(value: Any) -> Any:
    """Return what stands in a row for a value that JSON cannot hold.

    A PIL image, or an image's bytes, becomes a data URI. Anything else becomes a content part that no format reads.
    """
    is_pil_image = hasattr(value, "getbands")
    if is_pil_image:
        image_format = "PNG" if value.mode in _PNG_MODES else "TIFF"
        file = io.BytesIO()
        value.save(file, image_format, exif=value.getexif())
        value = file.getvalue()
    if isinstance(value, bytes) and _IMAGE_SIGNATURE.match(value):
        return data_uri(value)
    return [{"type": "binary"}]
