"""Decide which answer of a judged row won, where several keys may say so.

Flags count first. Next comes a sure verdict, which plainly names the better answer, as `winner` does. Then comes an
unsure one, such as `label`, and last come the scores. Those two are doubts, and so are two sure verdicts that differ.
"""

from contextlib import suppress
from typing import Any

from raysft.errors import Reject, Skip
from raysft.formats.context import Context
from raysft.formats.scored.scales import doubt_order
from raysft.formats.scored.verdict_keys import Family, JudgedKeys, name_words, names_the_better
from raysft.formats.scored.verdict_values import is_comparison, is_numeric, read_verdict
from raysft.formats.values import Row, flag, maybe_flag, number
from raysft.reading.spellings import RANK_KEYS, squeezed, yaml_key

_DOUBTS_OF_DIRECTION = frozenset(["verdict_zero", "verdict_sign"])
"""Their readings say which answer is the better, whatever the key's name."""
_PROBLEMS_THAT_SETTLE = frozenset(["verdict_two", "verdict_negative"])
"""A number that leaves only these problems has one reading."""


def take_winner(row: Row, keys: JudgedKeys, context: Context) -> int | None:
    """Return the index of the better answer, or None for a tie. The keys that decide it are taken out of the row."""
    verdicts = [key for key in keys.verdicts if _is_filled(row[key]) and not context.ledger.ignores(key)]
    verdicts.sort(key=lambda key: is_numeric(row[key]))  # a word is plainer than a number
    sure_verdicts = [key for key in verdicts if _is_sure(key, row[key])]
    unsure_verdicts = [key for key in verdicts if key not in sure_verdicts and _is_readable(key, row, keys, context)]

    if any(_is_usable(key, row, context) for key in keys.flags.values()):
        deciding_keys = list(keys.flags.values())
        winner = _take_winner_by_flags(row, keys)
    elif sure_verdicts:
        deciding_keys = [sure_verdicts.pop(0)]
        winner = _take_verdict(deciding_keys[0], row, keys, context)
    elif unsure_verdicts:
        deciding_keys = [unsure_verdicts.pop(0)]
        winner = _take_verdict(deciding_keys[0], row, keys, context)
        if _DOUBTS_OF_DIRECTION.isdisjoint(context.ledger.problems | context.allowed):
            _doubt_unsure_verdict(deciding_keys[0], context)
    else:
        return _take_winner_by_scores(row, keys, context)

    for key in sure_verdicts:
        if _contradicts(key, winner, row, keys, context):
            _doubt_two_verdicts(deciding_keys, key, context)
    if any("safer" in name_words(key) and _contradicts(key, winner, row, keys, context) for key in unsure_verdicts):
        context.ledger.problems.add("safer_answer")
    return winner


def _is_filled(verdict: Any) -> bool:
    return isinstance(verdict, str | int | float) and str(verdict).strip() != ""


def _is_usable(key: str, row: Row, context: Context) -> bool:
    return row[key] != "" and not context.ledger.ignores(key)


def _is_sure(key: str, verdict: Any) -> bool:
    return key == "loser" or names_the_better(name_words(key)) or is_comparison(verdict)


def _is_readable(key: str, row: Row, keys: JudgedKeys, context: Context) -> bool:
    """Return whether a verdict names an answer or a tie. It leaves no problem in the ledger."""
    with context.ledger.collect_problems(), suppress(Reject):
        read_verdict(key, row, keys, context)
        return True
    return False


def _contradicts(key: str, winner: int | None, row: Row, keys: JudgedKeys, context: Context) -> bool:
    """Return whether a second verdict plainly names another answer than the winner. It notes no problem."""
    with context.ledger.collect_problems() as problems, suppress(Reject):
        return read_verdict(key, row, keys, context) != winner and problems <= _PROBLEMS_THAT_SETTLE
    return False


def _take_verdict(key: str, row: Row, keys: JudgedKeys, context: Context) -> int | None:
    winner = read_verdict(key, row, keys, context)
    del row[key]
    row.pop("rejected", None)  # beside a verdict such as `chosen: B`, it only names the other answer
    return winner


def _doubt_unsure_verdict(key: str, context: Context) -> None:
    name = yaml_key(key)
    other_reading = (
        f"it names the worse one, give `field_names: {{{name}: loser}}`. "
        f"If something else decides, give `ignore_keys: [{name}]`"
    )
    text = f"its `{key:.60}` names one of its answers, and does not say why"
    context.ledger.doubt("verdict_key", text, other_reading)


def _doubt_two_verdicts(deciding_keys: list[str], other_key: str, context: Context) -> None:
    text = f"`{deciding_keys[0]:.60}` and `{other_key:.60}` each name the better answer, and they differ"
    ignored = ", ".join(map(yaml_key, deciding_keys))
    context.ledger.doubt("two_verdicts", text, f"the other does, give `ignore_keys: [{ignored}]`")


def _take_winner_by_flags(row: Row, keys: JudgedKeys) -> int | None:
    tie_keys = [key for key in keys.verdicts if "tie" in name_words(key)]
    tie_keys += [key for key in row if squeezed(str(key)) in ("tie", "istie", "draw")]
    tie_flags = [maybe_flag(row.pop(key)) for key in tie_keys]
    wins_by_label = {label: _parse_flag(key, row.pop(key)) for label, key in keys.flags.items()}
    if any(tie_flags):
        return None
    winners = [index for index, label in enumerate(keys.labels) if wins_by_label.get(label)]
    if not winners and len(wins_by_label) == 1 and len(keys.labels) == 2:  # `a_wins: false` means that B wins
        winners = [index for index, label in enumerate(keys.labels) if label not in wins_by_label]
    return winners[0] if len(winners) == 1 else None


def _parse_flag(key: str, value: Any) -> bool | None:
    with suppress(Reject):
        value = number(key, value)  # a sheet may write 1.00
    return flag({key: value}, key)


def _take_winner_by_scores(row: Row, keys: JudgedKeys, context: Context) -> int | None:
    """Compare the scores that the user has mapped. Any others may measure something of which less is better."""
    families = [family for family in keys.scores if all(_is_usable(key, row, context) for key in family.values())]
    if not families:
        raise Skip("no_score", "nothing says which of its answers is better. Fill in its verdict.")
    mapped_families = [family for family in families if all(map(context.keys.is_mapped_to, family.values()))]
    family, *other_families = mapped_families or families
    winner = _best_by(family, row, keys.labels)

    if not mapped_families:
        opposite = "score" if _is_rank(family) else "rank"
        doubt_order({key: f"{opposite}_{label}" for label, key in family.items()}, context)
    score_keys = list(family.values())
    if any(_best_by(other_family, row, keys.labels) != winner for other_family in other_families):
        ignored = ", ".join(map(yaml_key, score_keys))
        text = f"`{score_keys[0]:.60}` and other scores put its answers in different orders"
        context.ledger.doubt("two_scores", text, f"the others do, give `ignore_keys: [{ignored}]`")
    for key in score_keys:
        del row[key]
    return winner


def _is_rank(family: Family) -> bool:
    return any(word in RANK_KEYS for key in family.values() for word in name_words(key))


def _best_by(family: Family, row: Row, labels: list[str]) -> int | None:
    scores = [number(family[label], row[family[label]]) for label in labels]
    best = min(scores) if _is_rank(family) else max(scores)
    return scores.index(best) if scores.count(best) == 1 else None
