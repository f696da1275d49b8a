"""This removes the nulls that Arrow adds to tools and calls.

Arrow gives every object in a column the keys of all the others, and JSON that is saved from it keeps them. A chat
template would write those nulls into the prompt.
"""

from typing import Any

import orjson

from raysft.types import Chat

_MAY_BE_NULL = ("default", "const")
"""A schema may well give these as null, so they go only where other nulls show that Arrow has been at it."""


def drop_added_nulls(chat: Chat) -> None:
    """Remove the nulls of the chat's schemas, and each null argument that its tool does not have."""
    if may_have_null(chat.tools) and _without_nulls(chat.tools, kept_keys=_MAY_BE_NULL) != chat.tools:
        chat.tools = _without_nulls(chat.tools, kept_keys=())
    for message in chat.messages:
        for call in message.tool_calls or ():
            if may_have_null(call["function"]["arguments"]):
                _drop_null_arguments(call["function"], chat.tools or [])


def may_have_null(value: Any) -> bool:
    """Test quickly for a null under a key. Nearly no value has one, and this is far quicker than walking it."""
    try:
        return b":null" in orjson.dumps(value)
    except orjson.JSONEncodeError:
        return True


def _drop_null_arguments(function: dict[str, Any], tools: list[dict[str, Any]]) -> None:
    for tool in tools:
        schema = tool["function"]
        if schema["name"] == function["name"]:
            parameters = schema.get("parameters") or {"properties": {}}
            function["arguments"] = _without_unlisted_nulls(function["arguments"], parameters)
            return


def _without_nulls(value: Any, kept_keys: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_without_nulls(element, kept_keys) for element in value]
    if not isinstance(value, dict):
        return value
    cleaned = {}
    for key, inner in value.items():
        if key in kept_keys:
            cleaned[key] = inner
        elif inner is not None:
            cleaned[key] = _without_nulls(inner, kept_keys)
    return cleaned


def _without_unlisted_nulls(value: Any, schema: Any) -> Any:
    """Return a value without the null keys that its schema does not list. A schema with no list allows any key."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_without_unlisted_nulls(element, schema.get("items")) for element in value]
    properties = schema.get("properties")
    if not isinstance(value, dict) or not isinstance(properties, dict):
        return value
    return {
        key: _without_unlisted_nulls(inner, properties.get(key))
        for key, inner in value.items()
        if inner is not None or key in properties
    }
