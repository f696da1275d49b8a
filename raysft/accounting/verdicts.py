"""The two checks by which a source's tally can fail a run: a doubt is open, or too much of the source is lost."""

from collections import Counter
from collections.abc import Collection

from raysft.accounting.table import ASKED_FOR, DOUBTS, doubt_message
from raysft.accounting.tally import Tally, first_case, length_to_keep, problem_count, reason_in
from raysft.console import counted


def open_doubt(tally: Tally, allowed: Collection[str]) -> str | None:
    """Return the message for the first doubt that neither the data nor `allow` settles."""
    for name, doubt in DOUBTS.items():
        if name in allowed or not problem_count(tally, name):
            continue
        if doubt.settled_by and problem_count(tally, doubt.settled_by):
            continue
        case = first_case(tally, name)
        return f"{case.place}: {case.key or doubt_message(name)}"
    return None


def too_much_lost(name: str, tally: Tally, trained_tokens: int, most: float, asked: Collection[str] = ()) -> str | None:
    """Return why the source `name` fails, if it loses a share over `most` of its records or its trainable tokens.

    The reasons in `asked` are no loss, and neither are those in `ASKED_FOR`.
    """
    harmless = ASKED_FOR.union(asked)
    losses = {
        "record": (_lost_records(tally, harmless), tally.counts["kept"]),
        "trainable token": (_lost_tokens(tally, harmless), trained_tokens),
    }
    for unit, (lost, kept) in losses.items():
        whole = lost.total() + kept
        if lost.total() > most * whole:
            largest_reason = max(sorted(lost), key=lambda reason: lost[reason])
            explanation = _explain_reason(largest_reason, tally, trained_tokens)
            return (
                f"{name} loses {lost.total():,} of {counted(whole, unit)} ({lost.total() / whole:.0%}), and --max-lost "
                f"allows {most:.0%}. {explanation} To train on the rest, give --max-lost 1."
            )
    return None


def _lost_records(tally: Tally, harmless: Collection[str]) -> Counter[str]:
    lost = Counter[str]()
    for key, count in tally.reasons.items():
        kind, _, reason = key.partition(":")
        if kind != "turn" and reason not in harmless:
            lost[reason] += count
    return lost


def _lost_tokens(tally: Tally, harmless: Collection[str]) -> Counter[str]:
    cases = sum(count for key, count in tally.reasons.items() if reason_in(key) not in harmless)
    if cases == 1:  # one runaway answer may have more tokens than all the rest of a small file
        return Counter()
    lost = tally.untrained + Counter(too_long=tally.lost.total())
    return Counter({reason: count for reason, count in lost.items() if reason not in harmless})


def _explain_reason(reason: str, tally: Tally, trained_tokens: int) -> str:
    examples = [lines[0] for key, lines in tally.examples.items() if reason_in(key) == reason]
    if examples:
        example = examples[0]
        detail = " ".join(example["detail"].split())
        text = f"The largest reason is {reason}, as in {example['source']}:{example['line']}: {detail}"
    else:
        text = f"The largest reason is {reason}."
    if reason == "too_long":
        length = length_to_keep(tally, trained_tokens)
        if length:
            text += f" --max-length {length} would keep 99%."
    return text
