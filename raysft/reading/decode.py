"""JSON text to values, with numbers as they are written. A slower parser takes what people write and JSON forbids."""

import codecs
import re
from json import JSONDecoder
from typing import Any

import msgspec
import orjson

from raysft.errors import Reject, Skip


class WrittenFloat(float):
    """A number that Python would write otherwise than the file does, such as 3.10. `text` is the file's spelling."""

    text: str


def _float(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    written = WrittenFloat(number)
    written.text = text
    return written


_decode = msgspec.json.Decoder(float_hook=_float).decode
to_json = msgspec.json.Encoder(enc_hook=lambda value: float(value) if isinstance(value, float) else str(value)).encode
"""A row or a part of a record as JSON bytes. Unlike orjson, it takes integers of any size, and a WrittenFloat."""
_SCALARS = JSONDecoder(parse_float=_float, parse_constant=lambda name: None, strict=False)
_TOKEN = re.compile(r"\s*(\S)")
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
    if "surrogate" in error.msg:
        return Reject("invalid_encoding", "the text has half of a surrogate pair, as a cut emoji leaves. Remove it.")
    if "depth" in error.msg or "recursion" in error.msg or _WORTH_A_RETRY.search(trimmed):
        try:
            return _parse(trimmed.decode(), max_depth)
        except Reject as refusal:
            return refusal
        except ValueError:
            pass
    near = error.doc[max(0, error.pos - 30) : error.pos + 30].strip()
    return Reject(
        "invalid_json", f"{error.msg} at character {error.pos + 1}, near {near!r}. Mend or remove the record."
    )


def _parse(text: str, max_depth: int) -> Any:
    """Without recursion, since a nested tree is two levels deep for each turn."""
    top: list[Any] = []
    open_values: list[Any] = [top]
    at, after_value = 0, False
    text = text.rstrip()
    while at < len(text):
        mark, at = _token(text, at)
        inner = open_values[-1]
        if inner is not top and mark == ("}" if isinstance(inner, dict) else "]"):
            open_values.pop()
            after_value = True
        elif after_value:
            if mark != "," or inner is top:
                raise ValueError(mark)
            after_value = False
        else:
            key = None
            if isinstance(inner, dict):
                key, at = _scalar(text, at - 1) if mark == '"' else (None, at)
                colon, at = _token(text, at)
                if key is None or colon != ":":
                    raise ValueError(mark)
                mark, at = _token(text, at)
            after_value = mark not in "[{"
            value, at = _scalar(text, at - 1) if after_value else ([] if mark == "[" else {}, at)
            if key is None:
                inner.append(value)
            else:
                inner[key] = value
            if not after_value:
                open_values.append(value)
            if len(open_values) > 2 * max_depth + 16:
                raise Reject("too_deep", f"it nests more than {max_depth:,} turns deep. `limits.depth` allows more.")
    if len(open_values) > 1 or not top:
        raise ValueError("cut off")
    return top[0]


def _token(text: str, at: int) -> tuple[str, int]:
    found = _TOKEN.match(text, at)
    if not found:
        raise ValueError("cut off")
    return found[1], found.end()


def _scalar(text: str, at: int) -> tuple[Any, int]:
    value, end = _SCALARS.raw_decode(text, at)
    if isinstance(value, str):
        value.encode()  # Half a surrogate pair raises here, and not later in the tokenizer.
    return value, end
