"""Merge the parsed threads of a session into trees, in which a turn that several threads share is trained once."""

from dataclasses import replace

from raysft.formats.chat.tree import is_chain
from raysft.formats.scored.groups import TemplateKeys
from raysft.reading.decode import to_json
from raysft.reading.gathering.links import depth_first
from raysft.types import Chat, Entry, Message, Omission


def is_single_path(chat: Chat) -> bool:
    """Return whether a chat has neither branches nor scored answers."""
    return not chat.answers and is_chain(chat.messages)


def merge_threads(entries: list[Entry], template_keys: TemplateKeys | None, *, trains_last: bool) -> list[Entry]:
    """Return the entries with the threads that open alike as one tree, which stands in place of the first of them.

    `trains_last` says that the recipe trains only the last answer of each thread.
    """
    merged: list[Entry] = []
    threads_by_opening: dict[bytes, list[Chat]] = {}
    index_by_opening: dict[bytes, int] = {}
    for entry in entries:
        chat = entry.record
        if not isinstance(chat, Chat) or not is_single_path(chat):
            merged.append(entry)
            continue
        opening = _opening_key(chat, template_keys)
        if opening not in index_by_opening:
            index_by_opening[opening] = len(merged)
            merged.append(entry)
        threads_by_opening.setdefault(opening, []).append(chat)

    for opening, threads in threads_by_opening.items():
        if len(threads) > 1:
            index = index_by_opening[opening]
            merged[index] = merged[index]._replace(record=_tree_of(threads, trains_last=trains_last))
    return merged


def _opening_key(chat: Chat, template_keys: TemplateKeys | None) -> bytes:
    """Return all that the template reads up to and including the first request.

    The threads of one tree must share that request, because it picks the record's side: train or eval.
    """
    first_request = next((index for index, message in enumerate(chat.messages) if message.role != "system"), 0)
    messages = chat.messages[: first_request + 1]
    keys_for_template = None
    if template_keys:
        keys_for_template = template_keys([replace(chat, messages=messages)]).get(0)
    return to_json([list(map(_message_key, messages)), chat.tools, chat.variables, keys_for_template])


def _message_key(message: Message) -> str:
    return repr(replace(message, parent=0, weight=None))


def _tree_of(threads: list[Chat], *, trains_last: bool) -> Chat:
    left_out: list[Omission] = []
    images = {}
    for chat in threads:
        only_last = trains_last if chat.only_last is None else chat.only_last
        if only_last:
            _untrain_all_but_last_answer(chat.messages)
        left_out += chat.left_out or ()
        images.update(chat.images or {})
    return replace(
        threads[0],
        messages=_merge_messages(threads),
        images=images or None,
        left_out=list(dict.fromkeys(left_out)) or None,
        only_last=False if trains_last else None,  # the weights now say which answers are trained
    )


def _untrain_all_but_last_answer(messages: list[Message]) -> None:
    last_answer = next((message for message in reversed(messages) if message.role == "assistant"), None)
    for message in messages:
        if message is not last_answer:
            message.weight = 0.0


def _merge_messages(threads: list[Chat]) -> list[Message]:
    """Return the messages depth first. Equal messages with one parent become one, which is trained if any is."""
    nodes: dict[tuple[int | None, str], int] = {}  # by the parent's node and the message's key
    parents: dict[int, int | None] = {}
    messages: dict[int, Message] = {}
    for chat in threads:
        parent = None
        for message in chat.messages:
            node = nodes.setdefault((parent, _message_key(message)), len(nodes))
            parents[node] = parent
            if node not in messages or messages[node].weight == 0:
                messages[node] = message
            parent = node
    return [replace(messages[link.id], parent=link.parent) for link in depth_first(parents)]
