"""Preparing a chat for its template, which is the sample builder's first step.

The chat gets the extra keys that the template reads, its reasoning is placed as the recipe says, and special-token text
in it is escaped. It is then flattened into branches.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import ReadKeys, Renderer
from raysft.samples.flatten import flatten
from raysft.samples.length.windows import MARKER_CHARACTERS
from raysft.samples.special_tokens import escape_chat, must_escape, text_of_chat
from raysft.samples.template_keys import with_template_keys
from raysft.types import Chat, Message


class PreparedChat(NamedTuple):
    branches: list[Branch]
    characters: int
    """The estimated size of the whole chat. No branch is larger."""
    has_part_weights: bool
    """Whether any message may be trained in part."""


class ChatPreparer:
    def __init__(self, renderer: Renderer, recipe: Recipe) -> None:
        self._renderer = renderer
        self._recipe = recipe

    @cached_property
    def read_keys(self) -> ReadKeys:
        return self._renderer.read_keys()

    def prepare(self, chat: Chat, outcome: Outcome) -> PreparedChat:
        renderer = self._renderer
        recipe = self._recipe
        has_extra_keys = bool(chat.unread or chat.variables)
        has_part_weights = False
        for message in chat.messages:
            if message.unread or (message.extra and message.role != "tool"):
                has_extra_keys = True
            if message.parts:
                has_part_weights = True

        if has_extra_keys:
            chat = with_template_keys(chat, self.read_keys, outcome)
        if recipe.reasoning != "template":
            chat = replace(chat, messages=[self._without_reasoning_field(message) for message in chat.messages])
        text = text_of_chat(chat)
        escaped = must_escape(text, renderer.tokenizer, recipe, outcome)
        if escaped:
            chat = escape_chat(chat, renderer.tokenizer)

        branches = flatten(chat, recipe, outcome, escaped=escaped, whole=renderer.whole_branches)
        return PreparedChat(branches, len(text) + MARKER_CHARACTERS * len(chat.messages), has_part_weights)

    def _without_reasoning_field(self, message: Message) -> Message:
        """Move the message's reasoning into its content under `reasoning: inline`, and else drop it."""
        if not message.reasoning:
            return message
        content = message.content
        if self._recipe.reasoning == "inline":
            content = f"<think>\n{message.reasoning.strip()}\n</think>\n\n{content}"
        return replace(message, content=content, reasoning=None)
