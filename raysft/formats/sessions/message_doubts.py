"""Look for signs that the rows which `messages.py` reads as one chat are several chats, or are out of order.

Each sign is a doubt, which stops the run until the user says how the rows are to be read.
"""

from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from typing import Any

from raysft.formats.context import Context
from raysft.formats.sessions.events import LogEvent
from raysft.formats.values import Row
from raysft.reading.gathering.kinds import BY_FILE, SESSION_IDS, id_text, value_under
from raysft.reading.spellings import ROLES, spellings_in, squeezed

_TURN_KEYS = ("turn", "turn_id", "turn_index", "turn_idx", "turn_number", "message_index", "utterance_idx")
_ORDER_KEYS = (*_TURN_KEYS, "index", "idx", "order", "position", "seq", "sequence", "step", "timestamp", "created_at")
_MESSAGE_KEYS = frozenset(["role", "content", "text", "value", "parts", "name", "tool_call_id", "id"])
_SHORTEST_RANDOM_ID = 16


def usual_role(turn: Row) -> str:
    """Return raysft's name for a turn's role, or else the role as it is."""
    role = str(turn.get("role"))
    return ROLES.get(squeezed(role), role)


def doubt_id_across_files(events: list[LogEvent], context: Context) -> None:
    """Doubt a chat that is gathered from several files by a short id, which each file may count afresh."""
    first_lines: dict[str, int] = {}
    for event in events:
        first_lines.setdefault(event.file, event.line)
    first_row = events[0].row
    id_key = next((key for key in SESSION_IDS if id_text(value_under(first_row, key))), None)
    if len(first_lines) == 1 or id_key is None:
        return
    if len(str(value_under(first_row, id_key))) >= _SHORTEST_RANDOM_ID:
        return
    if _spans_a_cut(list(first_lines.values())) or _have_distinct_turn_numbers([event.row for event in events]):
        return
    finding = f"rows of {len(first_lines)} files have one `{id_key}`"
    other_reading = f"each file counts its chats afresh, give --group-by {BY_FILE},{id_key}"
    context.ledger.doubt("id_across_files", finding, other_reading)


def _spans_a_cut(first_lines: list[int]) -> bool:
    """Return whether a chat begins within one file and goes on at the top of the next, as in a table cut into files."""
    return len(first_lines) == 2 and first_lines[0] != 1 and first_lines[1] == 1


def _have_distinct_turn_numbers(rows: list[Row]) -> bool:
    turn_keys = spellings_in(rows[0], _TURN_KEYS)
    if not turn_keys:
        return False
    numbers = {id_text(value_under(row, turn_keys[0])) for row in rows}
    return len(numbers) == len(rows)


def doubt_rows_in_file_order(turns: list[Row], context: Context) -> None:
    if _may_be_several_chats(turns):
        context.ledger.problems.add("several_chats")
    elif _is_out_of_order(turns):
        context.ledger.problems.add("out_of_order")


def _may_be_several_chats(turns: list[Row]) -> bool:
    """Return whether a system prompt opens a second chat, or some key divides the rows into dialogues."""
    roles = list(map(usual_role, turns))
    if roles[0] == "system" and ("assistant", "system") in pairwise(roles):
        return True
    other_keys = turns[0].keys() - _MESSAGE_KEYS - set(spellings_in(turns[0], _ORDER_KEYS))
    for key in other_keys:
        roles_by_value = defaultdict(set)
        for turn, role in zip(turns, roles, strict=True):
            roles_by_value[id_text(turn.get(key))].add(role)
        dialogues = [speakers for speakers in roles_by_value.values() if len(speakers) > 1]
        if len(dialogues) > max(1, len(roles_by_value) // 2):
            return True
    return False


def _is_out_of_order(turns: list[Row]) -> bool:
    order_keys = spellings_in(turns[0], _ORDER_KEYS)
    if not order_keys:
        return False
    values = [value_under(turn, order_keys[0]) for turn in turns]
    positions = [_as_position(value) for value in values if id_text(value)]
    try:
        return any(later < earlier for earlier, later in pairwise(positions))
    except TypeError:  # the values have no known order
        return False


def _as_position(value: Any) -> Any:
    """Return a number, or a time as ISO 8601 writes it. Return None for any other value."""
    with suppress(TypeError, ValueError):
        return float(value)
    if isinstance(value, str) and value[:4].isdigit():
        return value
    return None
