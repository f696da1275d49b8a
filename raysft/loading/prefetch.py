"""The loader reads and collates ahead of the training loop, in background threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")


def map_ahead(
    function: Callable[[_Input], _Output], inputs: Iterable[_Input], depth: int, threads: int = 1
) -> Iterator[_Output]:
    """Work like `map`, but in threads that start at once and stay `depth` inputs ahead.

    Only `function` runs in those threads. The caller's thread takes the inputs from their iterator.
    """
    pool = ThreadPoolExecutor(max_workers=threads, thread_name_prefix="raysft")
    remaining = iter(inputs)
    pending = deque(pool.submit(function, argument) for argument in islice(remaining, depth))

    def outputs() -> Iterator[_Output]:
        try:
            while pending:
                for argument in islice(remaining, 1):
                    pending.append(pool.submit(function, argument))
                yield pending.popleft().result()
        finally:
            # `shutdown(cancel_futures=True)` needs a module that is gone if this runs as Python exits.
            for future in pending:
                future.cancel()
            pool.shutdown(wait=False)

    return outputs()
