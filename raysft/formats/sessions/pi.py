"""Read pi's sessions: a header, and then an entry in each line, with the `parentId` of the entry that it follows.

This file builds the tree, and cuts each path wherever an entry changes the earlier context. `pi_entries.py` reads one
entry, and `pi_context.py` finds what the model saw at the end of a path. The first version of the file has no ids.
"""

from collections.abc import Iterator
from itertools import pairwise

from raysft.formats.context import Context
from raysft.formats.sessions.events import LogEvent
from raysft.formats.sessions.pi_context import changes_context, request_at_end
from raysft.formats.sessions.pi_entries import entry_turns
from raysft.formats.sessions.threads import Thread, build_thread
from raysft.formats.sessions.trees import LogNode, missing_parent_gap, paths_through, tree_of_nodes, turns_on
from raysft.formats.sessions.turns import is_trained


def pi_threads(events: list[LogEvent], context: Context) -> Iterator[Thread]:
    nodes = []
    for session_events in _split_into_sessions(events):
        nodes += _nodes_of(session_events, context)
    for path in paths_through(tree_of_nodes(nodes), context):
        changes = [index for index, node in enumerate(path) if changes_context(node)]
        for start, end in pairwise([0, *changes, len(path)]):
            if any(map(is_trained, turns_on(path[start:end]))):
                request = request_at_end(path[:end], history=set(path[:start]), context=context)
                yield build_thread(path[0].event, request.turns, context, tools=request.tools)


def _split_into_sessions(events: list[LogEvent]) -> list[list[LogEvent]]:
    """Begin a session at each header and at each file. A fork is a session, and repeats its parent's ids."""
    sessions: list[list[LogEvent]] = []
    for event in events:
        if not sessions or event.row.get("type") == "session" or event.file != sessions[-1][0].file:
            sessions.append([])
        sessions[-1].append(event)
    return sessions


def _nodes_of(events: list[LogEvent], context: Context) -> list[LogNode]:
    """Return the nodes of one session. Its root is empty, and gives each thread the place of the first line."""
    root = LogNode(events[0]._replace(row={}), [])
    nodes = [root]
    nodes_by_id: dict[str, LogNode] = {}
    header = None
    previous = None
    for index, event in enumerate(events):
        entry = event.row
        turns = entry_turns(entry, context)
        if "id" not in entry:  # the first version names an entry by its place in the file
            entry = entry | {"id": index, "firstKeptEntryId": entry.get("firstKeptEntryIndex")}

        if "parentId" not in entry:
            parent = previous or root
        elif entry["parentId"] is None:
            parent = header or root
        elif str(entry["parentId"]) in nodes_by_id:
            parent = nodes_by_id[str(entry["parentId"])]
        else:
            parent = LogNode(event._replace(row={}), [missing_parent_gap(event)], root)
            nodes.append(parent)

        node = LogNode(event._replace(row=entry), turns, parent)
        nodes.append(node)
        nodes_by_id[str(entry["id"])] = node
        previous = node
        if index == 0:
            header = node
    return nodes
