"""Bring any provider's tool schemas and tool calls into OpenAI's shape, which chat templates expect.

A tool becomes `{"type": "function", "function": schema}`, and a call becomes
`{"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}`. Both have a fast path for data that
has this shape already. The `key` argument is the data's own name for the list, and is used in messages.
"""

from typing import Any, TypeGuard

from raysft.errors import Reject
from raysft.formats.chat.calls.builtin_tools import BUILTIN_CALL_PARTS
from raysft.formats.context import Context
from raysft.formats.nulls import may_have_null
from raysft.formats.values import plain_json, structure, take_first
from raysft.reading.decode import to_json
from raysft.reading.spellings import squeezed

TOOL_KEYS = ("tools", "available_tools", "functions")
ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_PARAMETERS_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_GEMINI_DECLARATIONS_KEYS = ("functionDeclarations", "function_declarations")
_WRAPPER_KEYS = ("function", "toolSpec", "custom")
_PROVIDER_SETTINGS = ("cache_control", "defer_loading", "allowed_callers", "eager_input_streaming")
"""These keys of a tool are meant for its provider, and not for the model."""
_USUAL_CALL_KEYS = frozenset(["id", "type", "function"])
_USUAL_FUNCTION_KEYS = frozenset(["name", "arguments"])


def tools_of(key: str, tools: Any, context: Context) -> list[dict[str, Any]]:
    """Return a list of tools in OpenAI's shape. A provider's built-in tool has no schema, and is noted as unread."""
    if type(tools) is list and all(map(_is_usual_tool, tools)) and not may_have_null(tools):
        return [{"type": "function", "function": tool["function"]} for tool in tools]
    try:
        schemas = _schemas_of_list(key, tools, context)
    except Reject as refusal:
        if refusal.reason not in ("invalid_json", "invalid_tool") or key not in TOOL_KEYS:
            raise
        remedy = f"If `{key}` holds no schemas for the model, give `ignore_keys: [{key}]`."
        raise Reject(refusal.reason, f"{refusal.detail} {remedy}") from None
    return [{"type": "function", "function": schema} for schema in schemas]


def _is_usual_tool(tool: Any) -> bool:
    """Return whether a tool has OpenAI's shape already."""
    if type(tool) is not dict or len(tool) != 2 or tool.get("type") != "function":
        return False
    function = tool.get("function")
    return _has_name(function) and type(function.get("parameters")) is dict


def _schemas_of_list(key: str, tools: Any, context: Context) -> list[dict[str, Any]]:
    schemas = []
    for tool in _as_list(key, tools):
        fields = _without_nulls(tool) if isinstance(tool, dict) else {}
        schemas += _take_schemas(key, fields, tool, context)
        context.ledger.unread("tool", fields)
    return schemas


def _take_schemas(key: str, fields: dict[str, Any], tool: Any, context: Context) -> list[dict[str, Any]]:
    """Return the schemas of one entry in a list of tools. `fields` is a copy of `tool`, and keeps what is not read."""
    type_name = fields.pop("type", "function")
    context.ledger.unread("tool", {name: fields.pop(name) for name in _PROVIDER_SETTINGS if name in fields})
    if type_name == "namespace":
        return _schemas_of_list(key, fields.pop("tools", None), context)

    declarations_key, declarations = take_first(fields, *_GEMINI_DECLARATIONS_KEYS)
    if declarations_key:
        functions = _as_list(declarations_key, declarations)
        return [_with_lower_case_types(_respell_schema(key, function)) for function in functions]

    wrapper_key, wrapped = take_first(fields, *_WRAPPER_KEYS)
    if wrapped:
        function = _require_name(key, plain_json(key, structure(wrapper_key, wrapped)), "invalid_tool")
        if wrapper_key == "function":
            return [_with_parsed_parameters(function)]
        return [_respell_schema(key, function)]

    builtin = _builtin_name(type_name, fields)
    if builtin is not None:
        context.builtin_tools.add(builtin)
        fields.clear()
        fields[builtin] = tool  # the whole tool is reported as unread, under its name
        return []

    schema = _respell_schema(key, fields)
    fields.clear()
    return [schema]


def _builtin_name(type_name: Any, fields: dict[str, Any]) -> str | None:
    """Return the name of a tool that has no schema because its provider defines it, or None for any other tool."""
    if "name" not in fields and type_name != "function":
        return str(type_name)
    if len(fields) == 1:
        [(name, settings)] = fields.items()
        # This is Gemini's {"googleSearch": {}}, or Bedrock's {"cachePoint": {...}}.
        if name != "parameters" and isinstance(settings, dict):
            return str(name)
    return None


def _respell_schema(key: str, function: Any) -> dict[str, Any]:
    """Return a function's schema without nulls, and with `parameters` in place of its provider's name for them."""
    schema = {}
    for name, value in _without_nulls(_require_name(key, function, "invalid_tool")).items():
        schema["parameters" if name in _PARAMETERS_KEYS else name] = value
    parameters = schema.get("parameters")
    if isinstance(parameters, dict) and list(parameters) == ["json"]:  # Bedrock wraps them once more
        schema["parameters"] = parameters["json"]
    return _with_parsed_parameters(schema)


def _with_parsed_parameters(schema: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema.get("parameters"), str):
        return schema
    parameters = plain_json("parameters", structure("parameters", schema["parameters"]))
    return schema | {"parameters": parameters or {}}


def _with_lower_case_types(schema: Any) -> Any:
    """Return one of Gemini's schemas, which write JSON Schema's types in capitals, without those and without nulls."""
    if isinstance(schema, list):
        return list(map(_with_lower_case_types, schema))
    if not isinstance(schema, dict):
        return schema
    lowered = {}
    for key, value in _without_nulls(schema).items():
        if key == "type" and isinstance(value, str):
            lowered[key] = value.lower()
        else:
            lowered[key] = _with_lower_case_types(value)
    return lowered


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the nulls of an SDK's dump, which has every field of its types, set or not."""
    return {name: value for name, value in fields.items() if value is not None}


def calls_of(key: str, raw_calls: Any, context: Context) -> list[dict[str, Any]]:
    """Return one call or a list of calls in OpenAI's shape. Arguments that are no JSON object stay a string."""
    calls = [_parse_call(key, raw_call, context) for raw_call in _as_list(key, raw_calls)]
    if key != "tool_calls" and squeezed(key) in BUILTIN_CALL_PARTS:
        for call in calls:
            context.builtin_tools.add(str(call["function"]["name"]))
    return calls


def is_broken(call: dict[str, Any]) -> bool:
    """Return whether the arguments of a parsed call are no JSON object."""
    return isinstance(call["function"]["arguments"], str)


def _parse_call(key: str, raw_call: Any, context: Context) -> dict[str, Any]:
    if _is_usual_call(raw_call):
        arguments = _parse_arguments(raw_call["function"]["arguments"])
        function = {"name": raw_call["function"]["name"], "arguments": arguments}
        return {"id": raw_call["id"], "type": "function", "function": function}

    # The name and the arguments are in an object within the call, or are keys of the call itself.
    call_fields = context.respelled_inner(raw_call) if isinstance(raw_call, dict) else {}
    wrapper_key, wrapped = take_first(call_fields, "function", "custom")
    wrapped = structure(wrapper_key, wrapped)
    function_fields = call_fields
    if wrapped and isinstance(wrapped, dict):
        function_fields = context.respelled_inner(wrapped)
    _require_name(key, function_fields, "invalid_tool_call")
    name = function_fields.pop("name")
    _, arguments = take_first(function_fields, *ARGUMENT_KEYS)
    function = {"name": name, "arguments": _parse_arguments(arguments)}

    _, call_id = take_first(call_fields, "call_id", "tool_use_id", "tool_call_id", "id")
    call_fields.pop("type", None)
    call_fields.pop("index", None)
    context.ledger.unread("call", call_fields | function_fields)
    if call_id is None:
        return {"type": "function", "function": function}
    return {"id": str(call_id), "type": "function", "function": function}


def _is_usual_call(call: Any) -> bool:
    """Return whether a call has OpenAI's keys and no other, so that none need be respelled or accounted for."""
    if type(call) is not dict or call.keys() != _USUAL_CALL_KEYS or type(call["id"]) is not str or not call["id"]:
        return False
    return _has_name(call["function"]) and call["function"].keys() == _USUAL_FUNCTION_KEYS


def _parse_arguments(arguments: Any) -> dict[str, Any] | str:
    """Return a call's arguments as an object, or as text if they are no object."""
    try:
        parsed = structure("arguments", structure("arguments", arguments))  # some data sets encode them twice
    except Reject:
        parsed = arguments
    if parsed is None or parsed == []:
        return {}
    if isinstance(parsed, dict):
        return parsed if parsed is arguments else plain_json("arguments", parsed)
    if isinstance(arguments, str):
        return arguments
    return to_json(arguments).decode()


def _as_list(key: str, entries: Any) -> list[Any]:
    """Return tools or calls as a list. There may be just one, and the list or each entry may be JSON in a string."""
    entries = plain_json(key, structure(key, entries))
    if entries is None:
        return []
    if not isinstance(entries, list):
        entries = [entries]
    parsed = []
    for entry in entries:
        if isinstance(entry, str):
            entry = plain_json(key, structure(key, entry))
        parsed.append(entry)
    return parsed


def _has_name(function: Any) -> TypeGuard[dict[str, Any]]:
    return isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"] != ""


def _require_name(key: str, function: Any, reason: str) -> dict[str, Any]:
    if not _has_name(function):
        raise Reject(reason, f"each entry of `{key}` needs a function with a `name`.")
    return function
