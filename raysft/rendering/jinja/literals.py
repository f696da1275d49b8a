"""The constants in a template's syntax, by which it may tell one text from another."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import nodes

SEARCHES = {"split", "rsplit", "partition", "rpartition", "startswith", "endswith", "replace", "find", "count"}
_DEFAULT_WIDTH = 300
"""Past what `truncate` and `wordwrap` cut at, unasked."""


@dataclass(frozen=True)
class Literals:
    strings: frozenset[str]
    searched: frozenset[str]
    """Those that it looks for in text, and on finding which it may act otherwise."""
    searched_by_name: frozenset[str]
    """The same, where it looks for a variable's value."""
    compared: frozenset[str]
    """Those that it may find a whole text equal to."""
    largest: int
    """No length that it tests or cuts at is larger."""


def literals_of(syntax: nodes.Template) -> Callable[[Mapping[str, Any]], Literals]:
    """What gives the literals under some variables. The syntax is read at once, since compiling alters it."""
    every = list(syntax.find_all(nodes.Node))  # a walk takes half as long as parsing
    assigned: dict[str, set[str]] = {}
    for one in every:
        if isinstance(one, nodes.Assign) and isinstance(one.node, nodes.Const | nodes.List | nodes.Tuple):
            assigned.setdefault(getattr(one.target, "name", ""), set()).update(_constants(one.node))
    constants = [one.value for one in every if isinstance(one, nodes.Const)]
    sought = list(_sought(every))
    tests = [one for one in every if isinstance(one, nodes.Compare | nodes.Test | nodes.Filter)]
    searched = frozenset(text for operand in sought for text in _constants(operand) if text.strip())
    compared = frozenset(text for test in tests for text in _constants(test) if len(text) <= 64)
    sought_names, tested_names = _names(sought), _names(tests)

    def under(variables: Mapping[str, Any]) -> Literals:
        def values(names: set[str]) -> set[str]:
            return {text for name in names for text in (*_strings_in(variables.get(name)), *assigned.get(name, ()))}

        numbers = [number for number in (*constants, *variables.values()) if type(number) is int]
        return Literals(
            frozenset(_strings_in(constants)),
            searched,
            frozenset(text for text in values(sought_names) if text.strip()),
            compared | values(tested_names),
            max([_DEFAULT_WIDTH, *map(abs, numbers)]),
        )

    return under


def _names(operands: Sequence[nodes.Node]) -> set[str]:
    found = (one for operand in operands for one in (operand, *operand.find_all(nodes.Name)))
    return {one.name for one in found if isinstance(one, nodes.Name)}


def _strings_in(value: Any) -> list[str]:
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str)]


def _constants(node: nodes.Node) -> list[str]:
    found = (node, *node.find_all(nodes.Const))
    return [one.value for one in found if isinstance(one, nodes.Const) and isinstance(one.value, str)]


def _sought(every: Sequence[nodes.Node]) -> Iterator[nodes.Expr]:
    for node in every:
        if isinstance(node, nodes.Compare) and node.ops[0].op in ("in", "notin"):
            # `'content' in message` asks for a key; `'word' in message.content` searches a text.
            is_key = isinstance(node.expr, nodes.Const) and str(node.expr.value).isidentifier()
            if not is_key or re.search("content|text", repr(node.ops[0].expr)):
                yield node.expr
        elif isinstance(node, nodes.Call | nodes.Filter):
            name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", None)
            yield from node.args[:1] if name in SEARCHES else ()
