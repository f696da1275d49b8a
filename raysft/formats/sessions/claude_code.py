"""Read Claude Code's sessions. Each line is an entry, with the `parentUuid` of the entry that it follows.

This file puts the entries in order. `claude_tree.py` builds their tree, and `claude_prompts.py` makes threads of each
path through it.
"""

from collections import defaultdict
from collections.abc import Iterator

from raysft.formats.context import Context
from raysft.formats.sessions.claude_prompts import request_setup_of, threads_on_path
from raysft.formats.sessions.claude_responses import cut_off_unfinished
from raysft.formats.sessions.claude_tree import ClaudeTree
from raysft.formats.sessions.events import LogEvent
from raysft.formats.sessions.threads import Thread
from raysft.formats.sessions.trees import paths_through, tree_of_nodes, turns_on


def claude_code_threads(events: list[LogEvent], context: Context) -> Iterator[Thread]:
    linked_events, copied_uuids = _link_forks(events)
    tree = ClaudeTree(events, copied_uuids, context)
    for event in _parents_first(linked_events):
        tree.add(event)
    cut_off_unfinished(tree.responses.values(), context)
    setup = request_setup_of(events)
    for path in paths_through(tree_of_nodes(tree.nodes), context):
        yield from threads_on_path(path[0].event, turns_on(path), setup, context)


def _link_forks(events: list[LogEvent]) -> tuple[list[LogEvent], set[str]]:
    """Give the first entry of each forked subagent the entry that it goes on from as its parent.

    Return the events, and the uuids of those first entries. Each is a copy of the call that made the subagent.
    """
    linked_events = []
    copied_uuids = set()
    fork_points = {}  # by file
    for event in events:
        entry = event.row
        if entry.get("type") == "fork-context-ref":
            fork_points[event.file] = entry.get("parentLastUuid")
        elif "parentUuid" in entry and event.file in fork_points:
            fork_point = fork_points.pop(event.file)
            event = event._replace(row=entry | {"parentUuid": entry["parentUuid"] or fork_point})
            copied_uuids.add(str(entry.get("uuid")))
        linked_events.append(event)
    return linked_events, copied_uuids


def _parents_first(events: list[LogEvent]) -> Iterator[LogEvent]:
    """Yield the events in file order, but hold each back until its parent, which may be logged later, has come."""
    logged_uuids = {str(event.row["uuid"]) for event in events if event.row.get("uuid")}
    yielded_uuids: set[str] = set()
    waiting_by_parent: defaultdict[str, list[LogEvent]] = defaultdict(list)
    for event in events:
        parent_uuid = str(event.row.get("parentUuid"))
        if parent_uuid in logged_uuids and parent_uuid not in yielded_uuids:
            waiting_by_parent[parent_uuid].append(event)
            continue
        ready = [event]
        while ready:
            next_event = ready.pop()
            yield next_event
            uuid = str(next_event.row.get("uuid"))
            yielded_uuids.add(uuid)
            ready += reversed(waiting_by_parent.pop(uuid, []))
    for events_in_a_circle in waiting_by_parent.values():
        yield from events_in_a_circle
