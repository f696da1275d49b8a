"""`where`: a Python expression over a row's keys. simpleeval evaluates it, and only the names here can be called."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from raysft.errors import Reject, Skip, UsageError
from raysft.types import Entry

KeyPath = tuple[str, ...]

_ROW = "row"
"""The whole row, for keys that are not Python names: `row['I-all']`."""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (abs, all, any, bool, float, int, len, max, min, round, sorted, str, sum)},
    **{one.__name__: one for one in (list, set, tuple)},
    "matches": lambda pattern, text: text is not None and re.search(pattern, text) is not None,
}
_TEXT_METHODS = """casefold count endswith find isalpha isascii isdigit islower isupper lower lstrip replace rstrip
    split splitlines startswith strip upper"""
_METHODS = {str: set(_TEXT_METHODS.split()), list: {"count", "index"}, dict: {"get", "items", "keys", "values"}}
_ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_REFUSED = (ast.Lambda, ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.SetComp)
_LOOK_UP = "look up"
"""No expression can spell this name."""


def value_at(value: Any, path: Sequence[str], missing: Any = None) -> Any:
    for key in path:
        if not isinstance(value, dict) or key not in value:
            return missing
        value = value[key]
    return value


class Where:
    def __init__(self, text: str) -> None:
        """Raises UsageError for an expression that cannot be evaluated on any row."""
        self.text = text.strip()
        try:
            tree = ast.parse(f"({self.text}\n)", mode="eval").body
        except (SyntaxError, ValueError) as error:
            advice = "Write it as in Python: `score >= 4 and lang == 'en'`."
            raise UsageError(f"`where: {self.text}` is not an expression: {error.args[0]}. {advice}") from None
        _check(tree, self.text)
        self.paths = list(dict.fromkeys(_paths(tree, _bound_names(tree))))
        """The keys that it reads, such as `("meta", "lang")`."""
        self._tree = _KeysAsLookUps().visit(tree)

    def __reduce__(self) -> tuple[Any, ...]:
        return parsed_where, (self.text,)

    def __call__(self, entries: list[Entry]) -> list[Any]:
        from simpleeval import EvalWithCompoundTypes

        evaluator = EvalWithCompoundTypes(allowed_attrs=_METHODS)
        evaluator.functions = {**_FUNCTIONS, _LOOK_UP: _look_up}
        # A key that a row lacks is None, which is neither less nor greater than anything, and holds nothing.
        evaluator.operators |= {kind: _false_for_none(compare) for kind, compare in _ORDERINGS.items()}
        evaluator.operators |= {ast.In: _is_in, ast.NotIn: lambda item, whole: not _is_in(item, whole)}
        results: list[Any] = []
        for entry in entries:
            row: Any = entry.record
            keys = row if isinstance(row, dict) else {}
            evaluator.names = lambda node, row=row, keys=keys: row if node.id == _ROW else keys.get(node.id)
            try:
                results.append(row if evaluator.eval(self.text, self._tree) else self._filtered())
            except Exception as error:  # whatever the expression's own operations raise
                lacks_a_key = any(value_at(row, path) is None for path in self.paths)
                results.append(self._filtered() if lacks_a_key else self._failed(error))
        return results

    def _filtered(self) -> Skip:
        return Skip("filtered", f"`where: {self.text}` is false.")

    def _failed(self, error: Exception) -> Reject:
        return Reject(
            "where_error",
            f"`where: {self.text}` raised {type(error).__name__}: {error!s:.200}. "
            "Make it hold for every row; float(KEY) reads a number that is stored as text.",
        )


@cache
def parsed_where(text: str) -> Where:
    return Where(text)


def _false_for_none(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: left is not None and right is not None and compare(left, right)


def _is_in(item: Any, whole: Any) -> bool:
    return whole is not None and item in whole


def _look_up(value: Any, key: str) -> Any:
    return None if value is None else value.get(key) if isinstance(value, dict) else value[key]


def _check(tree: ast.expr, text: str) -> None:
    methods = set().union(*_METHODS.values())
    for node in ast.walk(tree):
        if isinstance(node, _REFUSED):
            raise UsageError(f"`where: {text}` cannot use `{ast.unparse(node)}`. A `transform` can run any Python.")
        if isinstance(node, ast.Call):
            is_method = isinstance(node.func, ast.Attribute)
            known = methods if is_method else _FUNCTIONS
            if getattr(node.func, "attr" if is_method else "id", None) not in known:
                raise UsageError(
                    f"`where: {text}` cannot call `{ast.unparse(node.func)}`. It has {', '.join(sorted(known))}. "
                    "A `transform` can run any Python."
                )


def _bound_names(tree: ast.expr) -> set[str]:
    """The variables of its comprehensions."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _key_of(node: ast.AST) -> str | None:
    """The key in `a.key` or `a['key']`."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value
    return node.attr if isinstance(node, ast.Attribute) else None


def _paths(node: Any, bound: set[str]) -> list[KeyPath]:
    keys: KeyPath = ()
    while (key := _key_of(node)) is not None:
        keys, node = (key, *keys), node.value
    if isinstance(node, ast.Name):
        keys = keys if node.id == _ROW else (node.id, *keys)
        return [keys] if keys and node.id not in bound else []
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):  # the name of a function or a method is no key
        children[:1] = [node.func.value] if isinstance(node.func, ast.Attribute) else []
    return [path for child in children for path in _paths(child, bound)]


class _KeysAsLookUps(ast.NodeTransformer):
    """Makes `a.key` and `a['key']` read a key of `a`, even one with the name of a method, such as `values`."""

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            node.func.value = self.visit(node.func.value)
            node.args = list(map(self.visit, node.args))
            return node
        if (key := _key_of(node)) is None:
            return self.generic_visit(node)
        return ast.Call(ast.Name(_LOOK_UP, ast.Load()), [self.visit(node.value), ast.Constant(key)], [])
