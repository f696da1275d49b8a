"""Labels, outcomes and rewards that say whether a record's answer is good. Under `sft`, a bad answer is left out.

A rating is known if its key has only one reading: by the user's mapping, by a known schema, or by its value. Any other
may be something else, such as the class of the prompt, and so acting on it is a doubt.
"""

from typing import Any, NamedTuple

from raysft.accounting.table import harm
from raysft.formats.chat.prompts import peek_options
from raysft.formats.context import Context
from raysft.formats.values import Row, is_number, maybe_flag, number
from raysft.reading.spellings import OUTCOME_KEYS
from raysft.types import Chat

REJECTED_BESIDE_A_CHAT = ("rejected_response", "rejected_messages")
_IS_GOOD_BY_WORD = {
    **dict.fromkeys(["desirable", "chosen", "good"], True),
    **dict.fromkeys(["undesirable", "rejected", "bad", "-1", "-1.0"], False),
}
_UNAMBIGUOUS_LABELS = ("desirable", "undesirable", "chosen", "rejected")
"""These can only be about an answer. Any other label may be the class of a prompt."""
_KEYS_BESIDE_A_BOOLEAN_LABEL = ("completion", "messages", "conversations")
"""In the schemas of TRL, LLaMA-Factory and ms-swift, a `label` of true or false stands beside one of these."""


class Label(NamedTuple):
    key: str
    is_good: bool


class Rating(NamedTuple):
    """A rating is a key that judges a record's last answer, in a record that is kept."""

    key: str
    is_known: bool


def take_label(row: Row) -> Label | None:
    """Return the label that may rate the record's last answer as good or bad."""
    for key in ("kto_tag", "label", "chosen"):
        is_good = _parse_label(row.get(key))
        if is_good is not None:
            del row[key]
            return Label(key, is_good)
    if maybe_flag(row.get("rejected")):
        del row["rejected"]
        return Label("rejected", is_good=False)
    return None


def _parse_label(label: Any) -> bool | None:
    """Return True for a label that means good, False for one that means bad, and None for any other value."""
    if not isinstance(label, str | int | float):
        return None
    word = str(label).strip().lower()
    return _IS_GOOD_BY_WORD.get(word, maybe_flag(word))


def take_rating(row: Row, context: Context) -> Rating | None:
    """Return the key that rates the record's last answer, if it has one. Raises Skip if a key rates it as bad."""
    for key in _take_failed_outcomes(row, context):
        leave_out_as_bad(key, context, is_known=context.is_known_score(key))

    is_known = _has_known_label(row, context)
    label = take_label(row)
    if label:
        if not label.is_good:
            leave_out_as_bad(label.key, context, is_known=is_known)
        return Rating(label.key, is_known)

    rejected_keys = []
    for key in REJECTED_BESIDE_A_CHAT:
        if row.pop(key, None):
            rejected_keys.append(key)
    if not rejected_keys:
        return None
    context.ledger.count_rejected_answers(1)
    return Rating(rejected_keys[0], is_known=True)


def train_last_alone(chat: Chat, rating: Rating, context: Context) -> None:
    """Train only the last answer of a rated chat, since the rating says nothing of the earlier ones."""
    chat.only_last = True
    answers = [message for message in chat.messages if message.role == "assistant" and message.weight != 0]
    if len(answers) > 1 and not rating.is_known:
        _doubt_rating(rating.key, "may rate its last answer, and then the earlier ones are not trained", context)


def _has_known_label(row: Row, context: Context) -> bool:
    """Return whether the label that `take_label` would take has only one reading."""
    if "label" not in row or "kto_tag" in row or context.is_known_score("label"):
        return True
    word = str(row["label"]).strip().lower()
    if word in ("true", "false", "good", "bad"):
        return not row.keys().isdisjoint(_KEYS_BESIDE_A_BOOLEAN_LABEL)
    return word in _UNAMBIGUOUS_LABELS or _parse_label(row["label"]) is None


def _take_failed_outcomes(row: Row, context: Context) -> list[str]:
    """Return the keys that may say that the record's answers failed. Outcomes leave the row, and `reward` stays."""
    failed_keys = []
    if "reward" in row and is_number(row["reward"]) and number("reward", row["reward"]) <= 0:
        failed_keys.append("reward")
    for key in OUTCOME_KEYS:
        if key == "correct" and str(row.get(key)).isdigit() and peek_options(row).by_label:
            continue  # it is the index of the correct option
        succeeded = maybe_flag(row.get(key))
        if succeeded is None:
            continue
        del row[key]
        if not succeeded:
            failed_keys.append(key)
    return [key for key in failed_keys if not context.ledger.ignores(key)]


def leave_out_as_bad(key: str, context: Context, *, is_known: bool) -> None:
    """Raise Skip for a record whose `key` rates its answer as bad, unless the recipe allows such records."""
    if "undesirable" in context.allowed:
        context.ledger.problems.add("undesirable")
        return
    if not is_known:
        _doubt_rating(key, "may rate the answer as bad", context)
    raise harm("undesirable", f"its `{key}` rates the answer as bad. If that is no rating, give `ignore_keys: [{key}]`")


def _doubt_rating(key: str, effect: str, context: Context) -> None:
    other_reading = f"it is a class or a grade, give `ignore_keys: [{key}]`"
    context.ledger.doubt("bad_rating", f"its `{key}` {effect}", other_reading)
