"""Loss weights and masks as other tools write them: on a message, on a part, on ranges of a text, or on the record.

A weight of 0 means that the text is not trained. A boolean is 1 or 0, and a key such as `masked` inverts it.
"""

from typing import Any, NamedTuple

from raysft.errors import Reject, Skip
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, is_list, is_number, maybe_flag, number, take_first, wrong_type
from raysft.reading.spellings import INVERTED_KEYS, WEIGHT_KEYS
from raysft.types import Chat, Document, Message, Record

MASK_KEYS = frozenset([*WEIGHT_KEYS, *INVERTED_KEYS])


class WeightedText(NamedTuple):
    text: str
    weight: float


class _WeightedRange(NamedTuple):
    first: int
    last: int
    """The range includes the character at this offset."""
    weight: float


def weight_of(key: str, value: Any) -> float:
    """Return the weight that a mask key's value stands for. Raises Reject if it is no weight."""
    is_set = maybe_flag(value)
    if key in INVERTED_KEYS:
        if is_set is None:
            raise wrong_type(key, value, "true or false")
        return 0.0 if is_set else 1.0
    if is_set is not None:
        return 1.0 if is_set else 0.0
    weight = number(key, value)
    if not 0 <= weight < 1e30:
        raise wrong_type(key, value, "a loss weight of 0 or more")
    return weight


def take_weight(holder: Row, context: Context) -> float | None:
    """Return the weight of a message or a part. Of several, a 0 wins, and then the first that is not 1."""
    if MASK_KEYS.isdisjoint(holder):
        return None
    masks = {key: holder.pop(key) for key in (*WEIGHT_KEYS, *INVERTED_KEYS) if key in holder}
    weights = [weight_of(key, value) for key, value in masks.items() if value != "" and not context.ledger.ignores(key)]
    if not weights:
        return None
    if 0 in weights:
        return min(weights)
    return next((weight for weight in weights if weight != 1), 1.0)


def scale_weight(message: Message, factor: float) -> None:
    weight = 1.0 if message.weight is None else message.weight
    message.weight = factor * weight


def take_train_detail(turn: Row, text: str, context: Context) -> list[WeightedText] | None:
    """Cut a turn's text into weighted pieces by Axolotl's `train_detail`. What no range covers is not trained."""
    key, train_detail = take_first(turn, "train_detail", "training_detail")
    if not key or context.ledger.ignores(key):
        return None
    ranges = sorted(_parse_range(key, entry, context) for entry in as_items(key, train_detail))
    if not ranges:
        return None
    pieces = []
    position = 0
    for first, last, weight in ranges:
        if not position <= first <= last or first >= len(text):
            raise Reject(
                "invalid_mask",
                f"`{key}` has the stretch {first} to {last}, which overlaps another or lies outside the text's "
                f"{len(text):,} characters. Offsets count from 0, and `end_offset` is the last character.",
            )
        pieces.append(WeightedText(text[position:first], 0.0))
        pieces.append(WeightedText(text[first : last + 1], weight))
        position = last + 1
    pieces.append(WeightedText(text[position:], 0.0))
    return pieces


def _parse_range(key: str, entry: Any, context: Context) -> _WeightedRange:
    fields = context.respelled_inner(entry) if isinstance(entry, dict) else {}
    first = fields.pop("begin_offset", None)
    last = fields.pop("end_offset", None)
    weight = take_weight(fields, context)
    if first is None or last is None or weight is None:
        raise Reject("invalid_mask", f"each entry of `{key}` needs `begin_offset`, `end_offset` and `train`.")
    context.ledger.unread("part", fields)
    return _WeightedRange(int(number("begin_offset", first)), int(number("end_offset", last)), weight)


def take_weight_list(row: Row, length: int | None = None) -> list[float] | None:
    """Return the list of weights in a row, if any. With `length`, a list of another length stays in the row."""
    for key in [key for key in row if key in MASK_KEYS]:
        if not is_list(row[key]):
            continue
        values = as_items(key, row[key])
        if values and length in (None, len(values)):
            del row[key]
            return [weight_of(key, value) for value in values]
    return None


def apply_record_weights(record: Record, row: Row, context: Context) -> None:
    """Apply the weights that are left in a parsed record's row: a list with one for each turn, and one for it all."""
    if isinstance(record, Chat):
        turn_weights = take_weight_list(row)
        if turn_weights:
            _scale_turns(record, turn_weights)

    record_masks = {key: row.pop(key) for key in list(row) if _is_record_weight(key, row[key])}
    factor = take_weight(record_masks, context)
    if factor == 0:
        raise Skip("zero_weight", "its weight is 0, or it is masked. If that key is no mask, list it in `ignore_keys`.")
    if factor is not None and factor != 1:
        context.ledger.problems.add("record_weight")
        _scale_record(record, factor, context)


def _scale_turns(chat: Chat, weights: list[float]) -> None:
    """Apply a list that has a weight for each of the assistant's messages, or for each message."""
    messages = [message for message in chat.messages if message.role == "assistant"]
    if len(weights) != len(messages):
        messages = chat.messages
    if len(weights) != len(messages):
        raise Reject(
            "invalid_mask",
            f"its list of weights has {len(weights):,} entries. Give one for each message or for each assistant "
            "turn, or list the key in `ignore_keys`.",
        )
    for message, weight in zip(messages, weights, strict=True):
        scale_weight(message, weight)


def _scale_record(record: Record, factor: float, context: Context) -> None:
    if isinstance(record, Chat):
        for message in record.messages:
            if message.role == "assistant" or context.recipe.train_on == "all":
                scale_weight(message, factor)
    elif isinstance(record, Document):
        for passage in record.passages:
            for span in passage.spans:
                span.weight *= factor
    else:
        weights = record.weights or [1.0] * len(record.completion)
        record.weights = [factor * weight for weight in weights]


def _is_record_weight(key: str, value: Any) -> bool:
    """Return whether a key of a record is a weight or a mask for all of it."""
    if key not in MASK_KEYS:
        return False
    if key == "loss":  # a number here is a measurement
        return isinstance(value, bool)
    if "weight" in key and is_number(value):
        return True
    return maybe_flag(value) is not None
