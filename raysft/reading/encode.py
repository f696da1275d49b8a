"""This module encodes rows as JSON again, with their numbers as the file wrote them."""

from typing import Any

import msgspec

from raysft.reading.decode import WrittenFloat


def _encodable(value: Any) -> Any:
    if isinstance(value, WrittenFloat):
        return msgspec.Raw(value.text.encode())
    if hasattr(value, "tolist"):  # an array or a scalar of numpy or torch
        return value.tolist()
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


as_written = msgspec.json.Encoder(enc_hook=_encodable).encode
"""Encode a value as JSON. Raise TypeError for a value that JSON cannot hold, and ValueError for a lone surrogate."""
