"""A template's dialect is the form in which it wants its messages.

Templates differ: content is a string or a list of typed parts, arguments are an object or JSON text, and calls may
need ids. `learn_dialect` tries the forms on probes. A *view* is a message as the dict that the template gets.
"""

import json
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import groupby, product
from typing import Any, Literal

from raysft.errors import RaysftError, Reject
from raysft.images.places import MARK
from raysft.rendering.call_ids import with_call_ids
from raysft.rendering.jinja.probes import ANSWER, CALL, RESULT, SYSTEM, TWO_CALLS, USER, make_probe
from raysft.rendering.jinja.sandbox import REFUSAL_PREFIX, Jinja
from raysft.types import Message

_View = dict[str, Any]
_NoContent = Literal["empty", "absent", "null"]
_NO_CONTENT_FORMS: tuple[_NoContent, ...] = ("empty", "absent", "null")


@dataclass(frozen=True)
class Dialect:
    typed_parts: bool = False
    """Whether content is `[{"type": "text", "text": ...}]`, and not a string."""
    arguments_as_text: bool = False
    no_content: _NoContent = "empty"
    """What the content is in a turn that only calls tools."""
    needs_ids: bool = False
    embeds_results: bool = False
    """Whether results that are objects go into `tool_responses`, on the turn that made the calls."""

    def views(self, messages: list[Message], images: Container[str] | None = None) -> list[_View]:
        """Return the messages as the template gets them. `images` holds the marks that stand for images."""
        if self.needs_ids:
            messages = with_call_ids(messages)
        views: list[_View] = []
        for message in messages:
            if self.typed_parts or message.tool_calls or message.reasoning or message.extra:
                views.append(self._view(message))
            else:  # Most messages are plain, and this saves a call for each.
                views.append({"role": message.role, "content": message.content})
        if images:
            for view, message in zip(views, messages, strict=True):
                if MARK.search(message.content):
                    view["content"] = _parts_with_images(message.content, images)
        if self.embeds_results:
            return _embed_results(messages, views)
        return views

    def _view(self, message: Message) -> _View:
        view: _View = {"role": message.role, "content": message.content}
        if self.typed_parts:
            view["content"] = [{"type": "text", "text": message.content}]
        if message.extra:
            view.update(message.extra)
        if message.reasoning:  # Templates know it by three names.
            view["reasoning_content"] = view["thinking"] = view["reasoning"] = message.reasoning
        if not message.tool_calls:
            return view
        if self.arguments_as_text:
            view["tool_calls"] = list(map(_with_arguments_as_text, message.tool_calls))
        else:
            view["tool_calls"] = message.tool_calls
        if not message.content and self.no_content == "absent":
            del view["content"]
        elif not message.content and self.no_content == "null":
            view["content"] = None
        return view


def _parts_with_images(content: str, images: Container[str]) -> list[dict[str, str]]:
    parts = []
    for text in filter(None, MARK.split(content)):
        if text in images:
            parts.append({"type": "image"})
        else:
            parts.append({"type": "text", "text": text})
    return parts


def _embed_results(messages: list[Message], views: list[_View]) -> list[_View]:
    """Move the results that follow a turn of calls into that turn, if all of them are objects."""
    remaining: list[_View] = []
    for are_results, group in groupby(range(len(messages)), key=lambda index: messages[index].role == "tool"):
        indices = list(group)
        follow_calls = are_results and remaining and "tool_calls" in remaining[-1]
        if follow_calls and all(messages[index].structured for index in indices):
            remaining[-1]["tool_responses"] = [_tool_response(messages[index]) for index in indices]
        else:
            remaining += [views[index] for index in indices]
    return remaining


def _tool_response(result: Message) -> dict[str, Any]:
    return {**(result.extra or {}), "response": json.loads(result.content)}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def learn_dialect(jinja: Jinja) -> Dialect:
    """Return the first dialect in which the template writes what it is given."""
    refusals = []
    exchanges = ([USER, ANSWER], [SYSTEM, USER, ANSWER])
    for typed_parts, kinds, has_tools in product((False, True), exchanges, (False, True)):
        probe = make_probe(kinds, has_tools)
        try:
            text = jinja.render(Dialect(typed_parts).views(probe.messages), probe.tools, None)
        except Reject as refusal:
            refusals.append(refusal.detail.removeprefix(REFUSAL_PREFIX))
            continue
        if all(message.content in text for message in probe.messages[-2:]):
            dialect = _learn_form_of_calls(jinja, typed_parts)
            return replace(dialect, embeds_results="tool_responses" in jinja.source)
    cause = refusals[0] if refusals else "it leaves the text out"
    raise RaysftError(
        f"the chat template cannot render a plain exchange ({cause}). "
        "Give it what it needs in `template_variables`, or use another --chat-template."
    )


def _learn_form_of_calls(jinja: Jinja, typed_parts: bool) -> Dialect:
    """Return the first dialect in which the template writes a call's arguments properly, or else the plainest."""
    probe = make_probe([USER, CALL], has_tools=True)
    messages = list(map(_without_ids, probe.messages))
    [call] = probe.messages[-1].tool_calls or []
    argument = call["function"]["arguments"]["query"]
    for needs_ids, no_content, arguments_as_text in product((False, True), _NO_CONTENT_FORMS, (False, True)):
        dialect = Dialect(typed_parts, arguments_as_text=arguments_as_text, no_content=no_content, needs_ids=needs_ids)
        try:
            text = jinja.render(dialect.views(messages), probe.tools, None)
        except Reject:
            continue
        is_python_dict = "{'query': " in text
        is_encoded_twice = '\\"query\\"' in text
        if argument in text and not is_python_dict and not is_encoded_twice:
            return replace(dialect, needs_ids=needs_ids or _loses_results_without_ids(jinja, dialect))
    return Dialect(typed_parts)


def _loses_results_without_ids(jinja: Jinja, dialect: Dialect) -> bool:
    """A template may skip a result whose id it has seen. It then takes all results with no id for the same one."""
    probe = make_probe([USER, TWO_CALLS, RESULT, RESULT, CALL, RESULT], has_tools=True)
    try:
        text_with_ids = jinja.render(dialect.views(probe.messages), probe.tools, None)
        text_without_ids = jinja.render(dialect.views(list(map(_without_ids, probe.messages))), probe.tools, None)
    except Reject:
        return False
    contents = [message.content for message in probe.messages]
    return any(content in text_with_ids and content not in text_without_ids for content in contents)


def _without_ids(message: Message) -> Message:
    calls = [{"type": "function", "function": call["function"]} for call in message.tool_calls or ()]
    return replace(message, tool_calls=calls or None, extra=None)
