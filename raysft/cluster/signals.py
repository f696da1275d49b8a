"""These context managers set a signal's handler or mask during a block, and restore it afterwards."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

TERMINATED = 128 + signal.SIGTERM
"""The exit status after SIGTERM."""


@contextmanager
def handling(signal_number: signal.Signals, handler: Any = None) -> Iterator[None]:
    """Set a signal's handler, if one is given, and restore the previous one when the block ends.

    Only the main thread can set handlers, so in any other thread this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.getsignal(signal_number) or signal.SIG_DFL
    try:
        if handler is not None:
            signal.signal(signal_number, handler)
        yield
    finally:
        signal.signal(signal_number, previous_handler)


@contextmanager
def sigterm_masked(masked: bool) -> Iterator[None]:
    """Block or unblock SIGTERM in this thread. A process that it starts keeps that setting, and hands it on.

    Only Linux ends Ray's processes with their parent. Elsewhere Ray needs SIGTERM for that, and this does nothing.
    """
    if sys.platform != "linux":
        yield
        return
    action = signal.SIG_BLOCK if masked else signal.SIG_UNBLOCK
    previous_mask = signal.pthread_sigmask(action, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
