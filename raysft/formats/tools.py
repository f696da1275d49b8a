"""Tool schemas and tool calls, in the one shape that chat templates expect."""

from typing import Any

from raysft.errors import Reject
from raysft.formats.values import Row, structure


def tools_of(row: Row) -> list[dict[str, Any]] | None:
    key = next((key for key in ("tools", "available_tools", "functions") if row.get(key)), None)
    return ([_tool(key, tool) for tool in _listed(key, row[key])] or None) if key else None


def calls_of(key: str, value: Any) -> list[dict[str, Any]]:
    """One call or several: OpenAI's, or a bare name with arguments."""
    return [_call(key, call) for call in _listed(key, value)]


def _listed(key: str, value: Any) -> list[Any]:
    value = structure(key, value)
    return [] if value is None else [structure(key, one) for one in (value if isinstance(value, list) else [value])]


def _function(key: str, given: Any, reason: str) -> dict[str, Any]:
    function = structure(key, given.get("function") or given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise Reject(reason, f"each entry of `{key}` needs a function with a `name`.")
    return function


def _tool(key: str, tool: Any) -> dict[str, Any]:
    function = _function(key, tool, "invalid_tool")
    if function is tool:
        names = {"input_schema": "parameters"}
        function = {names.get(name, name): value for name, value in tool.items() if name != "type"}
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": structure("parameters", function["parameters"]) or {}}
    return {"type": "function", "function": function}


def _call(key: str, call: Any) -> dict[str, Any]:
    function = _function(key, call, "invalid_tool_call")
    given = next((function[name] for name in ("arguments", "parameters", "input", "args") if name in function), None)
    try:
        arguments = structure("arguments", structure("arguments", given))
    except Reject as refusal:
        raise Reject("invalid_tool_call", f"in the call of {function['name']:.60}, {refusal.detail}") from None
    if not isinstance(arguments, dict | None):
        raise Reject("invalid_tool_call", f"the arguments of {function['name']:.60} should be a JSON object.")
    named = {} if call.get("id") in (None, "") else {"id": str(call["id"])}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
