"""This module encodes rows from Python as JSON. They may hold arrays, images and other objects that JSON lacks."""

from typing import Any

import numpy as np
import orjson

from raysft.errors import Reject
from raysft.images.places import as_json
from raysft.reading.encode import as_written


def encode_row(row: Any) -> tuple[bytes, Any]:
    """Return a row's JSON, and the row as plain values. If it is refused, return the Reject's detail and the Reject."""
    if isinstance(row, Reject):
        return row.detail.encode(), row
    try:
        return orjson.dumps(row), row
    except orjson.JSONEncodeError:  # it holds arrays, other Python objects, or numbers that orjson does not take
        row = _as_plain_values(row)
    try:
        return as_written(row), row
    except (TypeError, ValueError) as error:
        return encode_row(Reject("invalid_row", f"a value is not JSON: {error}."))


def _as_plain_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_plain_values(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_plain_values, value))
    if isinstance(value, np.ndarray | np.generic):
        return _as_plain_values(value.tolist())
    if isinstance(value, str | int | float | None):
        return value
    return as_json(value)
