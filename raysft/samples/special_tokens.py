"""What the builder does when a record's own text spells a special token, such as `<|im_end|>`.

The recipe's `special_tokens` rejects the record, lets the text become that token, or keeps it as plain text. To keep it
as text, the record is escaped: the text is disguised while the template runs, and the tokenizer undoes that.
"""

from dataclasses import replace
from typing import Any

from raysft.errors import Reject
from raysft.reading.decode import to_json
from raysft.recipe.schema import Recipe
from raysft.rendering.outcome import Outcome
from raysft.tokenizing.tokenizer import Tokenizer
from raysft.types import Chat, Document


def must_escape(text: str, tokenizer: Tokenizer, recipe: Recipe, outcome: Outcome) -> bool:
    """Return whether a record with this text has to be escaped. Raise `Reject` if the recipe refuses it."""
    token = tokenizer.specials.find(text)
    if token is None:
        return False
    if recipe.special_tokens == "reject":
        raise Reject("special_token", f"it holds the special token {token}. Remove it, or use --special-tokens text.")
    if recipe.special_tokens == "allow":
        outcome.notes.append("special_allowed")
        return False
    outcome.notes.append("special_text")
    if not tokenizer.reads_specials:
        return False
    tokenizer.specials.check(text)
    return True


def text_of_chat(chat: Chat) -> str:
    """Return all the text that the template may copy from the chat."""
    texts = []
    structures: list[Any] = []
    if chat.tools or chat.variables:
        structures += (chat.tools, chat.variables)
    for message in chat.messages:
        texts.append(message.content)
        if message.reasoning or message.tool_calls or message.extra or not message.role.isalpha():
            texts += (message.role, message.reasoning or "")
            structures += (message.tool_calls, message.extra)
    if structures:
        texts.append(to_json(structures).decode())
    return "\n".join(texts)


def text_of_document(document: Document, eos_text: str) -> str:
    """Return the document's text, without the parts in which a special token is meant as one."""
    texts = []
    for passage in document.passages:
        for span in passage.spans:
            if not span.markup:
                texts.append(span.text.removesuffix(eos_text) if span.eos else span.text)
    return "\n".join(texts)


def escape_chat(chat: Chat, tokenizer: Tokenizer) -> Chat:
    escape = tokenizer.specials.escape
    messages = [
        replace(
            message,
            role=escape(message.role),
            content=escape(message.content),
            reasoning=escape(message.reasoning),
            tool_calls=escape(message.tool_calls),
            extra=escape(message.extra),
        )
        for message in chat.messages
    ]
    return replace(chat, messages=messages, tools=escape(chat.tools), variables=escape(chat.variables))
