"""Preference data. The chosen answer is trained, and nothing that the rejected side also holds."""

import re
from dataclasses import replace

from raysft.errors import Reject, Skip
from raysft.formats.alpaca import ASKS
from raysft.formats.chats import is_messages, is_sharegpt
from raysft.formats.completions import exchange, holds_messages, prompt_of, turns_of
from raysft.formats.context import Context
from raysft.formats.turns import thread
from raysft.formats.values import Row, first_key, maybe_flag
from raysft.types import Chat, Message

RATING_KEYS = frozenset(["label", "kto_tag", "chosen", "rejected"])
_TRANSCRIPT = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_RATINGS = {"desirable": True, "chosen": True, "good": True, "undesirable": False, "rejected": False, "bad": False}


def is_preference(row: Row) -> bool:
    chosen = row.get("chosen", row.get("preferred_output", ""))
    is_rating = maybe_flag(chosen) is not None and "rejected" not in row
    return chosen != "" and not is_rating


def is_desirable(row: Row) -> bool | None:
    """KTO's rating of the record's last answer, where it has one."""
    for key in ("kto_tag", "label", "chosen"):
        rating = str(row[key]).strip().lower() if isinstance(row.get(key), str | int | float) else ""
        truth = False if rating in ("-1", "-1.0") else _RATINGS.get(rating, maybe_flag(rating))
        if truth is not None:
            return truth
    return False if maybe_flag(row.get("rejected")) else None


def parse_preference(row: Row, context: Context) -> Chat:
    if isinstance(row.get("input"), dict):
        row = context.keys.respelled(row["input"]) | {key: value for key, value in row.items() if key != "input"}
    chosen = _side(row, first_key(row, "chosen", "preferred_output"), context)
    other = next((key for key in ("rejected", "non_preferred_output") if key in row), None)
    rejected = _side(row, other, context) if other else []
    if chosen == rejected:
        raise Skip("no_preference", "its chosen and rejected answers are the same.")
    if chosen and chosen[0].role != "assistant":
        prompt = [] if not holds_messages(row.get("prompt")) else _before(prompt_of(row, context), chosen)
    else:
        prompt = _prompt(row, context)
    # Where there is no rejected side to compare with, the last answer alone is known to be the chosen one.
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((at for at, (one, two) in pairs if one != two), min(len(chosen), len(rejected)))
    last_ask = max((at for at, message in enumerate(chosen) if message.role == "user"), default=0)
    shared = shared if len(rejected) > 1 else max(shared, last_ask)
    return exchange([*prompt, *chosen[:shared]], chosen[shared:], row, context)


def _side(row: Row, key: str, context: Context) -> list[Message]:
    value = row[key]
    if isinstance(value, str) and (opening := _TRANSCRIPT.match(value)) and opening[1] == "Human":
        excerpts = _TRANSCRIPT.split(value)
        turns = [{"role": role, "content": said} for role, said in zip(excerpts[1::2], excerpts[2::2], strict=True)]
        return thread(key, turns, context)
    return turns_of(row, key, "assistant", context)


def _before(prompt: list[Message], chosen: list[Message]) -> list[Message]:
    """What the prompt holds before the point at which the chosen side repeats it."""
    opening = replace(chosen[0], parent=0)
    return prompt[: next((at for at, one in enumerate(prompt) if replace(one, parent=0) == opening), len(prompt))]


def _prompt(row: Row, context: Context) -> list[Message]:
    prompt = row.get("prompt")
    if isinstance(prompt, str) and _TRANSCRIPT.match(prompt):
        messages = _side(row, "prompt", context)
    elif not holds_messages(prompt) and (is_messages(row) or is_sharegpt(row)):
        key = first_key(row, "messages", "conversations", "conversation", "interactions")
        messages = thread(key, row[key], context)
    elif any(key in row for key in ("prompt", "input", *ASKS)):
        return prompt_of(row, context)
    else:
        raise Reject("missing_field", "`chosen` is an answer alone, and the record has no `prompt`.")
    return messages[:-1] if len(messages) > 1 and messages[-1].role == "assistant" else messages
