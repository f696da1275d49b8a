"""Agent traces: results are put after their calls, and a call that cannot be parsed stays as context."""

from dataclasses import replace
from itertools import pairwise, takewhile

from raysft.accounting.table import harm
from raysft.formats.chat.calls.tools import is_broken
from raysft.formats.context import Context
from raysft.types import Chat, Message, Omission


def paired(messages: list[Message], context: Context) -> list[Message]:
    """The messages with each run of results in the order of its calls, which is how most templates pair them.

    Calls that are saved as a turn each, with their results after the last, become one turn, with any text among them.
    """
    done: list[Message] = []
    ids: set[str | None] = set()
    at = 0
    while at < len(messages):
        if messages[at].role != "tool":
            ids.update(call.get("id") for call in messages[at].tool_calls or ())
            done.append(messages[at])
            at += 1
            continue
        results = list(takewhile(lambda one: one.role == "tool", (messages[k] for k in range(at, len(messages)))))
        at += len(results)
        answered = {_key(result, "tool_call_id") for result in results} - {None}
        if answered - ids and ids - {None}:
            context.ledger.remarks.add("stray_result")
        if (start := _first_waiting(done, answered)) is not None:
            done[start:] = [_as_one(done[start:])]
        done += _in_order(results, done[-1]) if done and len(results) > 1 else results
    if any(one.tool_calls and after.role != "tool" for one, after in pairwise(done)):
        context.ledger.remarks.add("no_result")
    return done


def _key(result: Message, name: str) -> str | None:
    return (result.extra or {}).get(name)


def _first_waiting(done: list[Message], answered: set[str | None]) -> int | None:
    """Of the assistant's closing messages of one weight, the first but the last that has one of the answered calls."""
    found = None
    for at in range(len(done) - 2, -1, -1):
        first, second = done[at], done[at + 1]
        if not first.role == second.role == "assistant" or first.weight != second.weight or first.parts or second.parts:
            break
        if any(call.get("id") in answered for call in first.tool_calls or ()):
            found = at
    return found


def _as_one(messages: list[Message]) -> Message:
    return replace(
        messages[0],
        content="\n\n".join(one.content for one in messages if one.content),
        reasoning="\n\n".join(one.reasoning for one in messages if one.reasoning) or None,
        tool_calls=[call for one in messages for call in one.tool_calls or ()],
    )


def _in_order(results: list[Message], caller: Message) -> list[Message]:
    """By id, or else by the function's name, where each result has one that belongs to one call alone."""
    calls = caller.tool_calls or []
    ids, names = [call.get("id") for call in calls], [call["function"]["name"] for call in calls]
    for name, keys in (("tool_call_id", ids), ("name", names)):
        places = {key: at for at, key in enumerate(keys) if key is not None}
        if len(places) == len(calls) and all(_key(result, name) in places for result in results):
            return [
                result for _, _, result in sorted((places[_key(one, name)], at, one) for at, one in enumerate(results))
            ]
    return results


def up_to_unanswered_call(chat: Chat) -> Chat:
    """A session that goes on after a call without its result, as one that was killed does, is trained up to there."""
    messages = chat.messages
    for at, message in enumerate(messages, 1):
        if any(one.role != "tool" for one in messages[at : at + len(message.tool_calls or ())]):
            refusal = harm("no_result", f"message {at} is a call that has no result, so the later turns are left out")
            is_loss = any(one.role == "assistant" for one in messages[at:])
            left_out = [*(chat.left_out or ()), *[Omission(refusal.reason, refusal.detail)] * is_loss]
            return replace(chat, messages=messages[:at], left_out=left_out or None)
    return chat


def without_broken_calls(messages: list[Message]) -> list[Omission]:
    """Make context of each turn with a call whose arguments are no JSON object. Gives each one's reason and detail."""
    left_out = []
    for number, message in enumerate(messages, 1):
        call = next(filter(is_broken, message.tool_calls or ()), None)
        if call and message.weight != 0:
            message.weight = 0.0
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            detail = f"the arguments of {name:.60} are no JSON object ({arguments!r:.60}), so the turn is context."
            left_out.append(Omission("broken_call", f"message {number}: {detail} To train it, mend them."))
    return left_out
