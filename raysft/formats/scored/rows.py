"""Parse a row of any format under the objectives `preference` and `binary`, where every answer needs a score.

A row such as `{"messages": ..., "score": 3}` gives a chat with one scored answer. Under `preference`, `gathered` then
joins the rows that answer the same prompt into one group.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from raysft.accounting.table import DOUBTS
from raysft.accounting.tally import Counted
from raysft.errors import Reject, Skip
from raysft.formats.chat.tree import is_chain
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
    Score,
    ScoresByScale,
    choose_scale,
    peek_scores,
    take_label_score,
    values_on_scale,
)
from raysft.formats.values import Row, is_number
from raysft.objectives import OBJECTIVES
from raysft.reading.decode import to_json
from raysft.types import Chat, Entry, Message, Omission, Record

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


TemplateKeys = Callable[[Sequence[Record]], Mapping[int, object]]
"""It returns, by each record's index, the keys of that record which only the chat template reads."""

SIDES = ("chosen", "rejected")


@dataclass(slots=True)
class _Group:
    """The rows so far that answer one prompt."""

    position: int
    """The group takes the place of its first row, which has this index among the entries that are kept."""
    prompt: Chat
    replies: list[Reply] = field(default_factory=list)


def gathered(
    entries: Iterable[Entry], context: Context, counts: Counter[Counted], template_keys: TemplateKeys | None = None
) -> list[Entry]:
    """Join the entries that each give one answer to the same prompt. Each group stands where its first row stood.

    Two prompts are the same if all that the template reads of them is. Without `template_keys`, that is the messages,
    the tools and the variables. Doubts about a group's scores are added to `counts`.
    """
    kept: list[Entry] = []
    groups: dict[bytes, _Group] = {}
    for entry in entries:
        chat = entry.record
        prompt = context_of_one_answer(chat)
        if not isinstance(chat, Chat) or not prompt:
            kept.append(entry)
            continue
        key = _prompt_key(chat, prompt, template_keys)
        if key not in groups:
            groups[key] = _Group(position=len(kept), prompt=replace(chat, messages=prompt, left_out=None))
            kept.append(entry)
        group = groups[key]
        if chat.left_out:
            group.prompt.left_out = [*(group.prompt.left_out or ()), *chat.left_out]
        [answer] = chat.answers or []
        group.replies.append(Reply(chat.messages[answer.start :], answer.score))

    for group in groups.values():
        context.ledger.clear()
        first_entry = kept[group.position]
        kept[group.position] = first_entry._replace(record=_chat_of_group(group, context))
        context.ledger.add_remarks(counts, DOUBTS, first_entry.source, first_entry.line)
    return kept


def _prompt_key(chat: Chat, prompt: list[Message], template_keys: TemplateKeys | None) -> bytes:
    turns = [(turn.role, turn.content, turn.reasoning, turn.tool_calls, turn.extra) for turn in prompt]
    read_by_template = None
    if template_keys:
        read_by_template = template_keys([replace(chat, messages=prompt)]).get(0)
    return to_json([turns, chat.tools, chat.variables, read_by_template])


def _chat_of_group(group: _Group, context: Context) -> Chat:
    """Return the group as one chat whose answers are all scored on one scale. An answer that lacks it is left out."""
    all_scores = [_scores_by_scale(reply.score) for reply in group.replies]
    scale = choose_scale(all_scores, context)
    replies = []
    omissions = list(group.prompt.left_out or ())
    for reply, score in zip(group.replies, values_on_scale(scale, all_scores), strict=True):
        if score is None:
            detail = f"an answer lacks the `{scale}` that the others are compared by, so it is left out."
            omissions.append(Omission("no_score", detail))
        else:
            replies.append(Reply(reply.messages, score))
    group.prompt.left_out = omissions or None
    return with_answers(group.prompt, replies)


def _scores_by_scale(score: float) -> ScoresByScale:
    if isinstance(score, ProvisionalScore):
        return score.by_scale
    return {"label": Score("label", score, is_known=True)}


def context_of_one_answer(record: Record | Reject) -> list[Message] | None:
    """Return the messages before the answer, if the record is a chat that is one chain and ends in its only answer."""
    if not isinstance(record, Chat) or not record.answers or len(record.answers) > 1:
        return None
    [answer] = record.answers
    ends_the_chat = answer.start + answer.length == 0  # `start` counts from the end
    if ends_the_chat and is_chain(record.messages):
        return record.messages[: answer.start]
    return None


def reads_sides(context: Context) -> bool:
    """Return whether `chosen` and `rejected` keep their meaning under the recipe's mapping and format."""
    are_read = all(context.keys.known(side) == side and not context.ledger.ignores(side) for side in SIDES)
    return are_read and context.format in (None, "preference")


def holds_whole_group(row: Any) -> bool:
    """Return whether a row plainly has both sides of a pair, and so need not be parsed to find its group."""
    return isinstance(row, dict) and all(row.get(side) and isinstance(row[side], str | list | dict) for side in SIDES)
