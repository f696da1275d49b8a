"""Parse a row of any format under the objectives `preference` and `binary`, where every answer needs a score.

A row such as `{"messages": ..., "score": 3}` gives a chat with one scored answer. Under `preference`, `groups.py` then
joins the rows that answer the same prompt into one group.
"""

from dataclasses import replace
from typing import Any

from raysft.errors import Skip
from raysft.formats.context import Context
from raysft.formats.registry import Format
from raysft.formats.scored.answers import (
    Reply,
    as_whole_chat,
    check_one_prompt,
    count_shared_messages,
    start_of_last_answer,
    with_answers,
)
from raysft.formats.scored.preference import take_rejected
from raysft.formats.scored.scales import (
    ProvisionalScore,
    ScoresByScale,
    peek_scores,
    take_label_score,
)
from raysft.formats.values import Row, is_number
from raysft.objectives import OBJECTIVES
from raysft.types import Chat, Message, Record

_FORMATS_WITH_OWN_SCORES = ("judged", "preference", "ranked", "openassistant", "openassistant-table", "verdict")
_NO_SCORE_REMEDIES = {
    "preference": "Give it `chosen` and `rejected`, or a `score` (map another name to that in `field_names`)",
    "binary": "Give it a `label` of true or false (map another name to that in `field_names`)",
}


def parse_scored(row: Row, row_format: Format, context: Context) -> Record:
    """Return a record whose answers have scores. Raises Skip for one that has none."""
    if row_format.name in _FORMATS_WITH_OWN_SCORES or row_format.name == "text":
        record = row_format.parse(row, context)
    else:
        rejected = take_rejected(row, context)
        score = 1.0 if rejected else _take_score(row, context)
        record = row_format.parse(row, context)
        if not isinstance(record, Chat):
            record.score = score
        elif score is not None:
            record = _score_last_answer(record, row_format.name, score, rejected)

    if isinstance(record, Chat) and record.answers:
        return record
    objective = context.recipe.objective
    if isinstance(record, Chat) or record.score is None:
        remedy = _NO_SCORE_REMEDIES[objective]
        raise Skip("no_score", f"nothing says how good its answer is. {remedy}, or use --objective sft.")
    if OBJECTIVES[objective].compares:
        raise Skip("one_answer", "it is text with one scored answer, and no chat. Use --objective binary.")
    return record


def _take_score(row: Row, context: Context) -> float | None:
    """Return a row's label or else its first score. Where answers are compared, a number under `label` is a grade."""
    compares = OBJECTIVES[context.recipe.objective].compares
    scores: ScoresByScale = {}
    if not (compares and _is_grade(row.get("label"))):
        scores = take_label_score(row)
    if compares or not scores:
        scores = peek_scores(row, context, label_is_known=False) | scores
    if not scores:
        return None
    first = scores.get("label") or next(iter(scores.values()))
    row.pop(first.key, None)
    if not compares:
        return first.value
    score = ProvisionalScore(first.value)
    score.by_scale = scores
    return score


def _is_grade(label: Any) -> bool:
    return is_number(label) and not isinstance(label, bool)


def _score_last_answer(chat: Chat, format_name: str, score: float, rejected: list[list[Message]]) -> Chat:
    """Return the chat with a score on its completion, or else on all that follows its last user's turn.

    The rejected answers get the score 0. A rejected chat may part from this one earlier, and keeps its own history.
    """
    messages = chat.messages
    start = _start_of_completion(messages) if format_name == "prompt-completion" else start_of_last_answer(messages)
    if start == 0:
        raise Skip("no_prompt", "its answer follows no user turn. Put a prompt before it.")
    rejected_chats = [as_whole_chat(side, messages[:start]) for side in rejected if side]
    if rejected_chats:
        start = min(start, count_shared_messages([messages, *rejected_chats]))
        check_one_prompt(messages[:start])
    replies = [Reply(messages[start:], score)]
    replies += [Reply(rejected_chat[start:], 0.0) for rejected_chat in rejected_chats]
    return with_answers(replace(chat, messages=messages[:start]), replies)


def _start_of_completion(messages: list[Message]) -> int:
    """Return the index of the first answer that is trained, or 0 if none is."""
    for index, message in enumerate(messages):
        if message.role == "assistant" and message.weight != 0:
            return index
    return 0
