"""Answers side by side, such as `response_a` and `response_b`, and a verdict that says which is better."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from raysft.errors import Reject, Skip
from raysft.formats.chat.turns import thread
from raysft.formats.context import Context
from raysft.formats.scored.preference import parse_sides
from raysft.formats.scored.winners import LABELS, SURE_WORDS, VERDICT_WORDS, Columns, name_words, winner_of
from raysft.formats.values import Row, holds_messages, structure
from raysft.objectives import OBJECTIVES
from raysft.types import Chat, Message

_ANSWER_WORDS = frozenset(
    """response resp answer output completion reply candidate generation summary conversation messages solution
    translation text option""".split()  # noqa: SIM905
)
_FILLERS = frozenset(["model", "assistant", "human", "llm", "ai", "system", "gpt"])
_SCORE_WORDS = frozenset(["score", "rating", "reward"])
_LONGEST_VERDICT = 30


class _Layout(NamedTuple):
    columns: Columns
    is_sure: bool
    """Its names alone show it to be judged."""


def is_judged(row: Row) -> bool:
    layout = _layout(tuple(map(str, row)))
    if layout is None or not all(isinstance(row[key], str | list | dict) for key in layout.columns.sides):
        return False
    if "chosen" in row and "rejected" in row:  # a pair that keeps the columns it was made from
        return len(str(row["chosen"])) < _LONGEST_VERDICT and not isinstance(row["chosen"], list | dict)
    return layout.is_sure or any(str(row.get(key)).strip().upper() in ("A", "B") for key in layout.columns.verdicts)


def may_be_judged(keys: Iterable[str]) -> bool:
    """Whether some values under these keys would make a judged row."""
    return _layout(tuple(keys)) is not None


@lru_cache(maxsize=256)
def _layout(keys: tuple[str, ...]) -> _Layout | None:
    families: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for key in keys:
        found = name_words(key)
        labels = [word for word in found if word in LABELS]
        if len(labels) == 1:
            families[tuple(word for word in found if word not in LABELS)][labels[0]] = key
    answers = [stem for stem, own in families.items() if len(own) > 1 and _names_answers(stem)]
    if not answers:
        return None
    stem = max(answers, key=len)
    labels = sorted(families[stem], key=LABELS.index)
    sides = [families[stem][label] for label in labels]

    def beside(words: frozenset[str]) -> list[dict[str, str]]:
        """Columns with these words and a label of an answer's. `first` and `second` stand for any."""
        places = dict(zip(("first", "second"), labels, strict=False))
        found = [
            {places.get(label, label): key for label, key in families[other].items()}
            for other in families
            if words.intersection(other)
        ]
        return [own for own in found if own.keys() <= set(labels)]

    flags = next(iter(beside(SURE_WORDS)), {})
    scores = next((own for own in beside(_SCORE_WORDS) if len(own) == len(labels)), {})
    named = {key: set(name_words(key)) for key in keys if key not in sides}
    verdicts = [key for key, own in named.items() if own & VERDICT_WORDS and own.isdisjoint(LABELS)]
    # Two texts beside a `label` may be a task of classing them, and options beside one are a question's.
    is_weak = set(stem) - _FILLERS <= {"text", "option"}
    if is_weak and not flags and not any(named[key] & SURE_WORDS for key in verdicts):
        return None
    is_sure = bool(flags or scores or verdicts)
    if not is_sure and len(sides) == 2:
        verdicts = [key for key in ("answer", "output", "completion", "response", "target") if key in named]
    names = next((own for other, own in families.items() if other == ("model",)), {})
    return _Layout(Columns(labels, sides, verdicts, flags, scores, names), is_sure)


def _names_answers(stem: tuple[str, ...]) -> bool:
    return stem in ((), ("human", "ref")) or (
        set(stem) <= _ANSWER_WORDS | _FILLERS and not _ANSWER_WORDS.isdisjoint(stem)
    )


def parse_judged(row: Row, context: Context) -> Chat:
    layout = _layout(tuple(map(str, row)))
    if layout is None:
        raise Reject("missing_field", "it needs two answers, such as `response_a` and `response_b`, and a `winner`.")
    winner = winner_of(row, layout.columns, context)
    if winner is None:
        reason = "tie" if OBJECTIVES[context.recipe.objective].has_groups else "no_preference"
        raise Skip(reason, "its verdict is a tie, so no answer is better.")
    sides = [row.pop(key) for key in layout.columns.sides]
    if isinstance(row.get("history"), str) and "prompt" not in row and not holds_messages(row["history"]):
        row["prompt"] = row.pop("history")  # SHP's name for the post
    sides = _as_chats(sides, row, bool(layout.columns.flags), context) or sides
    row["chosen"] = sides.pop(winner)
    others = [f"rejected {number}" for number in range(len(sides))] if len(sides) > 1 else ["rejected"]
    row.update(zip(others, sides, strict=True))
    return parse_sides(row, ["chosen"], others, context)


def _as_chats(sides: list[object], row: Row, has_flags: bool, context: Context) -> list[object] | None:
    """The sides of an arena's battle, each as its messages, up to the turn that was judged."""
    asks, *answers = map(_texts, [row.get("prompt"), *sides])
    if asks and all(own and len(own) == len(asks) for own in answers):  # a list of prompts, and a list of each side
        del row["prompt"]
        pairs = [zip(asks, own or (), strict=True) for own in answers]
        return [[{"user": ask or "", "assistant": answer or ""} for ask, answer in own] for own in pairs]
    if any(answers) and (asks or (has_flags and all(answers))):
        raise Reject("wrong_type", "its prompt and its answers should be lists of texts of one length, or all texts.")
    if not (re.fullmatch(r"[1-9]\d*", str(row.get("turn"))) and all(map(holds_messages, sides))):
        return None
    turn = int(row.pop("turn"))
    return [_up_to(thread("conversation", side, context), turn) for side in sides]


def _texts(value: object) -> list[str | None] | None:
    """A list of texts, which a table has as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "[null", "['")):
        try:
            value = structure("prompt", value)
        except Reject:
            return None
    return value if isinstance(value, list) and all(isinstance(one, str | None) for one in value) else None


def _up_to(messages: list[Message], turn: int) -> list[Message]:
    asks = [at for at, message in enumerate(messages) if message.role == "user"]
    return messages[: asks[turn]] if turn < len(asks) else messages
