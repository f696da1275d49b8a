"""Where a long chat may be cut, and what every part of it keeps, so that no answer is trained without its context."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from raysft.curation.questions import is_greeting
from raysft.rendering.branch import head_of
from raysft.types import Message

_MOST_REQUESTS = 8
"""Messages at the start of an exchange that count as its request."""


class Outline:
    """An exchange runs from one user's turn to the next. Within one, a part may also start at a turn after a result."""

    def __init__(self, messages: Sequence[Message]) -> None:
        roles = self._roles = [message.role for message in messages]
        self.head = head_of(roles)
        later = range(self.head + 1, len(roles))
        self._exchanges = [self.head, *(at for at in later if roles[at] == "user" and roles[at - 1] != "user")]
        rounds = [at for at in later if roles[at] == "assistant" and roles[at - 1] == "tool"]
        self.starts = sorted(self._exchanges + rounds)
        """The positions at which a part's unbroken history may start."""
        asking = (
            at for at in self._exchanges if any(not is_greeting(messages[one].content) for one in self._request(at))
        )
        first = next(asking, self.head)
        end = next((at for at in self._exchanges if at > first), len(roles)) - 1
        # Many templates want the roles to alternate, so the request keeps the answer that closed it.
        is_answered = roles[end] == "assistant" and not messages[end].tool_calls
        self._opening = [*self._request(first), *[end] * is_answered]

    def _request(self, exchange: int) -> list[int]:
        positions = []
        for at in range(exchange, min(len(self._roles), exchange + _MOST_REQUESTS)):
            if self._roles[at] == "assistant":
                break
            positions += [at] * (self._roles[at] == "user")
        return positions

    def kept(self, start: int) -> list[int]:
        """The positions before `start` in its part: the system prompt, the first exchange, and its own request."""
        own = self._exchanges[max(0, bisect_right(self._exchanges, start) - 1)]
        return sorted({at for at in (*range(self.head), *self._opening, *self._request(own)) if at < start})

    def nearest(self, turn: int) -> int:
        """The index in `starts` of the last that leaves a turn the exchange before it, or among calls the call before.

        `turn` may be the position after the last message.
        """
        is_request = turn < len(self._roles) and self._roles[turn] == "user"
        last = max(0, bisect_left(self.starts, turn + is_request) - 1)
        opens_exchange = "assistant" not in self._roles[self.starts[last] : turn]
        return max(0, last - opens_exchange)
