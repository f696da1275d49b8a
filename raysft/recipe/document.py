"""A recipe file: its keys, and the line of each."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from raysft import files
from raysft.errors import UsageError

KeyPath = tuple[str | int, ...]
_MOST_BYTES, _MOST_VALUES = 2_000_000, 200_000


@dataclass(frozen=True)
class RecipeFile:
    name: str = "recipe"
    keys: dict[str, Any] = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def where(self, path: KeyPath) -> str:
        """File and line of a key, or of the nearest block around it."""
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}:{self.lines[path]}" if path else self.name


class _Loader(yaml.SafeLoader):
    """Reads `1e-4` as a number, and `no` (Norwegian) and `2:8` as text, as YAML 1.2 does.

    The schema still takes `no` as false.
    """

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_base_60 = tag.endswith((":int", ":float")) and ":" in value  # YAML 1.1 makes 128 of `2:8`
        return self.DEFAULT_SCALAR_TAG if is_base_60 else tag


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(":bool") or first in "tTfF"]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_recipe_file(path: str) -> RecipeFile:
    name, location = files.redact(path), files.locate(path)
    found = files.info(location)
    if found is None or found.is_folder:
        raise UsageError(f"{name}: no such recipe file. Give the path of a YAML file.")
    if re.search(r"\.(jsonl|parquet|arrow|csv|tsv|gz|zst)$", path):
        raise UsageError(f"{name} is data, not a recipe. Give it as a source: on the command line, or under `sources`.")
    if found.size > _MOST_BYTES:
        raise UsageError(f"{name} has {found.size:,} bytes, and a recipe at most {_MOST_BYTES:,}. Is it the data?")
    try:
        loader = _Loader(files.read_bytes(location))
        root = loader.get_single_node()
        if root and _values_in(root, {}) > _MOST_VALUES:
            raise UsageError(f"{name}: its aliases stand for over {_MOST_VALUES:,} values. Write it with fewer.")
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


def _values_in(node: yaml.Node, known: dict[int, int]) -> int:
    """How many values a node has with every alias written out. One that holds itself has too many."""
    if id(node) not in known:
        known[id(node)] = _MOST_VALUES
        inner = [] if isinstance(node, yaml.ScalarNode) else node.value
        children = [part for pair in inner for part in pair] if isinstance(node, yaml.MappingNode) else inner
        size = len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 0  # a long text counts as many
        known[id(node)] = 1 + size + sum(_values_in(child, known) for child in children)
    return known[id(node)]


def _key_lines(root: yaml.Node | None, name: str) -> dict[KeyPath, int]:
    lines: dict[KeyPath, int] = {}
    pending: list[tuple[KeyPath, yaml.Node | None]] = [((), root)]
    seen = set()
    while pending:
        path, node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
        if isinstance(node, yaml.MappingNode):
            children = [(str(key.value), key, value) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(at, item, item) for at, item in enumerate(node.value)]
        for step, marked, child in children:
            line, inner = marked.start_mark.line + 1, (*path, step)
            if inner in lines:
                raise UsageError(f"{name}:{line}: `{step}` is also given on line {lines[inner]}. Keep one of them.")
            lines[inner] = line
            pending.append((inner, child))
    return lines
