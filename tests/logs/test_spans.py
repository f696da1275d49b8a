"""OpenTelemetry's spans and Langfuse's observations."""

import json

import pytest

from tests.logs.paths import paths
from tests.support import chat


def parts(role, *contents):
    typed = [{"type": "text", "content": part} if isinstance(part, str) else part for part in contents]
    return {"role": role, "parts": typed}


def span(inputs, output, operation="chat"):
    named = {"operation.name": operation, "input.messages": json.dumps(inputs), "output.messages": json.dumps([output])}
    return {
        "spanId": "1",
        "attributes": [{"key": f"gen_ai.{key}", "value": {"stringValue": text}} for key, text in named.items()],
    }


def test_spans_train_each_output_once_in_the_context_that_it_had(tmp_path):
    ask = parts("user", "Q")
    call = parts("assistant", {"type": "tool_call", "id": "x", "name": "sh", "arguments": {"cmd": "x"}})
    answered = [ask, call, parts("tool", {"type": "tool_call_response", "id": "x", "response": "out"})]
    spans = [
        span(answered, parts("assistant", {"type": "reasoning", "content": "T"}, "A")),
        span([ask], call),
        span([ask], parts("assistant", "A"), "invoke_agent"),
        span([parts("user", "P"), parts("assistant", "an example"), ask], parts("assistant", "B")),
        span([ask], parts("assistant", "Ha") | {"finish_reason": "length"}),
    ]
    row = {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}
    assert paths([row], tmp_path) == ["Q sh(x)* out ~T+A*", "P an example Q B*", "cut_off"]


@pytest.mark.parametrize(
    ("prompt", "output"),
    [("gen_ai.prompt.0.", "gen_ai.completion.0."), ("llm.input_messages.0.message.", "llm.output_messages.0.message.")],
)
def test_spans_with_numbered_attributes(tmp_path, prompt, output):
    named = {f"{prompt}role": "user", f"{prompt}content": "Q", f"{output}role": "assistant", f"{output}content": "A"}
    assert paths([{"context": {"trace_id": "t", "span_id": "1"}, "attributes": named}], tmp_path) == ["Q A*"]


def test_langfuse(tmp_path):
    ask, answer, again, _ = chat("Q", "A", "R", "B")["messages"]
    observations = [
        {"type": "SPAN", "input": "a query", "output": "a status line"},
        {"type": "GENERATION", "input": json.dumps({"messages": [ask]}), "output": json.dumps(answer)},
        {"type": "GENERATION", "input": [ask, answer, again], "output": "Rate limit", "level": "ERROR"},
        {"type": "GENERATION", "input": [ask, answer, again], "output": "B"},
    ]
    assert paths([{"input": "Q", "output": "B", "observations": observations}], tmp_path) == ["Q A* R B*"]
    assert paths([observation | {"traceId": "t"} for observation in observations], tmp_path) == ["Q A* R B*"]


ASK = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
CALL = {"id": "x", "type": "function", "function": {"name": "sh", "arguments": '{"cmd": "x"}'}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "x", "content": "out"}
ITEMS = [{"type": "function_call", "call_id": name, "name": "sh", "arguments": {"cmd": name}} for name in "xy"]


def numbered_span(attributes=(), **fields):
    named = {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": "Q", "gen_ai.completion.0.content": "A"}
    return {"span_id": "1", "attributes": named | dict(attributes), **fields}


SPANS = {
    "an OTLP error": (numbered_span(status={"code": 2}), "cut_off"),
    "the console's error": (numbered_span(status={"status_code": "ERROR"}), "cut_off"),
    "Jaeger's error": (numbered_span({"error": True}), "cut_off"),
    "an error's type": (numbered_span({"error.type": "Timeout"}), "cut_off"),
    "a good status": (numbered_span({"error": False}, status={"code": 1}, droppedAttributesCount=0), "Q A*"),
    "reasons as text": (numbered_span({"gen_ai.response.finish_reasons": '["length"]'}), "cut_off"),
    "a second choice's reason": (numbered_span({"gen_ai.response.finish_reasons": ["stop", "length"]}), "Q A*"),
    "OpenInference's reason": (numbered_span({"llm.finish_reason": "SAFETY"}), "cut_off"),
    "a reason in the raw response": (
        numbered_span({"output.value": '{"choices": [{"finish_reason": "length"}]}'}),
        "cut_off",
    ),
    "a call that is not logged": (numbered_span({"gen_ai.completion.0.finish_reason": "tool_calls"}), "no_reply"),
    "dropped attributes": (numbered_span(droppedAttributesCount=1), "context_not_logged"),
    "a missing number": (
        numbered_span({"gen_ai.prompt.2.role": "user", "gen_ai.prompt.2.content": "R"}),
        "context_not_logged",
    ),
    "a hidden input": (numbered_span({"gen_ai.prompt.0.content": "__REDACTED__"}), "context_not_logged"),
    "a hidden output": (numbered_span({"gen_ai.completion.0.content": "__REDACTED__"}), "no_reply"),
    "an earlier response": (
        numbered_span({"llm.invocation_parameters": '{"previous_response_id": "r"}'}),
        "context_not_logged",
    ),
    "the application's own": (numbered_span({"app.note": "Some long text.", "parent.id": "7"}), "Q A*"),
    "the items of one response": (
        numbered_span({"output.value": json.dumps({"object": "response", "output": ITEMS})}),
        "Q sh(x)+sh(y)*",
    ),
}


@pytest.mark.parametrize("name", SPANS)
def test_a_span_is_trained_only_if_it_is_whole(tmp_path, name):
    row, wanted = SPANS[name]
    assert paths([row], tmp_path) == [wanted]


def test_the_remedies_for_a_span_work(tmp_path):
    assert paths([SPANS["dropped attributes"][0]], tmp_path, allow=["context_not_logged"]) == ["Q A*"]
    assert paths([SPANS["an OTLP error"][0]], tmp_path, ignore_keys=["finish_reason"]) == ["Q A*"]


@pytest.mark.parametrize(("system", "wanted"), [("I", "I Q A*"), ("J", "J I Q A*")])
def test_system_instructions_are_kept_once(tmp_path, system, wanted):
    row = span([parts("system", "I"), parts("user", "Q")], parts("assistant", "A"))
    instructions = json.dumps(parts("system", system)["parts"])
    row["attributes"].append({"key": "gen_ai.system_instructions", "value": {"stringValue": instructions}})
    assert paths([row], tmp_path) == [wanted]


def generation(logged_input, output, **fields):
    return {"type": "GENERATION", "traceId": "t", "input": logged_input, "output": output, **fields}


GEMINI = {"contents": "Q", "config": {"system_instruction": "I", "temperature": 0.2}}
ATTRIBUTES = {"llm.input_messages.0.message.role": "user", "llm.input_messages.0.message.content": "Q"}
GENERATIONS = {
    "a whole response": (generation([ASK], {"object": "response", "instructions": "I", "output": [ANSWER]}), "I Q A*"),
    "its items": (generation([ASK], ITEMS), "Q sh(x)+sh(y)*"),
    "a choice": (generation([ASK], {"index": 0, "message": ANSWER}), "Q A*"),
    "a candidate": (generation(GEMINI, {"content": {"role": "model", "parts": [{"text": "A"}]}}), "I Q A*"),
    "a candidate that was cut off": (generation([ASK], {"content": ANSWER, "finish_reason": "MAX_TOKENS"}), "cut_off"),
    "LangChain's message": (generation([ASK], {"type": "AIMessageChunk", "content": "A"}), "Q A*"),
    "LangChain's reason": (generation([ASK], ANSWER | {"response_metadata": {"finish_reason": "length"}}), "cut_off"),
    "LangChain's calls": (
        generation([ASK], {"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [CALL]}}),
        "Q sh(x)*",
    ),
    "a tool's name as a role": (generation([ASK, CALLING, {"role": "sh", "content": "out"}], "A"), "Q sh(x) out A*"),
    "a tool's own JSON": (
        generation([ASK, CALLING, RESULT | {"content": [{"type": "city"}]}], "A"),
        'Q sh(x) [{"type": "city"}] A*',
    ),
    "Vercel's calls": (generation([ASK], [{"toolCallId": "x", "toolName": "sh", "input": {"cmd": "x"}}]), "Q sh(x)*"),
    "Vercel's whole run": (generation([ASK], "A", name="ai.generateText"), "status_only"),
    "the model's own JSON": (
        generation([ASK], '{"choices": ["a"], "role": "cook"}'),
        'Q {"choices": ["a"], "role": "cook"}*',
    ),
    "the model's own list": (generation([ASK], '[{"type": "city"}]'), 'Q [{"type": "city"}]*'),
    "settings": (generation({"messages": [ASK], "stop": ["The end"], "top_k": 3}, "A"), "Q A*"),
    "messages among the attributes": (generation({"args": []}, "A", metadata={"attributes": ATTRIBUTES}), "Q A*"),
    "a request as one text": (generation("system: I\nuser: Q", "A"), "I Q A*"),
    "its call as a text": (generation("system: I\nuser: Q", "None"), "no_reply"),
    "an answer of that word": (generation("Q", "None"), "Q None*"),
    "a history as one text": (generation("user: Q\nassistant: \ntool: out", "A"), "context_not_logged"),
    "a result alone": (generation([RESULT], "A"), "context_not_logged"),
    "a stored file": (generation("See @@@langfuseMedia:type=image/png|id=1@@@", "A"), "context_not_logged"),
}


@pytest.mark.parametrize("name", GENERATIONS)
def test_a_generation_is_read_as_its_framework_wrote_it(tmp_path, name):
    row, wanted = GENERATIONS[name]
    assert paths([row], tmp_path) == [wanted]
