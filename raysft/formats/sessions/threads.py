"""What every kind of log is turned into: threads, each one path through a session, as a row that a format reads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raysft.accounting.table import harm
from raysft.errors import Reject
from raysft.formats.chat.turns import check_paths
from raysft.formats.context import Context
from raysft.formats.values import Row, structure, wrong_type
from raysft.reading.decode import to_json
from raysft.types import Omission


class Event(NamedTuple):
    """A row of a log, with its place."""

    file: str
    line: int
    row: Row


class Thread(NamedTuple):
    file: str
    line: int
    row: Row | Reject
    left_out: tuple[Omission, ...] = ()


class Gap(NamedTuple):
    """Stands among turns where the model saw something that the log lacks."""

    cause: str
    remedy: str | None = None
    """It stands in place of the harm's usual one."""


Turn = Row | Gap


def thread_of(start: Event, turns: list[Turn], context: Context, *, may_greet: bool = False, **keys: Any) -> Thread:
    """The thread of these turns. It ends at a gap, since what follows would be trained without its context.

    `may_greet` says that the assistant may speak first. An agent does not, so its log would lack the request.
    """
    first = next((turn for turn in turns if isinstance(turn, Gap) or turn.get("role") != "system"), {})
    if is_of_the_model(first) and not may_greet:
        turns = [Gap("the log begins after the first request"), *turns]
    end = next((at for at, turn in enumerate(turns) if isinstance(turn, Gap)), len(turns))
    gap = turns[end] if any(map(is_trained, turns[end:])) else None
    if isinstance(gap, Gap) and "context_not_logged" in context.allowed:
        context.ledger.remarks.add("context_not_logged")
        gap, end = None, len(turns)
    messages = [turn for turn in turns[:end] if isinstance(turn, dict)]
    thread = Thread(start.file, start.line, {"messages": messages, **keys})
    if not isinstance(gap, Gap):
        return thread
    refusal = harm("context_not_logged", f"{gap.cause}, so the turns after that are left out", gap.remedy)
    if any(map(is_trained, messages)):
        return thread._replace(left_out=(Omission(refusal.reason, refusal.detail),))
    return thread._replace(row=refusal)


def is_of_the_model(turn: Turn) -> bool:
    """Whether a turn is an answer, or one of its items in OpenAI's Responses API."""
    if isinstance(turn, Gap):
        return False
    kind = str(turn.get("type"))
    return turn.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def is_trained(turn: Turn) -> bool:
    if isinstance(turn, Gap) or turn.get("weight") == 0:
        return False
    return turn.get("role") == "assistant" or str(turn.get("type")).endswith("_call")


def as_history(turns: Iterable[Turn]) -> list[Turn]:
    """Turns that are carried over into a later context. They are trained where they first stood."""
    return [turn if isinstance(turn, Gap) else turn | {"weight": 0} for turn in turns]


def unfinished(turns: Iterable[Turn], context: Context) -> list[Turn]:
    """The turns of an answer that was interrupted, cut off or failed. Later turns see it, and it is not trained."""
    context.ledger.remarks.add("turn_cut_off")
    return as_history(turns)


def without_loose_leads(turns: list[Turn], context: Context) -> list[Turn]:
    """Reasoning or a preamble, which has a `channel`, is trained only if it leads to an answer that is."""
    checked: list[Turn] = []
    for turn in reversed(turns):
        following = checked[-1] if checked else None
        is_lead = isinstance(turn, dict) and "channel" in turn and is_trained(turn)
        if is_lead and not (following and is_of_the_model(following)):
            checked += unfinished([turn], context)
        elif is_lead and following and not is_trained(following):
            checked += as_history([turn])
        else:
            checked.append(turn)
    return checked[::-1]


def said(role: str, content: Any) -> Row:
    return {"role": role, "content": content}


def note_status(kind: Any, row: Row, context: Context) -> None:
    """Name an event that is no part of the chat."""
    context.ledger.unread("status event", {str(kind): row})


def note_rest(row: Row, read: Iterable[str], context: Context) -> None:
    """Name the keys of an entry that are not among those that were read."""
    known = set(read)
    context.ledger.unread("log entry", {key: value for key, value in row.items() if key not in known})


def object_under(row: Row, key: str) -> Row:
    """The object under a key, also where it is saved as text. Empty where there is none."""
    value = structure(key, row.get(key))
    if value is not None and not isinstance(value, dict):
        raise wrong_type(key, value, "an object")
    return value or {}


def objects_under(row: Row, key: str) -> list[Row]:
    value = structure(key, row.get(key)) or []
    if not isinstance(value, list) or not all(isinstance(one, dict) for one in value):
        raise wrong_type(key, value, "a list of objects")
    return value


@dataclass(eq=False)
class Node:
    """Some turns in a log whose entries name their parents."""

    event: Event
    turns: list[Turn] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list)


def paths_of(roots: Iterable[Node], context: Context) -> Iterator[list[Node]]:
    """Each path from a root to a leaf that has a turn."""
    paths = 0
    written_out = 0
    for root in roots:
        path: list[Node] = []
        pending = [(root, 0, 0)]
        while pending:
            node, depth, size = pending.pop()
            path[depth:] = [node]
            if node.turns:
                size += len(to_json(node.turns))
            pending += [(child, depth + 1, size) for child in reversed(node.children)]
            if node.children or not size:
                continue
            paths += 1
            written_out += size
            check_paths(paths, written_out, context)
            yield path.copy()


def turns_on(path: Iterable[Node]) -> list[Turn]:
    return [turn for node in path for turn in node.turns]
