"""A verdict is the result of checking a shape against the definition: its guards, or that the fast path is unsure.

A check is slow, so `layout` and `trials` cache their verdicts here.
"""

from collections.abc import Callable, Hashable
from typing import Any

from raysft.rendering.jinja.guards import Guards
from raysft.rendering.renderer import Unsure

_MAX_VERDICTS = 20_000


class VerdictCache:
    """A key must hold all that decides its verdict. Otherwise a record's samples would depend on earlier records."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, Guards | None] = {}
        """None means that the check raised Unsure."""

    def check_once(self, key: Hashable, check: Callable[..., Guards], *arguments: Any) -> Guards:
        """Return the guards of `check(*arguments)`, or raise its Unsure. The check runs only if the key is new."""
        try:
            guards = self._verdicts[key]
        except KeyError:
            try:
                guards = check(*arguments)
            except Unsure:
                guards = None
            if len(self._verdicts) >= _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = guards
        if guards is None:
            raise Unsure
        return guards
