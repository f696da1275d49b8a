"""The functions with which a format's parser reads one value of a row, or raises a Reject that names its key.

In a table such as a CSV file every value is a string, so a string is taken for the number, flag or list that it spells.
An empty string counts as missing. The functions that are named `take...` also remove the key, which marks it as read.
"""

import ast
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import orjson

from raysft.accounting.secrets import unless_secret
from raysft.errors import Reject
from raysft.reading.decode import WrittenFloat, from_json, to_json

Row = dict[str, Any]
KeyPath = tuple[Any, ...]
"""The keys that lead to a value within a row."""

_FLAGS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|from|content|value|parts|type)["']\s*:""", re.IGNORECASE)
_MESSAGE_KEYS = frozenset(["role", "from", "parts", "speaker", "author", "user", "human"])
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "human", "system")
_MOST_LEVELS = 200
_LONGEST_PATH = 10
_FLOAT32_MAX = 3.4e38
TURN_ASKS = ("user", "human", "prompt", "question", "query", "input", "instruction")
TURN_ANSWERS = ("assistant", "gpt", "bot", "completion", "output", "response", "answer")
"""An entry of a chat's list that has a key of each of these two holds a prompt and its answer."""
_EOS_TEXTS = (
    "<|endoftext|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "</s>",
)


def wrong_type(key: str, value: Any, wanted: str) -> Reject:
    """Return the Reject for a value that should be what `wanted` says, such as "a list"."""
    description = _TYPE_NAMES.get(type(value), "a number")
    if isinstance(value, str | int | float):
        quoted = unless_secret(f"{value!r:.60}", str(value)[:400])
        description += f" ({quoted})"
    return Reject("wrong_type", f"`{key}` is {description}, and should be {wanted}.")


def holds_something(value: Any) -> bool:
    """Return false for null and for an empty string, list or object. Zero and false are something."""
    return bool(value) or isinstance(value, int | float)


def first_key(row: Row, *keys: str) -> str:
    """Return the first of the keys that is not empty, or else the first that is there. Raise Reject if none is."""
    for key in keys:
        if row.get(key, "") != "":
            return key
    for key in keys:
        if key in row:
            return key
    raise Reject("missing_field", f"`{keys[0]}` is missing or null. If it has another name, map it in `field_names`.")


def text(row: Row, key: str) -> str:
    """Return a key's text, which is empty if the key is missing. A bare number is its digits, as the file has them."""
    value = row.get(key, "")
    if type(value) is str:
        return value
    if type(value) is WrittenFloat:
        return value.text
    if type(value) in (int, float):
        return str(value)
    raise wrong_type(key, value, "a string")


def take_first(row: Row, *keys: str) -> tuple[str, Any]:
    """Remove the first of the keys that is not empty, and return it with its value. If all are, return ("", None).

    Those of the other keys that have the same value are removed too.
    """
    for key in keys:
        value = row.get(key, "")
        if value != "":
            for other in keys:
                if other == key or (other in row and row[other] == value):
                    row.pop(other, None)
            return key, value
    return "", None


def take_text(row: Row, *keys: str) -> str:
    """Remove the first of the keys that is not empty, and return its text. If all are, return an empty text."""
    key, value = take_first(row, *keys)
    if type(value) is str:
        return value
    if not key:
        return ""
    return text({key: value}, key)


def answer_text(row: Row, key: str) -> str:
    """Remove an answer, and return its text without a closing EOS. It may be a number, true or false."""
    if isinstance(row.get(key), bool):
        return str(row.pop(key)).lower()
    return without_eos(take_text(row, key))


def without_eos(answer: str) -> str:
    """Return an answer without a closing EOS text in any model's spelling. The model's own end token replaces it."""
    trimmed = answer.rstrip()
    if not trimmed.endswith(_EOS_TEXTS):
        return answer
    closes_html_tag = trimmed.endswith("</s>") and trimmed.count("<s>") >= trimmed.count("</s>")
    if closes_html_tag:
        return answer
    return trimmed[: trimmed.rindex("<")]


def number(key: str, value: Any) -> float:
    """Return a value as a finite float, or raise Reject."""
    try:
        as_float = float(value)
    except (TypeError, ValueError, OverflowError):
        as_float = math.nan
    if not math.isfinite(as_float):
        raise wrong_type(key, value, "a finite number, such as 0.5")
    return as_float


def is_number(value: Any) -> bool:
    """Return whether `number` accepts a value."""
    try:
        number("value", value)
    except Reject:
        return False
    return True


def check_fit_float32(fields: dict[str, float]) -> None:
    """Raise Reject if one of the numbers that go with a sample is too large for the store."""
    for key, value in fields.items():
        if abs(value) > _FLOAT32_MAX:
            raise wrong_type(key, value, "a number that fits float32")


def maybe_flag(value: Any) -> bool | None:
    """Return the truth that a value spells, such as `yes` or `0`, or None if it spells neither true nor false."""
    if not isinstance(value, str | int | float):
        return None
    return _FLAGS.get(str(value).strip().lower())


def flag(row: Row, key: str) -> bool | None:
    """Return the truth under a key, or None if the key is missing. Raise Reject for any other value."""
    value = row.get(key, "")
    if value == "":
        return None
    truth = maybe_flag(value)
    if truth is None:
        raise wrong_type(key, value, "true or false")
    return truth


def structure(key: str, value: Any) -> Any:
    """Return a list or an object, which may be written in a string, as JSON or as Python prints it.

    An empty string gives None.
    """
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return from_json(value)
    except orjson.JSONDecodeError as error:
        json_problem = error.msg
    try:
        with warnings.catch_warnings(action="ignore"):
            return from_json(to_json(ast.literal_eval(value.strip())))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        quoted = unless_secret(f"{value!r:.80}", value[:400])
        detail = f"`{key}` is not valid JSON: {json_problem}, in {quoted}. Write it as JSON."
        raise Reject("invalid_json", detail) from None


def as_items(key: str, value: Any) -> list[Any]:
    """Return a list, which may be written in a string. An empty value gives an empty list."""
    value = structure(key, value)
    if isinstance(value, list):
        return value
    if value is None:
        return []
    if isinstance(value, dict) and value:
        # `datasets` saves a Sequence of objects as an object of lists that have one length.
        columns = list(value.values())
        if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
            return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    raise wrong_type(key, value, "a list")


def is_list(value: Any) -> bool:
    """Return whether a value is a list, or a string that begins as one does."""
    return isinstance(value, list) or (isinstance(value, str) and value.startswith("["))


def holds_objects(value: Any) -> bool:
    """Return whether a value is a list that begins with an object."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def opens_as_messages(value: Any) -> bool:
    """Return whether a value is a string that begins as a list of messages does."""
    return isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) is not None


def holds_messages(value: Any) -> bool:
    """Return whether a value is a list that begins with a message, or is such a list written in a string."""
    if not isinstance(value, list):
        return opens_as_messages(value)
    if not value or not isinstance(value[0], dict):
        return False
    first = value[0]
    return any(str(key).lower() in _MESSAGE_KEYS for key in first) or first.get("type") in _ITEM_TYPES


def is_exchange(turn: Row) -> bool:
    """Return whether an entry of a chat's list holds both a prompt and its answer."""
    return not turn.keys().isdisjoint(TURN_ASKS) and not turn.keys().isdisjoint(TURN_ANSWERS)


def plain_json(key: str, value: Any) -> Any:
    """Return a value that a template can write, with plain floats. Raise Reject if it nests too deep for that."""
    try:
        orjson.dumps(value)  # nearly every value passes, and this is far quicker than walking it
    except orjson.JSONEncodeError:
        return _with_plain_floats(key, value, _MOST_LEVELS)
    return value


def _with_plain_floats(key: str, value: Any, levels_left: int) -> Any:
    if not levels_left:
        raise Reject(
            "too_deep", f"`{key}` nests more than {_MOST_LEVELS} levels deep. Flatten it, or remove the record."
        )
    if isinstance(value, dict):
        return {name: _with_plain_floats(key, inner, levels_left - 1) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_plain_floats(key, inner, levels_left - 1) for inner in value]
    if isinstance(value, float):
        return number(key, value)
    return value


def values_within(value: Any) -> Iterator[Any]:
    """Yield a value and each one within it, in order."""
    pending = [value]
    while pending:
        value = pending.pop()
        yield value
        if isinstance(value, dict):
            pending.extend(reversed(value.values()))
        elif isinstance(value, list):
            pending.extend(reversed(value))


def strings_in(value: Any) -> list[str]:
    return [inner for inner in values_within(value) if isinstance(inner, str)]


def leaves_of(row: Row, outer_path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Return each value within a row's nested objects that is no object itself, by its path. Lists stay whole."""
    leaves = {}
    for key, value in row.items():
        path = (*outer_path, key)
        if isinstance(value, dict) and len(path) < _LONGEST_PATH:
            leaves.update(leaves_of(value, path))
        else:
            leaves[path] = value
    return leaves
