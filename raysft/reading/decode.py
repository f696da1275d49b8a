"""This module decodes JSON, and remembers how each number was written.

`from_json` is the fast path, for strict JSON. `decode_leniently` is a slower parser for what people write and JSON
forbids, such as trailing commas.
"""

import codecs
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from json import JSONDecoder
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

import msgspec
import orjson

from raysft.accounting.secrets import unless_secret
from raysft.errors import Reject
from raysft.reading.refusals import comment_line, not_utf8


class WrittenFloat(float):
    """This is a number that Python would spell differently from the file, such as 3.10. `text` is as in the file."""

    text: str


@lru_cache(maxsize=4096)  # scores and labels repeat, and this is called for each
def _parse_float(text: str) -> float:
    number = float(text)
    if repr(number) == text:
        return number
    written = WrittenFloat(number)
    written.text = text
    return written


def typed_decoder(kind: Any) -> Callable[[bytes | memoryview | str], Any]:
    """Return a function that decodes strict JSON of this type, and raises msgspec's errors for anything else."""
    return msgspec.json.Decoder(kind, float_hook=_parse_float).decode


def _as_float_or_text(value: Any) -> float | str:
    return float(value) if isinstance(value, float) else str(value)


to_json = msgspec.json.Encoder(enc_hook=_as_float_or_text).encode
"""Encode a row, or a part of a record, as JSON. Unlike orjson, this takes integers of any size and a WrittenFloat."""

_decode_strictly = typed_decoder(Any)
_LENIENT = JSONDecoder(parse_float=_parse_float, parse_constant=lambda name: None, strict=False)
# Use the scanner in Python, since the one in C would overflow the stack on a deep tree.
_LENIENT.scan_once = py_make_scanner(_LENIENT)  # type: ignore[attr-defined, arg-type]
_STRING_OR_TRAILING_COMMA = re.compile(r"""("[^"\\]*(?:\\.[^"\\]*)*"|[\[{,]\s*,)|,(?=\s*[]}])""", re.DOTALL)
_PAIR_OR_BACKSLASH = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..", re.IGNORECASE)
_HALF_A_PAIR = re.compile(rb"\\ud[89a-f]", re.IGNORECASE)
_WORTH_A_RETRY = re.compile(rb"NaN|Infinity|\t|,\s*[]}]")


def from_json(data: bytes | memoryview | str) -> Any:
    """Decode strict JSON. If it is invalid, raise orjson's JSONDecodeError, which gives the cause and the place."""
    try:
        return _decode_strictly(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return orjson.loads(data)


def decode_leniently(data: bytes, error: orjson.JSONDecodeError, max_depth: int) -> Any:
    """Return the value of a row on which `from_json` raised `error`, or a Reject that says why it has none.

    It accepts a byte-order mark, trailing commas, NaN as null, raw tabs, and any nesting up to a tree of `max_depth`.
    """
    try:
        data.decode()
    except UnicodeDecodeError as undecodable:
        return not_utf8(undecodable)
    trimmed = data.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\0\x1a").removesuffix(b",")
    if trimmed.startswith((b"//", b"```")):
        return comment_line()
    try:
        return from_json(trimmed)
    except orjson.JSONDecodeError as trimmed_error:
        if data.startswith(codecs.BOM_UTF8):  # the first error was only about the mark
            error = trimmed_error
    if "surrogate" in error.msg or _HALF_A_PAIR.search(_PAIR_OR_BACKSLASH.sub(b"", trimmed)):
        return Reject("invalid_encoding", "the text has half of a surrogate pair, as a cut emoji leaves. Remove it.")
    if "depth" in error.msg or "recursion" in error.msg or _WORTH_A_RETRY.search(trimmed):
        try:
            return _parse_slowly(trimmed.decode(), max_depth)
        except Reject as refusal:
            return refusal
        except ValueError:
            pass
    near = unless_secret(repr(error.doc[max(0, error.pos - 30) : error.pos + 30].strip()), error.doc)
    return Reject("invalid_json", f"{error.msg} at character {error.pos + 1}, near {near}. Mend or remove the record.")


def _parse_slowly(text: str, max_depth: int) -> Any:
    limit = sys.getrecursionlimit()
    # A turn of a nested tree is two levels deep, and a level takes two calls.
    sys.setrecursionlimit(limit + 4 * max_depth)
    try:
        return _LENIENT.decode(_STRING_OR_TRAILING_COMMA.sub(r"\1", text))
    except RecursionError:
        raise Reject("too_deep", f"it nests more than {max_depth:,} turns deep. `limits.depth` allows more.") from None
    finally:
        sys.setrecursionlimit(limit)
