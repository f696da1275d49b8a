"""The registry of the kinds of log.

`formats/log_entries.py` asks `session_in` whether a row holds a log, and `threads_of` for that session's threads. A
new kind of log is a reader in this folder and a line in one of the lists here.
"""

from collections.abc import Iterator
from typing import Any

from raysft.errors import Reject, Skip
from raysft.formats.context import Context
from raysft.formats.registry import format_of
from raysft.formats.secrets import check_secrets
from raysft.formats.sessions import atif, chatgpt, claude_code, codex, langfuse, messages, openhands, pi, spans
from raysft.formats.sessions.events import LogEvent, without
from raysft.formats.sessions.session import LogKind, Session, ThreadKind
from raysft.formats.sessions.threads import Thread
from raysft.formats.values import Row, wrong_type
from raysft.reading.excerpts import GatheredRows
from raysft.reading.gathering import kinds


def _request_threads(events: list[LogEvent], context: Context) -> Iterator[Thread]:
    for event in events:
        yield Thread(event.file, event.line, event.row)


_AGENT_LOGS = [
    LogKind("claude-code", kinds.is_claude_code, claude_code.claude_code_threads),
    LogKind("codex", kinds.is_codex, codex.codex_threads),
    LogKind("pi", kinds.is_pi, pi.pi_threads),
    LogKind("openhands", kinds.is_openhands, openhands.openhands_threads),
    LogKind("openhands", kinds.is_openhands_sdk, openhands.openhands_threads),
]
"""These have an event in each row."""
_ONE_ROW_LOGS = [
    LogKind("atif", atif.is_atif, atif.atif_threads),
    LogKind("chatgpt", chatgpt.is_chatgpt, chatgpt.chatgpt_threads),
    LogKind("spans", spans.holds_spans, spans.span_threads, ThreadKind.CALL, why_empty=spans.NO_CONTENT),
    LogKind("langfuse", langfuse.holds_observations, langfuse.langfuse_threads, ThreadKind.CALL),
]
"""In these, one row can be a whole session."""
_MESSAGE_ROWS = LogKind("message-rows", kinds.is_message, messages.message_threads, ThreadKind.MESSAGES)
REQUESTS = LogKind("requests", lambda row: True, _request_threads, ThreadKind.REQUEST)

_EVENT_LISTS = ("rows", "history", "trajectory", "events")
"""The keys under which a row may list a session's events. Rows that raysft has gathered are under `rows`."""
_SPAN_KEYS = ("resourceSpans", "resource_spans", "batches", "spans", "attributes")
LOG_KEYS = frozenset([*_EVENT_LISTS, *_SPAN_KEYS, "mapping", "observations", "traceId", "trace_id", "schema_version"])
"""A row without any of these holds no log."""


def is_event(row: Row) -> bool:
    """Return whether a respelled row is only a part of a session."""
    return any(log.matches(row) for log in (*_AGENT_LOGS, _MESSAGE_ROWS))


def session_in(row: Row, file: str, line: int, context: Context) -> Session | None:
    """Return the session that a row holds, if it holds one."""
    for one_row_log in _ONE_ROW_LOGS:
        if one_row_log.matches(row):
            return Session(one_row_log, [LogEvent(file, line, row)], {})

    list_key = next((key for key in _EVENT_LISTS if isinstance(row.get(key), list)), None)
    if list_key is None or "messages" in row:
        return None
    event_rows = row[list_key]
    shared_keys = without(row, {list_key})
    if list_key == "rows":
        log = _log_of_gathered_rows(event_rows, shared_keys, context)
    else:
        log = _matching_log(event_rows, _AGENT_LOGS)
    if log is None:
        return None

    places = [(file, line)] * len(event_rows)
    if isinstance(event_rows, GatheredRows):
        places = event_rows.places
    events = [LogEvent(*place, event_row) for place, event_row in zip(places, event_rows, strict=True)]
    return Session(log, events, shared_keys)


def _matching_log(event_rows: list[Any], logs: list[LogKind]) -> LogKind | None:
    objects = [row for row in event_rows if isinstance(row, dict)]
    if objects and "role" in objects[0]:  # no agent's log opens with a message
        return None
    return next((log for log in logs if any(map(log.matches, objects))), None)


def _log_of_gathered_rows(event_rows: list[Any], shared_keys: Row, context: Context) -> LogKind | None:
    log = _matching_log(event_rows, [*_AGENT_LOGS, *_ONE_ROW_LOGS])
    if log is not None:
        return log
    if not event_rows or format_of(shared_keys):  # the row is an ordinary record that has a key `rows`
        return None
    for row in event_rows:
        if isinstance(row, dict) and kinds.is_message(context.keys.respelled(row)):
            return _MESSAGE_ROWS
    return REQUESTS


def threads_of(session: Session, context: Context) -> list[Thread]:
    """Return the threads of a session. Raise Reject where the whole session is refused."""
    log = session.log
    if log.thread_kind is not ThreadKind.REQUEST:  # a request is checked as it is parsed, like any other row
        _check_events(session, context)
    check_secrets(session.shared_keys, context)
    threads = list(log.read_threads(session.events, context))
    if log.thread_kind is ThreadKind.PATH:
        threads = [thread for thread in threads if isinstance(thread.row, Reject) or thread.row["messages"]]
    if not threads:
        raise Skip("status_only", log.why_empty)
    return [_with_keys(thread, session.shared_keys) for thread in threads]


def _check_events(session: Session, context: Context) -> None:
    # A thread that stands alone is searched when it is parsed, so that a secret costs only that thread.
    finds_secrets = not session.log.thread_kind.stands_alone
    for event in session.events:
        if not isinstance(event.row, dict):
            raise wrong_type(f"line {event.line}", event.row, "a JSON object")
        if finds_secrets:
            check_secrets(event.row, context, f"{event.file}:{event.line}")


def _with_keys(thread: Thread, shared_keys: Row) -> Thread:
    if not shared_keys or not isinstance(thread.row, dict):
        return thread
    filled_keys = {key: value for key, value in thread.row.items() if value}
    return thread._replace(row=shared_keys | filled_keys)
