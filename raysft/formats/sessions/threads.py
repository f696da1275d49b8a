"""A thread is one path through a session, written as a row that an ordinary format reads.

Every log's reader yields threads. `build_thread` ends one at its first gap, so that no turn is trained without the
context that the model had.
"""

from typing import Any, NamedTuple

from raysft.accounting.table import harm
from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.sessions.events import LogEvent
from raysft.formats.sessions.turns import Gap, Turn, is_from_model, is_trained
from raysft.formats.values import Row
from raysft.types import Omission


class Thread(NamedTuple):
    file: str
    line: int
    row: Row | Reject
    left_out: tuple[Omission, ...] = ()


def build_thread(
    start: LogEvent, turns: list[Turn], context: Context, *, may_greet: bool = False, **keys: Any
) -> Thread:
    """Return the thread of these turns, at the line of `start`. Its row has `keys` beside its messages.

    `may_greet` says that the assistant may speak first. An agent never does, so its log would lack the request.
    """
    if not may_greet and _opens_with_answer(turns):
        turns = [Gap("the log begins after the first request"), *turns]

    messages: list[Row] = []
    gap = None
    for turn in turns:
        if isinstance(turn, Gap):
            gap = turn
            break
        messages.append(turn)
    after_gap = turns[len(messages) :]
    row = {"messages": messages, **keys}

    if gap is None or not any(map(is_trained, after_gap)):
        return Thread(start.file, start.line, row)
    if "context_not_logged" in context.allowed:
        context.ledger.problems.add("context_not_logged")
        row["messages"] = [turn for turn in turns if isinstance(turn, dict)]
        return Thread(start.file, start.line, row)
    refusal = harm("context_not_logged", f"{gap.cause}, so the turns after that are left out", gap.remedy)
    if any(map(is_trained, messages)):
        return Thread(start.file, start.line, row, left_out=(Omission(refusal.reason, refusal.detail),))
    return Thread(start.file, start.line, refusal)


def _opens_with_answer(turns: list[Turn]) -> bool:
    for turn in turns:
        if isinstance(turn, Gap) or turn.get("role") != "system":
            return is_from_model(turn)
    return False
