"""The turns that a log's reader makes of its events.

A turn is a message as a row would have it, an item of OpenAI's Responses API, or a gap. A gap marks the place where the
model saw something that the log lacks. A turn with `weight` 0 is history: later turns see it, and it is not trained.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from raysft.formats.context import Context
from raysft.formats.values import Row


class Gap(NamedTuple):
    cause: str
    remedy: str | None = None
    """The user is told this in place of the usual remedy for `context_not_logged`."""


Turn = Row | Gap

NO_SUMMARY = Gap("the history was compacted, and the log has no summary of it")
KEPT_TURNS_MISSING = Gap("the log lacks turns that a compaction kept")


def make_turn(role: str, content: Any, **keys: Any) -> Row:
    return {"role": role, "content": content, **keys}


def text_part(text: Any) -> Row:
    return {"type": "text", "text": text}


def is_from_model(turn: Turn) -> bool:
    """Return whether a turn is an answer, or one of an answer's items in OpenAI's Responses API."""
    if isinstance(turn, Gap):
        return False
    kind = str(turn.get("type"))
    return turn.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def is_trained(turn: Turn) -> bool:
    if isinstance(turn, Gap) or turn.get("weight") == 0:
        return False
    return turn.get("role") == "assistant" or str(turn.get("type")).endswith("_call")


def as_history(turns: Iterable[Turn]) -> list[Turn]:
    """Return copies of the turns that are not trained, as for a later context that repeats them."""
    return [turn if isinstance(turn, Gap) else turn | {"weight": 0} for turn in turns]


def as_cut_off(turns: Iterable[Turn], context: Context) -> list[Turn]:
    """Return as history the turns of an answer that was interrupted, was cut off or failed, and count it."""
    context.ledger.problems.add("turn_cut_off")
    return as_history(turns)


def untrain_loose_preambles(turns: list[Turn], context: Context) -> list[Turn]:
    """Return the turns with each preamble trained only if it leads to an answer that is trained.

    A preamble is a turn with a `channel`: the reasoning or the commentary that comes before an answer.
    """
    backwards: list[Turn] = []
    for turn in reversed(turns):
        is_preamble = isinstance(turn, dict) and "channel" in turn and is_trained(turn)
        if not is_preamble:
            backwards.append(turn)
        elif not backwards or not is_from_model(backwards[-1]):
            backwards += as_cut_off([turn], context)
        elif not is_trained(backwards[-1]):
            backwards += as_history([turn])
        else:
            backwards.append(turn)
    return backwards[::-1]
