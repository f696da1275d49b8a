"""Find the spans in a row of an OpenTelemetry export, and decode their attributes.

An attribute cannot hold a list of objects. So a convention either writes such a list as JSON, or spreads it over
numbered attributes such as `name.0.role`. `spans.py` says what the attributes mean.
"""

from typing import Any

from raysft.formats.sessions.events import objects_under
from raysft.formats.values import Row

TOP_LEVEL_KEYS = ("resourceSpans", "resource_spans", "batches")
_NESTING_KEYS = (*TOP_LEVEL_KEYS, "scopeSpans", "scope_spans", "instrumentationLibrarySpans", "spans")
_ENVELOPE_KEYS = frozenset(["resource", "scope", "schemaUrl"])
_WRAPPER_KEYS = frozenset(["message", "message_content", "tool_call", "tool", "json_schema"])
"""OpenInference wraps each element of a list in an object with one of these keys."""


def spans_in(row: Row) -> list[Row]:
    for key in _NESTING_KEYS:
        if key in row:
            return [span for nested in objects_under(row, key) for span in spans_in(nested)]
    if row.keys() <= _ENVELOPE_KEYS:
        return []
    return [row]


def attributes_of(span: Row) -> Row:
    """Return the attributes by name, from an object, from OTLP's list of typed values, or from Jaeger's tags."""
    key = "tags" if "tags" in span else "attributes"
    if isinstance(span.get(key), dict):
        return dict(span[key])
    return {str(pair.get("key")): _plain_value(pair.get("value")) for pair in objects_under(span, key)}


def _plain_value(typed_value: Any) -> Any:
    """Return what one of OTLP's typed values holds, such as the text in `{"stringValue": text}`."""
    if not isinstance(typed_value, dict) or not typed_value:
        return typed_value
    kind, value = next(iter(typed_value.items()))
    if kind in ("arrayValue", "array_value"):
        return list(map(_plain_value, objects_under(value, "values")))
    if kind in ("kvlistValue", "kvlist_value"):
        return attributes_of({"attributes": value.get("values")})
    if kind in ("intValue", "int_value"):
        return int(value)
    return value


def find_attribute(attributes: Row, name: str) -> Any:
    """Return an attribute, or the list that is spread over `name.0.role` and the like. Return None for neither."""
    if name in attributes:
        return attributes[name]
    nested: Row = {}
    for key, path in _numbered_paths(attributes, name).items():
        parent = nested
        for step in path[:-1]:
            parent = parent.setdefault(step, {})
        parent[path[-1]] = attributes[key]
    return _with_lists(nested) or None


def first_missing_number(attributes: Row, name: str) -> int | None:
    """Return the first index that the list spread over `name.0`, `name.1` and so on lacks, if it lacks any."""
    numbers = {path[0] for path in _numbered_paths(attributes, name).values()}
    return next((number for number in range(len(numbers)) if str(number) not in numbers), None)


def _numbered_paths(attributes: Row, name: str) -> dict[str, list[str]]:
    """Return for each key such as `name.0.role` its steps after the name, such as `["0", "role"]`."""
    prefix = f"{name}."
    paths = {key: key.removeprefix(prefix).split(".") for key in attributes if key.startswith(prefix)}
    return {key: path for key, path in paths.items() if path[0].isdecimal()}


def _with_lists(nested: Any) -> Any:
    """Return a value with lists in place of numbered keys, and without OpenInference's wrappers."""
    if not isinstance(nested, dict):
        return nested
    if all(key.isdigit() for key in nested):
        return [_with_lists(nested[key]) for key in sorted(nested, key=int)]
    if len(nested) == 1 and nested.keys() <= _WRAPPER_KEYS:
        [wrapped] = nested.values()
        return _with_lists(wrapped)
    fields = {}
    for key, value in nested.items():
        usual_key = "content" if key == "contents" else key
        fields[usual_key] = _with_lists(value)
    return fields
