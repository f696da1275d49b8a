"""Plain text: every token is trained, between BOS and EOS."""

from raysft.errors import Skip
from raysft.formats.context import Context
from raysft.formats.values import Row, first_key, take_text
from raysft.types import Document, Passage, Span


def is_text(row: Row) -> bool:
    return "text" in row and "role" not in row and "from" not in row


def parse_text(row: Row, context: Context) -> Document:
    content = take_text(row, first_key(row, "text"))
    if not content.strip():
        raise Skip("empty_text", "its `text` is empty.")
    passage = Passage(
        [Span(content, 1.0, eos=True)], "always", "segment" if context.recipe.overflow == "turns" else None
    )
    return Document([passage], content)
