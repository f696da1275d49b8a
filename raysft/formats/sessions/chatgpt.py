"""Read ChatGPT's export. A conversation's `mapping` is a tree, with a branch for each edit and regenerated answer.

This file builds the tree and joins the turns of each path. `chatgpt_messages.py` reads one entry of the mapping, and
says where the lists of fields are from.
"""

from collections.abc import Iterator

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.sessions.chatgpt_messages import mapping_entry_turns
from raysft.formats.sessions.events import LogEvent, object_under
from raysft.formats.sessions.known import KnownFields, field_gaps
from raysft.formats.sessions.threads import Thread, build_thread
from raysft.formats.sessions.trees import LogNode, LogTree, paths_through, tree_of_nodes, turns_on
from raysft.formats.sessions.turns import Gap, text_part, untrain_loose_preambles
from raysft.formats.values import Row, as_items

_CONVERSATION = KnownFields(
    "mapping", unreported="current_node title moderation_results safe_urls blocked_urls plugin_ids"
)


def is_chatgpt(row: Row) -> bool:
    mapping = row.get("mapping")
    if not isinstance(mapping, dict):
        return False
    first_entry = next(iter(mapping.values()), None)
    return isinstance(first_entry, dict) and any(key in first_entry for key in ("message", "children", "parent"))


def chatgpt_threads(events: list[LogEvent], context: Context) -> Iterator[Thread]:
    for event in events:
        for path in paths_through(_tree_of(event, context), context):
            thread = build_thread(event, untrain_loose_preambles(turns_on(path), context), context)
            if not isinstance(thread.row, Reject):
                thread = thread._replace(row={"messages": _join_turns(thread.row["messages"])})
            yield thread


def _tree_of(event: LogEvent, context: Context) -> LogTree:
    opening_gaps = _conversation_gaps(event.row, context)
    mapping = object_under(event.row, "mapping")
    entries = {key: object_under(mapping, key) for key in mapping}
    nodes = {key: LogNode(event, mapping_entry_turns(entry, context)) for key, entry in entries.items()}
    listed_under = {}  # an entry may name no parent, and only be among another's `children`
    for key, entry in entries.items():
        for child in as_items("children", entry.get("children")):
            listed_under[str(child)] = key

    for key, node in nodes.items():
        parent_key = entries[key].get("parent") or listed_under.get(key)
        node.parent = nodes.get(str(parent_key))
        if node.parent is None:
            if parent_key and node.turns:
                node.turns.insert(0, Gap("a message's parent is not in the export"))
            node.turns = [*opening_gaps, *node.turns]
    tree = tree_of_nodes(nodes.values())
    if not tree:
        raise Reject("cycle", "its chain of `parent` runs in a circle and reaches no root.")
    return tree


def _conversation_gaps(conversation: Row, context: Context) -> list[Gap]:
    gaps = field_gaps("the conversation", conversation, _CONVERSATION, context)
    if conversation.get("gizmo_id") and not context.ledger.ignores("gizmo_id"):
        remedy = "If it had none that matter, give `ignore_keys: [gizmo_id]`"
        gaps.append(Gap("the export lacks the instructions of the chat's GPT or project", remedy))
    return gaps


def _join_turns(turns: list[Row]) -> list[Row]:
    """Join what the export has in pieces: a text and its call, the results of one call, and a continued answer."""
    joined: list[Row] = []
    for turn in turns:
        previous = joined[-1] if joined else {}
        if "tool_calls" in turn:
            if _is_answer(previous) and turn.get("weight") == 0:
                joined[-1] = previous | {"weight": 0}
            joined.append(turn | {"role": "function_call"})  # the parser joins this role to the text before it
        elif turn["role"] == "tool" and previous.get("role") == "tool":
            joined[-1] = previous | {"content": [*previous["content"], text_part("\n\n"), *turn["content"]]}
        elif _is_answer(turn) and _is_answer(previous) and previous.get("weight") == 0:
            cut_off_parts = [part | {"weight": 0} for part in previous["content"]]
            joined[-1] = turn | {"content": [*cut_off_parts, *turn["content"]]}
        else:
            joined.append(turn)
    return joined


def _is_answer(turn: Row) -> bool:
    return turn.get("role") == "assistant" and "channel" not in turn
