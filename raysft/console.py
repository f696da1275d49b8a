"""What raysft prints on stderr: notices and progress, and the wording of the counts and sizes in them.

Stdout is kept for a command's result, so that it can be piped.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

# C0 and C1 controls but for newline and tab, the bidirectional overrides, and lone surrogates.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_EVERY_SECONDS = 10.0


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in `1 pack` or `1,200 packs`."""
    if number == 1:
        return f"{number} {noun}"
    return f"{number:,} {noun}s"


def size_text(size: float) -> str:
    """Return a number of bytes in the largest unit that it fills, as in `512 bytes`, `7.3 kB` or `1.2 GB`."""
    for unit, unit_bytes in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= unit_bytes:
            return f"{size / unit_bytes:,.1f} {unit}"
    return counted(int(size), "byte")


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def verbose() -> bool:
    """Return whether `--verbose` was given. It is kept in the environment, so that child processes see it too."""
    return bool(os.environ.get("RAYSFT_VERBOSE"))


def progress(label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
    """Show progress through `total` bytes: as a bar on a terminal, and elsewhere as a line every ten seconds.

    The block gets a function, which it calls with the number of bytes of each part that it finishes.
    """
    if sys.stderr.isatty():
        return _progress_bar(label, total)
    return _progress_lines(label, total)


@contextmanager
def _progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=max(total, 1))
        yield lambda size: bar.advance(task, size)


@contextmanager
def _progress_lines(label: str, total: int) -> Iterator[Callable[[int], None]]:
    done = 0
    start_time = time.monotonic()
    finished = threading.Event()

    def advance(size: int) -> None:
        nonlocal done
        done = min(total, done + size)

    def log_until_finished() -> None:
        while not finished.wait(_LOG_EVERY_SECONDS):
            seconds = time.monotonic() - start_time
            say(f"{label}: {done / max(total, 1):.0%} of {size_text(total)} after {seconds:.0f} s")

    say(f"{label}: {size_text(total)}")
    threading.Thread(target=log_until_finished, daemon=True).start()
    try:
        yield advance
    finally:
        finished.set()
