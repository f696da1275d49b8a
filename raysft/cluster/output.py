"""This module decides what the user sees while Ray works.

Ray's logs and tracebacks stay out of the terminal, unless `--verbose` is given. In their place the user gets a line for
each piece of news, and for each long wait.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from raysft.cluster.private import PRINT_LOGS, replaced
from raysft.console import say, verbose
from raysft.files import redact

RELAY = "raysft: "
"""A line that a worker prints with this prefix is shown by the driver, without the prefix."""
_FIRST_NOTICE_SECONDS = 5.0
_REPEAT_SECONDS = 20.0
_AUTOSCALER_NEWS = re.compile(
    r"(?:Adding|Removing|Failed to launch) \d+ node[^\"]*|No available node types can fulfill (?!cluster)[^\"]*"
)
_LOST_NODE_OR_WORKER = re.compile(r"has been marked dead|worker died or was killed|killed due to memory pressure")
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_LINE_AFTER_TRACEBACK = re.compile(r'^ +File ".*\n(?: .*\n|\n)*(\S.*)', re.MULTILINE)
_last_shown_at: dict[str, float] = {}


def cause_of(error: BaseException) -> str:
    """Return what went wrong in a task, on one line. Ray wraps it in tracebacks and advice."""
    text = _COLOUR_CODE.sub("", str(error)).strip()
    # The original error reaches the driver only as text, on the line that ends the first traceback.
    match = _LINE_AFTER_TRACEBACK.search(text)
    first_line = text.partition("\n")[0]
    cause = match[1] if match else first_line
    return redact(cause or type(error).__name__).rstrip(".")


@contextmanager
def repeating(action: Callable[[], None], first: float, every: float) -> Iterator[None]:
    """Run `action` in the background during the block: after `first` seconds, and then once in `every` seconds."""
    block_ended = threading.Event()

    def repeat() -> None:
        pause = first
        while not block_ended.wait(pause):
            action()
            pause = every

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        block_ended.set()
        thread.join(5)


@contextmanager
def waiting(what: Callable[[], str], first: float = _FIRST_NOTICE_SECONDS) -> Iterator[None]:
    """Say what the block waits for once it has taken `first` seconds, and again from time to time."""
    began = time.monotonic()

    def announce() -> None:
        say(f"Waiting for {what()} ({time.monotonic() - began:.0f} s).")

    with repeating(announce, first=first, every=_REPEAT_SECONDS):
        yield


@contextmanager
def relayed_output() -> Iterator[None]:
    """Show only what a user needs of the lines that the cluster sends to its driver. Ray would print all, to stdout."""
    with PRINT_LOGS.set_to(_relay):
        yield


def _relay(data: dict[str, Any], ignore_prefix: bool = False) -> None:
    """This replaces Ray's `print_to_stdstream`, and so has its arguments."""
    sender = data.get("pid")
    for line in map(redact, data["lines"]):
        if verbose():
            say(f"({sender}) {line}")
        elif line.startswith(RELAY):
            say(line.removeprefix(RELAY))
        elif line.startswith("Waiting for the server"):
            _say_unless_recent(line)
        elif sender == "autoscaler":
            news = _AUTOSCALER_NEWS.search(line)
            if news:
                _say_unless_recent(f"Autoscaler: {news[0]}")
        elif sender == "raylet":
            loss = _LOST_NODE_OR_WORKER.search(line)
            if loss:
                _say_unless_recent("Ray lost a node." if "marked" in loss[0] else "Ray lost a worker.")


def _say_unless_recent(line: str) -> None:
    """Show a line unless it was shown a moment ago, since a hundred workers may have the same news."""
    if time.monotonic() - _last_shown_at.get(line, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
        _last_shown_at[line] = time.monotonic()
        say(line)


@contextmanager
def quiet(*loggers: str) -> Iterator[None]:
    """Keep these loggers off the console. Ray's log files still get everything."""
    with ExitStack() as stack:
        if not verbose():
            for name in loggers:
                for handler in logging.getLogger(name).handlers:
                    if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
                        stack.enter_context(replaced(handler, "level", logging.CRITICAL))
        yield


@contextmanager
def quiet_ray_data() -> Iterator[None]:
    """Keep Ray Data's logs and progress bars off the console."""
    from ray.data import DataContext

    context = DataContext.get_current()
    with ExitStack() as stack:
        stack.enter_context(quiet("ray.data"))
        if not verbose():
            stack.enter_context(replaced(context, "enable_progress_bars", False))
            stack.enter_context(replaced(context, "print_on_execution_start", False))
        yield
