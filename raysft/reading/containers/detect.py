"""This module tells which container a file has, from its first bytes and its name."""

import re
from typing import Any, Literal

import orjson

from raysft.errors import RaysftError
from raysft.reading.containers.wrappers import find_wrapper
from raysft.reading.listing import DOCUMENT_SUFFIXES, suffix
from raysft.reading.streams import Content

Container = Literal["lines", "array", "wrapped", "objects", "table", "prose", "parquet", "arrow", "workbook", "tar"]
"""The containers of text are these.

lines: JSONL.
array: one JSON array.
wrapped: a JSON array under a key of an object.
objects: JSON objects that follow each other, and each span several lines.
table: CSV or TSV.
prose: a text or Markdown file, which may still turn out to be a table.
"""

_JSONL_SUFFIXES = ("jsonl", "ndjson", "jsonlines")
_MESSAGE_LIST = re.compile(rb'\[\s*\{\s*"(role|from|content|value)"', re.IGNORECASE)
_JSON_START = re.compile(rb'[\s\[]*\{\s*"')
_COMMENTS = re.compile(rb"(\s*(//|```)[^\n]*\n)*\s*")


def detect_container(name: str, content: Content) -> Container:
    """Return a file's container. Its content decides, and its name only where the content leaves it open."""
    if content.binary:
        return content.binary
    extension = suffix(name)
    text = content.first_bytes[data_start(content) :]
    if extension in DOCUMENT_SUFFIXES:
        # In Markdown, JSON inside a code fence is a part of the document.
        opening = text if extension == "txt" else content.first_bytes
        if not _JSON_START.match(opening):
            return "prose"
    if extension in ("parquet", "pq", "arrow", "feather") and not text.startswith((b"{", b"[")):
        raise RaysftError(f"{name}: the file is empty or damaged: it does not start as a .{extension} file does.")
    if not text:
        return "lines"

    first_line, _, rest = text.partition(b"\n")
    first_value = _parse_line(first_line)
    rest = rest.strip()
    if extension in ("csv", "tsv") and first_value is None:
        return "table"
    if text.startswith(b"["):
        has_chat_on_each_line = _MESSAGE_LIST.match(text) and ((first_value and rest) or extension in _JSONL_SUFFIXES)
        return "lines" if has_chat_on_each_line else "array"
    if text.startswith(b"{"):
        if (first_value is not None and rest) or rest.startswith(b"{"):
            return "lines"
        if extension not in _JSONL_SUFFIXES and _wraps_records(text):
            return "wrapped"
        return "lines" if not rest or _has_object_on_a_line(rest) else "objects"

    if extension == "json" and re.search(rb"^\[\s*(\{|$)", text, re.MULTILINE):
        raise RaysftError(
            f"{name}:1: text stands before the JSON array: {first_line[:60].decode(errors='replace')!r}. Remove it."
        )
    if extension in (*_JSONL_SUFFIXES, "json") or re.search(rb'^\{"', text, re.MULTILINE):
        return "lines"
    return "table"


def data_start(content: Content) -> int:
    """Return the offset at which the data starts, after any comments or code fence."""
    comments = _COMMENTS.match(content.first_bytes)
    return comments.end() if comments else 0


def _wraps_records(text: bytes) -> bool:
    """Return whether the text opens with a wrapper. A list of messages under such a key is one chat instead."""
    wrapper = find_wrapper(text)
    return wrapper is not None and not _MESSAGE_LIST.match(text, wrapper.list_start)


def _has_object_on_a_line(text: bytes) -> bool:
    return any(line.startswith(b"{") and _parse_line(line) is not None for line in text.split(b"\n"))


def _parse_line(line: bytes) -> Any:
    """Return the JSON object or array that fills a line, or None if there is none."""
    try:
        value = orjson.loads(line.rstrip().removesuffix(b","))
    except orjson.JSONDecodeError:
        return None
    return value if isinstance(value, dict | list) else None
