"""Text in the model's own chat template: it is taken as it is, with its markers as tokens and its answers trained."""

import re

from raysft.rendering.framing import Framing
from raysft.types import Chat, Document, Passage, Record, Span

_OPENING = 200
"""Characters, within which such a text has its first marker."""
_STARTS_AS_MARKUP = re.compile(r"\s*[<\[]")


def as_own_template(record: Record, framing: Framing | None) -> Document | None:
    """The record as spans, if it is a `text` in this framing whose every answer is closed."""
    text = record.prompt if isinstance(record, Document) else getattr(record, "rendered", None)
    if framing is None or not text or not _STARTS_AS_MARKUP.match(text) or not _is_only_its_text(record):
        return None
    if not any(marker in text[:_OPENING] for marker in framing.markers):
        return None
    spans, done = [], 0
    while (header := text.find(framing.header, done)) >= 0:
        start = header + len(framing.header)
        if framing.empty_thought:
            start = framing.empty_thought.skipped(text, start)
        end = text.find(framing.stop, start)
        if end < 0:
            return None
        end += len(framing.stop)
        spans += [Span(text[done:start], markup=True), Span(text[start:end], 1.0, markup=True)]
        done = end
    return Document([Passage(spans)], spans[0].text, record.fields, record.left_out) if spans else None


def _is_only_its_text(record: Record) -> bool:
    if isinstance(record, Document):
        return len(record.passages) == 1 and record.passages[0].spans == [Span(record.prompt, 1.0, eos=True)]
    return isinstance(record, Chat) and all(message.weight is None for message in record.messages)
