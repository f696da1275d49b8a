"""This reads a row that holds a log, and is the only way from `entries.py` to the readers in `sessions/`.

A log's reader turns its events into threads. A thread is one path through the session, as a row that a format reads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raysft.errors import Reject
from raysft.formats.advice.transforms import advise_on_gathered_rows
from raysft.formats.context import Context
from raysft.formats.registry import FORMATS, Format
from raysft.formats.row_parser import refusal_for
from raysft.formats.scored.groups import TemplateKeys
from raysft.formats.seen import Seen
from raysft.formats.sessions.logs import REQUESTS, Session, session_in, threads_of
from raysft.formats.sessions.records import session_entries
from raysft.formats.sessions.threads import Thread
from raysft.formats.values import Row
from raysft.reading.excerpts import HEAD_ROWS
from raysft.recipe.source import Source
from raysft.types import Entry


@dataclass
class LogParser:
    source: Source
    context: Context
    seen: Seen
    template_keys: TemplateKeys | None
    parse_entry: Callable[[Any, str, int, Format | None, Context], Entry]
    """It parses an ordinary row, given its file, its line and its file's format."""

    def entries(self, row: Row, file: str, line: int) -> list[Entry] | None:
        """Return the entries of the log that a row holds, or None if it holds no log."""
        context = self.context
        session = session_in(row, file, line, context)
        if session is None:
            return None
        for event_file in {file, *(event.file for event in session.events)}:
            self.seen.formats[event_file] = session.log.name

        # What the log's reader leaves unread is counted once for the session, and not with each thread.
        context.ledger.clear()
        try:
            threads = threads_of(session, context)
        except Exception as error:
            return [Entry(file, line, refusal_for(error))]
        context.ledger.format_name = session.log.name
        context.ledger.count_record(None, file, line, is_log=True)

        def parse_thread(thread: Thread, thread_context: Context) -> Entry:
            if session.log is REQUESTS:
                return self._parse_request(thread, session, thread_context)
            return self.parse_entry(thread.row, thread.file, thread.line, None, thread_context)

        return session_entries(session.log, threads, context, parse_thread, self.template_keys)

    def _parse_request(self, thread: Thread, session: Session, context: Context) -> Entry:
        """Parse one of several gathered rows that no log's reader knows. Each may be of any format, or of none."""
        named_format = FORMATS.get(context.format or "")
        entry = self.parse_entry(thread.row, thread.file, thread.line, named_format, context)
        if isinstance(entry.record, Reject) and entry.record.reason == "unknown_format":
            first_rows = [event.row for event in session.events[:HEAD_ROWS] if isinstance(event.row, dict)]
            return entry._replace(record=Reject("unknown_format", advise_on_gathered_rows(first_rows, self.source)))
        return entry
