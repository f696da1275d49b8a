"""Read Langfuse's export: a trace with its `observations`, or an observation in each row.

An observation of the type `GENERATION` is a call of a model. Of an observation of langfuse 5.4.0, `type`, `level`,
`input` and `output` are read, and so are the attributes of its span under `metadata`. Its other fields, and every other
type of observation, are the application's own.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.sessions.call_messages import is_known_part
from raysft.formats.sessions.calls import ModelCall, call_thread, messages_in_prompt, provider_state_gaps
from raysft.formats.sessions.events import LogEvent, note_status, note_unread, objects_under, without
from raysft.formats.sessions.known import KnownFields, read_fields
from raysft.formats.sessions.spans import add_span_details, input_messages
from raysft.formats.sessions.threads import Thread
from raysft.formats.sessions.turns import Gap, make_turn
from raysft.formats.values import Row, holds_messages, structure
from raysft.reading.gathering.kinds import is_observation
from raysft.reading.spellings import ROLES, squeezed

_MESSAGE_KEYS = ("messages", "input", "contents", "prompt")
_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systemInstruction")
_REQUEST = KnownFields(
    " ".join([*_MESSAGE_KEYS, *_SYSTEM_KEYS, "tools", "functions"]),
    # Only the settings that may hold text are listed. A number or a flag makes no gap under any name.
    unreported="""model stop stop_sequences response_format response_schema response_json_schema text tool_choice
    tool_config metadata labels user safety_settings generation_config http_options extra_headers""",
    any_spelling=True,
)
_WHOLE_RUNS = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")
"""Vercel's SDK logs a run of several calls as a generation too, with the first input and the last output."""
_RESPONSE_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "usage_metadata", "llm_output")


def holds_observations(row: Row) -> bool:
    return _is_trace(row) or is_observation(row)


def _is_trace(row: Row) -> bool:
    observations = row.get("observations")
    if not isinstance(observations, list) or "messages" in row:
        return False
    if not observations:
        return "timestamp" in row
    return any(isinstance(observation, dict) and "type" in observation for observation in observations)


def langfuse_threads(events: list[LogEvent], context: Context) -> Iterator[Thread]:
    for event in events:
        observations = [event.row]
        if "observations" in event.row:
            note_unread(event.row, ["observations"], context)
            observations = objects_under(event.row, "observations")
        for observation in observations:
            thread = _observation_thread(event, observation, context)
            if thread is not None:
                yield thread


def _observation_thread(event: LogEvent, observation: Row, context: Context) -> Thread | None:
    """Return the thread of an observation, or None if it is no call of a model that gave an output."""
    if observation.get("level") == "ERROR":
        note_status("ERROR", observation, context)
        return None
    if str(observation.get("type")).upper() != "GENERATION" or not observation.get("output"):
        note_status(observation.get("type"), observation, context)
        return None
    metadata = _as_object(observation.get("metadata"))
    attributes = _as_object(metadata.get("attributes"))
    operation = attributes.get("ai.operationId") or observation.get("name")
    if operation in _WHOLE_RUNS:
        note_status("run", observation, context)
        return None
    note_unread(observation, ("type", "input", "output"), context)
    try:
        return call_thread(event, _call_of(observation, attributes, context), context)
    except Reject as refusal:
        return Thread(event.file, event.line, refusal)


def _call_of(generation: Row, attributes: Row, context: Context) -> ModelCall:
    call = ModelCall(_output_of(generation["output"]))
    prompt = _parse_json(generation.get("input"))
    if isinstance(prompt, dict) and "role" not in prompt:
        prompt = _unpack_request(prompt, call, context)

    if isinstance(prompt, str):
        call.messages = messages_in_prompt(prompt, call.gaps)
        is_from_openlit = call.messages != [make_turn("user", prompt)]
        if is_from_openlit and call.output == "None":  # this is its text for a tool call
            call.finish_reasons.append("tool_calls")
    elif isinstance(prompt, dict):
        call.messages = [prompt]
    elif isinstance(prompt, list) and holds_messages(prompt):
        # LangChain's integration lists the tools as messages.
        call.tools = call.tools or [message["content"] for message in prompt if _is_tool_schema(message)]
        call.messages = [message for message in prompt if not _is_tool_schema(message)]

    if not call.messages:
        call.messages = input_messages(attributes, call.gaps)
    add_span_details(call, attributes)
    return call


def _unpack_request(request: Row, call: ModelCall, context: Context) -> Any:
    """Give the call a request's tools, system prompt and gaps, and return the request's prompt or messages."""
    flat = _as_object(request.get("config")) | without(request, {"config"})  # Gemini's SDK keeps some fields there
    fields = read_fields("a request", flat, _REQUEST, call.gaps, context)
    call.gaps += provider_state_gaps(request)
    call.tools = fields.get("tools") or fields.get("functions")
    call.system = next((fields[key] for key in _SYSTEM_KEYS if fields.get(key)), None)
    if isinstance(call.system, dict):
        call.system = call.system.get("parts") or call.system.get("content")
    keys = [key for key in _MESSAGE_KEYS if fields.get(key)]
    if not keys:
        return None
    if len(keys) > 1:
        call.gaps.append(Gap(f"the input has both `{keys[0]}` and `{keys[1]}`, and either may have reached the model"))
    return fields[keys[0]]


def _is_tool_schema(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") != "tool":
        return False
    content = message.get("content")
    return isinstance(content, dict) and content.get("type") == "function" and "function" in content


def _parse_json(value: Any) -> Any:
    """Return what a text holds as JSON, or else the value as it is. An export at times encodes JSON twice over."""
    with suppress(Reject):
        for _ in range(2):
            if isinstance(value, str) and value.lstrip().startswith(("[", "{", '"')):
                value = structure("input", value)
    return value


def _as_object(value: Any) -> Row:
    parsed = _parse_json(value)
    return parsed if isinstance(parsed, dict) else {}


def _output_of(logged: Any) -> Any:
    """Return a generation's output as messages, as a provider's response, or else as a text, which may be JSON."""
    output = _parse_json(logged)
    if isinstance(output, str):
        return output
    if isinstance(output, dict):
        if _is_message(output.get("content")):  # a candidate of Gemini's
            return {"candidates": [output]}
        if _is_message(output):
            return [output]
        if _is_response(output):
            return output
    if isinstance(output, list) and output and all(isinstance(element, dict) for element in output):
        if _is_message(output[0]) or _is_response_item(output[0]):
            return output
        if is_known_part(output[0]):
            return [make_turn("assistant", output)]
        if all("toolCallId" in element and "toolName" in element for element in output):  # Vercel's tool calls
            return [make_turn("assistant", [call | {"type": "tool_call"} for call in output])]
    if isinstance(logged, str):
        return logged
    return json.dumps(output, ensure_ascii=False)


def _is_message(output: Any) -> bool:
    if not isinstance(output, dict):
        return False
    if squeezed(str(output.get("role"))[:40]) in ROLES or output.get("type") in ("ai", "AIMessage", "AIMessageChunk"):
        return True
    return "tool_calls" in output or output.keys() == {"content"}


def _is_response_item(output: Row) -> bool:
    """Return whether an object is a call or reasoning in OpenAI's Responses API."""
    kind = str(output.get("type"))
    if kind == "reasoning":
        return "summary" in output
    return kind.endswith("_call") and kind != "tool_call"


def _is_response(output: Row) -> bool:
    """Return whether an object is a provider's response.

    The shapes are checked, because JSON that the model wrote may have `choices` or a `message` too.
    """
    for key in ("choices", "candidates"):
        choices = output.get(key)
        if isinstance(choices, list) and choices and _is_choice(choices[0]):
            return True
    if _is_message(output.get("message")) or output.get("object") == "response":
        return True
    return any(key in output for key in _RESPONSE_KEYS)


def _is_choice(choice: Any) -> bool:
    return isinstance(choice, dict) and any(key in choice for key in ("message", "content", *_RESPONSE_KEYS))
