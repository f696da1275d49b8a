"""Repairs to an agent's trace, which is a chat with calls and their results.

Results are put in the order of their calls, a log is cut where a result is missing, and a turn with a call that cannot
be parsed becomes context.
"""

from dataclasses import replace
from itertools import groupby, pairwise
from operator import attrgetter

from raysft.accounting.table import harm
from raysft.formats.chat.calls.tools import is_broken
from raysft.formats.context import Context
from raysft.types import Chat, Message, Omission


def pair_results_with_calls(messages: list[Message], context: Context) -> list[Message]:
    """Return the messages with each run of results in the order of its calls, which is how most templates pair them.

    Calls that are saved as a turn each, with their results after the last, become one turn, with any text among them.
    """
    paired: list[Message] = []
    call_ids: set[str | None] = set()
    for role, run in groupby(messages, key=attrgetter("role")):
        if role != "tool":
            for message in run:
                paired.append(message)
                for call in message.tool_calls or ():
                    call_ids.add(call.get("id"))
            continue

        results = list(run)
        answered_ids = {_extra(result, "tool_call_id") for result in results} - {None}
        if not answered_ids <= call_ids and not call_ids <= {None}:
            context.ledger.problems.add("stray_result")
        start = _start_of_split_turn(paired, answered_ids)
        if start is not None:
            paired[start:] = [_merge(paired[start:])]
        if paired and len(results) > 1:
            results = _in_order_of_calls(results, caller=paired[-1])
        paired += results

    if any(message.tool_calls and following.role != "tool" for message, following in pairwise(paired)):
        context.ledger.problems.add("no_result")
    return paired


def _extra(result: Message, key: str) -> str | None:
    return (result.extra or {}).get(key)


def _start_of_split_turn(messages: list[Message], answered_ids: set[str | None]) -> int | None:
    """Return where the turn that made these calls starts, if it is saved as several messages at the end of the list.

    Those messages are all the assistant's and have one weight. The first of them has one of the calls.
    """
    start = None
    for index in reversed(range(len(messages) - 1)):
        message = messages[index]
        following = messages[index + 1]
        if message.role != "assistant" or following.role != "assistant":
            break
        if message.weight != following.weight or message.parts or following.parts:
            break
        if any(call.get("id") in answered_ids for call in message.tool_calls or ()):
            start = index
    return start


def _merge(messages: list[Message]) -> Message:
    return replace(
        messages[0],
        content="\n\n".join(message.content for message in messages if message.content),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning) or None,
        tool_calls=[call for message in messages for call in message.tool_calls or ()],
    )


def _in_order_of_calls(results: list[Message], caller: Message) -> list[Message]:
    """Sort results by their calls' ids, or else by the functions' names. If neither tells the calls apart, do not."""
    calls = caller.tool_calls or []
    ids = [call.get("id") for call in calls]
    names = [call["function"]["name"] for call in calls]
    for key, labels in (("tool_call_id", ids), ("name", names)):
        positions = {label: position for position, label in enumerate(labels) if label is not None}
        if len(positions) == len(calls) and all(_extra(result, key) in positions for result in results):
            return sorted(results, key=lambda result: positions[_extra(result, key)])
    return results


def up_to_unanswered_call(chat: Chat) -> Chat:
    """Cut a chat after the first call that something other than its result follows, as in a session that was killed."""
    messages = chat.messages
    for index, message in enumerate(messages):
        if not message.tool_calls:
            continue
        end = index + 1
        if all(result.role == "tool" for result in messages[end : end + len(message.tool_calls)]):
            continue
        left_out = list(chat.left_out or ())
        if any(later.role == "assistant" for later in messages[end:]):
            refusal = harm("no_result", f"message {end} is a call that has no result, so the later turns are left out")
            left_out.append(Omission(refusal.reason, refusal.detail))
        return replace(chat, messages=messages[:end], left_out=left_out or None)
    return chat


def mask_broken_calls(messages: list[Message]) -> list[Omission]:
    """Give the weight 0 to each turn with a call whose arguments are no JSON object, and return why for each."""
    omissions = []
    for number, message in enumerate(messages, 1):
        call = next(filter(is_broken, message.tool_calls or ()), None)
        if call and message.weight != 0:
            message.weight = 0.0
            name = call["function"]["name"]
            arguments = call["function"]["arguments"]
            detail = f"the arguments of {name:.60} are no JSON object ({arguments!r:.60}), so the turn is context."
            omissions.append(Omission("broken_call", f"message {number}: {detail} To train it, mend them."))
    return omissions
