"""This module gives the containers a file's content as blocks of bytes, whatever its compression.

Text comes as UTF-8 with newlines, whatever its encoding and line ends were.
"""

import codecs
import lzma
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Literal, TypeVar

import pyarrow as pa

from raysft.errors import RaysftError
from raysft.reading.listing import COMPRESSED

BLOCK_BYTES = 1 << 20
PEEK_BYTES = 1 << 16
"""This many of a file's first bytes decide its compression, encoding and container."""

BinaryContainer = Literal["parquet", "arrow", "workbook", "tar"]
_Name = TypeVar("_Name")

_COMPRESSIONS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9]"),
    "xz": re.compile(rb"\xfd7zXZ"),
}
_BINARY_CONTAINERS: dict[BinaryContainer, re.Pattern[bytes]] = {
    "tar": re.compile(rb".{257}ustar(\x00| {2}\x00)", re.DOTALL),
    "parquet": re.compile(rb"PAR1"),
    "arrow": re.compile(rb"ARROW1|\xff\xff\xff\xff"),
    "workbook": re.compile(rb"PK\x03\x04"),
}
_UNREADABLE = {
    "an Excel workbook of the old kind. Save it as .xlsx": re.compile(rb"\xd0\xcf\x11\xe0"),
    "a Git LFS pointer, not the data. Run `git lfs pull`": re.compile(rb"version https://git-lfs"),
    "a web page, not the data. Download the raw file": re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE),
}
_ENDS_IN_RETURN = re.compile(rb"[^\r\n]*\r+[^\r\n]")
# UTF-32 comes first, since its mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


@dataclass
class Content:
    """This is the content of one file. Its blocks can be read once."""

    binary: BinaryContainer | None
    """This is None for text."""
    first_bytes: bytes
    """These are the first `PEEK_BYTES` of the blocks, which still hold them too."""
    blocks: Iterator[bytes]
    is_verbatim: bool
    """The blocks are the file's own bytes, so a range of the file can be read alone."""
    decompressor: pa.NativeFile | None = None
    """The decompressor is kept alive here, since it closes the file when it is dropped."""


def open_content(name: str, raw: pa.NativeFile, encoding: str | None, block_bytes: int = BLOCK_BYTES) -> Content:
    """Start to read a file. Its bytes tell the compression, not its name. A byte-order mark overrides `encoding`."""
    first_block = raw.read(PEEK_BYTES)
    compression = _match_signature(_COMPRESSIONS, first_block)
    decompressor = None
    if compression:
        raw.seek(0)
        decompressor = _open_decompressor(raw, compression)
        blocks = _decompress(name, decompressor, compression, block_bytes)
    elif len(first_block) < 4 and COMPRESSED.search(name):
        raise RaysftError(f"{name}: the archive is cut off after {len(first_block)} bytes. Copy or download it again.")
    elif len(first_block) < PEEK_BYTES:
        blocks = iter([first_block])
    else:
        blocks = chain([first_block], iter(lambda: raw.read(block_bytes), b""))

    first_bytes, blocks = _peek(blocks)
    complaint = _match_signature(_UNREADABLE, first_bytes)
    if complaint:
        raise RaysftError(f"{name} is {complaint}.")
    binary = _match_signature(_BINARY_CONTAINERS, first_bytes)
    content = Content(binary, first_bytes, blocks, is_verbatim=not compression, decompressor=decompressor)
    if not binary:
        _normalize_text(name, content, encoding)
    return content


def _match_signature(signatures: dict[_Name, re.Pattern[bytes]], first_bytes: bytes) -> _Name | None:
    return next((name for name, signature in signatures.items() if signature.match(first_bytes)), None)


def _normalize_text(name: str, content: Content, encoding: str | None) -> None:
    """Change the content to UTF-8 with no byte-order mark, in which every line ends with a newline."""
    for mark, marked_encoding in _BYTE_ORDER_MARKS.items():
        if content.first_bytes.startswith(mark):
            encoding = marked_encoding
            break
    if encoding and encoding != "utf-8":
        content.first_bytes, content.blocks = _peek(_transcode(name, content.blocks, encoding))
        content.is_verbatim = False
    if content.first_bytes.startswith(codecs.BOM_UTF8):
        first_block = next(content.blocks).removeprefix(codecs.BOM_UTF8)
        content.first_bytes, content.blocks = _peek(chain([first_block], content.blocks))
    first_line = content.first_bytes.partition(b"\n")[0]
    if b"\0" in first_line:
        raise RaysftError(
            f"{name} is not text, Parquet or Arrow. If it is an archive, unpack it or use gzip or zstd. "
            "If it is UTF-16 or UTF-32 with no byte-order mark, name that in a --recipe, as in `encoding: utf-16-le`."
        )
    if _ENDS_IN_RETURN.match(content.first_bytes):
        content.first_bytes, content.blocks = _peek(block.replace(b"\r", b"\n") for block in content.blocks)
        content.is_verbatim = False


def _peek(blocks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return the first `PEEK_BYTES`, and all the bytes as blocks again. The first block covers what was peeked."""
    blocks = iter(blocks)
    first_block = b""
    for block in blocks:
        first_block += block
        if len(first_block) >= PEEK_BYTES:
            break
    return first_block[:PEEK_BYTES], chain([first_block], blocks)


def _open_decompressor(raw: pa.NativeFile, compression: str) -> pa.NativeFile:
    if compression == "xz":
        return lzma.LZMAFile(raw)
    return pa.CompressedInputStream(raw, compression)


def _decompress(name: str, decompressor: pa.NativeFile, compression: str, block_bytes: int) -> Iterator[bytes]:
    try:
        yield from iter(lambda: decompressor.read(block_bytes), b"")
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        raise RaysftError(
            f"{name}: the {compression} archive is cut off or damaged ({error}). Copy or download it again."
        ) from None


def _transcode(name: str, blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in blocks:
            as_utf8 = decoder.decode(block).encode()
            line += as_utf8.count(b"\n")
            yield as_utf8
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
        raise RaysftError(
            f"{name}:{line}: not valid {encoding}. The file is cut off, or has another encoding: save it as UTF-8."
        ) from None
