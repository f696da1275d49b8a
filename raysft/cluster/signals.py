"""Signal handlers that last for a block."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

TERMINATED = 128 + signal.SIGTERM
"""The exit status after SIGTERM."""


@contextmanager
def handling(number: signal.Signals, handler: Any = None) -> Iterator[None]:
    """Set a signal's handler, if one is given, and put back the present one when the block ends.

    Only the main thread can, so in any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.getsignal(number) or signal.SIG_DFL
    try:
        if handler is not None:
            signal.signal(number, handler)
        yield
    finally:
        signal.signal(number, before)
