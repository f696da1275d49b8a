"""JSON text to values, with numbers as they are written. A slower parser takes what people write and JSON forbids."""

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
from raysft.errors import Reject, Skip
from raysft.recipe.reading import Limits


class WrittenFloat(float):
    """A number that Python would write otherwise than the file does, such as 3.10. `text` is the file's spelling."""

    text: str


@lru_cache(maxsize=4096)  # scores and labels repeat, and this is called for each
def _float(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    written = WrittenFloat(number)
    written.text = text
    return written


def typed_decoder(kind: Any) -> Callable[[bytes | memoryview | str], Any]:
    """What decodes strict JSON of this type. It raises msgspec's errors for any other."""
    return msgspec.json.Decoder(kind, float_hook=_float).decode


_decode = typed_decoder(Any)
to_json = msgspec.json.Encoder(enc_hook=lambda value: float(value) if isinstance(value, float) else str(value)).encode
"""A row or a part of a record as JSON bytes. Unlike orjson, it takes integers of any size, and a WrittenFloat."""
_LENIENT = JSONDecoder(parse_float=_float, parse_constant=lambda name: None, strict=False)
# The scanner in Python, since the one in C would overflow the stack on a deep tree.
_LENIENT.scan_once = py_make_scanner(_LENIENT)  # type: ignore[attr-defined, arg-type]
_STRING_OR_CLOSING_COMMA = re.compile(r"""("[^"\\]*(?:\\.[^"\\]*)*"|[\[{,]\s*,)|,(?=\s*[]}])""", re.DOTALL)
_PAIR_OR_BACKSLASH = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..", re.IGNORECASE)
_HALF_A_PAIR = re.compile(rb"\\ud[89a-f]", re.IGNORECASE)
_WORTH_A_RETRY = re.compile(rb"NaN|Infinity|\t|,\s*[]}]")


def from_json(data: bytes | memoryview | str) -> Any:
    """The value of JSON text. Raises orjson's JSONDecodeError, which gives the cause and the place."""
    try:
        return _decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return orjson.loads(data)


def not_utf8(error: UnicodeDecodeError) -> Reject:
    return Reject(
        "invalid_encoding",
        f"byte 0x{error.object[error.start]:02x} is not UTF-8. "
        "Save the file as UTF-8, or name its encoding in a --recipe, as in `encoding: cp1252`.",
    )


def too_large(limits: Limits) -> Reject:
    return Reject(
        "too_large", f"the record has more than {limits.record_bytes:,} bytes. `limits.record_bytes` allows more."
    )


def comment() -> Skip:
    return Skip("comment", "the line is a comment or a code fence.")


def decode_leniently(data: bytes, error: orjson.JSONDecodeError, max_depth: int) -> Any:
    """The value of a record that is not strict JSON, or the Reject that says why it has none.

    It takes a byte-order mark, closing commas, NaN as null, raw tabs, and any nesting up to a tree of `max_depth`.
    """
    try:
        data.decode()
    except UnicodeDecodeError as undecodable:
        return not_utf8(undecodable)
    trimmed = data.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\0\x1a").removesuffix(b",")
    if trimmed.startswith((b"//", b"```")):
        return comment()
    try:
        return from_json(trimmed)
    except orjson.JSONDecodeError as again:
        error = again if data.startswith(codecs.BOM_UTF8) else error
    if "surrogate" in error.msg or _HALF_A_PAIR.search(_PAIR_OR_BACKSLASH.sub(b"", trimmed)):
        return Reject("invalid_encoding", "the text has half of a surrogate pair, as a cut emoji leaves. Remove it.")
    if "depth" in error.msg or "recursion" in error.msg or _WORTH_A_RETRY.search(trimmed):
        try:
            return _parse(trimmed.decode(), max_depth)
        except Reject as refusal:
            return refusal
        except ValueError:
            pass
    near = unless_secret(repr(error.doc[max(0, error.pos - 30) : error.pos + 30].strip()), error.doc)
    return Reject("invalid_json", f"{error.msg} at character {error.pos + 1}, near {near}. Mend or remove the record.")


def _parse(text: str, max_depth: int) -> Any:
    """A turn of a nested tree is two levels deep, and a level takes two calls."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 4 * max_depth)
    try:
        return _LENIENT.decode(_STRING_OR_CLOSING_COMMA.sub(r"\1", text))
    except RecursionError:
        raise Reject("too_deep", f"it nests more than {max_depth:,} turns deep. `limits.depth` allows more.") from None
    finally:
        sys.setrecursionlimit(limit)
