"""Running a template on blanks in place of texts, with a watch on all that it does to them.

Only what is listed here is allowed: what gives the same result for every text that passes the guards. Anything else
raises Unsure. A blank is one private character. It stands for a text with no space at its ends, or for a JSON object.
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

from raysft.rendering.jinja.sandbox import Sandbox
from raysft.rendering.renderer import Unsure

FIRST_BLANK = 0xF0000
BLANK = re.compile("([\U000f0000-\U0010ffff])")

_SEARCHES = {"split", "rsplit", "partition", "rpartition", "startswith", "endswith", "replace", "count"}
_TAKE_PLACES = {"startswith", "endswith", "count"}
"""A number among their arguments is a place in the text."""
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "gt": operator.gt, "gteq": operator.ge, "lt": operator.lt}
_COMPARISONS["lteq"] = operator.le
_KIND_TESTS = "defined undefined none string mapping iterable sequence number boolean true false integer float sameas"
_LIST_FILTERS = "first last list length count reverse items map select reject selectattr rejectattr join"
"""They move the items of a list, and leave it to other filters and tests to look into them."""


def _unsure(*given: Any) -> NoReturn:
    raise Unsure


class JsonBlank(Mapping[str, Any]):
    """An object that is not empty. A template may only write it as JSON."""

    def __init__(self, blank: str) -> None:
        self._blank = blank

    def __bool__(self) -> bool:
        return True

    __getitem__ = __iter__ = __len__ = __repr__ = _unsure


class _Length:
    """The length of a text. All that is known is that it is not 0."""

    __repr__ = __eq__ = __hash__ = _unsure


class _Markup(Markup):
    """What `safe` and `escape` give. It escapes each text that is joined to it, which would not show on a blank."""

    @classmethod
    def escape(cls, text: Any, /) -> "_Markup":
        return super().escape(text if isinstance(text, Markup) else _plain(text))


def _has_blank(value: Any) -> bool:
    if isinstance(value, str):
        return BLANK.search(value) is not None
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_has_blank, value)) if isinstance(value, list | tuple) else isinstance(value, JsonBlank | _Length)


def _plain(value: Any) -> Any:
    return _unsure() if _has_blank(value) else value


def _no_text(value: Any) -> Any:
    return _plain(value) if isinstance(value, str) else value


class _Rewrite(NodeTransformer):
    """Sends through a filter what Jinja would compile to bare Python."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.Compare):
            operands = [part for one in node.ops for part in (nodes.Const(one.op), one.expr)]
            return _through("_compare", node.expr, *operands)
        if isinstance(node, nodes.Getitem):
            node.node = _through("_no_text", node.node)
            node.arg = node.arg if isinstance(node.arg, nodes.Const | nodes.Slice) else _through("_plain", node.arg)
        elif isinstance(node, nodes.For):
            node.iter = _through("_no_text", node.iter)
        elif isinstance(node, nodes.Mod):
            node.left, node.right = _through("_plain", node.left), _through("_plain", node.right)
        elif isinstance(node, nodes.Pair):
            node.key = _through("_plain", node.key)
        elif isinstance(node, nodes.ScopedEvalContextModifier):  # `autoescape`, which escapes all that it writes
            return nodes.Output([_through("_unsure", nodes.Const("", lineno=node.lineno))], lineno=node.lineno)
        return node


def _through(name: str, value: Any, *arguments: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(
        value, name, list(arguments), [], None, None, lineno=value.lineno, environment=value.environment
    )


class Watch(Sandbox):
    def __init__(self) -> None:
        super().__init__()
        self.guards: set[tuple[str, str]] = set()
        """What the renderings so far rest on: that no text `holds`, `is`, or `opens` with some string."""
        self._own_filters = dict(self.filters)
        self.filters = {name: self._watched(name, one, self._filter) for name, one in self.filters.items()}
        self.filters |= {"_compare": self._compare, "_plain": _plain, "_no_text": _no_text, "_unsure": _unsure}
        self.tests = {name: self._watched(name, one, self._test) for name, one in self.tests.items()}

    def parse(self, *given: Any, **options: Any) -> Any:
        return _Rewrite().visit(super().parse(*given, **options))

    def _watched(self, name: str, function: Any, judge: Callable[..., Any]) -> Callable[..., Any]:
        """`judge` gives the result, or None to let the function run."""
        context = int(hasattr(function, "jinja_pass_arg"))

        @wraps(function)
        def watched(*given: Any, **options: Any) -> Any:
            result = judge(name, given[context], [*given[context + 1 :], *options.values()])
            if result is None:
                result = function(*given, **options)
            return _Markup(result) if type(result) is Markup else result

        return watched

    def _filter(self, name: str, value: Any, arguments: list[Any]) -> Any:
        is_text = isinstance(value, str)
        if name in ("default", "d") or (name in _LIST_FILTERS.split() and not is_text):
            return None
        if not (_has_blank(value) or _has_blank(arguments) or isinstance(value, Iterator)):
            return None
        if name == "tojson" and not any(arguments):
            return _json_of(value)
        if is_text and name in ("length", "count"):
            return _Length()
        if is_text and name in ("trim", "replace"):
            return self._check_method(value, "strip" if name == "trim" else name, arguments)
        return None if is_text and name in ("string", "safe") else _unsure()

    def _test(self, name: str, value: Any, arguments: list[Any]) -> bool | None:
        if name in _KIND_TESTS.split() or not _has_blank([value, arguments]):
            return None
        return self._compare(value, {"==": "eq", "equalto": "eq", "!=": "ne"}.get(name, name), *arguments)

    def _compare(self, left: Any, how: str, right: Any, *more: Any) -> bool:
        if how in ("in", "notin"):
            holds = self._is_in(left, right) == (how == "in")
        elif isinstance(left, _Length) and (how, right) in (("gt", 0), ("eq", 0), ("ne", 0), ("gteq", 1), ("lt", 1)):
            holds = _COMPARISONS[how](1, right)
        elif how in ("eq", "ne"):
            holds = self._equal(left, right) == (how == "eq")
        else:
            holds = _COMPARISONS.get(how, _unsure)(_plain(left), _plain(right))
        return holds and (not more or self._compare(right, *more))

    def _equal(self, left: Any, right: Any) -> bool:
        if _has_blank(right):
            left, right = right, left
        if not (isinstance(left, str) and isinstance(right, str)):
            differ_in_kind = isinstance(left, str) or not isinstance(right, list | tuple | Mapping)
            return (
                False
                if differ_in_kind and _has_blank(left) and not isinstance(left, _Length)
                else _plain(left) == right
            )
        pattern = "(.+)".join(map(re.escape, BLANK.split(left)[::2]))
        if found := re.fullmatch(pattern, _plain(right), re.DOTALL):
            self.guards.update(("is", text) for text in found.groups() if len(found.groups()) == 1 or _unsure())
        return left == right

    def _is_in(self, item: Any, whole: Any) -> bool:
        if isinstance(whole, list | tuple) or (_has_blank(item) and isinstance(whole, dict)):
            return any(self._equal(item, one) for one in whole)
        if isinstance(whole, str):
            self._guard_search(whole, _plain(item))
        return _plain(item) in whole

    def _guard_search(self, text: str, sought: Any) -> None:
        """A search sees what it would in the real text, if no match can lie in a blank or across its edge."""
        between = BLANK.split(text)[::2]
        if len(between) == 1:
            return
        if not (isinstance(sought, str) and sought) or "" in between[1:-1]:
            raise Unsure
        for one, after in pairwise(sought):
            runs_in = not after.isspace() and any(part.endswith(one) for part in between[:-1])
            if runs_in or (not one.isspace() and any(part.startswith(after) for part in between[1:])):
                raise Unsure
        self.guards.add(("holds", sought))

    def _check_method(self, text: str, name: str, arguments: list[Any]) -> None:
        first = _plain(arguments[0]) if arguments and name != "join" else None
        if name == "join":
            _no_text(arguments[0])
        elif name in _SEARCHES and not (name in _TAKE_PLACES and any(type(one) is int for one in arguments)):
            for sought in first if isinstance(first, tuple) else [first]:
                self._guard_search(text, sought)
        elif name not in ("strip", "lstrip", "rstrip") or (first or "").strip():
            _plain([text, arguments])

    def getattr(self, obj: Any, attribute: str) -> Any:
        return super().getattr(_plain(obj) if attribute.startswith("format") else obj, attribute)

    def call(__self, __context: Any, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *(value for key, value in kwargs.items() if not key.startswith("_"))]
        if type(__obj) is BuiltinMethodType and isinstance(__obj.__self__, str):
            __self._check_method(__obj.__self__, __obj.__name__, given)
        elif type(__obj) is BuiltinMethodType:  # of a list or a dict, whose `get` may have a text as its default
            _plain(given[:1] if isinstance(__obj.__self__, dict) else [__obj.__self__, given])
        elif not (isinstance(__obj, Macro) or __obj is Namespace or __obj is dict):
            _plain(given)
        return super().call(__context, __obj, *args, **kwargs)


def _json_of(value: Any) -> str:
    """JSON in which each blank is an object's. A text would have to be escaped."""
    objects = []

    def blank_of(one: JsonBlank) -> str:
        objects.append(one._blank)
        return one._blank

    text = json.dumps(value, ensure_ascii=False, default=blank_of)
    return re.sub(f'"{BLANK.pattern}"', r"\1", text) if BLANK.findall(text) == objects else _unsure()
