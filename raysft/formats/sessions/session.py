"""The types that describe a kind of log, and one session of it. `logs.py` lists the kinds."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from raysft.formats.context import Context
from raysft.formats.sessions.events import LogEvent
from raysft.formats.sessions.threads import Thread
from raysft.formats.values import Row


class ThreadKind(Enum):
    """What the threads of a log are, which decides how they are checked and merged."""

    PATH = auto()
    """A path through the session of an agent or a chat app."""
    MESSAGES = auto()
    """A chat from a table with a message in each row."""
    CALL = auto()
    """One call of a model in a trace, with all of its history."""
    REQUEST = auto()
    """A row of any ordinary format, which shares a session's id with other rows."""

    @property
    def stands_alone(self) -> bool:
        """Whether each thread is a request of its own, which repeats the history of earlier ones."""
        return self in (ThreadKind.CALL, ThreadKind.REQUEST)


class LogKind(NamedTuple):
    name: str
    matches: Callable[[Row], bool]
    """It tells whether a row is an event of such a log."""
    read_threads: Callable[[list[LogEvent], Context], Iterable[Thread]]
    thread_kind: ThreadKind = ThreadKind.PATH
    why_empty: str = "it has status events alone, and no turn of a chat."
    """The user is told this of a session without threads."""


class Session(NamedTuple):
    log: LogKind
    events: list[LogEvent]
    shared_keys: Row
    """The keys beside the list of events, which bear on each thread."""
