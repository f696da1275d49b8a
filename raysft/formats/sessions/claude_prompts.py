"""Arrange a path through a Claude Code session as the model got it.

The log has the system prompt and the reminders as entries of their own. The model got the system prompt first, and each
reminder within a request or a tool's result.
"""

from collections.abc import Iterator
from typing import NamedTuple

from raysft.formats.context import Context
from raysft.formats.sessions.claude_entries import REMINDER
from raysft.formats.sessions.events import LogEvent, object_under, objects_under, without
from raysft.formats.sessions.threads import Thread, build_thread
from raysft.formats.sessions.turns import Gap, Turn, as_history, make_turn, text_part
from raysft.formats.values import Row

_TOOL_LISTS = {"prompt_snapshot": "tools", "deferred_tools_record": "entries"}
"""The kinds of attachment that define tools, each with the key of its list."""


class RequestSetup(NamedTuple):
    """What newer versions log of their requests, though only once the first has been answered."""

    prompt_prefix: str
    """The line that stands before the system prompt."""
    tools: list[Row]


def request_setup_of(events: list[LogEvent]) -> RequestSetup:
    prompt_prefix = ""
    tools = {}
    for event in events:
        attachment = object_under(event.row, "attachment")
        kind = str(attachment.get("type"))
        if kind not in _TOOL_LISTS:
            continue
        if not prompt_prefix:
            prompt_prefix = str(attachment.get("cliPrefix") or "")
        for tool in objects_under(attachment, _TOOL_LISTS[kind]):
            definition = object_under(tool, "schema") or tool
            tools[str(tool.get("name"))] = without(definition, {"defer_loading", "eager_input_streaming"})
    if not all("input_schema" in tool for tool in tools.values()):  # some versions log only the descriptions
        return RequestSetup(prompt_prefix, [])
    return RequestSetup(prompt_prefix, list(tools.values()))


def threads_on_path(start: LogEvent, path: list[Turn], setup: RequestSetup, context: Context) -> Iterator[Thread]:
    """Yield a thread for each system prompt on a path. The turns from before a prompt are history under it."""
    prompt = ""
    turns: list[Turn] = []
    for turn in path:
        if isinstance(turn, Gap) or turn["role"] != "system":
            turns.append(turn)
        elif turn["content"] != prompt:
            if prompt:
                yield _thread_under(prompt, turns, start, setup, context)
                turns = as_history(turns)
            prompt = turn["content"]
    yield _thread_under(prompt, turns, start, setup, context)


def _thread_under(prompt: str, turns: list[Turn], start: LogEvent, setup: RequestSetup, context: Context) -> Thread:
    turns = _join_reminders(turns)
    if prompt:
        turns.insert(0, make_turn("system", f"{setup.prompt_prefix}\n\n{prompt}".strip()))
    return build_thread(start, turns, context, tools=setup.tools)


def _join_reminders(turns: list[Turn]) -> list[Turn]:
    """Return the turns with each reminder moved back to just after the last result or answer, and joined to a turn."""
    joined: list[Turn] = []
    requests: list[Turn] = []  # the requests and gaps since the last result or answer
    reminders: list[str] = []
    for turn in turns:
        if isinstance(turn, Gap) or (turn["role"] == "user" and not _is_result(turn)):
            requests.append(turn)
        elif turn["role"] == REMINDER:
            reminders.append(turn["content"])
        else:
            _append_requests(joined, requests, reminders)
            joined.append(turn)
            requests = []
            reminders = []
    _append_requests(joined, requests, reminders)
    return joined


def _append_requests(joined: list[Turn], requests: list[Turn], reminders: list[str]) -> None:
    """Append the requests. The reminders end the result before them if there is one, or else open the first request."""
    if not reminders:
        joined += requests
        return
    text = "\n".join(reminders)
    previous = joined[-1] if joined else None
    if isinstance(previous, dict) and _is_result(previous):
        *earlier_parts, result = previous["content"]
        result = result | {"content": [*result["content"], text_part(f"\n\n{text}")]}
        joined[-1] = previous | {"content": [*earlier_parts, result]}
        joined += requests
    elif requests and isinstance(requests[0], dict):
        joined.append(requests[0] | {"content": [text_part(f"{text}\n"), *requests[0]["content"]]})
        joined += requests[1:]
    else:
        joined.append(make_turn("user", text))
        joined += requests


def _is_result(turn: Row) -> bool:
    return turn["role"] == "user" and bool(turn["content"]) and turn["content"][-1]["type"] == "tool_result"
