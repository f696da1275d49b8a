"""The tree of a log whose events name their parents, and the paths through it.

A reader makes a node for each event, or for several that belong together, and then makes a thread of each path.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from raysft.formats.chat.tree import check_tree_size
from raysft.formats.context import Context
from raysft.formats.sessions.events import LogEvent
from raysft.formats.sessions.turns import Gap, Turn
from raysft.reading.decode import to_json
from raysft.reading.gathering.links import Link, depth_first
from raysft.types import leaf_paths


@dataclass(eq=False)
class LogNode:
    """An event, and the turns that it adds to the model's context."""

    event: LogEvent
    turns: list[Turn]
    parent: "LogNode | None" = None


LogTree = list[Link[LogNode]]


def tree_of_nodes(nodes: Iterable[LogNode]) -> LogTree:
    """Return the nodes depth first. Those whose parents run in a circle are left out."""
    return depth_first({node: node.parent for node in nodes})


def paths_through(tree: LogTree, context: Context) -> Iterator[list[LogNode]]:
    """Yield each path from a root to a leaf that has any turn. Raise Reject past the recipe's limits on a tree."""
    if not tree:
        return
    bytes_down_to = {-1: 0}  # by a node's index, the size of the path that ends with it
    for index, link in enumerate(tree):
        bytes_down_to[index] = bytes_down_to[link.parent]
        if link.id.turns:
            bytes_down_to[index] += len(to_json(link.id.turns))

    path_count = 0
    total_bytes = 0
    for path in leaf_paths(tree):
        path_bytes = bytes_down_to[path[-1]]
        if path_bytes:
            path_count += 1
            total_bytes += path_bytes
            check_tree_size(path_count, total_bytes, context)
            yield [tree[index].id for index in path]


def turns_on(path: Iterable[LogNode]) -> list[Turn]:
    return [turn for node in path for turn in node.turns]


def missing_parent_gap(event: LogEvent) -> Gap:
    return Gap(f"the entry that line {event.line:,} follows is not in the log")
