"""The xLAM format has a `query`, the `tools`, and `answers`, which are the calls to make.

xLAM lists a tool's parameters by name, with Python's types. Chat templates expect JSON Schema, so they are rewritten.
"""

import re
from typing import Any

from raysft.errors import Skip
from raysft.formats.chat.calls.tools import calls_of
from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.prompts import take_prompt
from raysft.formats.chat.tree import join_chains
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, first_key
from raysft.types import Chat, Message

_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "set": "array",
}
_PYTHON_TYPE = re.compile(r"(?P<name>\w+)(?:\[(?P<inner>.{0,200})\])?(?:\s*,.*)?")


def is_xlam(row: Row) -> bool:
    return "query" in row and "answers" in row and "tools" in row


def parse_xlam(row: Row, context: Context) -> Chat:
    prompt = take_prompt(row, context)
    calls = calls_of("answers", row.pop(first_key(row, "answers")), context)
    if not calls:
        raise Skip("no_reply", "its `answers` holds no call.")
    row["tools"] = [_with_json_schema(tool) for tool in as_items("tools", row.get("tools"))]
    answer = Message("assistant", "", -1, tool_calls=calls)
    return chat_of(join_chains(prompt, [answer]), row, context)


def _with_json_schema(tool: Any) -> Any:
    if not isinstance(tool, dict) or not _lists_parameters_by_name(tool.get("parameters")):
        return tool
    properties = {}
    required = []
    for name, parameter in tool["parameters"].items():
        python_type = str(parameter.get("type", "")) if isinstance(parameter, dict) else ""
        if not python_type:
            properties[name] = parameter
            continue
        properties[name] = parameter | (_schema_of(python_type) or {})
        if isinstance(parameter.get("required"), bool):
            is_required = properties[name].pop("required")
        else:
            is_required = "optional" not in python_type.lower() and "default" not in parameter
        if is_required:
            required.append(name)
    return tool | {"parameters": {"type": "object", "properties": properties, "required": required}}


def _lists_parameters_by_name(parameters: Any) -> bool:
    """Return whether a tool's `parameters` are in xLAM's form, and not JSON Schema already."""
    if not isinstance(parameters, dict):
        return False
    if parameters and not any(isinstance(parameter, dict) for parameter in parameters.values()):
        return False
    if parameters.get("type") in ("object", "dict"):
        return False
    properties = parameters.get("properties")
    if isinstance(properties, dict):  # a parameter may itself be named `properties`, and then has a type
        return isinstance(properties.get("type"), str)
    return True


def _schema_of(python_type: str) -> Row | None:
    """Return the JSON Schema of a type such as `List[int], optional`, or None if it has no plain equal."""
    match = _PYTHON_TYPE.fullmatch(python_type.strip())
    if not match:
        return None
    name = match["name"].lower()
    inner_type = (match["inner"] or "").strip()
    if name == "optional":
        return _schema_of(inner_type)
    if name not in _JSON_TYPES:
        return None
    schema: Row = {"type": _JSON_TYPES[name]}
    if not inner_type:
        return schema
    if name in ("list", "set"):
        item_schema = _schema_of(inner_type)
        if item_schema:
            return schema | {"items": item_schema}
    return schema | {"title": f"{match['name']}[{inner_type}]"}
