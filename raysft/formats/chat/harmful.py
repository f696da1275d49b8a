"""Answers that would teach the wrong thing: cut-off answers, unclosed reasoning, and calls that no declared tool takes.

This is the last step of parsing a record. Only the turns that would be trained are checked. A harmful turn stays in the
chat as context, so a long trace loses that turn alone. A scored answer is left out whole.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from raysft.accounting.table import harm
from raysft.errors import Skip
from raysft.formats.chat.calls.declared import harm_of_call
from raysft.formats.chat.calls.tagged import find_calls
from raysft.formats.chat.endings import FinishReason, cut_off_by
from raysft.formats.chat.reasoning import unclosed_tag
from raysft.formats.context import Context
from raysft.objectives import OBJECTIVES
from raysft.types import Answer, Chat, Entry, Message, Omission, Record, trained_turns

_HarmsByIndex = dict[int, list[Skip]]
"""It maps the index of a message to all the harms of that message."""


def without_harmful_answers(record: Record, context: Context) -> Record:
    """Return the record with each harmful answer untrained, and listed in `left_out`.

    Raises Skip if that leaves nothing to train.
    """
    if not isinstance(record, Chat):
        return record
    if context.builtin_tools:
        record.builtin_tools = frozenset(context.builtin_tools)
    harms = _find_harms(record, context)
    if not harms:
        return record
    if record.answers:
        return _drop_harmful_answers(record, harms, context)
    return _mask_harmful_turns(record, harms, context)


def without_harmful_answers_of_group(entry: Entry, context: Context) -> Entry:
    """Apply `without_harmful_answers` to a group whose answers came in a row each.

    Which of its answers are preferred shows only once they are gathered.
    """
    if not isinstance(entry.record, Chat):
        return entry
    context.start_record()
    try:
        return entry._replace(record=without_harmful_answers(entry.record, context))
    except Skip as skip:
        return entry._replace(record=Skip(skip.reason, skip.detail))  # the traceback would keep the record alive


def _find_harms(chat: Chat, context: Context) -> _HarmsByIndex:
    """Return the harms of every assistant's message, trained or not. Their order is the order of the report."""
    harms: _HarmsByIndex = {}
    for index, message in enumerate(chat.messages):
        if message.role == "assistant" and (chat.tools or unclosed_tag(message.content)):
            content_harms = list(_harms_of_content(message, chat, context))
            if content_harms:
                harms[index] = content_harms
    for index, message in enumerate(chat.messages):
        if message.unread and message.role == "assistant":
            ending = cut_off_by(message.unread)
            if ending:
                harms.setdefault(index, []).append(_cut_off_harm(ending))
    return harms


def _harms_of_content(message: Message, chat: Chat, context: Context) -> Iterator[Skip]:
    request = chat.messages[message.parent].content if message.parent >= 0 else ""
    tag = unclosed_tag(message.content, request)
    if tag:
        yield harm("unclosed_reasoning", f"it opens its reasoning with {tag} and never closes it")
    if not chat.tools:
        return
    calls = [call["function"] for call in message.tool_calls or ()]
    calls += find_calls(message.content)
    for call in calls:
        if not isinstance(call["arguments"], dict):  # a broken call is listed already
            continue
        refusal = harm_of_call(call["name"], call["arguments"], chat)
        # An agent's session logs some of its tools at most.
        if refusal and not (refusal.reason == "undeclared_tool" and context.in_session_log):
            yield refusal


def _cut_off_harm(ending: FinishReason) -> Skip:
    return Skip(
        "cut_off",
        f"its `{ending.key}` is {ending.reason}, so it would teach the model to stop there. "
        f"`ignore_keys: [{ending.key}]` trains it as it is.",
    )


def _refuse_or_note(harms: _HarmsByIndex, turns: Collection[int], context: Context) -> dict[int, Skip]:
    """Return the first harm of each of these turns that the recipe does not allow, and note those that it allows."""
    refusals: dict[int, Skip] = {}
    for index, message_harms in harms.items():
        if index not in turns:
            continue
        for refusal in message_harms:
            if refusal.reason in context.allowed:
                context.ledger.problems.add(refusal.reason)
            else:
                refusals.setdefault(index, Skip(refusal.reason, f"message {index + 1}: {refusal.detail}"))
    return refusals


def _mask_harmful_turns(chat: Chat, harms: _HarmsByIndex, context: Context) -> Chat:
    trained = set(trained_turns(chat, context.trains_last))
    refusals = _refuse_or_note(harms, trained, context)
    if not refusals:
        return chat
    if len(refusals) == len(trained):
        raise next(iter(refusals.values()))
    messages = list(chat.messages)
    for index, refusal in refusals.items():
        messages[index] = replace(messages[index], weight=0.0, harm=refusal.reason)
    return _with_omissions(replace(chat, messages=messages), refusals)


def _drop_harmful_answers(chat: Chat, harms: _HarmsByIndex, context: Context) -> Chat:
    """Drop each preferred answer that has a harmful turn, since its score is about the whole answer."""
    answers = list(chat.answers or ())
    compares = OBJECTIVES[context.recipe.objective].compares
    trained = set(trained_turns(chat, context.trains_last))
    if compares and len(answers) == 1:  # it waits for the rest of its group, and can only be noted
        _refuse_or_note(harms, trained, context)
        return chat

    refusals: dict[int, Skip] = {}
    for answer in _preferred_answers(chat, compares=compares):
        answer_refusals = _refuse_or_note(harms, trained.intersection(answer.indices(chat)), context)
        if answer_refusals:
            refusals |= answer_refusals
            answers.remove(answer)
    if not refusals:
        return chat

    chat = replace(chat, answers=answers)
    if not answers or (compares and not _preferred_answers(chat, compares=True)):
        raise next(iter(refusals.values()))
    return _with_omissions(chat, refusals)


def _preferred_answers(chat: Chat, *, compares: bool) -> list[Answer]:
    """Return the answers that training makes likelier: those above another of their group, or labelled as good."""
    if not compares:
        return [answer for answer in chat.answers or () if answer.score > 0]
    groups_by_parent: dict[int, list[Answer]] = defaultdict(list)
    for answer in chat.answers or ():
        groups_by_parent[chat.messages[answer.start].parent].append(answer)
    preferred = []
    for group in groups_by_parent.values():
        lowest = min(answer.score for answer in group)
        preferred += [answer for answer in group if answer.score > lowest]
    return preferred


def _with_omissions(chat: Chat, refusals: dict[int, Skip]) -> Chat:
    omissions = [Omission(refusal.reason, refusal.detail) for refusal in refusals.values()]
    return replace(chat, left_out=[*(chat.left_out or ()), *omissions])
