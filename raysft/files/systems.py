"""The file system behind a location: pyarrow's own where it has one, else fsspec's."""

import os
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.fs as pafs
import xxhash

from raysft.errors import UsageError
from raysft.files.locations import Url, is_url, locate, redact, scrub, split_url

_NATIVE = {"s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs"}
# Here an object appears only when its upload is complete, and a rename would be a copy.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci", "r2", "hf"}
_VERSION_KEYS = ("mtime", "LastModified", "updated", "ETag", "etag", "blob_id", "Last-Modified", "created")


def is_object_store(location: str) -> bool:
    return is_url(location) and split_url(location).scheme.removeprefix("fsspec+") in _OBJECT_STORES


def is_local(location: str) -> bool:
    return not is_url(location) or location.startswith("file://")


def resolve(location: str, retrying: bool = False) -> tuple[pafs.FileSystem, str]:
    """A file system, kept for the next call, and the location's path in it.

    This package retries by itself, so that it can say so. `retrying` is for a file system that is handed to other code.
    """
    if is_local(location):
        return pafs.LocalFileSystem(), locate(location)
    url = split_url(location)
    try:
        if url.scheme not in _NATIVE:
            from fsspec.core import url_to_fs

            system, path = url_to_fs(location.removeprefix("fsspec+"))
            return pafs.PyFileSystem(_Fsspec(system)), path
        settings = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
        system, root = _native(url._replace(path=""), settings, retrying)
    except (ImportError, ValueError, pa.ArrowNotImplementedError) as error:
        raise UsageError(
            f"cannot use {redact(location)}: {scrub(str(error), location).rstrip('.')}. "
            f"Check the URL, and that the fsspec package for {url.scheme}:// is installed."
        ) from None
    return system, f"{root.rstrip('/')}/{url.path}".rstrip("/")


@lru_cache(maxsize=32)
def _native(url: Url, settings: tuple[tuple[str, str], ...], retrying: bool) -> tuple[pafs.FileSystem, str]:
    """`settings` is only part of the cache's key: a client reads its environment once."""
    login = ":".join(quote(unquote(part), safe="") for part in url.login[:-1].split(":", 1)) + url.login[-1:]
    query = [url.query] if url.query else []
    if url.scheme == "s3":
        # With a region pyarrow skips a look-up at Amazon, and with a delayed open a small file is one request.
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        custom = "endpoint_override=" in url.query or any(name.startswith("AWS_ENDPOINT_URL") for name, _ in settings)
        if custom and "region=" not in url.query:
            query.append(f"region={region or 'us-east-1'}")
    system, root = pafs.FileSystem.from_uri(f"{url.scheme}://{login}{url.host}/?{'&'.join(query)}".rstrip("?"))
    if url.scheme == "s3":
        options = system.__reduce__()[1][0] | {"allow_delayed_open": True, "connect_timeout": 5, "request_timeout": 20}
        retries = pafs.AwsStandardS3RetryStrategy(max_attempts=20 if retrying else 1)
        system = pafs.S3FileSystem(**options, retry_strategy=retries)
    return system, root


class _Fsspec(pafs.FSSpecHandler):
    """Unlike pyarrow's handler, it tells a changed file from the old one, and a server that is away from no file."""

    def get_file_info(self, paths: list[str]) -> list[pafs.FileInfo]:
        return [self._one(path) for path in paths]

    def _one(self, path: str) -> pafs.FileInfo:
        try:
            return _described(path, self.fs.info(path))
        except FileNotFoundError as error:
            _raise_hidden(error)
            return pafs.FileInfo(path, pafs.FileType.NotFound)

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        if self._one(selector.base_dir).type != pafs.FileType.Directory:
            return []
        found = self.fs.find(selector.base_dir, maxdepth=None if selector.recursive else 1, detail=True)
        return [_described(path, details) for path, details in found.items()]

    def open_input_file(self, path: str) -> pa.NativeFile:
        try:
            return pa.PythonFile(self.fs.open(path, "rb", cache_type="none"), mode="r")
        except FileNotFoundError as error:
            _raise_hidden(error)
            raise


def _raise_hidden(error: FileNotFoundError) -> None:
    """fsspec's HTTP client says "not found" for a refused connection, a 403 and a 503 too."""
    cause = error.__cause__
    if cause and type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", None) not in (404, 410):
        raise cause from None


def _described(path: str, details: dict[str, Any]) -> pafs.FileInfo:
    if details["type"] == "directory":
        return pafs.FileInfo(path, pafs.FileType.Directory)
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), 0)
    stamp = (
        int(version * 1e9) if isinstance(version, int | float) else xxhash.xxh3_64_intdigest(f"{version}".encode()) >> 2
    )
    return pafs.FileInfo(path, pafs.FileType.File, size=details.get("size"), mtime_ns=stamp)
