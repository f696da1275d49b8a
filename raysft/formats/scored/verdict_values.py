"""Read the value of one verdict: a letter, a number, a sign, a model's name, an answer's text or a tie.

The result is the index of an answer, or None for a tie. A number can be read in several ways, so reading one leaves a
problem in the ledger, and the other rows of the source either settle it or make it a doubt. `winners.py` calls this.
"""

import re
from typing import Any

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.scored.verdict_keys import NEUTRAL_WORDS, VERDICT_WORDS, JudgedKeys, name_words
from raysft.formats.values import Row
from raysft.reading.spellings import squeezed, yaml_key

_TIE_WORDS = frozenset(
    ["tie", "tied", "draw", "both", "bothbad", "neither", "equal", "equally", "same", "none", "similar"]
)
_MOST_WORDS_IN_A_TIE = 5
_INDEX_BY_WORD = {"a": 0, "left": 0, "first": 0, "b": 1, "right": 1, "second": 1, "c": 2, "d": 3}
_BOOLEANS = {"true": "1", "false": "0"}
_SIGNED_KEY = "signed_preference"
"""A known schema gives this name to a key in which a negative number prefers the first answer."""
_MAYBE_SIGNED_KEYS = ("overallpreference", "preferencestrength")
"""These are HelpSteer's. Without its other keys, a negative number in the source shows that they are meant as there."""
_NUMBER = re.compile(r"[-+−]?\d+([.,]\d+)?")
_COMPARISON = re.compile(r"\W*(?P<left>[AB])\s*(?P<operator>=|>+|<+)\s*(?!(?P=left))[AB]\W*", re.IGNORECASE)


def is_numeric(verdict: Any) -> bool:
    return _NUMBER.fullmatch(str(verdict).strip()) is not None


def is_comparison(verdict: Any) -> bool:
    """Return whether a verdict is such as `A>B`, which means the same under any key."""
    return _COMPARISON.fullmatch(str(verdict).strip()) is not None


def read_verdict(key: str, row: Row, keys: JudgedKeys, context: Context) -> int | None:
    """Return the index of the better answer by the verdict under `key`. Raises Reject if it names no answer."""
    index = _index_named(key, row, keys, context)
    if key != "loser" or index is None:
        return index
    if len(keys.sides) > 2:
        raise Reject("ambiguous_answer", "its `loser` leaves several answers. Name the best under `winner`.")
    return 1 - index


def _index_named(key: str, row: Row, keys: JudgedKeys, context: Context) -> int | None:
    verdict = str(row[key]).strip()
    verdict = _BOOLEANS.get(verdict.lower(), verdict)
    if _NUMBER.fullmatch(verdict):
        number = float(verdict.replace(",", ".").replace("−", "-"))
        return _index_of_number(key, number, keys.labels, context)

    # "Response B is much better" names a label.
    words = name_words(verdict)
    telling_words = [word for word in words if word not in NEUTRAL_WORDS and word not in VERDICT_WORDS]
    if len(telling_words) == 1:
        [word] = telling_words
        if word in keys.labels:
            return keys.labels.index(word)
        if word in _INDEX_BY_WORD and _INDEX_BY_WORD[word] < len(keys.labels):
            return _INDEX_BY_WORD[word]

    # A verdict may repeat an answer's text, or the name of its model.
    model_keys = [keys.models.get(label) for label in keys.labels]
    for columns in (keys.sides, model_keys):
        matches = [index for index, column in enumerate(columns) if column and str(row[column]).strip() == verdict]
        if len(matches) == 1:
            return matches[0]
        if matches:
            return None

    comparison = _COMPARISON.fullmatch(verdict)
    if comparison:
        return _index_of_comparison(comparison["left"], comparison["operator"])
    if (len(words) <= _MOST_WORDS_IN_A_TIE and _TIE_WORDS.intersection(words)) or verdict in ("=", "-"):
        return None
    raise Reject(
        "ambiguous_answer",
        f"its `{key}`, {verdict!r:.60}, names none of {', '.join(keys.sides):.200}. Write such a name, or `tie`.",
    )


def _index_of_comparison(left: str, operator: str) -> int | None:
    if operator == "=":
        return None
    left_index = _INDEX_BY_WORD[left.lower()]
    return left_index if operator.startswith(">") else 1 - left_index


def _index_of_number(key: str, number: float, labels: list[str], context: Context) -> int | None:
    """Read a number as a sign, as an index from 0, or as a position from 1."""
    if key == _SIGNED_KEY:
        return _index_of_sign(number)
    is_in_range = number in range(len(labels) + 1)
    if "verdict_zero" in context.allowed and is_in_range:  # it counts from 0, and one past the last is a tie
        return int(number) if number < len(labels) else None

    may_be_signed = squeezed(key) in _MAYBE_SIGNED_KEYS
    if may_be_signed and number < 0:
        context.ledger.problems.add("verdict_negative")
        return _index_of_sign(number)
    is_label = f"{number:g}" in labels
    is_position = labels[0] != "0" and (is_in_range or number == 1.5)
    if may_be_signed or "verdict_sign" in context.allowed or not (is_label or is_position):
        other_reading = f"a negative one prefers the second, give that and `field_names: {{{yaml_key(key)}: loser}}`"
        context.ledger.doubt("verdict_sign", f"its `{key:.60}` is a number that may be a sign", other_reading)
        return _index_of_sign(number)

    if labels[0] == "0":
        return int(number)
    _note_position(key, number, labels, context)
    if number in (0, 1.5):
        return None
    return int(number) - 1


def _index_of_sign(number: float) -> int | None:
    if number < 0:
        return 0
    if number > 0:
        return 1
    return None


def _note_position(key: str, number: float, labels: list[str], context: Context) -> None:
    """Record what a number that is read as a position from 1 shows about how its column counts."""
    if number == len(labels):  # no index from 0 gets this high
        context.ledger.problems.add("verdict_two")
    elif number == 0 and labels[0] != "1":
        other_reading = (
            f"1 means that the first is better, give `field_names: {{{yaml_key(key)}: first_wins}}`. "
            "If 0 is a tie, write `tie` in its place"
        )
        text = f"its `{key:.60}` is 0 or 1 beside answers that are not numbered"
        context.ledger.doubt("verdict_zero", text, other_reading)
    elif number == 0 or f"{number:g}" not in labels:
        context.ledger.problems.add("verdict_one")
