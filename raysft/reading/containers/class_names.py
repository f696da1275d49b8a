"""This module gives class labels their names back. `datasets` stores a ClassLabel as a number, beside a list of names.

A namer is a function that replaces those numbers in a value.
"""

from collections.abc import Callable
from typing import Any

import orjson
import pyarrow as pa

_Namer = Callable[[Any], Any]


def class_namer(schema: pa.Schema) -> _Namer | None:
    """Return the namer for the rows of this schema, or None if it has no class labels."""
    metadata = (schema.metadata or {}).get(b"huggingface", b"")
    if b"ClassLabel" not in metadata:
        return None
    return _feature_namer(orjson.loads(metadata).get("info", {}).get("features"))


def _feature_namer(feature: Any) -> _Namer | None:
    if isinstance(feature, list):
        return _list_namer(feature[0])
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel":
        names = dict(enumerate(feature["names"])) | {-1: None}
        return lambda number: names.get(number, number)
    if isinstance(feature.get("_type"), str):
        return _list_namer(feature.get("feature"))
    return _object_namer(feature)


def _list_namer(element_feature: Any) -> _Namer | None:
    namer = _feature_namer(element_feature)
    if namer is None:
        return None
    return lambda value: list(map(namer, value)) if isinstance(value, list) else namer(value)


def _object_namer(features: dict[str, Any]) -> _Namer | None:
    namers = {}
    for key, feature in features.items():
        namer = _feature_namer(feature)
        if namer:
            namers[key] = namer
    if not namers:
        return None

    def name_classes(row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        return row | {key: namers[key](row[key]) for key in row.keys() & namers}

    return name_classes
