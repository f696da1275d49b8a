"""The functions that a `where` expression runs as. `where.py` builds calls to the public ones by name.

They differ from Python in two ways. A key that a row lacks is None, and raises no KeyError. And a text that spells a
number or a boolean counts as one where that is needed, since a CSV file has only text. Operators go by the names of
their `ast` classes, such as `Lt` and `Add`.
"""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

from raysft.accounting.secrets import without_secrets

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_BOOLEANS = {"true": True, "false": False}
_TEXT_METHODS = """casefold count endswith find isalpha isascii isdigit islower isupper lower lstrip replace rstrip
    split splitlines startswith strip upper"""
METHODS: dict[type, set[str]] = {
    str: set(_TEXT_METHODS.split()),
    list: {"count", "index"},
    dict: {"get", "items", "keys", "values"},
}
_ORDERINGS = {"Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge}
ARITHMETIC = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Pow": operator.pow,
}

make_slice = slice


class MissingValue(Exception):
    """A value that the row lacks was needed. Unless another operand decides, the row is filtered."""


def read_key(row: Any, key: str) -> Any:
    if isinstance(row, dict):
        return row.get(key)
    return None


def read_item(container: Any, key: Any) -> Any:
    """Evaluate `container.key` or `container[key]`."""
    if container is None:
        return None
    if isinstance(container, dict):
        return container.get(key)
    return container[key]


def is_true(value: Any) -> bool:
    return bool(_interpret(value))


def compare(name: str, left: Any, right: Any) -> bool:
    """Evaluate one comparison. None is neither less nor greater than anything, and holds nothing."""
    if name in ("In", "NotIn"):
        return _is_in(left, right) == (name == "In")
    if name in ("Is", "IsNot"):
        if isinstance(right, bool):
            left = _interpret(left)
        return (left is right) == (name == "Is")
    if name in _ORDERINGS:
        left, right = _coerce(left, right, even_two_texts=True)
        if left is None or right is None:
            return False
        return _ORDERINGS[name](left, right)
    left, right = _coerce(left, right, even_two_texts=False)
    return (left == right) == (name == "Eq")


def calculate(name: str, left: Any, right: Any) -> Any:
    return _call_unless_missing(ARITHMETIC[name], *_coerce(left, right, even_two_texts=True))


def evaluate_logic(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """Evaluate an `or` or an `and`. An operand that decides the result does so even if an earlier one has failed."""
    failures = []
    value = None
    for operand in operands:
        try:
            value = operand()
        except Exception as error:
            failures.append(error)
            continue
        if is_true(value) == is_or:  # a true operand decides an `or`, and a false one an `and`
            return value
    if failures:
        # A real error goes before a missing value, and the order of the operands makes no difference.
        raise min(failures, key=lambda error: (isinstance(error, MissingValue), repr(error)))
    return value


def call_function(name: str, *arguments: Any, **options: Any) -> Any:
    return FUNCTIONS[name](*arguments, **options)


def call_method(value: Any, name: str, *arguments: Any, **options: Any) -> Any:
    if value is None:
        raise MissingValue
    if name not in METHODS.get(type(value), ()):
        raise TypeError(f"a value of the type {type(value).__name__} has no `{name}`")
    return getattr(value, name)(*arguments, **options)


def _interpret(value: Any) -> Any:
    """Return the number or the boolean that a text spells, None for an empty text, and any other value as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text:
        return None
    if _NUMBER.fullmatch(value):
        return int(value) if text.lstrip("+-").isdigit() else float(value)
    return _BOOLEANS.get(text.lower(), value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _coerce(left: Any, right: Any, *, even_two_texts: bool) -> tuple[Any, Any]:
    """Read a text as a number where the other operand is one. With `even_two_texts`, also where both spell numbers."""
    if isinstance(left, str) and isinstance(right, str):
        interpreted = (_interpret(left), _interpret(right))
        if even_two_texts and all(map(_is_number, interpreted)):
            return interpreted
        return left, right
    if not (_is_number(left) or _is_number(right)):
        return left, right
    interpreted = (_interpret(left), _interpret(right))
    for operand in interpreted:
        if isinstance(operand, str):
            raise TypeError(f"the text {without_secrets(operand)!r:.60} stands beside a number, and is none")
    return interpreted


def _is_in(wanted: Any, container: Any) -> bool:
    if isinstance(container, list | tuple | set) and (_is_number(wanted) or all(map(_is_number, container))):
        return any(compare("Eq", wanted, member) for member in container)
    if container is None or (wanted is None and isinstance(container, str)):
        return False
    return wanted in container


def _call_unless_missing(function: Callable[..., Any], *values: Any, **options: Any) -> Any:
    if any(value is None for value in values):
        raise MissingValue
    return function(*values, **options)


def _on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that a missing argument raises MissingValue."""
    return lambda *values, **options: _call_unless_missing(function, *values, **options)


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function as `_on_values` does, and read its arguments, or the items of its only one, as numbers."""

    def call(*values: Any, **options: Any) -> Any:
        if len(values) == 1 and isinstance(values[0], Iterable) and not isinstance(values[0], str):
            numbers = tuple(map(_interpret, values[0]))
            if any(number is None for number in numbers):
                raise MissingValue
            return function(numbers, **options)
        return _call_unless_missing(function, *map(_interpret, values), **options)

    return call


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: _on_numbers(function) for function in (abs, float, int, max, min, round, sum)},
    **{function.__name__: _on_values(function) for function in (len, list, set, sorted, tuple)},
    "all": _on_values(lambda values: all(map(is_true, values))),
    "any": _on_values(lambda values: any(map(is_true, values))),
    "bool": is_true,
    "str": str,
    "matches": lambda pattern, text: text is not None and re.search(pattern, text) is not None,
}
