"""Recognizing a text that is a chat in the model's own template.

The builder takes such a text as it is: its markers become special tokens, and only its answers are trained.
"""

import re

from raysft.rendering.framing import Framing
from raysft.types import Chat, Document, Passage, Record, Span

_OPENING_CHARACTERS = 200
"""Such a text has its first marker within this many characters."""
_STARTS_AS_MARKUP = re.compile(r"\s*[<\[]")


def as_own_template(record: Record, framing: Framing | None) -> Document | None:
    """Return the record as a document that trains its answers, or None if it is not a text in this framing."""
    text = None
    if isinstance(record, Document):
        text = record.prompt
    elif isinstance(record, Chat):
        text = record.rendered
    if framing is None or not text or not _STARTS_AS_MARKUP.match(text) or not _is_only_its_text(record):
        return None
    if not any(marker in text[:_OPENING_CHARACTERS] for marker in framing.markers):
        return None
    spans = _split_at_answers(text, framing)
    if not spans:
        return None
    return Document([Passage(spans)], prompt=spans[0].text, fields=record.fields, left_out=record.left_out)


def _split_at_answers(text: str, framing: Framing) -> list[Span]:
    """Return a span of context and a trained span for each answer, or nothing if any answer is not closed."""
    spans = []
    context_start = 0
    while (header := text.find(framing.header, context_start)) >= 0:
        answer_start = header + len(framing.header)
        if framing.empty_thought:
            answer_start = framing.empty_thought.skip(text, answer_start)
        stop = text.find(framing.stop, answer_start)
        if stop < 0:
            return []
        answer_end = stop + len(framing.stop)
        spans.append(Span(text[context_start:answer_start], markup=True))
        spans.append(Span(text[answer_start:answer_end], weight=1.0, markup=True))
        context_start = answer_end
    return spans


def _is_only_its_text(record: Record) -> bool:
    """Return whether the record came as one text, with nothing that says which parts to train."""
    if isinstance(record, Document):
        return len(record.passages) == 1 and record.passages[0].spans == [Span(record.prompt, 1.0, eos=True)]
    return isinstance(record, Chat) and all(message.weight is None for message in record.messages)
