"""Check a call against the tools that its record declares: the tool must exist, and get its required arguments.

`harmful.py` makes the full check. The fast path asks only `is_plainly_right`, and leaves any other row to the parser.
"""

import re
from collections.abc import Sequence
from typing import Any

from raysft.accounting.table import harm
from raysft.errors import Skip
from raysft.reading.spellings import squeezed
from raysft.types import Chat

_ToolSchema = dict[str, Any]

_NAMESPACE_SEPARATORS = (".", ":", "/", "__")
_BUILTIN_TYPES = {"python": "codeinterpreter", "browser": "websearch"}
"""OpenAI's models call these tools by other names than their types."""
_NAME_IN_A_SCHEMA = re.compile(r"""["']name["']\s*:\s*["']([^"']+)["']""")


def is_plainly_right(name: str, arguments: dict[str, Any], schemas: Sequence[_ToolSchema]) -> bool:
    """Return whether a tool has exactly this name and requires no other argument, as with nearly every call."""
    for schema in schemas:
        if schema["name"] == name:
            return _first_missing_argument(schema, arguments) is None
    return False


def harm_of_call(name: str, arguments: dict[str, Any], chat: Chat) -> Skip | None:
    """Return the harm of a call that no tool of the chat can take, or None if the call is sound."""
    schemas = [tool["function"] for tool in chat.tools or ()]
    if is_plainly_right(name, arguments, schemas):
        return None
    candidates = [schema for schema in schemas if schema["name"] == name]
    if not candidates:
        if _is_builtin(name, chat) or _is_in_system_prompt(name, chat):
            return None
        candidates = [schema for schema in schemas if _differ_by_namespace(schema["name"], name)]
    if not candidates:
        if all(schema["name"] in chat.builtin_tools for schema in schemas):  # it declares none of its own
            return None
        return harm("undeclared_tool", f"it calls `{name:.60}`, which is not among the record's tools")

    # Two namespaces may share a name, and it is enough that the call fits one of them.
    missing = [_first_missing_argument(schema, arguments) for schema in candidates]
    if None in missing:
        return None
    return harm("missing_argument", f"its call of `{name:.60}` lacks the required argument `{missing[0]:.60}`")


def _first_missing_argument(schema: _ToolSchema, arguments: dict[str, Any]) -> str | None:
    for name in _required_arguments(schema):
        if isinstance(name, str) and name not in arguments:
            return name
    return None


def _required_arguments(schema: _ToolSchema) -> list[Any]:
    """Return the names of a tool's required arguments.

    JSON Schema lists them within the parameters. Some data sets list them beside the parameters, or flag each one.
    """
    parameters = schema.get("parameters") or schema.get("input_schema")
    if not isinstance(parameters, dict):
        return []
    for holder in (parameters, schema):
        if isinstance(holder.get("required"), list):
            return list(holder["required"])
    properties = parameters.get("properties", parameters)
    if not isinstance(properties, dict):
        return []
    return [name for name, spec in properties.items() if isinstance(spec, dict) and spec.get("required") is True]


def _differ_by_namespace(first: str, second: str) -> bool:
    """Return whether one name is the other in a namespace, as `functions.tide` and `mcp__ports__tide` are `tide`."""
    shorter, longer = sorted((first, second), key=len)
    return longer.endswith(shorter) and longer.removesuffix(shorter).endswith(_NAMESPACE_SEPARATORS)


def _is_builtin(name: str, chat: Chat) -> bool:
    """Return whether a call is to a tool that the provider or the template brings.

    The tool's type may add a version to its name (`web_search_preview`), and a call may add an action (`browser.open`).
    """
    builtins = list(chat.builtin_tools)
    template_builtins = (chat.variables or {}).get("builtin_tools")
    if isinstance(template_builtins, list):
        builtins += map(str, template_builtins)
    tool = squeezed(name.partition(".")[0])
    if not tool:
        return False
    prefixes = (tool, _BUILTIN_TYPES.get(tool, tool))
    return any(squeezed(builtin).startswith(prefixes) for builtin in builtins)


def _is_in_system_prompt(name: str, chat: Chat) -> bool:
    """Return whether a system prompt holds a schema with this name as text."""
    prompts = [message.content for message in chat.messages if message.role == "system"]
    return any(name in _NAME_IN_A_SCHEMA.findall(prompt) for prompt in prompts)
