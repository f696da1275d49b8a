"""Build one chat from a prompt and its scored answers. Every shape of preference data ends here.

Each answer becomes a branch after the prompt's last message. Where the data gives whole chats, the functions at the end
find where the shared prompt stops and the answers start.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from raysft.errors import Skip
from raysft.formats.chat.chat_keys import chat_of
from raysft.formats.chat.tree import as_context, check_depth, join_chains, link_chain
from raysft.formats.context import Context
from raysft.formats.records.completions import chat_of_exchange, is_prefill, join_prefill
from raysft.formats.values import Row
from raysft.reading.spellings import REASONING_KEYS
from raysft.types import Answer, Chat, Message


class Reply(NamedTuple):
    """A reply is an answer that is not yet part of a chat."""

    messages: list[Message]
    score: float


def scored_chat(prompt: list[Message], replies: Sequence[Reply], row: Row, context: Context) -> Chat:
    """Return the chat of a prompt and its replies, and take the keys that apply to all of it out of `row`."""
    if prompt and all(reply.messages and is_prefill(prompt[-1], reply.messages[0]) for reply in replies):
        replies = [_with_prefill(prompt[-1], reply) for reply in replies]
        prompt = prompt[:-1]
    check_one_prompt(prompt)
    check_depth(len(prompt) + max(len(reply.messages) for reply in replies), context)
    # A column of reasoning beside several answers is a judge's, so the answers are not there when it is read.
    return with_answers(chat_of(join_chains(prompt), row, context), replies)


def _with_prefill(prefill: Message, reply: Reply) -> Reply:
    first, *later = reply.messages
    return Reply([join_prefill(prefill, first), *later], reply.score)


def chat_of_chosen(prompt: list[Message], chosen: list[list[Message]], row: Row, context: Context) -> Chat:
    """Return the chat that `sft` trains: the prompt as context, and a branch for each chosen answer."""
    if len(chosen) == 1:
        return chat_of_exchange(prompt, chosen[0], row, context)
    replies = [Reply(messages, 1.0) for messages in chosen]
    return replace(scored_chat(as_context(prompt), replies, row, context), answers=None)


def with_answers(chat: Chat, replies: Sequence[Reply]) -> Chat:
    """Return the chat with a copy of each reply as a branch after its last message."""
    messages = list(chat.messages)
    end_of_prompt = len(messages) - 1
    final_length = len(messages) + sum(len(reply.messages) for reply in replies)
    answers = []
    for reply in replies:
        if not any(message.role == "assistant" for message in reply.messages):
            raise Skip("no_reply", "one of its answers has no assistant message of its own. Give it one.")
        start = len(messages)
        messages += map(replace, reply.messages)
        link_chain(messages, start=start, parent=end_of_prompt)
        answers.append(Answer(start - final_length, len(reply.messages), reply.score))  # it counts from the end
    return replace(chat, messages=messages, answers=answers)


def check_one_prompt(shared: list[Message]) -> None:
    """Raise Skip if the messages that all answers follow are no more than a system prompt."""
    if all(message.role == "system" for message in shared):
        raise Skip("different_prompts", "its answers do not follow one prompt. Give them the same.")


@contextmanager
def reasoning_set_aside(row: Row) -> Iterator[None]:
    """Hide a column of reasoning while a chat is built. Beside several answers it is a judge's, and stays unread."""
    reasoning = {key: row.pop(key) for key in REASONING_KEYS if key in row}
    try:
        yield
    finally:
        row.update(reasoning)


def start_of_last_answer(messages: list[Message]) -> int:
    """Return the index after the last user's turn that gets an answer, or 0 if there is no such turn."""
    last_assistant = len(messages)
    for index, message in enumerate(messages):
        if message.role == "assistant":
            last_assistant = index
    for index in reversed(range(last_assistant)):
        if messages[index].role == "user":
            return index + 1
    return 0


def count_shared_messages(chats: list[list[Message]]) -> int:
    """Return how many messages all the chats open with."""
    for index, (first, *others) in enumerate(zip(*chats, strict=False)):
        if not all(_say_the_same(first, other) for other in others):
            return index
    return min(map(len, chats))


def as_whole_chat(side: list[Message], prompt: list[Message]) -> list[Message]:
    """Return a rejected side with the chosen side's prompt before it. The side may repeat the end of that prompt."""
    if side[0].role == "assistant":
        return [*prompt, *side]
    for index, message in enumerate(prompt):
        if _say_the_same(message, side[0]):
            return [*prompt[:index], *side]
    return list(side)


def _say_the_same(first: Message, second: Message) -> bool:
    """Return whether two messages are equal but for their parents and their weights."""
    if first is second:
        return True
    return first.content == second.content and replace(first, parent=second.parent, weight=second.weight) == second
