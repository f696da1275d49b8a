"""Find, by their names alone, the keys of a row that hold answers side by side and the keys that may judge them.

A label tells one answer's key from another's, as `a` does in `response_a`, and the stem is the key's other words. A
family is the keys that share a stem, such as `score_a` and `score_b`. A verdict is one key that names an answer, such
as `winner`, and flags are a family that does so, such as `winner_model_a` and `winner_model_b`.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from raysft.reading.spellings import RANK_KEYS

LABELS = (*"abcd0123456789", "left", "right", "first", "second")
"""The answers are put in the order of their labels here."""
_BETTER_WORDS = frozenset(
    """winner winning win wins won preferred preference prefer pref better best chosen verdict judgment judgement choice
    vote selected pick""".split()  # noqa: SIM905
)
VERDICT_WORDS = _BETTER_WORDS | {"label", "labels", "decision", "safer", "loser"}
"""A key with one of these may name an answer."""
NEUTRAL_WORDS = frozenset(
    """model response resp answer output completion reply candidate assistant option summary conversation text is was
    the much slightly significantly clearly strongly one id idx index side overall final human judge annotator user
    signed""".split()  # noqa: SIM905
)
"""These change nothing in what a verdict or its key says."""
_ACTS_OF_JUDGING = frozenset(["preference", "pref", "vote", "verdict", "judgment", "judgement", "choice"])
"""A key such as `vote_id` is the id of the row, and names no answer."""
_ANSWER_WORDS = frozenset(
    """response resp answer output completion reply candidate generation summary conversation messages solution
    translation text option""".split()  # noqa: SIM905
)
_AUTHOR_WORDS = frozenset(["model", "assistant", "human", "llm", "ai", "system", "gpt"])
_QUIZ_WORDS = frozenset(["choice", "vote", "selected", "pick"])
"""Beside options, a key with one of these holds the answer to a question."""
_SCORE_WORDS = frozenset(["score", "rating", "reward", *RANK_KEYS])
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")

_Stem = tuple[str, ...]
Family = dict[str, str]
"""It maps each label to its key."""


class JudgedKeys(NamedTuple):
    """The keys of a judged row, by what they hold."""

    labels: list[str]
    sides: list[str]
    """These hold the answers, in the order of `labels`."""
    verdicts: list[str]
    flags: Family
    scores: list[Family]
    models: Family
    """These hold the name of each answer's model, by which a verdict may name the answer."""
    is_sure: bool
    """The names alone show that the row is judged. Otherwise a verdict's value has to show it."""


def name_words(name: str) -> list[str]:
    """Return the words and numbers of a name in any style, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def names_the_better(key_words: Collection[str]) -> bool:
    """Return whether a key's words say that it names the better answer, and nothing else. `most_toxic_pick` fails."""
    words = set(key_words)
    if "id" in words and words - {"id", "user", "judge", "annotator"} <= _ACTS_OF_JUDGING:
        return False
    return not _BETTER_WORDS.isdisjoint(words) and words <= _BETTER_WORDS | NEUTRAL_WORDS | {"label"}


@lru_cache(maxsize=256)
def find_judged_keys(keys: tuple[str, ...]) -> JudgedKeys | None:
    """Sort a row's keys by what they hold. Return None if they hold no answers side by side."""
    families = _families_by_stem(keys)
    answer_stems = [stem for stem, family in families.items() if len(family) > 1 and _names_answers(stem)]
    if not answer_stems:
        return None
    answer_stem = max(answer_stems, key=len)
    labels = sorted(families[answer_stem], key=LABELS.index)
    sides = [families[answer_stem][label] for label in labels]

    flags: Family = {}
    scores = []
    for stem, family in _families_with_labels(families, labels).items():
        if not flags and names_the_better(stem):
            flags = family
        if _SCORE_WORDS.intersection(stem) and len(family) == len(labels):
            scores.append(family)
    other_keys = [key for key in dict.fromkeys(keys) if key not in sides]
    verdicts = list(filter(_may_be_verdict, other_keys))

    # Two texts beside a `label` may be a task of classing them, and options beside one are a question's.
    may_be_another_task = set(answer_stem) - _AUTHOR_WORDS <= {"text", "option"}
    if may_be_another_task and not flags and not any(map(_plainly_compares, verdicts)):
        return None
    is_sure = bool(flags or scores or verdicts)
    if not is_sure and len(sides) == 2:
        verdicts = [key for key in ("answer", "output", "completion", "response", "target") if key in other_keys]
    return JudgedKeys(
        labels=labels,
        sides=sides,
        verdicts=verdicts,
        flags=flags,
        scores=scores,
        models=families.get(("model",), {}),
        is_sure=is_sure,
    )


def _families_by_stem(keys: tuple[str, ...]) -> dict[_Stem, Family]:
    families: dict[_Stem, Family] = defaultdict(dict)
    for key in keys:
        words = name_words(key)
        labels = [word for word in words if word in LABELS]
        if len(labels) == 1:
            stem = tuple(word for word in words if word not in LABELS)
            families[stem][labels[0]] = key
    return families


def _families_with_labels(families: dict[_Stem, Family], labels: list[str]) -> dict[_Stem, Family]:
    """Return the families that use only the answers' labels. `first` and `second` stand for the first two of those."""
    aliases = {"first": labels[0], "second": labels[1]}
    matching = {}
    for stem, family in families.items():
        relabelled = {aliases.get(label, label): key for label, key in family.items()}
        if relabelled.keys() <= set(labels):
            matching[stem] = relabelled
    return matching


def _names_answers(stem: _Stem) -> bool:
    if stem in ((), ("human", "ref")):  # a bare `A` and `B`, or SHP's `human_ref_A`
        return True
    return set(stem) <= _ANSWER_WORDS | _AUTHOR_WORDS and not _ANSWER_WORDS.isdisjoint(stem)


def _may_be_verdict(key: str) -> bool:
    words = set(name_words(key))
    return not words.isdisjoint(VERDICT_WORDS) and words.isdisjoint(LABELS)


def _plainly_compares(key: str) -> bool:
    return not (_BETTER_WORDS - _QUIZ_WORDS).isdisjoint(name_words(key))
