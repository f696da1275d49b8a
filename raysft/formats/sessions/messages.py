"""Read a table with a message in each row. The rows of one chat are in file order, or they name their parents."""

from collections.abc import Iterator

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.sessions.events import LogEvent, without
from raysft.formats.sessions.message_doubts import doubt_id_across_files, doubt_rows_in_file_order, usual_role
from raysft.formats.sessions.threads import Thread, build_thread
from raysft.formats.sessions.trees import LogNode, LogTree, paths_through, tree_of_nodes, turns_on
from raysft.formats.sessions.turns import Gap
from raysft.formats.values import Row
from raysft.reading.gathering.kinds import id_text, role_key
from raysft.reading.spellings import OUTCOME_KEYS, SYSTEM_KEYS

_RECORD_KEYS = frozenset(["label", "reward", *OUTCOME_KEYS, *SYSTEM_KEYS])
"""The keys that raysft knows and that can belong to a whole record."""
_LINK_KEYS = frozenset(["id", "message_id", "parent_id"])


def message_threads(events: list[LogEvent], context: Context) -> Iterator[Thread]:
    turns = [_as_turn(context.keys.respelled(event.row)) for event in events]
    if not context.is_grouped_by_user:
        doubt_id_across_files(events, context)

    if any("parent_id" in turn and id_text(turn["parent_id"]) for turn in turns):
        for path in paths_through(_tree_of(events, turns), context):
            yield build_thread(path[0].event, turns_on(path), context, may_greet=True)
    else:
        doubt_rows_in_file_order(turns, context)
        record_keys = _take_record_keys(turns, context)
        yield Thread(events[0].file, events[0].line, record_keys | {"messages": turns})


def _as_turn(row: Row) -> Row:
    """Return a copy of a row with its speaker under `role`, and its text under a key that a message may have."""
    if "role" in row and "content" in row:
        return dict(row)
    renames = {role_key(row): "role"}
    if row.keys().isdisjoint(("content", "text", "value", "parts")):
        text_key = "message" if "message" in row else "utterance"
        renames[text_key] = "content"
    return {renames.get(key, key): value for key, value in row.items()}


def _take_record_keys(turns: list[Row], context: Context) -> Row:
    """Remove and return the keys that all rows have alike and that are no message's, such as the chat's `label`."""
    if len(turns) < 2:
        return {}
    record_keys = {}
    for key, value in turns[0].items():
        may_be_of_record = not context.keys.known(key) or key in _RECORD_KEYS
        if may_be_of_record and all(turn.get(key) == value for turn in turns):
            record_keys[key] = value
    for turn in turns:
        for key in record_keys:
            del turn[key]
    return record_keys


def _tree_of(events: list[LogEvent], turns: list[Row]) -> LogTree:
    nodes: dict[str, LogNode] = {}
    for event, turn in zip(events, turns, strict=True):
        message_id = id_text(turn.get("message_id", turn.get("id")))
        if message_id is None or message_id in nodes:
            raise Reject(
                "duplicate_id",
                f"line {event.line:,} needs an `id` of its own, since rows name their parents. If that has another "
                "name, map it in `field_names`.",
            )
        message = without(turn, _LINK_KEYS)
        if "role" in message:
            message["role"] = usual_role(turn)
        nodes[message_id] = LogNode(event, [message])

    for node, turn in zip(nodes.values(), turns, strict=True):
        parent_id = id_text(turn.get("parent_id"))
        if parent_id in nodes:
            node.parent = nodes[parent_id]
        elif parent_id:
            node.turns.insert(0, Gap(f"the parent of line {node.event.line:,} is not among the rows"))

    tree = tree_of_nodes(nodes.values())
    if len(tree) < len(nodes):
        raise Reject("cycle", "a chain of `parent_id` runs in a circle and reaches no root.")
    return tree
