"""Turn the use of a built-in tool, such as web search or code execution, into an ordinary call and result.

A built-in tool is one that the provider defines, so a record has no schema for it. `items.py` calls this for OpenAI's
items, and `parts.py` for Gemini's and Anthropic's parts.
"""

from typing import Any

from raysft.formats.context import Context
from raysft.formats.values import Row, take_first, take_text

BUILTIN_CALL_PARTS = ("servertooluse", "mcptooluse", "executablecode")
"""Parts of these squeezed types call a built-in tool."""
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call")
"""The provider runs these, and one item holds both the call and its result."""


def turns_of_call(item: Row, context: Context) -> list[Row]:
    """Return the turns of a call among the items of OpenAI's Responses API. A built-in tool is named after its type."""
    type_name = str(item.pop("type"))
    key, arguments = take_first(item, "arguments", "input", "action", "operation")
    if not key:
        arguments = {name: item.pop(name) for name in ("code", "queries") if name in item}
    sources = None
    if key == "action" and isinstance(arguments, dict):
        arguments = {name: value for name, value in arguments.items() if value is not None}
        sources = arguments.pop("sources", None)  # a web search keeps the pages that it found among its arguments

    if type_name.endswith("_call") and type_name not in ("function_call", "custom_tool_call"):
        name = item.pop("name", type_name.removesuffix("_call"))
        call_id = take_text(item, "call_id", "id")
        context.builtin_tools.add(str(name))
    else:
        name = item.pop("name", None)
        call_id = take_text(item, "call_id")
    call = {"name": name, "arguments": arguments}
    if call_id:
        call["call_id"] = call_id

    result_turns = []
    if type_name in _HOSTED_CALLS:
        if sources:
            item["sources"] = sources
        result = _take_hosted_result(item, type_name, context)
        result_turns.append({"role": "tool", "name": name, "call_id": call_id, "content": result})
    return [item | {"role": "function_call", "tool_calls": [call]}, *result_turns]


def _take_hosted_result(item: Row, type_name: str, context: Context) -> Any:
    key, result = take_first(item, "results", "outputs", "output", "error", "sources")
    if key in ("", "sources") and type_name != "mcp_call":  # the model saw a result, and the log has its URLs at most
        context.ledger.problems.add("context_not_logged")
    if not key:
        return ""
    if key == "outputs" and isinstance(result, list):
        return list(map(_logs_as_text_part, result))
    return result


def _logs_as_text_part(output: Any) -> Any:
    if not isinstance(output, dict) or "logs" not in output:
        return output
    part = {"text" if key == "logs" else key: value for key, value in output.items()}
    return part | {"type": "text"}


def code_call(fields: Row) -> Row:
    """Return Gemini's `executableCode` as a call."""
    arguments = {key: fields.pop(key) for key in ("language", "code") if key in fields}
    return fields | {"name": "code_execution", "arguments": arguments}


def code_result(fields: Row) -> Row:
    """Return Gemini's `codeExecutionResult` as a result. A run that failed keeps its outcome."""
    outcome = fields.pop("outcome", "OUTCOME_OK")
    output = fields.pop("output", "")
    if outcome != "OUTCOME_OK":
        output = {"outcome": outcome, "output": output}
    return fields | {"name": "code_execution", "output": output}


def named_by_type(fields: Row) -> Row:
    """Give Gemini's `toolCall` or `toolResponse` the type of its tool as its `name`, and return it."""
    if "name" not in fields:
        name = take_text(fields, "toolName", "tool_name", "toolType", "tool_type")
        if name:
            fields["name"] = name.lower() if name.isupper() else name
    return fields


def without_ciphertext(block: Any, context: Context) -> Any:
    """Return a block of one of Anthropic's results without its nulls and the keys that only the provider can read."""
    if not isinstance(block, dict):
        return block
    encrypted = {key: value for key, value in block.items() if str(key).startswith("encrypted_")}
    if encrypted:
        context.ledger.unread("part", encrypted)
        context.ledger.problems.add("context_not_logged")
    return {key: value for key, value in block.items() if key not in encrypted and value is not None}
