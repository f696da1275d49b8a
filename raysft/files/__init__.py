"""This package reads and writes files, local or remote. A location is a string: an absolute path or a URL.

A missing file raises FileNotFoundError. Any other failure is a StorageError, which is not an OSError, so code that
takes an OSError for damaged data cannot mistake an unreachable server for it.
"""

from raysft.files.failures import StorageError, attempt
from raysft.files.locations import cache_folder, is_url, join, locate, redact
from raysft.files.reads import FileInfo, file_checksum, info, list_files, open_read, read_bytes
from raysft.files.systems import resolve_location
from raysft.files.writes import delete, is_partial, move, open_stream, open_write, write_bytes, write_files

__all__ = [
    "FileInfo",
    "StorageError",
    "attempt",
    "cache_folder",
    "delete",
    "file_checksum",
    "info",
    "is_partial",
    "is_url",
    "join",
    "list_files",
    "locate",
    "move",
    "open_read",
    "open_stream",
    "open_write",
    "read_bytes",
    "redact",
    "resolve_location",
    "write_bytes",
    "write_files",
]
