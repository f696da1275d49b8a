"""Where a long chat may be cut, and what every window of it keeps, so that no answer is trained without its context.

An exchange runs from one user's turn to the next, and its request is the user's messages that open it. A window's
history may start with any exchange, or within one at an assistant turn that follows a tool's result. A position is an
index into the chat's messages.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from raysft.curation.questions import is_greeting
from raysft.rendering.branch import count_opening_system_messages
from raysft.types import Message

_LONGEST_REQUEST = 8
"""At most this many messages at the start of an exchange count as its request."""


class ChatOutline:
    def __init__(self, messages: Sequence[Message]) -> None:
        roles = [message.role for message in messages]
        self._roles = roles
        self.head = count_opening_system_messages(roles)
        """How many system messages open the chat."""
        self._exchanges = [self.head]
        """The position at which each exchange starts."""
        self.starts = [self.head]
        """The positions at which a window's unbroken history may start, in order."""
        for position in range(self.head + 1, len(roles)):
            if roles[position] == "user" and roles[position - 1] != "user":
                self._exchanges.append(position)
                self.starts.append(position)
            elif roles[position] == "assistant" and roles[position - 1] == "tool":
                self.starts.append(position)
        self._opening = self._find_opening(messages)

    def kept(self, start: int) -> list[int]:
        """Return the positions before `start` that its window keeps.

        They are the system prompt, the chat's opening, and the request of the exchange that `start` lies in.
        """
        exchange = self._exchanges[max(0, bisect_right(self._exchanges, start) - 1)]
        positions = {*range(self.head), *self._opening, *self._request(exchange)}
        return sorted([position for position in positions if position < start])

    def nearest(self, turn: int) -> int:
        """Return the index in `starts` of the shortest history that a turn may be trained with.

        That history holds the exchange before the turn, or among tool calls the call before it. `turn` may be the
        position after the last message.
        """
        if turn < len(self._roles) and self._roles[turn] == "user":
            latest = bisect_right(self.starts, turn) - 1
        else:
            latest = bisect_left(self.starts, turn) - 1
        latest = max(0, latest)
        has_earlier_answer = "assistant" in self._roles[self.starts[latest] : turn]
        if has_earlier_answer:
            return latest
        return max(0, latest - 1)

    def _find_opening(self, messages: Sequence[Message]) -> list[int]:
        """Return the positions of the first request that is more than a greeting, and of the answer that closed it."""
        start = self.head
        for exchange in self._exchanges:
            if not all(is_greeting(messages[position].content) for position in self._request(exchange)):
                start = exchange
                break
        opening = self._request(start)
        next_start = next((exchange for exchange in self._exchanges if exchange > start), len(messages))
        last_message = messages[next_start - 1]
        if last_message.role == "assistant" and not last_message.tool_calls:
            opening.append(next_start - 1)  # many templates want the roles to alternate
        return opening

    def _request(self, exchange: int) -> list[int]:
        positions = []
        for position in range(exchange, min(len(self._roles), exchange + _LONGEST_REQUEST)):
            if self._roles[position] == "assistant":
                break
            if self._roles[position] == "user":
                positions.append(position)
        return positions
