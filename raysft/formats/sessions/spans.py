"""Read OpenTelemetry's GenAI spans. A span has all of a call's input, so only its output is trained.

The names are from opentelemetry-semantic-conventions 0.67b2, OpenLLMetry's conventions 0.5.1 and OpenInference's
0.1.48. Any other attribute, and any other span, is the application's own.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from raysft.errors import Reject
from raysft.formats.chat.endings import unfinished_endings
from raysft.formats.context import Context
from raysft.formats.sessions.calls import ModelCall, call_thread, messages_in_prompt, provider_state_gaps
from raysft.formats.sessions.events import LogEvent, note_status, note_unread, objects_under
from raysft.formats.sessions.span_attributes import (
    TOP_LEVEL_KEYS,
    attributes_of,
    find_attribute,
    first_missing_number,
    spans_in,
)
from raysft.formats.sessions.threads import Thread
from raysft.formats.sessions.turns import Gap, make_turn
from raysft.formats.values import Row, structure
from raysft.reading.gathering.kinds import is_span

NO_CONTENT = "no span has a model's messages. To log them, turn on the capture of content."


class _Convention(NamedTuple):
    """The names of the attributes in which a convention keeps a call."""

    input: str
    output: str
    tools: str


_CONVENTIONS = [
    _Convention("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.tool.definitions"),
    _Convention("gen_ai.prompt", "gen_ai.completion", "llm.request.functions"),  # before 1.28, and OpenLLMetry
    _Convention("llm.input_messages", "llm.output_messages", "llm.tools"),  # OpenInference
]
_CALL_OPERATIONS = ("chat", "generate_content", "text_completion", "LLM", None)
_SYSTEM_ATTRIBUTE = "gen_ai.system_instructions"
_FINISH_ATTRIBUTES = ("gen_ai.response.finish_reasons", "gen_ai.response.finish_reason", "llm.finish_reason")
_TOOL_ATTRIBUTES = (*(convention.tools for convention in _CONVENTIONS), "ai.prompt.tools")
_ERROR_CODES = ("2", "ERROR", "STATUS_CODE_ERROR", "StatusCode.ERROR")
_DROPPED_COUNTS = ("droppedAttributesCount", "dropped_attributes_count", "otel.dropped_attributes_count")
_RAISE_THE_LIMIT = "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT where the spans are made"


def holds_spans(row: Row) -> bool:
    is_jaeger = "traceID" in row and isinstance(row.get("spans"), list)
    return is_jaeger or any(isinstance(row.get(key), list) for key in TOP_LEVEL_KEYS) or is_span(row)


def span_threads(events: list[LogEvent], context: Context) -> Iterator[Thread]:
    for event in events:
        for span in spans_in(event.row):
            thread = _span_thread(event, span, context)
            if thread is not None:
                yield thread


def _span_thread(event: LogEvent, span: Row, context: Context) -> Thread | None:
    """Return the thread of a span, or None if it is no call of a model that has its output."""
    attributes = attributes_of(span)
    for span_event in objects_under(span, "events"):
        attributes = attributes_of(span_event) | attributes
    operation = attributes.get("gen_ai.operation.name") or attributes.get("openinference.span.kind")
    convention = next((names for names in _CONVENTIONS if find_attribute(attributes, names.output)), None)
    if convention is None or operation not in _CALL_OPERATIONS:
        note_status(operation or "span", attributes or span, context)
        return None
    read_prefixes = (*convention, _SYSTEM_ATTRIBUTE, *_FINISH_ATTRIBUTES)
    note_unread(attributes, [key for key in attributes if key.startswith(read_prefixes)], context)
    try:
        return call_thread(event, _call_of(span, attributes, convention, context), context)
    except Reject as refusal:
        return Thread(event.file, event.line, refusal)


def _call_of(span: Row, attributes: Row, convention: _Convention, context: Context) -> ModelCall:
    call = ModelCall(_output_of(attributes, convention.output, context))
    call.messages = input_messages(attributes, call.gaps)
    add_span_details(call, attributes)
    if _has_failed(span, attributes):
        call.finish_reasons.insert(0, "its span failed")
    if _counts_dropped_attributes(span) or _counts_dropped_attributes(attributes):
        call.gaps.append(Gap("the span lost some of its attributes", _RAISE_THE_LIMIT))
    return call


def _has_failed(span: Row, attributes: Row) -> bool:
    if attributes.get("error") is True or attributes.get("error.type"):
        return True
    status = span.get("status")
    codes = [status, span.get("status_code"), attributes.get("otel.status_code")]
    if isinstance(status, dict):
        codes += [status.get("code"), status.get("status_code")]
    return any(str(code) in _ERROR_CODES for code in codes)


def _counts_dropped_attributes(fields: Row) -> bool:
    return any(str(fields.get(key) or 0) != "0" for key in _DROPPED_COUNTS)


def input_messages(attributes: Row, gaps: list[Gap]) -> list[Any]:
    """Return the messages that a call was given, and add to `gaps` if the span has lost some."""
    for convention in _CONVENTIONS:
        logged = find_attribute(attributes, convention.input)
        if not logged:
            continue
        # A span with too many attributes loses its first messages, and not every exporter says so.
        missing = first_missing_number(attributes, convention.input)
        if missing is not None:
            gaps.append(Gap(f"the span lacks `{convention.input}.{missing}`", _RAISE_THE_LIMIT))
        return _as_messages(convention.input, logged, gaps)
    return []


def _output_of(attributes: Row, name: str, context: Context) -> Any:
    """Return the first choice of a call's output."""
    # OpenInference makes a message of each item of one response, so the response itself is read.
    response = _as_object(attributes.get("output.value"))
    if response.get("object") == "response" and response.get("output"):
        return response
    choices = _as_messages(name, find_attribute(attributes, name), gaps=[])
    context.ledger.unread("log entry", {"other_choices": choices[1:]})
    return choices[:1]


def add_span_details(call: ModelCall, attributes: Row) -> None:
    """Give a call what its span has beside its messages: the system prompt, the tools, and why it ended."""
    request = _as_object(attributes.get("llm.invocation_parameters"))
    if not call.system:
        system = attributes.get(_SYSTEM_ATTRIBUTE) or request.get("system") or request.get("instructions")
        call.system = _parse_list(system)
    if not call.tools:
        call.tools = _tools_in(attributes) or request.get("tools")

    for name in _FINISH_ATTRIBUTES:
        reasons = _parse_list(attributes.get(name))
        if isinstance(reasons, list):
            call.finish_reasons += reasons[:1]  # the others are those of other choices
        else:
            call.finish_reasons.append(reasons)
    response = _as_object(attributes.get("output.value"))
    call.finish_reasons += [sign.reason for sign in unfinished_endings(response)]

    call.gaps += provider_state_gaps(request)
    call.gaps += provider_state_gaps({"previous_response_id": attributes.get("gen_ai.request.previous_response.id")})


def _tools_in(attributes: Row) -> Any:
    for name in _TOOL_ATTRIBUTES:
        tools = find_attribute(attributes, name)
        if tools:
            return tools
    return None


def _as_messages(name: str, attribute: Any, gaps: list[Gap]) -> list[Any]:
    is_plain_text = isinstance(attribute, str) and not attribute.lstrip().startswith(("[", "{"))
    if is_plain_text and name.endswith("completion"):
        return [make_turn("assistant", attribute)]
    if is_plain_text:
        return messages_in_prompt(attribute, gaps)
    messages = structure(name, attribute) or []
    return messages if isinstance(messages, list) else [messages]


def _as_object(attribute: Any) -> Row:
    """Return the object that an attribute holds, perhaps as JSON. It is empty for any other value."""
    if isinstance(attribute, str) and attribute.startswith("{"):
        with suppress(Reject):
            attribute = structure("attribute", attribute)
    return attribute if isinstance(attribute, dict) else {}


def _parse_list(attribute: Any) -> Any:
    """Return the list that an attribute holds as JSON, or else the attribute as it is."""
    if isinstance(attribute, str) and attribute.startswith("["):
        with suppress(Reject):
            return structure("attribute", attribute)
    return attribute
