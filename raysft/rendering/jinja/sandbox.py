"""This file compiles chat templates and runs them in Jinja's sandbox, with the settings that transformers uses.

A template may put `{% generation %}` blocks around the text that is to be trained. Those are its *generation marks*.
"""

import datetime
import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import BuiltinMethodType
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.meta import find_undeclared_variables
from jinja2.parser import Parser
from jinja2.runtime import LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from raysft.errors import RaysftError, Reject
from raysft.rendering.renderer import Unsure
from raysft.tokenizing.specials import MARK_CLOSE, MARK_OPEN

SUPPLIED_VARIABLES = frozenset(["messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"])
"""Every rendering gets these variables from raysft."""
REFUSAL_PREFIX = "the chat template refuses it: "

_GENERATION_TAG = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_STRING_METHODS = frozenset({"split", "startswith", "endswith", "replace", "strip", "lstrip", "rstrip"})
_SAFE_DICT_METHODS = frozenset({"get", "items", "keys", "values"})
_SAFE_METHODS: dict[type, frozenset[str]] = {str: _SAFE_STRING_METHODS, dict: _SAFE_DICT_METHODS}


class Sandbox(ImmutableSandboxedEnvironment):
    """This is Jinja's sandbox, with shortcuts for the look-ups and calls that are safe by their type.

    The sandbox's own checks of those would take most of a rendering's time.
    """

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols])
        self.filters["tojson"] = _tojson

    def getattr(self, obj: Any, attribute: str) -> Any:
        object_type = type(obj)
        if object_type is dict:
            if attribute not in _DICT_ATTRIBUTES:
                if attribute in obj:
                    return obj[attribute]
                return self.undefined(obj=obj, name=attribute)
            if attribute in _SAFE_DICT_METHODS:
                return getattr(obj, attribute)
        elif object_type is LoopContext or object_type is Namespace:
            if attribute[0] != "_":
                try:
                    return getattr(obj, attribute)
                except AttributeError:
                    pass
        elif object_type is str and attribute in _SAFE_STRING_METHODS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and function.__name__ in _SAFE_METHODS.get(type(function.__self__), ()):
            # Jinja adds these two arguments to a call, and `context.call` would take them off again.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        if type(function) is Macro:
            return context.call(function, *args, **kwargs)
        return super().call(context, function, *args, **kwargs)


class _GenerationBlocks(Extension):
    """This adds the `{% generation %}` block to Jinja. While `shows_marks` is set, its text is put between marks."""

    tags = {"generation"}  # noqa: RUF012
    shows_marks = False

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render_block"), [], [], body)

    def _render_block(self, caller: Callable[[], str]) -> str:
        if self.shows_marks:
            return f"{MARK_OPEN}{caller()}{MARK_CLOSE}"
        return caller()


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON as transformers does. Jinja's own filter would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


# Compiling takes tens of milliseconds, and each source or recipe with options of its own would do it again.
@lru_cache(maxsize=32)
def _compile(source: str, sandbox_class: type[Sandbox]) -> jinja2.Template:
    sandbox = sandbox_class()
    try:
        return sandbox.from_string(sandbox.parse(source))
    except TemplateSyntaxError as error:
        raise RaysftError(f"the chat template, line {error.lineno}: {error.message} Mend the template.") from None


class TemplateSyntax(NamedTuple):
    tree: nodes.Template
    variables: frozenset[str]
    """The variables that the template reads and does not set."""


@lru_cache(maxsize=16)
def parse_template(source: str) -> TemplateSyntax:
    tree = Sandbox().parse(source)
    return TemplateSyntax(tree, frozenset(find_undeclared_variables(tree)))


class Jinja:
    """This is one compiled template, with the variables that all its renderings share."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], today: datetime.date, sandbox_class: type[Sandbox] = Sandbox
    ) -> None:
        self.source = source
        self.has_generation_marks = _GENERATION_TAG.search(source) is not None
        self._template = _compile(source, sandbox_class)  # type: ignore[arg-type]
        self.sandbox = self._template.environment
        self._generation_blocks: Any = self.sandbox.extensions[_GenerationBlocks.identifier]
        self._shared_variables = {
            **self.sandbox.globals,
            "raise_exception": _raise_exception,
            "strftime_now": datetime.datetime.combine(today, datetime.time()).strftime,
            "documents": None,
            **variables,
        }

    def render(
        self, messages: list[dict], tools: list | None, variables: Mapping | None, add_prompt: bool = False
    ) -> str:
        """Return the template's text, with the generation prompt if asked. Any error in it rejects the record."""
        all_variables = self._shared_variables.copy()
        if variables:
            all_variables.update(variables)
        all_variables["messages"] = messages
        all_variables["tools"] = tools
        all_variables["add_generation_prompt"] = add_prompt
        try:
            context = self._template.new_context(all_variables, shared=True)
            return "".join(self._template.root_render_func(context))
        except Unsure:
            raise
        except Exception as error:
            cause = str(error)
            if type(error) is not TemplateError:  # The template did not raise it on purpose.
                cause = f"{type(error).__name__}: {error}"
            raise Reject("template_error", REFUSAL_PREFIX + cause[:500]) from None

    def render_with_marks(self, messages: list[dict], tools: list | None, variables: Mapping | None) -> str:
        """Return the template's text, with MARK_OPEN and MARK_CLOSE around each `{% generation %}` block."""
        self._generation_blocks.shows_marks = True
        try:
            return self.render(messages, tools, variables)
        finally:
            self._generation_blocks.shows_marks = False
