"""This module reads WebDataset's tar files. The members that share a name, up to its first dot, are one row."""

import io
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import orjson

from raysft.errors import RaysftError, Reject
from raysft.images.places import SUFFIXES, data_uri
from raysft.reading.containers.rows import cut_rows
from raysft.reading.excerpts import Excerpt
from raysft.reading.listing import suffix
from raysft.reading.refusals import not_utf8, too_large
from raysft.recipe.reading import Limits

_MEDIA = dict.fromkeys(("wav", "mp3", "flac", "ogg"), "audio") | dict.fromkeys(("mp4", "webm", "mkv", "avi"), "video")
_DATA_FILE_SUFFIXES = ("jsonl", "ndjson", "parquet", "arrow", "csv", "tsv", "xlsx")


class _BlockReader(io.RawIOBase):
    """This presents blocks of bytes as a file, for `tarfile`."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._unread = memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size


def cut_tar(name: str, blocks: Iterator[bytes], size: int, limits: Limits) -> Iterator[Excerpt]:
    """Cut a tar file into excerpts. A row's line is its number in the file."""
    try:
        with tarfile.open(fileobj=_BlockReader(blocks), mode="r|") as tar:  # type: ignore[call-overload]
            members_by_row = groupby(filter(_is_part_of_a_row, tar), _row_name)
            yield from cut_rows(name, (_read_row(name, tar, members, limits) for _, members in members_by_row), size)
    except tarfile.TarError as error:
        raise RaysftError(f"{name}: the tar file is cut off or damaged ({error}). Copy it again.") from None


def _is_part_of_a_row(member: tarfile.TarInfo) -> bool:
    is_hidden = member.name.rpartition("/")[2].startswith(".")
    return not is_hidden and (member.isfile() or member.islnk() or member.issym())


def _row_name(member: tarfile.TarInfo) -> str:
    folder, _, file_name = member.name.rpartition("/")
    return f"{folder}/{file_name.partition('.')[0]}"


def _read_row(name: str, tar: Any, members: Iterator[tarfile.TarInfo], limits: Limits) -> bytes | Reject:
    """Return a row with the keys of its JSON member, its `txt` member as `text`, and its images.

    A member of any other kind becomes a key that no format reads, so that it is reported.
    """
    row: dict[str, Any] = {}
    images = {}
    total_bytes = 0
    for member in members:
        if suffix(member.name) in _DATA_FILE_SUFFIXES:
            raise RaysftError(f"{name} is a tar archive of data files. Unpack it and give the folder.")
        if not member.isfile():
            remedy = "Make the archive again with `tar --dereference --hard-dereference`."
            return Reject("invalid_row", f"{member.name} is a link, and the tar is read once, in order. {remedy}")
        total_bytes += member.size
        if total_bytes > limits.record_bytes:
            return too_large(limits)
        file_name = member.name.rpartition("/")[2]
        kind = file_name.partition(".")[2]  # such as `json` or `left.png`
        extension = kind.rpartition(".")[2].lower()
        data = tar.extractfile(member).read()
        try:
            if extension in SUFFIXES:
                images[file_name] = data_uri(data)
            elif kind == "json":
                value = orjson.loads(data)
                row |= value if isinstance(value, dict) else {"messages": value}
            elif kind in ("txt", "text"):
                row["text"] = data.decode()
            else:
                row[_MEDIA.get(extension, kind)] = member.name
        except UnicodeDecodeError as error:
            return not_utf8(error)
        except orjson.JSONDecodeError as error:
            return Reject("invalid_json", f"{member.name} is not JSON: {error}. Mend it.")
    if images:
        _add_images(row, images)
    return orjson.dumps(row)


def _add_images(row: dict[str, Any], images: dict[str, str]) -> None:
    """Set the row's `images`. Those that the row names come first, in its order."""
    names = row.pop("images", None) or [row.pop("image", None)]
    named_images = [images.pop(name) for name in names if isinstance(name, str) and name in images]
    row["images"] = named_images + list(images.values())
