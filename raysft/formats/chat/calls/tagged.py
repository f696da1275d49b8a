"""Reasoning, calls, results and tools that are written into a message's text between tags, as Hermes and Qwen do.

The `split_...` functions take a text apart for a template that writes these things itself, and return None unless
nothing would be lost. `find_calls` only looks, so that `harmful.py` can check the calls.
"""

import re
from typing import Any, NamedTuple

from raysft.errors import Reject
from raysft.formats.chat.reasoning import THINK_CLOSE
from raysft.formats.values import plain_json, structure


def _block_pattern(tag: str) -> re.Pattern[str]:
    """Return the pattern of `<tag>...</tag>`. Its `split` gives the text outside and inside the blocks in turn."""
    # Where a tag is a special token, a noncharacter stands for its bracket while the record is rendered.
    return re.compile(rf"[<\ufdd0-\ufded]{tag}>(.*?)[<\ufdd0-\ufded]/{tag}>", re.DOTALL)


_THINK_BLOCK = _block_pattern("think")
_CALL_BLOCK = _block_pattern("tool_call")
_RESULT_BLOCK = _block_pattern("tool_response")
TOOL_LIST = re.compile(r"<tools>\s*[\[{].*?</tools>", re.DOTALL)
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>")


class ReasoningAndAnswer(NamedTuple):
    reasoning: str
    answer: str


class TextAndCalls(NamedTuple):
    text: str
    calls: list[dict[str, Any]]
    """Each has a `name` and `arguments`."""


def split_reasoning(text: str) -> ReasoningAndAnswer | None:
    """Split a text that opens with a think block."""
    text = text.lstrip()
    block = _THINK_BLOCK.match(text)
    if not block:
        return None
    return ReasoningAndAnswer(block[1].strip(), text[block.end() :].lstrip())


def split_results(text: str) -> list[str] | None:
    """Return the results in a text that holds nothing else."""
    if not text.rstrip().endswith("/tool_response>"):
        return None
    pieces = _RESULT_BLOCK.split(text)
    outside = pieces[::2]
    results = pieces[1::2]
    if not results or "".join(outside).strip():
        return None
    return [result.strip("\n") for result in results]


def split_calls(text: str) -> TextAndCalls | None:
    """Split a text that ends in calls, with no text between them. Each must be JSON with just a name and arguments."""
    if not text.rstrip().endswith("/tool_call>"):
        return None
    before, *pieces = _CALL_BLOCK.split(text)
    bodies = pieces[::2]
    between = pieces[1::2]
    if not bodies or "".join(between).strip():
        return None
    calls = []
    for body in bodies:
        call = _parse_call(body, strict=True)
        if call is None:
            return None
        calls.append(call)
    return TextAndCalls(before.rstrip(), calls)


def find_calls(text: str) -> list[dict[str, Any]]:
    """Return each call that a server would take from a text. One in reasoning, code or backticks is only mentioned."""
    if "/tool_call>" not in text:
        return []
    after_reasoning = text.rpartition(THINK_CLOSE)[2]
    pieces = _CALL_BLOCK.split(after_reasoning)
    calls = []
    fences = 0
    for before, body in zip(pieces[:-1:2], pieces[1::2], strict=True):
        fences += before.count("```")
        is_code = fences % 2 == 1 or (before.endswith("`") and not before.endswith("```"))
        call = _parse_call(body, strict=False)
        if call and not is_code:
            calls.append(call)
    return calls


def _parse_call(body: str, *, strict: bool) -> dict[str, Any] | None:
    """Return the `name` and the `arguments` of the call between two tags, or None if there is no call.

    A strict reading takes only a call that a template can write again without loss. The other also takes what a server
    would: more keys, `parameters`, arguments in a string, and Qwen's XML, of whose arguments only the names are read.
    """
    xml_function = _XML_FUNCTION.match(body)
    if xml_function:
        if strict:
            return None
        return {"name": xml_function[1], "arguments": dict.fromkeys(_XML_PARAMETER.findall(body))}
    try:
        call = structure("tool_call", body)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return None
        if strict:
            call = plain_json("tool_call", call)
            if call.keys() != {"name", "arguments"} or not call["name"] or not isinstance(call["arguments"], dict):
                return None
        arguments = structure("arguments", call.get("arguments", call.get("parameters")) or {})
    except Reject:
        return None
    return {"name": call["name"], "arguments": arguments}
