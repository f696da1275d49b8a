"""The `where` step, which keeps the rows for which a Python expression over their keys is true.

The expression is never run as it is written. Each name, call and operator in it is rewritten into a call of a function
in `where_values.py`, so it can reach nothing but the row.
"""

import ast
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from raysft.accounting.secrets import without_secrets
from raysft.curation import where_values
from raysft.errors import Reject, Skip, UsageError
from raysft.reading.excerpts import GatheredRows, rows_within
from raysft.types import Entry

WherePath = tuple[str, ...]

_WHOLE_ROW = "row"
"""An expression calls the whole row by this name, for keys that are not Python names: `row['I-all']`."""
# The compiled expression has these two variables. With their brackets, no user's expression can spell them.
_ROW_VARIABLE = "(row)"
_VALUES_VARIABLE = "(values)"

_ALLOWED_NODES = (
    (ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp),
    (ast.Call, ast.keyword, ast.Name, ast.Attribute, ast.Subscript, ast.Slice),
    (ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict),
    (ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.comprehension),
    (ast.boolop, ast.operator, ast.unaryop, ast.cmpop, ast.expr_context),
)


class Where:
    """A checked and compiled expression. Calling it is the step's `apply`."""

    def __init__(self, text: str) -> None:
        """Raise UsageError for an expression that cannot be evaluated on any row."""
        self.text = text.strip()
        self._redacted_text = without_secrets(self.text)
        tree = _parse(self.text)
        loop_variables = _loop_variables(tree)
        self.paths = list(dict.fromkeys(_key_paths(tree, loop_variables)))
        """The keys that the expression reads, such as `("meta", "lang")`."""
        self._is_true_for = _compile(tree, loop_variables)

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled code cannot be pickled, so each worker compiles the text again.
        return parsed_where, (self.text,)

    def __call__(self, entries: list[Entry]) -> list[Any]:
        results: list[Any] = []
        for entry in entries:
            try:
                is_kept = self._is_true_for(entry.record)
            except where_values.MissingValue:
                is_kept = False
            except Exception as error:  # whatever the expression's own operations raise
                results.append(self._reject(error))
                continue
            if is_kept:
                results.append(entry.record)
            else:
                results.append(Skip("filtered", f"`where: {self._redacted_text}` is false."))
        return results

    def _reject(self, error: Exception) -> Reject:
        cause = f"{type(error).__name__}: {without_secrets(str(error)):.200}"
        return Reject("where_error", f"`where: {self._redacted_text}` raised {cause}. Make it hold for every row.")


@cache
def parsed_where(text: str) -> Where:
    return Where(text)


def filter_within_groups(where: Where, entries: list[Entry]) -> list[Any]:
    """Apply `where` to each entry. Of a record that `group_by` has gathered, keep the rows for which it is true."""
    results = where(entries)
    for index, entry in enumerate(entries):
        rows = rows_within(entry.record)
        if rows:
            results[index] = _filter_group(where, entry, rows)
    return results


def _filter_group(where: Where, group: Entry, rows: GatheredRows) -> Any:
    """Return the group with the rows that are kept. One row's error rejects it all, and it is skipped with no row."""
    results = where([group._replace(record=row) for row in rows])
    kept = []
    for (file, line), result in zip(rows.places, results, strict=True):
        if isinstance(result, Skip):
            continue
        if isinstance(result, Reject):
            return result
        kept.append((file, line, result))
    if not kept:
        return results[0]
    return {"rows": GatheredRows(kept)}


def value_at(value: Any, path: Sequence[str], missing: Any = None) -> Any:
    """Follow a path of keys into nested dicts. Return `missing` if it leads nowhere."""
    for key in path:
        if not isinstance(value, dict) or key not in value:
            return missing
        value = value[key]
    return value


def _parse(text: str) -> ast.expr:
    try:
        tree = ast.parse(f"({text}\n)", mode="eval").body  # in brackets, it may run over several lines
    except (SyntaxError, ValueError) as error:
        advice = "Write it as in Python: `score >= 4 and lang == 'en'`."
        raise UsageError(f"`where: {text}` is not an expression: {error.args[0]}. {advice}") from None
    for node in ast.walk(tree):
        if not _is_allowed(node):
            raise UsageError(f"`where: {text}` cannot use `{ast.unparse(node)}`. A `transform` can run any Python.")
        if isinstance(node, ast.Call):
            _check_callee(node.func, text)
    return tree


def _is_allowed(node: ast.AST) -> bool:
    # No bitwise operator is allowed. Users of pandas would mean `and`, `or` and `not` by them.
    if isinstance(node, ast.BinOp):
        return type(node.op).__name__ in where_values.ARITHMETIC
    if isinstance(node, ast.UnaryOp):
        return not isinstance(node.op, ast.Invert)
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Store)  # as a comprehension's target, it would change the row
    return isinstance(node, _ALLOWED_NODES)


def _check_callee(callee: ast.expr, text: str) -> None:
    if isinstance(callee, ast.Attribute):
        known: set[str] = set().union(*where_values.METHODS.values())
        is_known = callee.attr in known
    else:
        known = set(where_values.FUNCTIONS)
        is_known = isinstance(callee, ast.Name) and callee.id in known
    if not is_known:
        raise UsageError(
            f"`where: {text}` cannot call `{ast.unparse(callee)}`. It has {', '.join(sorted(known))}. "
            "A `transform` can run any Python."
        )


def _loop_variables(tree: ast.expr) -> set[str]:
    """Return the names that the expression's comprehensions bind, which are no keys of the row."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _key_paths(node: Any, loop_variables: set[str]) -> list[WherePath]:
    """Return the path of each key that this part of an expression reads."""
    path: WherePath = ()
    while (key := _constant_key(node)) is not None:
        path = (key, *path)
        node = node.value

    if isinstance(node, ast.Name):
        if node.id in loop_variables:
            return []
        if node.id != _WHOLE_ROW:
            path = (node.id, *path)
        return [path] if path else []

    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):  # the name of a function or a method is no key
        children = [*node.args, *node.keywords]
        if isinstance(node.func, ast.Attribute):
            children.insert(0, node.func.value)
    paths = []
    for child in children:
        paths += _key_paths(child, loop_variables)
    return paths


def _constant_key(node: ast.AST) -> str | None:
    """Return the key in `a.key` or `a['key']`, and None for any other node."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value
    return None


def _compile(tree: ast.expr, loop_variables: set[str]) -> Callable[[Any], bool]:
    """Return a function from a row to whether the expression is true for it."""
    body = _call("is_true", _Rewriter(loop_variables).visit(tree))
    expression = ast.fix_missing_locations(ast.Expression(_lambda(body, _ROW_VARIABLE)))
    return eval(compile(expression, "<where>", "eval"), {"__builtins__": {}, _VALUES_VARIABLE: where_values})


def _call(function_name: str, *arguments: Any, keywords: Sequence[ast.keyword] = ()) -> ast.Call:
    """Build a call of a function in `where_values.py`. An argument that is not a node becomes a constant."""
    function = ast.Attribute(ast.Name(_VALUES_VARIABLE, ast.Load()), function_name, ast.Load())
    nodes = [argument if isinstance(argument, ast.expr) else ast.Constant(argument) for argument in arguments]
    return ast.Call(function, nodes, list(keywords))


def _lambda(body: ast.expr, *parameters: str) -> ast.Lambda:
    names = [ast.arg(name) for name in parameters]
    return ast.Lambda(ast.arguments(posonlyargs=[], args=names, kwonlyargs=[], kw_defaults=[], defaults=[]), body)


def _lazy_logic(operands: Sequence[ast.expr], *, is_or: bool) -> ast.Call:
    """Build an `or` or an `and`. Each operand becomes a lambda, so that it is evaluated only if it is needed."""
    return _call("evaluate_logic", is_or, *map(_lambda, operands))


class _Rewriter(ast.NodeTransformer):
    """Removes every attribute and free name, so that the expression reaches only the row and `where_values.py`."""

    def __init__(self, loop_variables: set[str]) -> None:
        self._loop_variables = loop_variables

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._loop_variables:
            return node
        row = ast.Name(_ROW_VARIABLE, ast.Load())
        if node.id == _WHOLE_ROW:
            return row
        return _call("read_key", row, node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return _call("read_item", self.visit(node.value), node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return _call("read_item", self.visit(node.value), self.visit(node.slice))

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        bounds = [None if bound is None else self.visit(bound) for bound in (node.lower, node.upper, node.step)]
        return _call("make_slice", *bounds)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        arguments = list(map(self.visit, node.args))
        keywords = list(map(self.visit, node.keywords))
        if isinstance(node.func, ast.Attribute):
            return _call("call_method", self.visit(node.func.value), node.func.attr, *arguments, keywords=keywords)
        assert isinstance(node.func, ast.Name)  # `_check_callee` allows nothing else
        return _call("call_function", node.func.id, *arguments, keywords=keywords)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return _lazy_logic(list(map(self.visit, node.values)), is_or=isinstance(node.op, ast.Or))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return _call("calculate", type(node.op).__name__, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return ast.UnaryOp(node.op, _call("is_true", operand))
        if isinstance(node.op, ast.UAdd):
            return _call("calculate", "Add", 0, operand)
        return _call("calculate", "Sub", 0, operand)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        operands = list(map(self.visit, [node.left, *node.comparators]))
        comparisons = [
            _call("compare", type(operator).__name__, operands[index], operands[index + 1])
            for index, operator in enumerate(node.ops)
        ]
        if len(comparisons) == 1:
            return comparisons[0]
        return _lazy_logic(comparisons, is_or=False)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return ast.IfExp(_call("is_true", self.visit(node.test)), self.visit(node.body), self.visit(node.orelse))

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        conditions: list[ast.expr] = [_call("is_true", self.visit(condition)) for condition in node.ifs]
        items = _call("call_function", "list", self.visit(node.iter))
        return ast.comprehension(node.target, items, conditions, is_async=0)
