"""A row of any format under `preference` or `binary`, and the gathering of rows that answer one prompt."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raysft.accounting.table import DOUBTS
from raysft.accounting.tally import Counted
from raysft.errors import Reject, Skip
from raysft.formats.context import Context
from raysft.formats.registry import Format
from raysft.formats.scored.answers import (
    Reply,
    after_last_ask,
    check_one_prompt,
    in_context,
    shared_length,
    with_answers,
)
from raysft.formats.scored.preference import take_rejected
from raysft.formats.scored.ratings import take_label
from raysft.formats.scored.scales import Score, Scores, peek_scores, scale_of
from raysft.formats.values import Row, is_number
from raysft.objectives import OBJECTIVES
from raysft.reading.decode import to_json
from raysft.types import Chat, Entry, Message, Omission, Record

TemplateKeys = Callable[[Sequence[Record]], Mapping[int, object]]
"""Gives, by a record's index, the keys that only the chat template reads."""

SIDES = ("chosen", "rejected")
_SCORE_THEMSELVES = ("judged", "preference", "ranked", "openassistant", "openassistant-table", "verdict")
_NO_SCORE = {
    "preference": "Give it `chosen` and `rejected`, or a `score` (map another name to that in `field_names`)",
    "binary": "Give it a `label` of true or false (map another name to that in `field_names`)",
}


class _RowScore(float):
    """The score of a row, with all that it has. Which of them counts is known only once its group is gathered."""

    by_scale: Scores


def parse_scored(row: Row, found: Format, context: Context) -> Record:
    """A record whose answers have scores. Raises Skip for one that has none."""
    objective = context.recipe.objective
    if found.name in _SCORE_THEMSELVES or found.name == "text":
        record = found.parse(row, context)
    else:
        rejected = take_rejected(row, context)
        score = 1.0 if rejected else _take_score(row, context)
        record = found.parse(row, context)
        if isinstance(record, Chat) and score is not None:
            record = _with_last_answer(record, found.name, score, rejected)
        elif not isinstance(record, Chat):
            record.score = score
    if isinstance(record, Chat) and record.answers:
        return record
    if isinstance(record, Chat) or record.score is None:
        raise Skip("no_score", f"nothing says how good its answer is. {_NO_SCORE[objective]}, or use --objective sft.")
    if OBJECTIVES[objective].compares:
        raise Skip("one_answer", "it is text with one scored answer, and no chat. Use --objective binary.")
    return record


def _take_score(row: Row, context: Context) -> float | None:
    """The first score of a row. Where answers are compared, a `label` that is a number is a grade."""
    compares = OBJECTIVES[context.recipe.objective].compares
    scores: Scores = {}
    if not compares or not _is_grade(row.get("label")):
        label = take_label(row)
        if label:
            scores["label"] = Score(label[0], float(label[1]), is_known=True)
    if compares or not scores:
        scores = peek_scores(row, context, label_is_known=False) | scores
    if not scores:
        return None
    first = scores.get("label") or next(iter(scores.values()))
    row.pop(first.key, None)
    if not compares:
        return first.value
    score = _RowScore(first.value)
    score.by_scale = scores
    return score


def _is_grade(label: Any) -> bool:
    return is_number(label) and not isinstance(label, bool)


def _with_last_answer(chat: Chat, format_name: str, score: float, rejected: list[list[Message]]) -> Chat:
    """The score is of the completion, or else of all that follows the last user turn.

    A rejected chat may part from the chosen one before that, and then keeps its own history.
    """
    messages = chat.messages
    if format_name == "prompt-completion":
        start = next((at for at, one in enumerate(messages) if one.role == "assistant" and one.weight != 0), 0)
    else:
        start = after_last_ask(messages)
    if not start:
        raise Skip("no_prompt", "its answer follows no user turn. Put a prompt before it.")
    rejected = [in_context(side, messages[:start]) for side in rejected if side]
    start = min(start, shared_length([messages, *rejected]))
    replies = [(messages[start:], score), *((side[start:], 0.0) for side in rejected)]
    if rejected:
        check_one_prompt(messages[:start])
    return with_answers(replace(chat, messages=messages[:start]), replies)


def gathered(
    entries: Iterable[Entry], context: Context, counts: Counter[Counted], template_keys: TemplateKeys | None = None
) -> list[Entry]:
    """The entries, with those that each give one answer to the same context as one, at the place of the first.

    The context is all that the template reads. Without `template_keys`, that is the messages, tools and variables.
    Doubts about a group's scores are added to `counts`.
    """
    kept: list[Entry] = []
    found: dict[bytes, tuple[int, Chat, list[Reply]]] = {}
    for entry in entries:
        chat = entry.record
        if not isinstance(chat, Chat) or not (messages := context_of_one_answer(chat)):
            kept.append(entry)
            continue
        [(start, _, score)] = chat.answers or []
        before = [(one.role, one.content, one.reasoning, one.tool_calls, one.extra) for one in messages]
        passed = template_keys([replace(chat, messages=messages)]).get(0) if template_keys else None
        key = to_json([before, chat.tools, chat.variables, passed])
        if key not in found:
            found[key] = len(kept), replace(chat, messages=chat.messages[:start], left_out=None), []
            kept.append(entry)
        _, shared, replies = found[key]
        shared.left_out = [*(shared.left_out or ()), *(chat.left_out or ())] or None
        replies.append((chat.messages[start:], score))
    for at, shared, replies in found.values():
        context.ledger.clear()
        kept[at] = kept[at]._replace(record=_on_one_scale(shared, replies, context))
        context.ledger.add_remarks(counts, DOUBTS, kept[at].source, kept[at].line)
    return kept


def _on_one_scale(chat: Chat, replies: list[Reply], context: Context) -> Chat:
    group = [
        score.by_scale if isinstance(score, _RowScore) else {"label": Score("label", score, is_known=True)}
        for _, score in replies
    ]
    scale = scale_of(group, context)
    scored = [
        (reply, scores[scale].value) for (reply, _), scores in zip(replies, group, strict=True) if scale in scores
    ]
    unscored = [
        Omission("no_score", f"an answer lacks the `{scale}` that the others are compared by, so it is left out.")
    ]
    chat.left_out = [*(chat.left_out or ()), *unscored * (len(replies) - len(scored))] or None
    return with_answers(chat, scored)


def context_of_one_answer(record: Record | Reject) -> list[Message] | None:
    """The messages before the answer, of a chat that is one thread and ends with its only answer."""
    if not isinstance(record, Chat) or [answer.start + answer.length for answer in record.answers or ()] != [0]:
        return None
    is_thread = all(message.parent == at for at, message in enumerate(record.messages, -1))
    return record.messages[: record.answers[0].start] if is_thread and record.answers else None


def reads_sides(context: Context) -> bool:
    """Whether the recipe leaves `chosen` and `rejected` their meaning."""
    is_kept = all(context.keys.known(side) == side and not context.ledger.ignores(side) for side in SIDES)
    return is_kept and context.format in (None, "preference")


def holds_whole_group(row: Any) -> bool:
    """Whether a row plainly has both sides of a pair, and so need not be parsed to be placed."""
    return isinstance(row, dict) and all(row.get(side) and isinstance(row[side], str | list | dict) for side in SIDES)
