"""Nulls that Arrow added, in JSON that was saved from it."""

from tests.reading.entries import entries
from tests.support import chat, write_jsonl


def test_added_nulls_go_from_schemas_and_from_arguments_that_the_tool_lacks(tmp_path):
    def parsed(properties, arguments, **keys):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}
        messages = [*chat("Q")["messages"], {"role": "assistant", "content": "", "tool_calls": [call]}]
        [(_, _, record)] = entries(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": [tool], **keys}]))
        return record.tools[0]["function"]["parameters"]["properties"], record.messages[1].tool_calls[0]["function"][
            "arguments"
        ]

    for keys in ({}, {"id": 1}):  # by the fast path, and by its twin
        cleaned = parsed({"a": {"enum": None, "default": None}, "b": None}, {"a": None, "b": None}, **keys)
        assert cleaned == ({"a": {}}, {"a": None})
        assert parsed({"a": {"default": None}}, {"a": 1, "c": None}, **keys) == ({"a": {"default": None}}, {"a": 1})
