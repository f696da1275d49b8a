"""What the model is shown of a file: upright, and with its contrast."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from transformers.image_utils import load_image

from raysft.images.header import describe_image
from raysft.images.pixels import Decoder
from raysft.recipe.images import ImageOptions
from tests.images.families import encoded, picture
from tests.support import chat

GREYS = np.arange(256).reshape(8, 32)


def seen(data, **options):
    return Decoder("", {}, "", ()).picture(describe_image(data, "it", ImageOptions(**options)))


def file_of(values, dtype, kind="TIFF", **options):
    return encoded(PIL.Image.fromarray(values.astype(dtype)), kind, **options)


def unsigned(tiff):
    """Pillow writes 32 bits only with a sign."""
    signed_format = struct.pack("<HHIH", 339, 3, 1, 2)
    assert tiff.count(signed_format) == 1
    return tiff.replace(signed_format, struct.pack("<HHIH", 339, 3, 1, 1))


DEEP = {
    "16 bits": (file_of(GREYS * 257, "u2", "PNG"), GREYS),
    "16 bits, big-endian": (file_of(GREYS * 257, ">u2"), GREYS),
    "16 bits with no black or white": (file_of(GREYS.clip(50, 200) * 257, "u2", "PNG"), GREYS.clip(50, 200)),
    "12 bits in 16": (file_of(GREYS * 16, "u2", "PNG"), GREYS),
    "a narrow band": (file_of(32_000 + GREYS * 4, "u2", "PNG"), GREYS),
    "8 bits in 32": (file_of(GREYS // 8, "i4"), GREYS // 8),
    "signed": (file_of(GREYS * 10 - 1024, "i4"), GREYS),
    "32 bits": (unsigned(file_of(GREYS * 0x01010101, "i4")), GREYS),
    "floats up to 1": (file_of(GREYS.clip(50, 200) / 255, "f4"), GREYS.clip(50, 200)),
    "small floats": (file_of(GREYS / 100, "f4"), GREYS),
    "floats with holes": (file_of(np.where(GREYS == 9, np.nan, GREYS - 99.5), "f4"), np.where(GREYS == 9, 0, GREYS)),
    "one grey": (file_of(0 * GREYS + 128 * 257, "u2", "PNG"), 0 * GREYS + 128),
    "zero is white": (file_of(GREYS * 257, "u2", tiffinfo={262: 0}), 255 - GREYS),
    "zero is clear": (file_of(GREYS * 257, "u2", "PNG", transparency=0), np.where(GREYS == 0, 255, GREYS)),
}


@pytest.mark.parametrize("name", DEEP)
def test_an_image_of_more_than_8_bits_keeps_its_contrast(name):
    data, wanted = DEEP[name]
    assert np.array_equal(seen(data).convert("L"), wanted)
    smaller = seen(data, max_pixels=64).convert("L")
    assert smaller.size == (16, 4) and abs(np.mean(smaller) - wanted.mean()) < 2


def test_the_tower_gets_the_same_pixels_of_16_bits_as_of_8(prepare):
    images = [PIL.Image.fromarray(GREYS.astype("u1")), PIL.Image.fromarray((GREYS * 257).astype("u2"))]
    store = prepare(None, {"dataset": [chat("What?", "Grey.", image=image) for image in images], "name": "rows"})
    shallow, deep = store.decoder().decode([sample.images[0].image for sample in store.samples()]).values()
    assert np.array_equal(shallow["pixel_values"], deep["pixel_values"])


def with_chunk(png, kind, content, before):
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
    start = png.index(before) - 4
    return png[:start] + chunk + png[start:]


def turned_files(orientation):
    """A picture with an orientation in each place where Pillow looks for one."""
    image = picture(0, 24, 8)
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    xmp = f'<x tiff:Orientation="{orientation}"/>'.encode()
    for kind in ("JPEG", "WEBP", "TIFF", "AVIF"):
        yield encoded(image, kind, exif=exif.tobytes())
    for kind in ("JPEG", "WEBP"):
        yield encoded(image, kind, xmp=xmp)
    yield encoded(image, "TIFF", tiffinfo={700: xmp})
    profile = f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n".encode()
    chunks = [
        (b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")),
        (b"tEXt", b"exif\0" + exif.tobytes()),
        (b"tEXt", b"Raw profile type exif\0" + profile),
        (b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(profile)),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(xmp)),
    ]
    for kind, content in chunks:
        for before in (b"IDAT", b"IEND"):
            yield with_chunk(encoded(image), kind, content, before)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_wherever_transformers_would_turn_it(orientation):
    for number, data in enumerate(turned_files(orientation)):
        wanted = load_image(PIL.Image.open(io.BytesIO(data)))
        assert wanted.size == ((8, 24) if orientation > 4 else (24, 8)), number
        assert np.array_equal(seen(data).convert("RGB"), wanted), number
