"""Lay out a tree that is given as ids and parent ids.

OpenAssistant's flat table and the readers of logs all build their trees here. `types.leaf_paths` then lists the paths.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Id = TypeVar("Id", bound=Hashable)


@dataclass(slots=True)
class Link(Generic[Id]):
    """A node of a tree that is laid out depth first."""

    id: Id
    parent: int
    """The index of its parent in the layout, or -1 for a root."""


def depth_first(parents: Mapping[Id, Id | None]) -> list[Link[Id]]:
    """Return the nodes depth first, with roots and siblings in the order of `parents`.

    A node whose parent is not among the ids is a root. A node that reaches no root, because its chain of parents runs
    in a circle, is left out.
    """
    # The lists are filled backwards, because the walk takes from the end of `pending`.
    pending: list[Link[Id]] = []
    children: dict[Id | None, list[Id]] = {}
    for node, parent in reversed(list(parents.items())):
        if parent in parents:
            children.setdefault(parent, []).append(node)
        else:
            pending.append(Link(node, -1))
    layout: list[Link[Id]] = []
    while pending:
        link = pending.pop()
        for child in children.get(link.id, ()):
            pending.append(Link(child, len(layout)))
        layout.append(link)
    return layout
