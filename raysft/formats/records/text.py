"""The `text` format is plain text. Every token of it is trained, between BOS and EOS.

A text that is a chat which a template has rendered already is read back into messages, so that only its answers train.
"""

from typing import Literal

from raysft.errors import Skip
from raysft.formats.chat.rendered import looks_rendered, opens_with_marker, read_back
from raysft.formats.context import Context
from raysft.formats.values import Row, first_key, take_text
from raysft.types import Chat, Document, Passage, Span


def is_text(row: Row) -> bool:
    return "text" in row and "role" not in row and "from" not in row


def parse_text(row: Row, context: Context) -> Chat | Document:
    content = take_text(row, first_key(row, "text"))
    if not content.strip():
        raise Skip("empty_text", "its `text` is empty.")
    is_rendered = looks_rendered(content)
    if is_rendered and "rendered_text" not in context.allowed:
        messages = read_back(content) or []
        if any(message.role == "assistant" for message in messages):
            context.ledger.problems.add("read_back")
            return Chat(messages, rendered=content)
        is_rendered = opens_with_marker(content)  # a text that only names one speaker in words is no chat
    cut: Literal["segment"] | None = "segment" if context.recipe.overflow == "turns" else None
    passage = Passage([Span(content, 1.0, eos=True)], "always", cut)
    return Document([passage], content, is_rendered=is_rendered)
