"""This module finds the file system behind a location: pyarrow's own where it has one, and otherwise fsspec's."""

import os
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.fs as pafs
import xxhash

from raysft.errors import UsageError
from raysft.files.locations import Url, is_url, locate, redact, scrub, split_url

_PYARROW_SCHEMES = {"s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs"}
# Here an object appears only when its upload is complete, and a rename would be a copy.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci", "r2", "hf"}
_CLOUD_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_")
_VERSION_KEYS = ("mtime", "LastModified", "updated", "ETag", "etag", "blob_id", "Last-Modified", "created")


def is_object_store(location: str) -> bool:
    return is_url(location) and split_url(location).scheme.removeprefix("fsspec+") in _OBJECT_STORES


def is_local(location: str) -> bool:
    return not is_url(location) or location.startswith("file://")


def resolve_location(location: str, retrying: bool = False) -> tuple[pafs.FileSystem, str]:
    """Return the file system of a location, and the location's path in it. The file system is cached.

    This package does its own retries, so that it can tell the user. Set `retrying` for a file system that is handed to
    other code, and so must retry by itself.
    """
    if is_local(location):
        return pafs.LocalFileSystem(), locate(location)
    url = split_url(location)
    try:
        if url.scheme not in _PYARROW_SCHEMES:
            from fsspec.core import url_to_fs

            system, path = url_to_fs(location.removeprefix("fsspec+"))
            return pafs.PyFileSystem(_FsspecHandler(system)), path
        settings = tuple((name, value) for name, value in os.environ.items() if name.startswith(_CLOUD_PREFIXES))
        system, root = _pyarrow_system(url._replace(path=""), settings, retrying)
    except (ImportError, ValueError, pa.ArrowNotImplementedError) as error:
        raise UsageError(
            f"cannot use {redact(location)}: {scrub(str(error), location).rstrip('.')}. "
            f"Check the URL, and that the fsspec package for {url.scheme}:// is installed."
        ) from None
    return system, f"{root.rstrip('/')}/{url.path}".rstrip("/")


@lru_cache(maxsize=32)
def _pyarrow_system(url: Url, settings: tuple[tuple[str, str], ...], retrying: bool) -> tuple[pafs.FileSystem, str]:
    """Return pyarrow's file system for a server or a bucket, and the path of its root.

    `settings` is part of the cache's key because a client reads its environment only once.
    """
    parameters = [url.query] if url.query else []
    if url.scheme == "s3" and _has_custom_endpoint(url, settings) and "region=" not in url.query:
        # With a region, pyarrow skips a look-up at Amazon.
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        parameters.append(f"region={region}")
    uri = f"{url.scheme}://{_escape_login(url.login)}{url.host}/?{'&'.join(parameters)}".rstrip("?")
    system, root = pafs.FileSystem.from_uri(uri)
    if url.scheme == "s3":
        options = system.__reduce__()[1][0]  # the arguments that pyarrow made of the URI
        # With a delayed open, a small file takes one request.
        options = options | {"allow_delayed_open": True, "connect_timeout": 5, "request_timeout": 20}
        retries = pafs.AwsStandardS3RetryStrategy(max_attempts=20 if retrying else 1)
        system = pafs.S3FileSystem(**options, retry_strategy=retries)
    return system, root


def _has_custom_endpoint(url: Url, settings: tuple[tuple[str, str], ...]) -> bool:
    return "endpoint_override=" in url.query or any(name.startswith("AWS_ENDPOINT_URL") for name, _ in settings)


def _escape_login(login: str) -> str:
    """Percent-encode `user:password@`, which may have been typed with or without escapes."""
    if not login:
        return ""
    parts = login.removesuffix("@").split(":", 1)
    return ":".join(quote(unquote(part), safe="") for part in parts) + "@"


class _FsspecHandler(pafs.FSSpecHandler):
    """Unlike pyarrow's handler, this one notices that a file has changed, and tells an outage from a missing file."""

    def get_file_info(self, paths: list[str]) -> list[pafs.FileInfo]:
        return [self._look_up(path) for path in paths]

    def _look_up(self, path: str) -> pafs.FileInfo:
        try:
            return _describe(path, self.fs.info(path))
        except FileNotFoundError as error:
            _raise_hidden_failure(error)
            return pafs.FileInfo(path, pafs.FileType.NotFound)

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        if self._look_up(selector.base_dir).type != pafs.FileType.Directory:
            return []
        listing = self.fs.find(selector.base_dir, maxdepth=None if selector.recursive else 1, detail=True)
        return [_describe(path, details) for path, details in listing.items()]

    def open_input_file(self, path: str) -> pa.NativeFile:
        try:
            return pa.PythonFile(self.fs.open(path, "rb", cache_type="none"), mode="r")
        except FileNotFoundError as error:
            _raise_hidden_failure(error)
            raise


def _raise_hidden_failure(error: FileNotFoundError) -> None:
    """Raise the real cause, since fsspec's HTTP client also says "not found" for a refused connection, 403 or 503."""
    cause = error.__cause__
    if cause and type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", None) not in (404, 410):
        raise cause from None


def _describe(path: str, details: dict[str, Any]) -> pafs.FileInfo:
    if details["type"] == "directory":
        return pafs.FileInfo(path, pafs.FileType.Directory)
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), 0)
    if isinstance(version, int | float):
        modified_ns = int(version * 1e9)
    else:
        modified_ns = xxhash.xxh3_64_intdigest(f"{version}".encode()) >> 2  # it must fit a signed 64-bit time
    return pafs.FileInfo(path, pafs.FileType.File, size=details.get("size"), mtime_ns=modified_ns)
