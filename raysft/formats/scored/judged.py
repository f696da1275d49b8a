"""The `judged` format: answers side by side, such as `response_a` and `response_b`, and a verdict on which is better.

`verdict_keys.py` finds the columns and `winners.py` reads the verdict. The row is then parsed as a pair.
"""

import re
from collections.abc import Iterable
from typing import Any

from raysft.errors import Reject, Skip
from raysft.formats.chat.turns import parse_message_list
from raysft.formats.context import Context
from raysft.formats.scored.preference import parse_sides
from raysft.formats.scored.verdict_keys import find_judged_keys
from raysft.formats.scored.winners import take_winner
from raysft.formats.values import Row, holds_messages, structure
from raysft.objectives import OBJECTIVES
from raysft.types import Chat, Message

_LONGEST_VERDICT = 30


def is_judged(row: Row) -> bool:
    keys = find_judged_keys(tuple(map(str, row)))
    if keys is None or not all(isinstance(row[key], str | list | dict) for key in keys.sides):
        return False
    if "chosen" in row and "rejected" in row:
        # A short `chosen` is a verdict. Any other is a pair that keeps the columns which it was made from.
        return len(str(row["chosen"])) < _LONGEST_VERDICT and not isinstance(row["chosen"], list | dict)
    return keys.is_sure or any(str(row.get(key)).strip().upper() in ("A", "B") for key in keys.verdicts)


def may_be_judged(keys: Iterable[str]) -> bool:
    """Return whether some values under these keys would make a judged row."""
    return find_judged_keys(tuple(keys)) is not None


def parse_judged(row: Row, context: Context) -> Chat:
    keys = find_judged_keys(tuple(map(str, row)))
    if keys is None:
        raise Reject("missing_field", "it needs two answers, such as `response_a` and `response_b`, and a `winner`.")
    winner = take_winner(row, keys, context)
    if winner is None:
        reason = "tie" if OBJECTIVES[context.recipe.objective].has_groups else "no_preference"
        raise Skip(reason, "its verdict is a tie, so no answer is better.")

    sides = [row.pop(key) for key in keys.sides]
    zipped_sides = _zip_with_prompts(sides, row, has_flags=bool(keys.flags))
    if zipped_sides:
        sides = zipped_sides
    elif _names_judged_turn(row, sides):
        turn = int(row.pop("turn"))
        sides = [_first_exchanges(parse_message_list("conversation", side, context), turn) for side in sides]

    row["chosen"] = sides.pop(winner)
    rejected_keys = ["rejected"]
    if len(sides) > 1:
        rejected_keys = [f"rejected {number}" for number in range(len(sides))]
    row.update(zip(rejected_keys, sides, strict=True))
    return parse_sides(row, "chosen", rejected_keys, context)


def _zip_with_prompts(sides: list[Any], row: Row, *, has_flags: bool) -> list[Any] | None:
    """Return each side as a list of exchanges, if the row has a list of prompts and each side a list of answers.

    Chatbot Arena saves its battles so. The result is None for any other row.
    """
    prompts = _list_of_texts(row.get("prompt"))
    answer_lists = [_list_of_texts(side) for side in sides]
    if prompts and all(len(answers) == len(prompts) for answers in answer_lists):
        del row["prompt"]
        return [_exchanges(prompts, answers) for answers in answer_lists]
    if any(answer_lists) and (prompts or (has_flags and all(answer_lists))):
        raise Reject("wrong_type", "its prompt and its answers should be lists of texts of one length, or all texts.")
    return None


def _list_of_texts(value: Any) -> list[str | None]:
    """Return a list of texts, which a table holds as JSON. Return an empty list for any other value."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "[null", "['")):
        try:
            value = structure("prompt", value)
        except Reject:
            return []
    if isinstance(value, list) and all(isinstance(text, str | None) for text in value):
        return value
    return []


def _exchanges(prompts: list[str | None], answers: list[str | None]) -> list[Row]:
    return [{"user": prompt or "", "assistant": answer or ""} for prompt, answer in zip(prompts, answers, strict=True)]


def _names_judged_turn(row: Row, sides: list[Any]) -> bool:
    """Return whether the sides are whole chats, and `turn` says which of their exchanges was judged."""
    return re.fullmatch(r"[1-9]\d*", str(row.get("turn"))) is not None and all(map(holds_messages, sides))


def _first_exchanges(messages: list[Message], count: int) -> list[Message]:
    user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
    if count < len(user_indices):
        return messages[: user_indices[count]]
    return messages
