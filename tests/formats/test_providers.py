"""Tests of records in the shapes that the providers' SDKs write. Each is compared with the chat that it stands for."""

import json

import pytest

from tests.formats.runs import run
from tests.reading.entries import parsed
from tests.support import write_jsonl

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "parameters": SCHEMA}
ASK = {"role": "user", "content": "Q"}
Q = ("user", "Q")
A = ("assistant", "A")


def outline(chat):
    """Return a tuple for each message: its role and its text, and then its reasoning and its calls, if it has any."""
    outlines = []
    for message in chat.messages:
        fields = [message.role, message.content]
        if message.reasoning:
            fields.append(message.reasoning)
        for tool_call in message.tool_calls or ():
            fields.append((tool_call["function"]["name"], tool_call["function"]["arguments"]))
        outlines.append(tuple(fields))
    return outlines


def reply(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def thought(text):
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}


def call(call_id):
    return {"type": "function_call", "call_id": call_id, "name": "tide", "arguments": json.dumps({"port": call_id})}


def result(call_id):
    return {"type": "function_call_output", "call_id": call_id, "output": call_id.upper()}


def logged(*output, request=(), **keys):
    """Return a logged request to OpenAI's Responses API, with these items as its output."""
    response = {"object": "response", "user": "u-7", "output": list(output), **keys}
    return {"request": {"input": "Q", **dict(request)}, "response": response}


def blocks(*content, ask="Q"):
    """Return a chat of Anthropic's whose answer has these blocks."""
    return {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": list(content)}]}


def gemini(*parts):
    return {"contents": [{"parts": [{"text": "Q"}]}, {"role": "model", "parts": [*parts, {"text": "A"}]}]}


def with_call(name, arguments, tool_result):
    """Return the outline of a chat that calls one tool before its answer."""
    return [Q, ("assistant", "", (name, arguments)), ("tool", tool_result), A]


SEARCH = {"type": "web_search_call", "id": "w", "action": {"type": "search", "query": "tide", "sources": None}}
PATCH = {"type": "delete_file", "path": "a"}
FOUND = {"type": "web_search_result", "title": "T", "url": "u", "page_age": None, "encrypted_content": "Zm9v"}
SERVED = {"type": "server_tool_use", "id": "s", "name": "look", "input": {"q": 1}}
TEXT = {"type": "text", "text": "A"}
PAGE = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
HIT = {"type": "search_result", "title": "T", "source": "u", "content": [{"type": "text", "text": "D"}]}
CHATS = {
    "a whole response": (logged(reply("A"), output_text="A"), [Q, A]),
    "a response beside its input": ({"input": "Q", "response": logged(reply("A"))["response"]}, [Q, A]),
    "a chat that is all output": (logged(ASK, reply("A"), request={"input": []}), [Q, A]),
    "instructions and a developer": (
        {"instructions": "I", "input": [{"role": "developer", "content": "D"}, ASK], "output": [reply("A")]},
        [("system", "I"), ("system", "D"), Q, A],
    ),
    "text among calls": (
        logged(call("a"), thought("R"), reply("T"), call("b"), thought("S"), result("b"), result("a"), reply("A")),
        [
            Q,
            ("assistant", "T", "R\n\nS", ("tide", {"port": "a"}), ("tide", {"port": "b"})),
            ("tool", "A"),
            ("tool", "B"),
            A,
        ],
    ),
    "web search": (
        logged(SEARCH | {"results": [{"title": "T"}]}, reply("A")),
        with_call("web_search", {"type": "search", "query": "tide"}, '[{"title": "T"}]'),
    ),
    "file search": (
        logged({"type": "file_search_call", "id": "f", "queries": ["x"], "results": []}, reply("A")),
        with_call("file_search", {"queries": ["x"]}, "[]"),
    ),
    "code interpreter": (
        logged(
            {"type": "code_interpreter_call", "id": "c", "code": "1+1", "outputs": [{"type": "logs", "logs": "2"}]},
            reply("A"),
        ),
        with_call("code_interpreter", {"code": "1+1"}, "2"),
    ),
    "mcp": (
        logged(
            {"type": "mcp_approval_request", "id": "p", "name": "tide", "arguments": "{}"},
            {"type": "mcp_call", "id": "m", "name": "tide", "arguments": "{}", "output": "R", "error": None},
            reply("A"),
        ),
        with_call("tide", {}, "R"),
    ),
    "shell": (
        logged(
            {"type": "shell_call", "call_id": "s", "action": {"commands": ["ls"], "timeout_ms": None}},
            {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "a"}]},
            reply("A"),
        ),
        with_call("shell", {"commands": ["ls"]}, '[{"stdout": "a"}]'),
    ),
    "patch": (
        logged(
            {"type": "apply_patch_call", "call_id": "p", "operation": PATCH},
            {"type": "apply_patch_call_output", "call_id": "p", "status": "failed", "output": None},
            reply("A"),
        ),
        with_call("apply_patch", PATCH, "failed"),
    ),
    "an evaluation's target": ({"input": [ASK], "target": "A"}, [Q, A]),
    "an evaluation's ideals": ({"input": [ASK], "ideal": ["A", "B"]}, [Q, A]),
    "anthropic search": (
        blocks(SERVED, {"type": "web_search_tool_result", "tool_use_id": "s", "content": [FOUND]}, TEXT),
        with_call("look", {"q": 1}, '[{"type": "web_search_result", "title": "T", "url": "u"}]'),
    ),
    "anthropic code": (
        blocks(SERVED, {"type": "code_execution_tool_result", "tool_use_id": "s", "content": {"stdout": "2"}}, TEXT),
        with_call("look", {"q": 1}, '{"stdout": "2"}'),
    ),
    "anthropic sources": (blocks(TEXT, ask=[PAGE, HIT, "Q"]), [("user", "T\nD\n\nT\nu\nD\n\nQ"), A]),
    "anthropic summary": (blocks({"type": "compaction", "content": "S"}, TEXT), [Q, ("assistant", "S\n\nA")]),
    "a part of thought": (blocks({"type": "thought", "text": "R"}, TEXT), [Q, (*A, "R")]),
    "anthropic batch": (
        {"params": {"messages": [ASK]}, "result": {"type": "succeeded", "message": blocks(TEXT)["messages"][1]}},
        [Q, A],
    ),
    "a response that the messages hold already": (
        blocks(TEXT) | {"response": {"role": "assistant", "content": [TEXT], "stop_reason": "end_turn"}},
        [Q, A],
    ),
    "gemini code": (
        gemini(
            {"executableCode": {"language": "PYTHON", "code": "1+1"}},
            {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "2"}},
        ),
        with_call("code_execution", {"language": "PYTHON", "code": "1+1"}, "2"),
    ),
    "gemini code that fails": (
        gemini(
            {"text": None, "executable_code": {"code": "1/0", "id": None}},
            {"code_execution_result": {"outcome": "OUTCOME_FAILED", "output": "E"}},
        ),
        with_call("code_execution", {"code": "1/0"}, '{"outcome": "OUTCOME_FAILED", "output": "E"}'),
    ),
    "gemini search": (
        gemini(
            {"thought": True, "thoughtSignature": "Zm9v"},
            {"toolCall": {"toolType": "URL_CONTEXT", "args": {"u": 1}}},
            {"toolResponse": {"toolType": "URL_CONTEXT", "response": {"r": 2}}},
        ),
        with_call("url_context", {"u": 1}, '{"r": 2}'),
    ),
    "gemini sdk request": (
        {
            "contents": "Q",
            "config": {"system_instruction": "S"},
            "response": {"candidates": [{"content": {"role": None, "parts": [{"text": "A"}]}}]},
        },
        [("system", "S"), Q, A],
    ),
    "gemini tuning example": ({"text_input": "Q", "output": "A"}, [Q, A]),
    "langchain": ({"messages": [{"type": "human", "data": ASK | {"role": None}}, reply("A")]}, [Q, A]),
    "exchanges with instructions": (
        {"messages": [{"instructions": "I", "question": "Q", "answer": "A"}]},
        [("user", "I\n\nQ"), A],
    ),
}


@pytest.mark.parametrize("name", CHATS)
def test_a_providers_record_is_the_chat_that_it_logs(tmp_path, name):
    row, wanted = CHATS[name]
    assert outline(parsed(tmp_path, row, allow=["context_not_logged"])) == wanted


@pytest.mark.parametrize(
    "row",
    [
        logged(reply("A"), tools=[{"type": "function", "description": None, **TIDE}]),
        logged(reply("A"), request={"tools": [TIDE]}, tools=[TIDE | {"strict": True}]),
        logged(reply("A"), request={"tools": [{"type": "namespace", "name": "sea", "tools": [TIDE]}]}),
        logged({"type": "mcp_list_tools", "tools": [{"name": "tide", "input_schema": SCHEMA}]}, reply("A")),
        logged({"type": "additional_tools", "role": "developer", "tools": [TIDE]}, reply("A")),
        blocks(TEXT) | {"tools": [{"name": "tide", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}]},
        gemini()
        | {
            "tools": [
                {
                    "google_search": None,
                    "function_declarations": [
                        {"name": "tide", "parameters": SCHEMA | {"enum": None}, "parameters_json_schema": None}
                    ],
                }
            ]
        },
    ],
)
def test_the_model_sees_a_tools_schema_and_none_of_the_providers_settings(tmp_path, row):
    chat = parsed(tmp_path, row)
    assert chat.tools == [{"type": "function", "function": TIDE}] and outline(chat) == [Q, A]


@pytest.mark.parametrize("typed", [{"type": "system_content"}, {}])
def test_harmonys_settings_and_built_in_tools_are_variables_of_the_template(tmp_path, typed):
    settings = {"model_identity": "M", "reasoning_effort": "High", "tools": {"python": {"name": "python", "tools": []}}}
    chat = parsed(tmp_path, {"messages": [{"role": "system", "content": [settings | typed]}, ASK, reply("A")]})
    assert chat.variables == {"model_identity": "M", "reasoning_effort": "high", "builtin_tools": ["python"]}
    assert outline(chat) == [Q, A]


def test_xlam_parameters_keep_their_types_and_whether_they_are_required(tmp_path):
    parameters = {
        "properties": {"type": "List[int]"},
        "depth": {"type": "float, optional"},
        "port": {"type": "str", "required": False},
        "span": {"type": "Tuple[int, int]", "default": "", "required": True},
    }
    calls = [{"name": "f", "arguments": {"properties": [1], "span": [0, 1]}}]
    row = {"query": "Q", "answers": calls, "tools": [{"name": "f", "parameters": parameters}]}
    assert parsed(tmp_path, row).tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "properties": {"type": "array", "items": {"type": "integer"}},
            "depth": {"type": "number"},
            "port": {"type": "string"},
            "span": {"type": "array", "default": "", "title": "Tuple[int, int]"},
        },
        "required": ["properties", "span"],
    }


@pytest.fixture
def run_row(tmp_path, tiny_tokenizer):
    return lambda row, **keys: run(write_jsonl(tmp_path / "a.jsonl", [row]), tiny_tokenizer, "qwen2_5", **keys)


def test_a_prefill_is_context_and_the_response_that_goes_on_with_it_is_trained(run_row):
    response = {"role": "assistant", "content": [{"type": "text", "text": " tide"}], "stop_reason": "end_turn"}
    outcome = run_row({"request": blocks({"type": "text", "text": "High"}), "response": response})
    assert outcome.texts[0].endswith("assistant\nHigh« tide<|im_end|>»\n")


def test_what_a_response_repeats_is_not_named(run_row):
    request = {"tools": [TIDE], "instructions": "I"}
    outcome = run_row(logged(reply("A"), request=request, output_text="A", **request))
    assert outcome.unread.keys() == {"object", "user"}


@pytest.mark.parametrize(
    "row",
    [
        logged(SEARCH, reply("A")),
        logged(reply("A"), request={"previous_response_id": "r"}),
        {"input": "Q", "conversation": {"id": "conv_7"}, "output": [reply("A")]},
        logged({"type": "item_reference", "id": "m"}, reply("A")),
        CHATS["anthropic search"][0],
    ],
)
def test_context_that_the_log_lacks_is_a_harm(run_row, row):
    assert run_row(row).reasons == ["context_not_logged"]
    outcome = run_row(row, allow=("context_not_logged",))
    assert "the context that the log lacks" in outcome.messages and outcome.trained[-1] == "A<|im_end|>"


def test_reasoning_that_leads_nowhere_trains_no_empty_answer(run_row):
    outcome = run_row(logged(reply("A"), ASK, thought("R")))
    assert outcome.trained == ["A<|im_end|>"] and "leads to no answer" in outcome.messages


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (logged(reply("A"), request={"input": []}), "empty_prompt"),
        ({"body": {"messages": [ASK]}, "response": {"status": 500, "message": "Try again"}}, "no_reply"),
        ({"body": {"messages": [ASK]}, "response": {"type": "error", "error": {}}}, "no_reply"),
        ({"contents": [{"parts": ["Q"]}], "response": {"candidates": [{"content": {"role": "model"}}]}}, "no_reply"),
        (logged({"type": "verse", "lines": 2}), "unknown_part"),
        (logged({"type": "image_generation_call", "result": "Zm9v"}), "unsupported_media"),
        (blocks(TEXT, ask=[{"type": "document", "source": {"type": "base64", "data": "Zm9v"}}]), "unsupported_media"),
        ({"contents": [{"parts": ["Q"]}], "response": {"candidates": [{"finishReason": "SAFETY"}]}}, "no_reply"),
    ],
)
def test_a_log_with_nothing_to_train_says_why(tmp_path, row, reason):
    assert parsed(tmp_path, row).reason == reason


def with_response(**response):
    return {"body": {"messages": [ASK]}, "response": response}


def with_choice(reason, **keys):
    return with_response(choices=[{"message": {"role": "assistant", "content": "A"}, "finish_reason": reason, **keys}])


def with_candidate(reason):
    return with_response(candidates=[{"content": {"parts": [{"text": "A"}]}, "finishReason": reason}])


@pytest.mark.parametrize(
    ("row", "key"),
    [
        *((with_choice(reason), "finish_reason") for reason in ("length", "content_filter", "error", "abort")),
        *((with_candidate(reason), "finishReason") for reason in ("SAFETY", "RECITATION", "OTHER", 2)),
        (with_choice("length") | {"stop_reason": "done"}, "finish_reason"),
        (with_choice("length") | {"body": blocks(TEXT)}, "finish_reason"),
        ({"result": {"score": 1}} | with_choice("length"), "finish_reason"),
        ({"messages": [ASK], "response": "A", "finish_reason": "length"}, "finish_reason"),
        (with_response(role="assistant", content=[TEXT], stop_reason="refusal"), "stop_reason"),
        (with_response(role="assistant", content=[TEXT], stop_reason="pause_turn"), "stop_reason"),
        (with_response(output={"message": reply("A")}, stopReason="guardrail_intervened"), "stopReason"),
        (with_response(message=reply("A"), done_reason="length"), "done_reason"),
        (with_response(message=reply("A"), done=False), "done"),
        *((logged(reply("A"), status=status), "status") for status in ("failed", "cancelled", "incomplete")),
        (logged(thought(""), reply("A") | {"status": "incomplete"}), "status"),
        (logged(reply("A"), error={"code": "server_error"}), "error"),
        ({"object": "response", "input": "Q", "output": [reply("A")], "status": "failed"}, "status"),
    ],
)
def test_a_response_that_did_not_finish_is_not_trained(tmp_path, row, key):
    refusal = parsed(tmp_path, row)
    assert refusal.reason == "cut_off" and f"`ignore_keys: [{key}]`" in refusal.detail
    assert outline(parsed(tmp_path, row, ignore_keys=[key])) == [Q, A]


@pytest.mark.parametrize(
    "row",
    [
        *(with_choice(reason) for reason in ("stop", "eos_token", "COMPLETE", None)),
        *(with_candidate(reason) for reason in ("STOP", "FinishReason.STOP", 1)),
        with_choice("stop") | {"body": blocks(TEXT)},
        with_choice("stop", stop_reason="</answer>"),
        {"status": "failed", "error": "Two tests fail.", "result": {"status": "failed"}} | with_choice("stop"),
        logged(reply("A") | {"status": "completed"}, status="completed", error=None),
    ],
)
def test_a_response_that_finished_is_trained(tmp_path, row):
    assert outline(parsed(tmp_path, row)) == [Q, A]


def test_an_earlier_answer_that_did_not_finish_is_context(run_row):
    history = [ASK, reply("Ha") | {"status": "incomplete"}, ASK]
    assert run_row(logged(reply("A"), request={"input": history})).trained == ["A<|im_end|>"]
