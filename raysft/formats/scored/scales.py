"""The scores by which the answers of a group are compared, and which of them counts.

A scale is one kind of score, such as `label`, `reward` or `rank`. An answer may have several, and a group is compared
on one. A score is known if it is certain whether more is better. A `rank` is not, unless the user's mapping or a known
schema names it, and a group that is ordered by such a score alone is a doubt.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from raysft.errors import Reject
from raysft.formats.context import Context
from raysft.formats.scored.ratings import take_label
from raysft.formats.values import Row, is_number, number
from raysft.objectives import OBJECTIVES
from raysft.reading.spellings import RANK_KEYS, SCORE_KEYS, spellings_in, squeezed, yaml_key

_SCALES = ("label", *map(squeezed, SCORE_KEYS))
"""They are in the order in which they are preferred."""


class Score(NamedTuple):
    key: str
    """The key is spelled as in the row."""
    value: float
    """Higher is better."""
    is_known: bool


ScoresByScale = dict[str, Score]
"""It holds all the scores of one answer."""


class ProvisionalScore(float):
    """A row's first score, which carries all the others. Which one counts is known only once its group is gathered.

    It is a float, so that it can stand in `Answer.score` until then.
    """

    by_scale: ScoresByScale


def take_label_score(holder: Row) -> ScoresByScale:
    """Return a label of good or bad as the score 1 or 0 on the scale `label`. Without a label, the result is empty."""
    label = take_label(holder)
    if label is None:
        return {}
    return {"label": Score(label.key, float(label.is_good), is_known=True)}


def keys_that_count(keys: list[str], context: Context) -> list[str]:
    """Drop the score keys that are ignored. If the user's mapping or a known schema names some, keep only those."""
    keys = [key for key in keys if not context.ledger.ignores(key)]
    return [key for key in keys if context.is_known_score(key)] or keys


def peek_scores(holder: Row, context: Context, *, label_is_known: bool) -> ScoresByScale:
    """Return the scores of a row or an answer, and leave its keys in place."""
    keys = [key for key in spellings_in(holder, SCORE_KEYS) if holder[key] != ""]
    if is_number(holder.get("label")):
        keys.insert(0, "label")
    scores: ScoresByScale = {}
    for key in keys_that_count(keys, context):
        scale = squeezed(key)
        is_rank = scale in RANK_KEYS
        is_known_by_name = label_is_known if key == "label" else not is_rank
        is_known = context.is_known_score(key) or is_known_by_name
        try:
            scores[scale] = Score(key, parse_score(key, holder[key], context, is_rank=is_rank), is_known)
        except Reject:
            if not scores:  # a value that is no score does no harm beside an earlier one that is
                raise
    return scores


def parse_score(key: str, value: object, context: Context, *, is_rank: bool) -> float:
    """Return a score of which more is better, so a rank is negated. Under `binary`, it must be 0 or 1."""
    score = number(key, value)
    if OBJECTIVES[context.recipe.objective].has_labels and (is_rank or score not in (0, 1)):
        raise Reject(
            "no_label",
            f"its `{key}` is {score:g}, which does not say good or bad. Use --objective preference, or give each "
            "answer a `label` of true or false.",
        )
    if is_rank:
        return 0.0 - score  # `-score` would make -0.0 of the rank 0
    return score


def choose_scale(group: Sequence[ScoresByScale], context: Context) -> str | None:
    """Return the scale that most answers of a group have, and raise a doubt if the order that it gives is uncertain."""
    answer_counts = dict.fromkeys(_SCALES, 0)
    for scores in group:
        for scale in scores:
            answer_counts[scale] += 1
    scale = max(answer_counts, key=answer_counts.__getitem__)
    if answer_counts[scale] == 0:
        return None

    score = _first_score_on(scale, group)
    is_known = score.is_known
    for other_scale in _SCALES:
        if other_scale == scale:
            continue
        with_both = [scores for scores in group if scale in scores and other_scale in scores]
        if len(with_both) < 2:
            continue
        other_score = _first_score_on(other_scale, group)
        if _orders_differ(with_both, scale, other_scale):
            text = f"`{score.key}` and `{other_score.key}` put its answers in different orders"
            other_reading = f"`{other_score.key}` does, give `ignore_keys: [{yaml_key(score.key)}]`"
            context.ledger.doubt("two_scores", text, other_reading)
        if other_score.is_known:  # it either confirms the order, or has just raised a doubt
            is_known = True

    if not is_known and len({scores[scale].value for scores in group if scale in scores}) > 1:
        doubt_order({score.key: _opposite_key(score.key, scale)}, context)
    return scale


def values_on_scale(scale: str | None, group: Sequence[ScoresByScale]) -> list[float | None]:
    """Return each answer's score on a scale, or None for an answer that lacks it."""
    return [scores[scale].value if scale in scores else None for scores in group]


def doubt_order(opposite_keys: dict[str, str], context: Context) -> None:
    """Raise a doubt about scores that may count either way. Each key is mapped to the name that would reverse it."""
    keys = " and ".join(f"`{key:.60}`" for key in opposite_keys)
    mapping = ", ".join(f"{yaml_key(key)}: {opposite}" for key, opposite in opposite_keys.items())
    ignored = ", ".join(map(yaml_key, opposite_keys))
    other_reading = (
        f"it is the other way round, give `field_names: {{{mapping}}}`. "
        f"If something else decides, give `ignore_keys: [{ignored}]`"
    )
    context.ledger.doubt("score_order", f"{keys} may say which answer is better", other_reading)


def _opposite_key(key: str, scale: str) -> str:
    if squeezed(key) == "ranks":
        return "scores"
    return "score" if scale in RANK_KEYS else "rank"


def _first_score_on(scale: str, group: Sequence[ScoresByScale]) -> Score:
    return next(scores[scale] for scores in group if scale in scores)


def _orders_differ(group: Sequence[ScoresByScale], scale: str, other_scale: str) -> bool:
    """Return whether some answer is better than another on one scale, and worse on the other."""
    ordered = sorted((scores[scale].value, scores[other_scale].value) for scores in group)
    other_values = [other_value for _, other_value in ordered]
    return any(later < earlier for earlier, later in pairwise(other_values))
