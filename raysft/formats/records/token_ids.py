"""The formats that are tokenized already.

`tokens` has the ids of a prompt and of its completion. `input-ids` has one list of `input_ids`, and `labels` or masks
that say which of them are trained.
"""

from itertools import compress
from operator import mul
from typing import Any

from raysft.errors import Reject, Skip
from raysft.formats.chat.weights import weight_of
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, check_fit_float32, first_key, is_list, maybe_flag, number
from raysft.objectives import OBJECTIVES
from raysft.types import IGNORE, Tokens

_GROUP_KEYS = {"group", "answer", "score"}
"""`raysft export` writes these keys with each sample of a group."""
_MASK_KEYS = ("weights", "loss_weights", "loss_mask", "completion_mask", "assistant_masks")


def is_tokens(row: Row) -> bool:
    prompt = row.get("prompt")
    return "prompt_ids" in row or (type(prompt) is list and bool(prompt) and type(prompt[0]) is int)


def parse_tokens(row: Row, context: Context) -> Tokens:
    prompt = _take_ids(row, first_key(row, "prompt_ids", "prompt"))
    completion = _take_ids(row, first_key(row, "completion_ids", "completion"))
    return Tokens(prompt, completion)


def is_input_ids(row: Row) -> bool:
    if "input_ids" not in row:
        return False
    # With no mask, a `text` beside the ids says as much as they do, and suits any tokenizer.
    return "text" not in row or any(is_list(row.get(key)) for key in ("labels", *_MASK_KEYS))


def parse_input_ids(row: Row, context: Context) -> Tokens:
    """Return the ids without their padding. A token is trained where the labels and every mask allow it."""
    ids = _take_ids(row, first_key(row, "input_ids"))
    if not OBJECTIVES[context.recipe.objective].has_groups and row.keys() >= _GROUP_KEYS:
        for key in _GROUP_KEYS:
            del row[key]
        if not maybe_flag(row.pop("best", None)):
            context.ledger.problems.add("worse_answer")

    weights = _take_weights(row, ids)
    if is_list(row.get("attention_mask")):
        is_real = _take_mask(row, "attention_mask", len(ids))
        ids = list(compress(ids, is_real))
        weights = list(compress(weights, is_real))
    first_trained = next((index for index, weight in enumerate(weights) if weight), None)
    if first_trained is None:
        raise Skip("no_reply", "its labels or masks train no token.")

    tokens = Tokens(ids[:first_trained], ids[first_trained:], _take_fields(row))
    completion_weights = weights[first_trained:]
    if set(completion_weights) != {1}:
        tokens.weights = completion_weights
    return tokens


def _take_ids(row: Row, key: str) -> list[int]:
    ids = as_items(key, row.pop(key))
    if ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= 2**31):
        raise Reject("wrong_type", f"`{key}` should be a list of token ids: whole numbers, 0 or more.")
    return ids


def _take_weights(row: Row, ids: list[int]) -> list[float]:
    """Return each token's loss weight, which is the product of what the labels and each mask give it."""
    if row.get("labels", "") != "":
        weights = _weights_by_labels(ids, _take_list(row, "labels", len(ids)))
    else:
        weights = [1.0] * len(ids)
    for key in _MASK_KEYS:
        if is_list(row.get(key)):
            weights = list(map(mul, weights, _take_mask(row, key, len(ids))))
    return weights


def _take_mask(row: Row, key: str, length: int) -> list[float]:
    # Nearly every value is 0 or 1, and those need none of the checks of `weight_of`.
    return [float(value) if value in (0, 1) else weight_of(key, value) for value in _take_list(row, key, length)]


def _take_list(row: Row, key: str, length: int) -> list[Any]:
    values = as_items(key, row.pop(key))
    if len(values) != length:
        detail = f"it has {length:,} `input_ids` and {len(values):,} `{key}`. Give one for each id."
        raise Reject("invalid_mask", detail)
    return values


def _weights_by_labels(ids: list[int], labels: list[Any]) -> list[float]:
    """Return 1 for each token that has a label. A label is its token's id, as in transformers, or else the next id."""
    if _labels_match(ids, labels):
        return [float(label != IGNORE) for label in labels]
    shifted_labels = [IGNORE, *labels[:-1]]
    if labels[-1] == IGNORE and _labels_match(ids, shifted_labels):
        return [float(label != IGNORE) for label in shifted_labels]
    detail = f"its `labels` differ from its `input_ids`. Each should be its token's id, or {IGNORE}."
    raise Reject("invalid_mask", detail)


def _labels_match(ids: list[int], labels: list[Any]) -> bool:
    return all(label in (IGNORE, token) for token, label in zip(ids, labels, strict=True))


def _take_fields(row: Row) -> dict[str, float] | None:
    """Return the numbers that `raysft export` writes with a sample."""
    if not isinstance(row.get("fields"), dict):
        return None
    fields = {str(key): number(key, value) for key, value in row.pop("fields").items()}
    check_fit_float32(fields)
    return fields or None
