"""This module decides which files and hosts a record may take its images from.

A record may come from anyone, so it cannot name just any file or host. A local image must lie in the data file's
folder, in `image_root` or in the working folder, once all links are resolved. A URL must be on a host that the recipe
lists. A reference is a path or URL as a record writes it. A data file's reach is all that its records may refer to.
"""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

from raysft import files
from raysft.errors import Reject

_NOT_A_PATH = re.compile(rb"[\0-\x1f]|^.{1024}|(?:^|/)[^/]{256}")
"""A text is no path if it has a control character, or is too long as a whole or in one part."""
_LONE_SURROGATE = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")
"""These surrogates stand for no byte of a file's name."""
_ALLOWED_SCHEMES = ("http", "https", "s3", "gs", "abfs", "abfss")
_FILE_URL = re.compile(r"file:(?://localhost|//)?", re.IGNORECASE)
_HUB_SNAPSHOT = re.compile(r"(?P<repository>(?P<cache>.*)/(?:datasets|models|spaces)--[^/]+)/snapshots/[^/]+(?:/.*)?")


@dataclass(frozen=True)
class Reach:
    """The places where the images of one data file may lie. Each local path here is absolute."""

    data_file: str | None
    """This is None for a Dataset, and for a file that is not on this machine."""
    data_folder: str
    image_root: str | None
    working_folder: str
    """The driver's working folder. A worker's own is never used."""
    hosts: Sequence[str]

    def location(self, reference: str) -> str:
        """Return an image's URL, or its path with all links resolved. Raise Reject if it is out of reach."""
        if files.is_url(reference) and not _FILE_URL.match(reference):
            check_host(reference, self.hosts)
            return reference
        path = _path_of(reference)
        root = self.image_root or self.data_folder
        if files.is_url(root) and not _leaves_its_folder(path):
            return files.join(root, path)
        if files.is_url(root) and not os.path.isabs(path):
            raise self._refusal(reference)

        location = _resolve(root, path, reference)
        is_allowed = _lies_in(location, self._allowed_folders)
        if is_allowed and os.path.exists(location):
            return location
        from_data_folder = self._follow_into_image_root(path, reference)
        if from_data_folder:
            return from_data_folder
        if not is_allowed:
            raise self._refusal(reference)
        return location  # it does not exist, which whoever reads it will report

    def _follow_into_image_root(self, path: str, reference: str) -> str | None:
        """Return the file in `image_root` that the path leads to from the data file's folder, if there is one.

        This is how `image_root` allows a path that leaves the data file's folder by `..` or by a link.
        """
        if not self._root_folders or files.is_url(self.data_folder):
            return None
        for data_folder in (self.data_folder, os.path.realpath(self.data_folder)):
            location = _resolve(data_folder, path, reference)
            if _lies_in(location, self._root_folders) and os.path.exists(location):
                return location
        return None

    @cached_property
    def _root_folders(self) -> list[str]:
        """The local folders that `image_root` allows."""
        if self.image_root is None or files.is_url(self.image_root):
            return []
        return _real_folders(self.image_root)

    @cached_property
    def _allowed_folders(self) -> list[str]:
        """All the local folders that are allowed. A remote data file gets only those of `image_root`."""
        if files.is_url(self.data_folder):
            return self._root_folders
        folders = [*self._root_folders, *_real_folders(self.data_folder), *_real_folders(self.working_folder)]
        if self.data_file:
            folders += _real_folders(os.path.dirname(os.path.realpath(self.data_file)))
        return folders

    def _refusal(self, reference: str) -> Reject:
        """The refusal does not tell where a link leads or whether the file exists, since rejects may be shared."""
        if files.is_url(self.data_folder):
            fault = "lies outside its image folder, and a remote source may name no other file"
        else:
            fault = "lies outside the data file's folder, `image_root` and the working folder, once links are resolved"
        remedy = "If you trust it, give --image-root (`image_root:` in a recipe) the folder in which it really lies."
        return Reject("image_not_allowed", f"{image_label(reference)} {fault}. {remedy}")


def _path_of(reference: str) -> str:
    """Return the normalised path that a path or a `file:` URL stands for."""
    path = reference
    scheme = _FILE_URL.match(reference)
    if scheme:
        path = unquote(reference[scheme.end() :])
    if _NOT_A_PATH.search(path.encode(errors="replace")) or _LONE_SURROGATE.search(path):
        raise Reject("missing_image", f"{image_label(reference)!a} is no path, URL or data URI. Give one of those.")
    return posixpath.normpath(os.path.expanduser(path.replace("\\", "/")))


def _leaves_its_folder(path: str) -> bool:
    """The path is unquoted first, since a server may decode `%2e%2e` to `..` before it looks for the file."""
    return path.startswith("/") or ".." in re.split(r"[/\\]", unquote(path))


def _resolve(folder: str, path: str, reference: str) -> str:
    """Return where the path leads from the folder, with all links resolved.

    At a loop of links `realpath` gives up, and leaves the later links unresolved. They may lead anywhere, so such a
    path is refused.
    """
    location = os.path.realpath(os.path.normpath(os.path.join(folder, path)))
    if _has_link(location):
        raise Reject("missing_image", f"{image_label(reference)} leads through a loop of links. Mend the link.")
    return location


def _has_link(path: str) -> bool:
    while path != os.path.dirname(path):
        if os.path.islink(path):
            return True
        path = os.path.dirname(path)
    return False


def _real_folders(folder: str) -> list[str]:
    """Return the folders in which this folder's files really lie.

    In the Hub's cache, a snapshot's files are links to the repository's blobs, or to those that all repositories share.
    """
    real = os.path.realpath(folder)
    snapshot = _HUB_SNAPSHOT.fullmatch(real)
    if snapshot is None:
        return [real]
    return [real, f"{snapshot['repository']}/blobs", f"{snapshot['cache']}/blobs"]


def _lies_in(path: str, folders: Sequence[str]) -> bool:
    return any(f"{path}/".startswith(os.path.join(folder, "")) for folder in folders)


def image_label(reference: str | bytes) -> str:
    """Return what a refusal calls the image."""
    if isinstance(reference, bytes) or reference.startswith("data:"):
        return "its embedded image"
    return f"the image {files.redact(reference):.200}"


def check_host(url: str, hosts: Sequence[str]) -> None:
    """Raise Reject unless the URL is on the web or in a bucket, and on one of these hosts."""
    from urllib3.util import parse_url  # the parser of the library that connects, so that the two agree

    try:
        parts = parse_url(url)
    except ValueError:
        raise Reject("missing_image", f"{image_label(url)} has no valid URL. Mend it.") from None
    if str(parts.scheme).lower() not in _ALLOWED_SCHEMES:
        raise Reject(
            "image_not_allowed", f"{image_label(url)} is neither on the web nor in a bucket. Give its path or bytes."
        )
    host = f"{parts.host}:{parts.port}" if parts.port else str(parts.host)
    if host.lower() not in [listed.lower() for listed in hosts]:
        raise Reject(
            "image_not_allowed",
            f"{image_label(url)} is on a host that is not listed. "
            f"To fetch it, give `images: {{fetch: [{host:.100}]}}`.",
        )
