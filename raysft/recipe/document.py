"""This module reads a recipe's YAML file. It keeps the line of each key, so that an error can name it."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from raysft import files
from raysft.errors import UsageError

RecipeKeyPath = tuple[str | int, ...]
"""A key path leads from the top of a recipe to one value, as in `("sources", 0, "weight")`."""

_MAX_BYTES = 2_000_000
_MAX_VALUES = 200_000


@dataclass(frozen=True)
class RecipeFile:
    name: str = "recipe"
    keys: dict[str, Any] = field(default_factory=dict)
    lines: dict[RecipeKeyPath, int] = field(default_factory=dict)

    def where(self, path: RecipeKeyPath) -> str:
        """Return the file and the line of a key, or of the nearest block around it."""
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}:{self.lines[path]}" if path else self.name


class _Loader(yaml.SafeLoader):
    """This loader reads `1e-4` as a number, and `no` (Norwegian) and `2:8` as text, as YAML 1.2 does.

    The schema still takes `no` as false.
    """

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_base_60 = tag.endswith((":int", ":float")) and ":" in value  # YAML 1.1 makes 128 of `2:8`
        return self.DEFAULT_SCALAR_TAG if is_base_60 else tag


# Only words that start with t or f are booleans.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(":bool") or first in "tTfF"]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_recipe_file(path: str) -> RecipeFile:
    name = files.redact(path)
    location = files.locate(path)
    info = files.info(location)
    if info is None or info.is_folder:
        raise UsageError(f"{name}: no such recipe file. Give the path of a YAML file.")
    if re.search(r"\.(jsonl|parquet|arrow|csv|tsv|gz|zst)$", path):
        raise UsageError(f"{name} is data, not a recipe. Give it as a source: on the command line, or under `sources`.")
    if info.size > _MAX_BYTES:
        raise UsageError(f"{name} has {info.size:,} bytes, and a recipe at most {_MAX_BYTES:,}. Is it the data?")
    try:
        loader = _Loader(files.read_bytes(location))
        root = loader.get_single_node()
        if root and _count_values(root, {}) > _MAX_VALUES:
            raise UsageError(f"{name}: its aliases stand for over {_MAX_VALUES:,} values. Write it with fewer.")
        lines = _key_lines(root, name)
        keys = loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "Indent with spaces, and put quotes around a value that has `: `, `*`, `{` or a backslash."
        raise UsageError(f"{name}:{line}: not valid YAML: {error.problem}. {advice}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{name}: not valid YAML: {str(error).splitlines()[0]}. Save it as UTF-8 YAML.") from None
    if not isinstance(keys, dict | None):
        raise UsageError(f"{name}: a recipe is a mapping, with lines such as `model: NAME` and `sources: [FILE]`.")
    return RecipeFile(name, keys or {}, lines)


def _count_values(node: yaml.Node, counts: dict[int, int]) -> int:
    """Count the values of a node as if every alias were written out. `counts` caches the result by the node's id."""
    if id(node) in counts:
        return counts[id(node)]
    counts[id(node)] = _MAX_VALUES  # so that a node that holds itself has too many
    if isinstance(node, yaml.ScalarNode):
        inner = len(node.value) // 100  # a long text counts as many values
    elif isinstance(node, yaml.MappingNode):
        inner = sum(_count_values(key, counts) + _count_values(value, counts) for key, value in node.value)
    else:
        inner = sum(_count_values(child, counts) for child in node.value)
    counts[id(node)] = 1 + inner
    return 1 + inner


class _Child(NamedTuple):
    step: str | int
    """This is the child's key in a mapping, or its index in a list."""
    line: int
    node: yaml.Node


def _children(node: yaml.Node | None) -> list[_Child]:
    if isinstance(node, yaml.MappingNode):
        return [_Child(str(key.value), key.start_mark.line + 1, value) for key, value in node.value]
    if isinstance(node, yaml.SequenceNode):
        return [_Child(index, element.start_mark.line + 1, element) for index, element in enumerate(node.value)]
    return []


def _key_lines(root: yaml.Node | None, name: str) -> dict[RecipeKeyPath, int]:
    """Return the line of every key. Raise UsageError for a key that is given twice."""
    lines: dict[RecipeKeyPath, int] = {}
    pending: list[tuple[RecipeKeyPath, yaml.Node | None]] = [((), root)]
    visited = set()
    while pending:
        parent_path, node = pending.pop()
        if id(node) in visited:
            continue
        visited.add(id(node))
        for child in _children(node):
            path = (*parent_path, child.step)
            if path in lines:
                raise UsageError(
                    f"{name}:{child.line}: `{child.step}` is also given on line {lines[path]}. Keep one of them."
                )
            lines[path] = child.line
            pending.append((path, child.node))
    return lines
