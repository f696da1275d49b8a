"""Parse a record's list of messages, in any spelling, into a chain of `Message`s.

Each entry of the list goes through `items.py` and `message.py`. Providers may save one answer as several entries (its
reasoning, its text and each call), and those are merged here.
"""

from itertools import cycle
from typing import Any

from raysft.errors import Reject
from raysft.formats.chat.calls.traces import pair_results_with_calls
from raysft.formats.chat.items import REASONING_ONLY, turns_in
from raysft.formats.chat.message import messages_of, weigh_parts
from raysft.formats.chat.parts import ContentPart
from raysft.formats.chat.tree import check_depth, link_chain
from raysft.formats.chat.weights import scale_weight
from raysft.formats.context import Context
from raysft.formats.values import as_items, structure
from raysft.types import Message


def parse_message_list(key: str, entries: Any, context: Context, weights: list[float] | None = None) -> list[Message]:
    """Return the messages of the list under `key`. `weights` has one for each entry, if the record lists them."""
    if type(entries) is not list:
        entries = as_items(key, entries)
    check_depth(len(entries), context)
    role_key = "role"
    text_key = "content"
    if entries and type(entries[0]) is dict and "from" in entries[0]:
        role_key = "from"
        text_key = "value"
    plain_roles = context.plain_roles
    allows_fast_path = not context.keys.maps_names and not weights

    messages: list[Message] = []
    all_plain = True
    awaits_answer = False  # the last message is only reasoning so far
    for index, entry in enumerate(entries):
        # The fast path takes an entry that has a known role, a text and nothing else.
        try:
            role = plain_roles[entry[role_key]]
            content = entry[text_key]
            if len(entry) == 2 and type(content) is str and allows_fast_path and not awaits_answer:
                messages.append(Message(role, content, len(messages) - 1))
                continue
        except (KeyError, TypeError):
            pass

        if isinstance(entry, str) and all(isinstance(other, str) for other in entries):
            return parse_message_list(key, _entries_of_strings(key, entries), context, weights)
        all_plain = False
        weight = weights[index] if weights else None
        try:
            awaits_answer = _append_entry(messages, entry, weight, context, awaits_answer=awaits_answer)
        except Reject as refusal:
            raise Reject(refusal.reason, f"message {index + 1}: {refusal.detail}") from None

    if awaits_answer:
        messages[-1].weight = 0.0
        context.ledger.problems.add("thought_alone")
    if not all_plain:
        messages = pair_results_with_calls(messages, context)
        link_chain(messages)
    return messages


def _entries_of_strings(key: str, strings: list[str]) -> list[Any]:
    """Return the entries of a list of strings: messages as JSON, or texts of the user and the assistant in turn."""
    if all(string.startswith('{"') for string in strings):
        return [structure(key, string) for string in strings]
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), strings)]


def _append_entry(
    messages: list[Message], entry: Any, weight: float | None, context: Context, *, awaits_answer: bool
) -> bool:
    """Append the messages of one entry. Return whether the last message is then reasoning that awaits its answer."""
    tools_before = len(context.shared.get("tools", ()))
    turns = turns_in(entry, context)
    for tool in context.shared.get("tools", ())[tools_before:]:  # the provider listed these, as an MCP server's
        context.builtin_tools.add(str(tool["function"]["name"]))

    for turn in turns:
        previous = messages[-1] if messages else None
        role = context.role(turn.pop("role"), previous is not None and previous.role == "user")
        is_reasoning_only = bool(turn.pop(REASONING_ONLY, False))
        new_messages = messages_of(turn, role, context)
        if weight is not None:
            for message in new_messages:
                scale_weight(message, weight or 0.0)  # -0.0 becomes 0.0

        first = new_messages[0]
        if previous and previous.role == first.role == "assistant":
            if awaits_answer:
                _prepend_reasoning(first, previous)
                messages.pop()
            elif role == "function_call" and _can_merge_calls(previous, first):
                previous.tool_calls = [*(previous.tool_calls or []), *(first.tool_calls or [])]
                del new_messages[0]
        messages += new_messages
        awaits_answer = is_reasoning_only
    return awaits_answer


def _can_merge_calls(previous: Message, call: Message) -> bool:
    """Return whether a call that is saved as a turn of its own belongs to the assistant's message before it."""
    return not call.reasoning and not call.content and previous.weight == call.weight and not previous.parts


def _prepend_reasoning(answer: Message, earlier: Message) -> None:
    """Give an answer the reasoning that was saved as a message before it, with that message's weight."""
    answer.reasoning = "\n\n".join(filter(None, [earlier.reasoning, answer.reasoning])) or None
    reasoning_weight = 1.0 if earlier.weight is None else earlier.weight
    if answer.parts:
        answer.parts = answer.parts._replace(before=reasoning_weight)
    elif earlier.weight is not None:
        parts = [
            ContentPart("reasoning", answer.reasoning, reasoning_weight),
            ContentPart("text", answer.content),
            ContentPart("calls", answer.tool_calls),
        ]
        weigh_parts(answer, parts)
