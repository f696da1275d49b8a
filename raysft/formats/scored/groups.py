"""Join the rows that each give one answer to the same prompt into one group."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from raysft.accounting.table import DOUBTS
from raysft.errors import Reject
from raysft.formats.chat.tree import is_chain
from raysft.formats.context import Context
from raysft.formats.scored.answers import (
    Reply,
    with_answers,
)
from raysft.formats.scored.scales import (
    ProvisionalScore,
    Score,
    ScoresByScale,
    choose_scale,
    values_on_scale,
)
from raysft.reading.decode import to_json
from raysft.types import Chat, Entry, Message, Omission, Record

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


def join_answers(entries: Iterable[Entry], context: Context, template_keys: TemplateKeys | None = None) -> list[Entry]:
    """Join the entries that each give one answer to the same prompt. Each group stands where its first row stood.

    Two prompts are the same if all that the template reads of them is. Without `template_keys`, that is the messages,
    the tools and the variables. Doubts about a group's scores are counted in the ledger.
    """
    kept: list[Entry] = []
    groups: dict[bytes, _Group] = {}
    for entry in entries:
        chat = entry.record
        prompt = prompt_of_single_answer(chat)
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
        context.ledger.count_problems(DOUBTS, first_entry.source, first_entry.line)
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


def prompt_of_single_answer(record: Record | Reject) -> list[Message] | None:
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
