"""Draw the lines of a tree to the left of its text.

A gutter is what stands before each line of the user's text, so that no such line can pass for one of raysft's own.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from raysft.inspecting.masks import Nesting

_BAR = "│ "
_DEEPEST_DRAWN = 12


class Gutter(NamedTuple):
    first_line: str = _BAR
    other_lines: str = _BAR

    @property
    def closing_line(self) -> str:
        """Return what stands before a remark under the text."""
        return self.other_lines.removesuffix(_BAR) + "╵ "


PLAIN_GUTTER = Gutter()


def tree_gutters(nestings: Iterable[Nesting]) -> Iterator[Gutter]:
    """Yield the gutter of each node of a tree. The nodes must come in depth-first order."""
    rails: list[str] = []  # for each fork above the node, the line that leads down to that fork's later branches
    for nesting in nestings:
        if nesting.is_branch:
            del rails[nesting.depth - 1 :]
            rails.append("   " if nesting.is_last else "│  ")
        outer_rails = "".join(rails[-_DEEPEST_DRAWN:-1])
        if len(rails) > _DEEPEST_DRAWN:
            outer_rails = "…" + outer_rails[1:]
        innermost_rail = rails[-1] if rails else ""
        other_lines = outer_rails + innermost_rail + _BAR
        if not nesting.is_branch:
            yield Gutter(other_lines, other_lines)
        elif nesting.is_last:
            yield Gutter(outer_rails + "└──┐ ", other_lines)
        else:
            yield Gutter(outer_rails + "├──┐ ", other_lines)
