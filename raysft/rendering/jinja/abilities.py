"""What a template can write, found by trial on made-up chats, and which keys it reads, found in its syntax."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, lru_cache

from jinja2 import nodes

from raysft.errors import Reject
from raysft.reading.decode import from_json
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.probes import ANSWER, probe
from raysft.rendering.jinja.sandbox import syntax_of
from raysft.rendering.jinja.template import Template
from raysft.rendering.renderer import ReadKeys

_SEEKS_THOUGHTS = re.compile(
    r"""</think>[^'"]*['"]\s*(not\s+)?in\b|(split|partition|find|replace|with)\(['"][^'"]*</think>"""
)
_LEFT_OUT = {"system": "system_dropped", "tool": "results_dropped"}
_A_MESSAGE = re.compile(r"m|turn|\w*(message|msg)s?")


class Abilities:
    """Each answer is kept. A `letter` is the kind of an assistant turn, as `probes` writes it."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.writes_calls = cache(self._writes_calls)
        self.writes_results = cache(self._writes_results)
        self.writes_reasoning = cache(self._writes_reasoning)
        self.writes_role = cache(self._writes_role)
        self.unshown = lru_cache(maxsize=20_000)(self._unshown)

    def _text(self, chat: Branch, prompt: bool = True) -> str | None:
        try:
            return self.template.render(chat, prompt=prompt)
        except Reject:
            return None

    def _unshown(self, shape: str, tools: bool, variables: bytes) -> tuple[str, ...]:
        """The harms of a chat of this shape: what the template leaves out of it."""
        chat = probe(shape, tools, from_json(variables))
        text = self._text(chat, prompt=False)
        if text is None:
            return ()
        harms = []
        for role, harm in _LEFT_OUT.items():  # old results may be hidden on purpose, so all must be missing
            texts = [message.content for message in chat.messages if message.role == role]
            harms += [harm] * bool(texts and not any(content in text for content in texts))
        return (
            *harms,
            *["tools_dropped"] * (tools and "Probe parameter" not in text and "Probe description" not in text),
        )

    def _writes_calls(self, letter: str, tools: bool) -> bool | None:
        """Whether all the calls of such a turn are in the history that follows it. None if the template raises."""
        chat = self.template.sample_chat(f"u{letter}t" + "t" * letter.isalpha(), tools)
        calls = [call for message in chat.messages for call in message.tool_calls or ()]
        for number, call in enumerate(calls):
            call["function"] = call["function"] | {"name": f"probe_call_{number}"}
        text = self._text(chat)
        return None if text is None else all(call["function"]["name"] in text for call in calls)

    def _writes_results(self, letter: str, tools: bool) -> bool | None:
        chat = self.template.sample_chat(f"u{letter}t", tools)
        text = self._text(chat)
        return None if text is None else chat.messages[-1].content in text

    def _writes_reasoning(self, letter: str, tools: bool) -> bool:
        chat = self.template.sample_chat(f"u{letter}", tools)
        return (chat.messages[-1].reasoning or "") in (self._text(chat, prompt=False) or "")

    def _writes_role(self, role: str, opening: bool) -> bool | None:
        """Whether it writes a message of this role that follows the system prompt (`opening`), or an exchange."""
        chat = self.template.sample_chat("ssu"[len(self.template.lead or "") :] if opening else f"u{ANSWER}su")
        chat.messages[-2] = replace(chat.messages[-2], role=role)
        text = self._text(chat)
        return None if text is None else chat.messages[-2].content in text

    @cached_property
    def takes_text_arguments(self) -> bool:
        """Whether it writes a call whose arguments are a string."""
        chat = self.template.sample_chat("u4t", tools=True)
        [call] = chat.messages[-2].tool_calls or []
        call["function"] = call["function"] | {"arguments": "Probe broken"}
        return "Probe broken" in (self._text(chat) or "")

    @cached_property
    def splits_thoughts(self) -> bool:
        """Whether it looks for reasoning in a message's text by itself."""
        return _SEEKS_THOUGHTS.search(self.template.jinja.source) is not None

    @cached_property
    def tags_calls(self) -> bool:
        """Whether it writes a call as Hermes does: JSON between `<tool_call>` tags."""
        text = self._text(self.template.sample_chat("u4t", tools=True)) or ""
        return re.search(r'<tool_call>\s*\{"name": "probe', text) is not None

    @cached_property
    def keys(self) -> ReadKeys:
        syntax, variables = syntax_of(self.template.jinja.source)
        return ReadKeys(variables, frozenset(_message_keys(syntax)))


def _message_keys(syntax: nodes.Template) -> Iterator[str]:
    """The keys in `message.key`, `message['key']` and `message.get('key')`."""
    for node in syntax.find_all((nodes.Getattr, nodes.Getitem, nodes.Call)):
        if isinstance(node, nodes.Getattr) and _is_message(node.node):
            yield node.attr
        elif isinstance(node, nodes.Getitem) and _is_message(node.node) and isinstance(node.arg, nodes.Const):
            yield str(node.arg.value)
        elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr) and _is_message(node.node.node):
            yield from (str(one.value) for one in node.args[:1] if isinstance(one, nodes.Const))


def _is_message(node: nodes.Node) -> bool:
    holder = (
        node.node if isinstance(node, nodes.Getitem) and not isinstance(getattr(node.arg, "value", 0), str) else node
    )
    return isinstance(holder, nodes.Name) and _A_MESSAGE.fullmatch(holder.name) is not None
