"""The watch is a Jinja sandbox that runs a template on placeholders, and checks all that the template does to them.

A placeholder is one private-use character. It stands for a JSON object, or for a text that is not empty and has no
white space at its ends. An operation on it is allowed only if this file lists it as giving the same result for every
real text, or for every text that meets a guard, which is then recorded. Any other operation raises Unsure.
"""

import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from itertools import pairwise
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.runtime import Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer
from markupsafe import Markup

from raysft.rendering.jinja.guards import GuardKind, TextGuard
from raysft.rendering.jinja.sandbox import Sandbox
from raysft.rendering.renderer import Unsure

FIRST_PLACEHOLDER = 0xF0000
"""The placeholder of text number n is the character with this code point plus n."""
PLACEHOLDER = re.compile("([\U000f0000-\U0010ffff])")

_SEARCH_METHODS = {"split", "rsplit", "partition", "rpartition", "startswith", "endswith", "replace", "count"}
_SEARCH_METHODS_WITH_OFFSETS = {"startswith", "endswith", "count"}
"""A number among the arguments of these methods is an offset in the text."""
_STRIP_METHODS = {"strip", "lstrip", "rstrip"}

_OPERATORS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "gt": operator.gt,
    "gteq": operator.ge,
    "lt": operator.lt,
    "lteq": operator.le,
}
_OPERATOR_OF_TEST = {"==": "eq", "equalto": "eq", "!=": "ne"}
_EMPTINESS_COMPARISONS = (("gt", 0), ("eq", 0), ("ne", 0), ("gteq", 1), ("lt", 1))
"""A length that is compared in one of these ways gives the same result for every text that is not empty."""

_TYPE_TESTS = {
    *("defined", "undefined", "none", "sameas", "string", "mapping", "iterable", "sequence"),
    *("number", "integer", "float", "boolean", "true", "false"),
}
_LIST_FILTERS = {
    *("first", "last", "list", "length", "count", "reverse", "items", "join"),
    *("map", "select", "reject", "selectattr", "rejectattr"),
}
"""These move or count the items of a list. They look into an item only through another filter or test."""


def _raise_unsure(*_arguments: Any) -> NoReturn:
    raise Unsure


class JsonPlaceholder(Mapping[str, Any]):
    """This stands for an object that is not empty. A template may only test its truth, and write it as JSON."""

    def __init__(self, placeholder: str) -> None:
        self._placeholder = placeholder  # The sandbox hides a name with an underscore from the template.

    def __bool__(self) -> bool:
        return True

    __getitem__ = __iter__ = __len__ = __repr__ = _raise_unsure


class _UnknownLength:
    """This stands for the length of a text with a placeholder. All that is known is that it is not 0."""

    __repr__ = __eq__ = __hash__ = _raise_unsure


class _WatchedMarkup(Markup):
    """This replaces the Markup that the filters `safe` and `escape` return.

    Markup escapes each text that is joined to it. That would change a real text, but would not show on a placeholder.
    """

    @classmethod
    def escape(cls, text: Any, /) -> "_WatchedMarkup":
        if not isinstance(text, Markup):
            _require_known(text)
        return super().escape(text)


def _has_placeholder(value: Any) -> bool:
    if isinstance(value, str):
        return PLACEHOLDER.search(value) is not None
    if isinstance(value, dict):
        return any(map(_has_placeholder, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_placeholder, value))
    return isinstance(value, JsonPlaceholder | _UnknownLength)


def _require_known(value: Any) -> Any:
    """Return the value, or raise Unsure if there is a placeholder anywhere in it."""
    if _has_placeholder(value):
        raise Unsure
    return value


def _require_known_if_string(value: Any) -> Any:
    """Return a value that is about to be indexed or iterated. A list may hold placeholders, but a string may not."""
    if isinstance(value, str):
        _require_known(value)
    return value


def _literals_of(text: str) -> list[str]:
    """Return the known parts of a text, which stand before, between and after its placeholders."""
    return PLACEHOLDER.split(text)[::2]


class _InsertChecks(NodeTransformer):
    """Jinja compiles some operations to bare Python, which a sandbox does not see. This sends them through filters."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.Compare):  # a == b, a in b, a < b < c
            operators_and_operands: list[nodes.Expr] = []
            for operand in node.ops:
                operators_and_operands += [nodes.Const(operand.op), operand.expr]
            return _filter_node("_compare", node.expr, *operators_and_operands)
        if isinstance(node, nodes.ScopedEvalContextModifier):  # {% autoescape %}, which escapes all that it writes
            refusal = _filter_node("_raise_unsure", nodes.Const("", lineno=node.lineno))
            return nodes.Output([refusal], lineno=node.lineno)
        if isinstance(node, nodes.Getitem):  # a[b]
            node.node = _filter_node("_require_known_if_string", node.node)
            if not isinstance(node.arg, nodes.Const | nodes.Slice):
                node.arg = _filter_node("_require_known", node.arg)
        elif isinstance(node, nodes.For):  # {% for a in b %}
            node.iter = _filter_node("_require_known_if_string", node.iter)
        elif isinstance(node, nodes.Mod):  # a % b, which formats a string
            node.left = _filter_node("_require_known", node.left)
            node.right = _filter_node("_require_known", node.right)
        elif isinstance(node, nodes.Pair):  # {a: b}
            node.key = _filter_node("_require_known", node.key)
        return node


def _filter_node(name: str, value: Any, *arguments: nodes.Expr) -> nodes.Expr:
    """Return the syntax of `value | name(*arguments)`."""
    return nodes.Filter(
        value, name, list(arguments), [], None, None, lineno=value.lineno, environment=value.environment
    )


def _intercepted(name: str, function: Any, intercept: Callable[[str, Any, list[Any]], Any]) -> Callable[..., Any]:
    """Wrap a filter or a test. `intercept` runs first, and returns the result, or None to let the function run."""
    # Jinja passes some functions its context or its environment before the value.
    value_index = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = intercept(name, args[value_index], [*args[value_index + 1 :], *kwargs.values()])
        if result is None:
            result = function(*args, **kwargs)
        if type(result) is Markup:
            return _WatchedMarkup(result)
        return result

    return wrapper


class Watch(Sandbox):
    def __init__(self) -> None:
        super().__init__()
        self.guards: set[TextGuard] = set()
        """The guards that the renderings so far rest on. The caller clears this before it renders."""
        self.filters = {
            name: _intercepted(name, function, self._intercept_filter) for name, function in self.filters.items()
        }
        self.tests = {name: _intercepted(name, function, self._intercept_test) for name, function in self.tests.items()}
        # `_InsertChecks` puts these filters into the template.
        self.filters |= {
            "_compare": self._compare,
            "_require_known": _require_known,
            "_require_known_if_string": _require_known_if_string,
            "_raise_unsure": _raise_unsure,
        }

    def parse(self, *args: Any, **kwargs: Any) -> Any:
        return _InsertChecks().visit(super().parse(*args, **kwargs))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if attribute.startswith("format"):  # The sandbox wraps `str.format`, so `call` would not see its string.
            _require_known(obj)
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A keyword with an underscore is Jinja's own.
        arguments = [*args, *(value for keyword, value in kwargs.items() if not keyword.startswith("_"))]
        if type(function) is BuiltinMethodType:
            owner = function.__self__
            if isinstance(owner, str):
                self._check_string_method(owner, function.__name__, arguments)
            elif isinstance(owner, dict):
                _require_known(arguments[:1])  # Only the key matters: `get` may have a text as its default.
            else:
                _require_known([owner, arguments])
        elif not (isinstance(function, Macro) or function is Namespace or function is dict):
            # A macro is watched itself, and the other two only store their arguments.
            _require_known(arguments)
        return super().call(context, function, *args, **kwargs)

    def _intercept_filter(self, name: str, value: Any, arguments: list[Any]) -> Any:
        """Return the filter's result, or None if the real filter may run. Raise Unsure if it is not allowed."""
        is_string = isinstance(value, str)
        if name in ("default", "d") or (name in _LIST_FILTERS and not is_string):
            return None
        # An iterator cannot be searched without using it up, so it is taken to have a placeholder.
        if not (_has_placeholder(value) or _has_placeholder(arguments) or isinstance(value, Iterator)):
            return None
        if name == "tojson" and not any(arguments):
            return _json_with_placeholders(value)
        if not is_string:
            raise Unsure
        if name in ("length", "count"):
            return _UnknownLength()
        if name == "trim":
            self._check_string_method(value, "strip", arguments)
        elif name == "replace":
            self._check_string_method(value, "replace", arguments)
        elif name not in ("string", "safe"):
            raise Unsure
        return None

    def _intercept_test(self, name: str, value: Any, arguments: list[Any]) -> bool | None:
        """Return the result of `value is name(*arguments)`, or None if the real test may run."""
        if name in _TYPE_TESTS or not _has_placeholder([value, arguments]):
            return None
        if not arguments:  # A test such as `is lower` looks into the text.
            raise Unsure
        return self._compare(value, _OPERATOR_OF_TEST.get(name, name), *arguments)

    def _compare(self, left: Any, operator_name: str, right: Any, *rest_of_chain: Any) -> bool:
        """Evaluate a comparison. In a chain such as `a < b < c`, further operators and operands follow."""
        if operator_name == "in":
            is_true = self._is_in(left, right)
        elif operator_name == "notin":
            is_true = not self._is_in(left, right)
        elif isinstance(left, _UnknownLength) and (operator_name, right) in _EMPTINESS_COMPARISONS:
            is_true = _OPERATORS[operator_name](1, right)
        elif operator_name == "eq":
            is_true = self._are_equal(left, right)
        elif operator_name == "ne":
            is_true = not self._are_equal(left, right)
        elif operator_name in _OPERATORS:
            is_true = _OPERATORS[operator_name](_require_known(left), _require_known(right))
        else:
            raise Unsure
        if is_true and rest_of_chain:
            return self._compare(right, *rest_of_chain)
        return is_true

    def _are_equal(self, left: Any, right: Any) -> bool:
        if _has_placeholder(right):
            return self._equals_known(right, left)
        if _has_placeholder(left):
            return self._equals_known(left, right)
        return left == right

    def _equals_known(self, unknown: Any, other: Any) -> bool:
        """Compare a value that has a placeholder with another value. The answer is False, or else Unsure."""
        if isinstance(unknown, str):
            if isinstance(other, str):
                self._guard_inequality(unknown, _require_known(other))
            return False
        if isinstance(unknown, _UnknownLength) or isinstance(other, list | tuple | Mapping):
            raise Unsure
        return False  # One is a container, and the other is not.

    def _guard_inequality(self, text: str, known_text: str) -> None:
        """Rule out the real text that would make a text with placeholders equal to a known text."""
        pattern = "(.+)".join(map(re.escape, _literals_of(text)))
        match = re.fullmatch(pattern, known_text, re.DOTALL)
        if not match:
            return
        if len(match.groups()) > 1:  # Several placeholders could share the known text in more than one way.
            raise Unsure
        self.guards.add(TextGuard(GuardKind.EQUALS, match[1]))

    def _is_in(self, member: Any, container: Any) -> bool:
        if isinstance(container, list | tuple) or (isinstance(container, dict) and _has_placeholder(member)):
            return any(self._are_equal(member, candidate) for candidate in container)
        _require_known(member)
        if isinstance(container, str):
            self._guard_search(container, member)
        return member in container

    def _guard_search(self, text: str, sought: Any) -> None:
        """Make sure that a search finds in a text with placeholders just what it would find in the real text.

        A guard rules out a match inside a placeholder. A match across a placeholder's edge must be impossible.
        """
        literals = _literals_of(text)
        if len(literals) == 1:
            return
        placeholders_touch = "" in literals[1:-1]
        if placeholders_touch or not isinstance(sought, str) or not sought:
            raise Unsure
        # An edge could lie between any two characters of the match, but a real text has no white space at its ends.
        for character, next_character in pairwise(sought):
            may_enter = not next_character.isspace() and any(literal.endswith(character) for literal in literals[:-1])
            may_leave = not character.isspace() and any(literal.startswith(next_character) for literal in literals[1:])
            if may_enter or may_leave:
                raise Unsure
        self.guards.add(TextGuard(GuardKind.CONTAINS, sought))

    def _check_string_method(self, text: str, method: str, arguments: list[Any]) -> None:
        """Raise Unsure unless `text.method(*arguments)` treats a placeholder as it would treat the real text."""
        if method == "join":
            _require_known_if_string(arguments[0])
            return
        first_argument = _require_known(arguments[0]) if arguments else None
        has_offset = method in _SEARCH_METHODS_WITH_OFFSETS and any(type(argument) is int for argument in arguments)
        if method in _SEARCH_METHODS and not has_offset:
            alternatives = first_argument if isinstance(first_argument, tuple) else [first_argument]
            for sought in alternatives:
                self._guard_search(text, sought)
            return
        strips_only_white_space = method in _STRIP_METHODS and not (first_argument or "").strip()
        if not strips_only_white_space:
            _require_known([text, arguments])


def _json_with_placeholders(value: Any) -> str:
    """Return a value's JSON, with a bare placeholder for each JsonPlaceholder in it.

    Raise Unsure if the value holds the placeholder of a text, since the real text might need escaping.
    """
    object_placeholders = []

    def write_object(unknown: Any) -> str:
        if not isinstance(unknown, JsonPlaceholder):
            raise Unsure
        object_placeholders.append(unknown._placeholder)
        return unknown._placeholder

    text = json.dumps(value, ensure_ascii=False, default=write_object)
    if PLACEHOLDER.findall(text) != object_placeholders:
        raise Unsure
    # `json` has put quotes around each placeholder, which the object's own JSON must not have.
    return re.sub(f'"{PLACEHOLDER.pattern}"', r"\1", text)
