"""Tests of reasoning that never closes, and of calls that their tools cannot take: what is lost, and what passes."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from raysft.errors import RaysftError, Skip
from raysft.formats.context import context_of
from raysft.formats.entries import parse_split
from raysft.formats.load_recipe import load_recipe
from raysft.formats.row_parser import parse_record
from tests.accounting.conftest import prepared, prepared_once, raysft  # noqa: F401
from tests.formats.runs import run
from tests.reading.entries import splits
from tests.samples.building import TOOLS, say
from tests.support import chat, stock_template, write_jsonl

ASK = say("user", "Weather?")
DONE = say("assistant", "Mild.")
RESULT = say("tool", "12")
UNCLOSED = "<think>\nLet me check again and"


def call(name="get_weather", **arguments):
    return say("assistant", "", tool_calls=[{"name": name, "arguments": arguments}])


def trace(*turns, tools=TOOLS, **keys):
    return {"messages": [ASK, *turns, RESULT, DONE], "tools": tools, **keys}


def context_with(**keys):
    recipe = load_recipe(sources=["a"], **keys)
    return context_of(recipe.sources[0], recipe)


def losses(row, context=None, **keys):
    """Return the reason for each turn that the row loses, or the one reason for which the whole row is skipped."""
    try:
        record = parse_record(row, None, context or context_with(**keys))
    except Skip as skip:
        return skip.reason
    return [reason for reason, _ in record.left_out or ()]


@pytest.mark.parametrize(
    "answer",
    [UNCLOSED, " \n<think>so", "<think> so x is", "[THINK]So", "Sure.\n<think>\nSo", "<think>a</think>b\n<think>\nc"],
)
def test_reasoning_that_never_closes_is_a_harm(answer):
    assert losses(chat("q", answer)) == "unclosed_reasoning"
    assert losses(chat("q", answer, "r", "b")) == ["unclosed_reasoning"]


@pytest.mark.parametrize(
    "answer",
    [
        "It opens with <think> and then reasons.",
        "`<think>` opens the reasoning.",
        "<think> is the tag that opens the reasoning.",
        "So:\n```\n<think>\n```",
        "So:\n~~~\n<think>\n~~~",
        "<think>\nThey ask about <think>.\n</think>\n\nWrite <think> first.",
        "[THINK]a[/THINK]b",
        "a\n</think>\n\nb",
    ],
)
def test_a_tag_that_is_closed_or_only_mentioned_is_no_harm(answer):
    assert losses(chat("What is <think>?", answer)) == []


def test_a_trace_loses_only_the_turn_of_its_bad_call(tmp_path, tiny_tokenizer):
    row = trace(call("forecast", city="Oslo"), RESULT, call(town="Bergen"), RESULT, call(city="Rome"))
    path = write_jsonl(tmp_path / "a.jsonl", [row])
    strict = run(path, tiny_tokenizer, "qwen2_5")
    assert strict.reasons == ["undeclared_tool", "missing_argument"]
    assert (
        "message 2: it calls `forecast`" in strict.messages
        and "message 4" in strict.messages
        and "`city`" in strict.messages
    )
    assert len(strict.trained) == 2 and "Rome" in strict.trained[0] and "Oslo" in strict.texts[0]
    allowed = run(path, tiny_tokenizer, "qwen2_5", allow=("undeclared_tool", "missing_argument"))
    assert len(allowed.trained) == 4 and not allowed.problems
    assert allowed.messages.count("It is trained all the same") == 2


def test_one_harm_that_is_allowed_does_not_hide_another():
    turn = call("forecast") | {"content": UNCLOSED}
    assert losses(trace(turn), allow=["unclosed_reasoning"]) == ["undeclared_tool"]


def test_a_call_between_tags_is_judged():
    tagged = '<tool_call>\n{"name": "%s", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert losses(trace(say("assistant", tagged % "forecast"))) == ["undeclared_tool"]
    assert losses(trace(say("assistant", tagged % "get_weather"))) == []


def test_reasoning_that_never_closes_is_found_among_windows_line_ends():
    assert losses(chat("q", "Sure.\r\n<think>\r\nSo")) == "unclosed_reasoning"


BAD_CALL = '<tool_call>\n{"name": "forecast", "arguments": {}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=get_weather>\n%s</function>\n</tool_call>"
FENCED_PARAMETER = "<parameter=%s>\n```\n</parameter>\n"


@pytest.mark.parametrize(
    ("answer", "reasons"),
    [
        (f"{BAD_CALL}\nOne moment.", ["undeclared_tool"]),
        ('<tool_call>{"name": "get_weather"}</tool_call>', ["missing_argument"]),
        ('<tool_call>{"name": "get_weather", "arguments": "{}", "id": 1}</tool_call>', ["missing_argument"]),
        ('<tool_call>{"name": "get_weather", "parameters": {"city": "Oslo"}}</tool_call>', []),
        (XML_CALL % "", ["missing_argument"]),
        (XML_CALL % (FENCED_PARAMETER % "note" + FENCED_PARAMETER % "city"), []),
        (f"<think>\nNot {BAD_CALL}\n</think>\n\nMild.", []),
        (f"<think>\nI use <tool_call>.\n</think>\n\n{BAD_CALL}", ["undeclared_tool"]),
        (f"Write:\n```\n{BAD_CALL}\n```\nor `{BAD_CALL}`.", []),
        ("<tool_call>[1]</tool_call> <tool_call>no JSON</tool_call> <tool_call></tool_call>", []),
    ],
)
def test_a_call_between_tags_is_judged_wherever_a_server_would_take_it(answer, reasons):
    assert losses(chat("q", answer, "r", "b", tools=TOOLS)) == reasons


@pytest.mark.parametrize(
    "schema",
    [
        {"input_schema": {"properties": {"city": {}}, "required": ["city"]}},
        {"parameters": {"properties": {"city": {}}}, "required": ["city"]},
        {"parameters": {"city": {"required": True}, "unit": {"required": False}}},
        {"parameters": {"properties": {"city": {"required": True}}}},
    ],
)
def test_required_arguments_are_read_wherever_a_schema_has_them(schema):
    tools = [{"type": "function", "function": {"name": "get_weather", **schema}}]
    assert losses(trace(call(), tools=tools)) == ["missing_argument"]
    assert losses(trace(call(city="Oslo"), tools=tools)) == []


def test_python_is_the_code_interpreter():
    assert losses(trace(call("python"), tools=[*TOOLS, {"type": "code_interpreter"}])) == []
    assert losses(trace(call("python"))) == ["undeclared_tool"]


def test_a_turn_that_is_not_trained_is_no_harm():
    assert losses(trace(call("forecast") | {"weight": 0})) == []
    assert losses(trace(call("forecast"), only_last=True)) == []
    assert losses(chat("q", UNCLOSED, "r", "b"), train_on="last") == []
    assert losses(chat("q", "a", "r", UNCLOSED), train_on="last") == "unclosed_reasoning"
    assert losses({"prompt": [ASK, say("assistant", UNCLOSED), ASK], "completion": [DONE]}) == []


def items(*entries, tools=TOOLS):
    return {"input": [ASK, *entries], "output": [DONE], "tools": tools}


def item_call(name):
    return [
        {"type": "function_call", "call_id": "1", "name": name, "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "r"},
    ]


SHELL = [
    {"type": "local_shell_call", "call_id": "2", "action": {"command": ["ls"]}},
    {"type": "local_shell_call_output", "call_id": "2", "output": "r"},
]
MCP_LIST = {"type": "mcp_list_tools", "tools": [{"name": "roll", "input_schema": {}}]}
NAMESPACES = [{"type": "namespace", "tools": TOOLS}, {"type": "namespace", "tools": [{"name": "get_weather"}]}]
SOUND = {
    "no tools": trace(call("forecast"), tools=None),
    "a null argument": trace(call(city=None)),
    "a prefix": trace(call("functions.get_weather", city="Oslo")),
    "an MCP prefix": trace(call("mcp__sky__get_weather", city="Oslo")),
    "a declared prefix": trace(call("now"), tools=[{"name": "clock.now"}]),
    "one name in two namespaces": trace(call(), tools=NAMESPACES),
    "a built-in type": trace(call("web_search"), tools=[*TOOLS, {"type": "web_search_preview"}]),
    "a built-in of Gemini": trace(call("google_search"), tools=[*TOOLS, {"googleSearch": {}}]),
    "a built-in of the template": trace(call("browser.open"), builtin_tools=["browser"]),
    "a server's tool": trace(say("assistant", [{"type": "server_tool_use", "name": "web_fetch", "input": {}}])),
    "a built-in item": items(*SHELL),
    "only a server's list": items(MCP_LIST, *item_call("forecast"), tools=None),
    "a schema in the prompt": trace(call("forecast"), system='Also: {"name": "forecast", "parameters": {}}'),
}
UNSOUND = {
    "a longer name": trace(call("forget_weather", city="Oslo")),
    "beside a built-in": trace(call("forecast"), tools=[*TOOLS, {"type": "web_search_preview"}]),
    "a built-in's name": trace(call("web_search")),
    "after a built-in item": items(*SHELL, *item_call("forecast")),
    "beside a server's list": items(MCP_LIST, *item_call("forecast")),
    "a word of the prompt": trace(call("forecast"), system="Give a forecast."),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_call_that_its_record_allows_raises_no_alarm(name):
    context = context_with()
    assert losses(SOUND[name], context) == []
    assert not context.ledger.problems


@pytest.mark.parametrize("name", UNSOUND)
def test_a_call_that_only_resembles_an_allowed_one_is_a_harm(name):
    assert losses(UNSOUND[name]) == ["undeclared_tool"]


def test_a_session_s_log_is_held_only_to_the_definitions_that_it_has():
    context = replace(context_with(), in_session_log=True)
    assert losses(trace(call("forecast"), RESULT, call()), context) == ["missing_argument"]


@pytest.mark.parametrize("objective", ["sft", "preference"])
def test_only_the_chosen_side_of_a_pair_is_judged(objective):
    assert losses({"prompt": "q", "chosen": "a", "rejected": UNCLOSED}, objective=objective) == []
    assert losses({"prompt": "q", "chosen": UNCLOSED, "rejected": "b"}, objective=objective) == "unclosed_reasoning"
    pair = {"prompt": [ASK], "chosen": [call(city="Oslo")], "rejected": [call()], "tools": TOOLS}
    assert losses(pair, objective=objective) == []


def test_only_an_answer_that_is_labelled_as_good_is_judged():
    row = {"prompt": "q", "completion": UNCLOSED}
    assert losses(row | {"label": False}, objective="binary") == []
    assert losses(row | {"label": True}, objective="binary") == "unclosed_reasoning"


def test_answers_that_come_a_row_each_are_judged_as_a_group(tmp_path):
    scored = [
        ("q", "a", 2),
        ("q", UNCLOSED, 1),
        ("r", UNCLOSED, 2),
        ("r", "b", 1),
        ("s", UNCLOSED, 3),
        ("s", "a", 2),
        ("s", "b", 1),
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [chat(ask, answer, score=score) for ask, answer, score in scored])
    recipe = load_recipe(sources=[path], objective="preference")
    [split] = splits(path, objective="preference")
    as_worst, as_better, as_best = (entry.record for entry in parse_split(split, recipe.sources[0], recipe))
    assert len(as_worst.answers) == 2 and not as_worst.left_out
    assert as_better.reason == "unclosed_reasoning"
    assert [answer.score for answer in as_best.answers] == [2, 1] and as_best.left_out[0][0] == "unclosed_reasoning"


def test_a_source_that_loses_most_of_its_tokens_to_bad_calls_stops(prepared):  # noqa: F811
    keys = {"chat_template": stock_template("qwen2_5"), "max_length": 2048}
    bad = trace(call("forecast", city="Oslo"))
    assert prepared(str(write_jsonl(Path("a.jsonl"), [bad] * 2 + [trace(call(city="Oslo"))] * 4)), **keys)
    with pytest.raises(RaysftError, match="largest reason is undeclared_tool"):
        prepared(str(write_jsonl(Path("b.jsonl"), [bad] * 6)), **keys)


@pytest.mark.parametrize(
    "turn",
    [
        {"name": "get_weather", "arguments": {"city": "Oslo"}},
        {"name": "get_weather", "arguments": '{"city": "Oslo"}', "content": None},
        {"name": "get_weather", "args": {"city": "Oslo"}, "content": "", "id": "7"},
        {"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}, "type": "function"},
        {"content": '{"name": "get_weather", "arguments": {"city": "Oslo"}}'},
    ],
)
def test_a_call_s_turn_may_hold_the_call_in_its_own_keys(turn):
    context = context_with()
    thought = say("assistant", "<think>\nLook it up.\n</think>")
    _, caller, _, _ = parse_record(trace(thought, turn | {"role": "tool_call"}), None, context).messages
    assert caller.content == thought["content"] and not caller.extra and not context.ledger.unread_items()
    functions = [tool_call["function"] for tool_call in caller.tool_calls]
    assert functions == [{"name": "get_weather", "arguments": {"city": "Oslo"}}]
    assert caller.tool_calls[0].get("id") == turn.get("id")


def test_the_summaries_say_how_many_answers_of_each_source_reason(raysft, tiny_tokenizer):  # noqa: F811
    reasoned = [
        chat("q", "<think>\nhm\n</think>\n\na", "r", "b"),
        chat("q", "hm\n</think>\n\na"),
        {"messages": [ASK, DONE | {"reasoning_content": "hm"}]},
        {"messages": [ASK, DONE | {"reasoning_content": " "}]},
        {"messages": [ASK, DONE | {"reasoning_content": "hm", "weight": 0}, ASK, DONE]},
        chat("q", "<think>\n\n</think>\n\na"),
    ]
    # A row with a closing question is parsed as an object, and the others in columns.
    as_objects = [{"messages": [*row["messages"], ASK]} for row in reasoned]
    write_jsonl(Path("a.jsonl"), [*reasoned, chat("q", UNCLOSED)])
    write_jsonl(Path("b.jsonl"), as_objects)
    write_jsonl(Path("c.jsonl"), [chat("q", "It writes <think> and </think>.")])
    files = ("a.jsonl", "b.jsonl", "c.jsonl")
    model = ("--model", tiny_tokenizer, "--chat-template", stock_template("qwen3"))
    for command in (("validate", *files), ("validate", *files, *model), ("prepare", *files, *model, "--out", "store")):
        done = raysft(*command)
        lines = [line for line in (done.out + done.err).splitlines() if line.startswith("answers")]
        counts = ["reasoning in 3 of 7 answers (43%)"] * 2 + ["reasoning in 0 of 1 answer (0%)"]
        assert [line.partition(": ")[2] for line in lines] == counts, done
    [source] = json.loads(raysft("validate", "a.jsonl", "--json", "--train-on", "last").out)["sources"]
    assert (source["answers"], source["reasoning_answers"]) == (6, 2)
    assert "answers  " not in raysft("validate", "c.jsonl").out
