"""Answers that would teach the wrong thing: those cut off, reasoning that never closes, and calls that
their tools cannot take.

Only a turn that the model would learn to write is judged. It stays in the chat as context, so a trace loses one turn.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from raysft.accounting.table import harm
from raysft.errors import Skip
from raysft.formats.chat.calls.declared import harm_of_call
from raysft.formats.chat.calls.tagged import calls_in
from raysft.formats.chat.endings import cut_off_by
from raysft.formats.chat.reasoning import unclosed_tag
from raysft.formats.context import Context
from raysft.objectives import OBJECTIVES
from raysft.types import Answer, Chat, Entry, Message, Omission, Record, trained_turns

Harms = dict[int, list[Skip]]
"""By the index of their message."""


def without_harmful_answers(record: Record, context: Context) -> Record:
    """The record, with each harmful answer untrained and listed. Raises Skip where that leaves nothing to train."""
    if not isinstance(record, Chat):
        return record
    if context.builtin_tools:
        record.builtin_tools = frozenset(context.builtin_tools)
    harms: Harms = {}
    for index, message in enumerate(record.messages):
        if message.role == "assistant" and (record.tools or unclosed_tag(message.content)):
            of_message = list(_harms_of(message, record, context))
            if of_message:
                harms[index] = of_message
    for index, refusal in _cut_off(record):
        harms.setdefault(index, []).append(refusal)
    if not harms:
        return record
    if record.answers:
        return _without_scored_answers(record, harms, context)
    return _with_turns_as_context(record, harms, context)


def judged_group(entry: Entry, context: Context) -> Entry:
    """The same for answers that came a row each. Which of them are preferred shows only once they are gathered."""
    if not isinstance(entry.record, Chat):
        return entry
    context.start_record()
    try:
        return entry._replace(record=without_harmful_answers(entry.record, context))
    except Skip as skip:
        return entry._replace(record=Skip(skip.reason, skip.detail))  # the traceback would keep the record alive


def _cut_off(chat: Chat) -> Iterator[tuple[int, Skip]]:
    """The answers that a key of their own calls unfinished."""
    for index, message in enumerate(chat.messages):
        ending = cut_off_by(message.unread) if message.unread else None
        if ending and message.role == "assistant":
            detail = (
                f"its `{ending.key}` is {ending.reason}, so it would teach the model to stop there. "
                f"`ignore_keys: [{ending.key}]` trains it as it is."
            )
            yield index, Skip("cut_off", detail)


def _harms_of(message: Message, chat: Chat, context: Context) -> Iterator[Skip]:
    request = chat.messages[message.parent].content if message.parent >= 0 else ""
    tag = unclosed_tag(message.content, request)
    if tag:
        yield harm("unclosed_reasoning", f"it opens its reasoning with {tag} and never closes it")
    if not chat.tools:
        return
    calls = [call["function"] for call in message.tool_calls or ()]
    calls += calls_in(message.content)
    for call in calls:
        if not isinstance(call["arguments"], dict):  # a broken call is listed already
            continue
        refusal = harm_of_call(call, chat)
        # An agent's session logs some of its tools at most.
        if refusal and not (refusal.reason == "undeclared_tool" and context.in_session_log):
            yield refusal


def _first_harms(harms: Harms, turns: Collection[int], context: Context) -> dict[int, Skip]:
    """For each of these turns that has any, its first harm that is not allowed. Those that are allowed are noted."""
    first_harms: dict[int, Skip] = {}
    for index, of_message in harms.items():
        if index not in turns:
            continue
        for refusal in of_message:
            if refusal.reason in context.allowed:
                context.ledger.remarks.add(refusal.reason)
            else:
                first_harms.setdefault(index, Skip(refusal.reason, f"message {index + 1}: {refusal.detail}"))
    return first_harms


def _with_turns_as_context(chat: Chat, harms: Harms, context: Context) -> Chat:
    turns = set(trained_turns(chat, context.trains_last))
    lost = _first_harms(harms, turns, context)
    if not lost:
        return chat
    if len(lost) == len(turns):
        raise next(iter(lost.values()))
    messages = list(chat.messages)
    for index, refusal in lost.items():
        messages[index] = replace(messages[index], weight=0.0, harm=refusal.reason)
    return _listing(replace(chat, messages=messages), lost)


def _without_scored_answers(chat: Chat, harms: Harms, context: Context) -> Chat:
    """A score is of a whole answer, so one harmful turn takes its answer out."""
    answers = chat.answers or []
    compares = OBJECTIVES[context.recipe.objective].compares
    if compares and len(answers) == 1:  # it waits for the rest of its group, and can only be noted
        _first_harms(harms, trained_turns(chat, context.trains_last), context)
        return chat
    turns = set(trained_turns(chat, context.trains_last))
    lost: dict[int, Skip] = {}
    kept = list(answers)
    for answer in _preferred(chat, compares):
        of_answer = _first_harms(harms, turns.intersection(answer.indices(chat)), context)
        if of_answer:
            lost |= of_answer
            kept.remove(answer)
    if not lost:
        return chat
    chat = replace(chat, answers=kept)
    if not kept or (compares and not _preferred(chat, compares)):
        raise next(iter(lost.values()))
    return _listing(chat, lost)


def _preferred(chat: Chat, compares: bool) -> list[Answer]:
    """The answers that training makes likelier: those above another of their group, or those labelled as good."""
    if not compares:
        return [answer for answer in chat.answers or () if answer.score > 0]
    groups: dict[int, list[Answer]] = defaultdict(list)
    for answer in chat.answers or ():
        groups[chat.messages[answer.start].parent].append(answer)
    preferred = []
    for group in groups.values():
        lowest = min(answer.score for answer in group)
        preferred += [answer for answer in group if answer.score > lowest]
    return preferred


def _listing(chat: Chat, lost: dict[int, Skip]) -> Chat:
    left_out = [Omission(refusal.reason, refusal.detail) for refusal in lost.values()]
    return replace(chat, left_out=[*(chat.left_out or ()), *left_out])
