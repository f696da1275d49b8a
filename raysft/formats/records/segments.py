"""Axolotl's template-free format has `segments` of rendered text, each with a `label` that says if it is trained."""

from typing import Any

from raysft.errors import Reject
from raysft.formats.chat.weights import take_weight, weight_of
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, first_key, holds_objects, take_text, wrong_type
from raysft.types import Document, Passage, Span


def is_segments(row: Row) -> bool:
    if "segments" not in row:
        return False
    if "text" not in row:
        return True
    # A transcript has `segments` beside its whole `text` too, but with times and no labels.
    return holds_objects(row["segments"]) and "label" in row["segments"][0]


def parse_segments(row: Row, context: Context) -> Document:
    segments = as_items("segments", row.pop(first_key(row, "segments")))
    spans = [_parse_segment(segment, context) for segment in segments]
    first_trained = next((index for index, span in enumerate(spans) if span.weight), 0)
    prompt_spans = spans[:first_trained] or spans  # with no untrained start, the whole text stands for the prompt
    return Document([Passage(spans)], "".join(span.text for span in prompt_spans))


def _parse_segment(file_segment: Any, context: Context) -> Span:
    if not isinstance(file_segment, dict):
        raise wrong_type("segments", file_segment, "a list of objects with `text` and `label`")
    segment = dict(context.keys.respelled(file_segment))
    scale = take_weight(segment, context)
    if "text" not in segment or ("label" not in segment and scale is None):
        raise Reject("missing_field", "each of its `segments` needs `text`, and a `label` of true or false.")
    weight = weight_of("label", segment.pop("label", True))
    if scale is not None:
        weight *= scale
    span = Span(take_text(segment, "text"), weight, markup=True)
    context.ledger.unread("part", segment)
    return span
